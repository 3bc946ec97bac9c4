"""Prefill in PyTorch: stock's answers, from few calls and small masks."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.kernels.attention import prefill_reference
from hfaccel.kernels.operands import AttentionParams
from tests.helpers.kernels import assert_as_accurate, random
from tests.helpers.models import ON_GPU, TINY
from tests.helpers.pairs import DEVICE, WITH_LOGITS, build_pair, check, generate, prompts

TILE = 24
without_kernels = pytest.mark.skipif(ON_GPU, reason="a GPU runs the kernels instead")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(prefill_reference, "QUERY_TILE", TILE)
    monkeypatch.setattr("hfaccel.kernels.latent_attention.reference.QUERY_TILE", TILE)


def masks_of(model, inputs):
    """Return the mask, or None, of every call of torch's attention in a prefill."""
    masks = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.scaled_dot_product_attention:
                masks.append(args[3] if len(args) > 3 else kwargs.get("attn_mask"))
            return function(*args, **kwargs or {})

    with Recording():
        generate(model, **inputs, max_new_tokens=1)
    assert hfaccel.report(model).executor == "fused"
    return masks


def with_one_mask(queries, keys, values, params, starts):
    keys, values = (x.repeat_interleave(3, 1) for x in (keys, values))
    kv_index = torch.arange(keys.shape[2], device=DEVICE)
    mask = kv_index <= kv_index[-queries.shape[2] :, None]
    mask = mask if starts is None else mask & (kv_index >= starts[:, None, :, None])
    sinks = None if params.sinks is None else params.sinks[:, None, None]
    return prefill_reference.attend_reference(queries, keys, values, mask, params, sinks)


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("feature", ["plain", "window", "softcap", "sinks"])
@pytest.mark.parametrize("num_queries, num_keys", [(3, 3), (61, 61), (5, 90), (61, 90)])
def test_every_path_equals_attention_with_one_mask(dtype, feature, num_queries, num_keys):
    queries = random(2, 6, num_queries, 16, dtype=dtype)
    keys, values = random(2, 2, 2, num_keys, 16, dtype=dtype)
    sinks = random(6, dtype=dtype, scale=3) if feature == "sinks" else None
    params = AttentionParams(0, 0.25, softcap=2.0 if feature == "softcap" else None, sinks=sinks)
    starts = None
    if feature == "window":  # The rows' windows differ, as they do after holes in a mask.
        ends = torch.arange(num_keys - num_queries, num_keys, device=DEVICE)
        starts = torch.stack([ends - 1, ends - 30]).clamp(min=0)
    assert_as_accurate(
        prefill_reference.attend_causally(queries, keys, values, params, starts),
        with_one_mask(queries, keys, values, params, starts),
        with_one_mask(queries.float(), keys.float(), values.float(), params, starts),
    )


@without_kernels
@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v2"])
def test_a_prompt_of_several_chunks_needs_no_large_mask(family, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 100)
    window = {"sliding_window": 70} if family == "mistral" else {}
    pair = build_pair(family, **TINY.get(family, {}) | window)
    check(pair, **prompts(290), max_new_tokens=2, **WITH_LOGITS)
    sizes = [mask.numel() for mask in masks_of(pair.fast, prompts(290)) if mask is not None]
    assert max(sizes, default=0) <= (TILE * (TILE + 70) if window else 0)


@without_kernels
@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_rows_of_one_length_share_a_call(family):
    pair, inputs = build_pair(family, **TINY.get(family, {})), prompts(*[3, 5, 20] * 30)
    check(pair, **inputs, max_new_tokens=2, **WITH_LOGITS)
    assert len(masks_of(pair.fast, inputs)) == 3 * pair.fast.config.num_hidden_layers
