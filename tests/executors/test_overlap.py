"""A shared expert's products run beside the router and the routed experts, with the same bits."""

import pytest
import torch

import hfaccel
from hfaccel.kernels import layer_ops, runtime
from hfaccel.kernels.layer_ops import LayerOps
from tests.helpers.cards import has_fast_dot
from tests.helpers.models import ON_GPU, TINY
from tests.helpers.pairs import WITH_LOGITS, build_model, generate, prompts

pytest.importorskip("triton")
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def ready_inputs(monkeypatch):
    """The input of each product that did not wait for the kernel before."""
    if not has_fast_dot():
        pytest.skip("on Turing most products are torch's")
    monkeypatch.setattr(runtime, "triton_runs_on", lambda device: True)
    seen, gemm = [], layer_ops.gemm

    def noting_gemm(x, *args, x_is_ready=False, **kwargs):
        seen.extend([x] * x_is_ready)
        return gemm(x, *args, x_is_ready=x_is_ready, **kwargs)

    monkeypatch.setattr(layer_ops, "gemm", noting_gemm)
    return seen


def logits_of(family):
    model = build_model(family, **TINY[family]).half()
    hfaccel.patch(model, strict=True, speculate=False)
    options = {"max_new_tokens": 30 if ON_GPU else 1} | WITH_LOGITS
    return torch.stack(generate(model, **prompts(5, 3), **options).logits)


@pytest.mark.parametrize(
    "family",
    ["gemma4_moe", *(pytest.param(x, marks=exhaustive) for x in ("glm4_moe", "qwen2_moe"))],
)
def test_overlapping_changes_no_bit(family, ready_inputs, monkeypatch):
    overlapped = logits_of(family)
    assert len({x.shape[1] for x in ready_inputs}) == 2  # Of gate and up, and of down.
    ready_inputs.clear()
    for name in ("beside_router", "beside_experts"):
        monkeypatch.setattr(LayerOps, name, lambda ops, *args: ops)
    assert torch.equal(logits_of(family), overlapped)
    assert not ready_inputs
