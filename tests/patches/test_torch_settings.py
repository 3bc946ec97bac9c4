"""Process-wide settings that scripts make, and that reach every tensor of hfaccel's own."""

from contextlib import contextmanager

import pytest
import torch

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import TINY, assert_on_graphs, ids_of
from tests.helpers.pairs import DEVICE, Pair, build_pair, check, prompts

pytestmark = with_and_without_graphs


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def deterministic():
    """It also fills every `torch.empty` with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


SETTINGS = {
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "deterministic": deterministic,
    "device": lambda: DEVICE,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["llama", "arctic"])
def test_same_answers(family, setting):
    pair, batch, ids = build_pair(family, **TINY.get(family, {})), prompts(70, 9), ids_of(9)
    if family == "arctic":
        pair = Pair(*(hfaccel.quantize(model, "deepspeed-fp8") for model in pair))
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    with SETTINGS[setting]():
        check(pair, **batch, do_sample=True, top_p=0.9, repetition_penalty=1.2, eos_token_id=5)
        assert_on_graphs(pair.fast)
        check(pair, input_ids=ids, num_beams=2)
        check(pair, input_ids=ids.repeat(1, 2), prompt_lookup_num_tokens=3)
        hfaccel.patch(pair.fast, kv_cache="fp8", strict=True).generate(**batch, max_new_tokens=3)
