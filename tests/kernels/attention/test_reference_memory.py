"""The PyTorch references gather no more KV at once than the cache holds."""

import pytest
import torch

import hfaccel
from hfaccel.kernels.attention import paged_kv, reference_kv
from tests.helpers.models import ON_GPU, TINY, ids_of
from tests.helpers.pairs import WITH_LOGITS, assert_same, build_pair, check, generate, prompts

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU runs the kernels instead")
LONG = 320


@pytest.fixture
def gathered(monkeypatch):
    """The tokens, padding included, of every read of a layer's KV."""
    sizes = []
    read_kv = reference_kv.ReferenceKV.read_kv

    def recording(self, *args):
        states = read_kv(self, *args)
        sizes.append(states.shape[1] * states.shape[3])
        return states

    monkeypatch.setattr(reference_kv.ReferenceKV, "read_kv", recording)
    return sizes


def tiny_pair(family):
    return build_pair(family, **TINY.get(family, {}))


@pytest.mark.parametrize(
    "family",
    ["llama", "deepseek_v2", "gpt_oss", pytest.param("gemma4", marks=pytest.mark.exhaustive)],
)
def test_short_rows_are_not_padded_to_a_long_one(family, gathered):
    pair = tiny_pair(family)
    inputs = prompts(*[3, 5] * 10, LONG, *[4, 70] * 10) | WITH_LOGITS | {"max_new_tokens": 3}
    assert_same(generate(pair.fast, **inputs), generate(pair.stock, **inputs))
    assert hfaccel.report(pair.fast).executor == "fused"
    assert max(gathered) <= 41 * LONG / 3


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
@pytest.mark.parametrize("own_tokens", [0, 3])
def test_a_shared_prefix_is_not_gathered_for_all_rows_at_once(own_tokens, family, gathered):
    pair = tiny_pair(family)
    hfaccel.patch(pair.fast, prefix_cache="4MiB")
    ids = ids_of(LONG).expand(40, -1)
    if own_tokens:
        ids = torch.cat([ids, prompts(*[own_tokens] * 40)["input_ids"]], 1)
    options = WITH_LOGITS | {"input_ids": ids, "do_sample": True, "max_new_tokens": 3}
    assert_same(generate(pair.fast, **options), generate(pair.stock, **options))
    assert max(gathered) <= 40 * LONG / 3


def test_a_decode_step_reads_only_its_window(gathered):
    pair = build_pair("mistral", sliding_window=24)
    check(pair, **prompts(LONG, 130, 5), max_new_tokens=3)
    assert gathered[-1] <= 3 * (24 + paged_kv.BLOCK_SIZE)


def test_an_even_batch_is_attended_in_one_call(pair, gathered):
    check(pair, **prompts(*[70, 90] * 40), max_new_tokens=2)
    assert gathered[-2:] == [80 * 91] * 2
