"""What differs between cards. Run it with each HFACCEL_TEST_CARD too."""

import os
from unittest import mock

import pytest
import torch

import hfaccel
from hfaccel.bench.models import random_model
from hfaccel.kernels import layer_ops, runtime
from hfaccel.kernels.activation import act_and_mul
from hfaccel.kernels.attention.flash import bundled_varlen
from hfaccel.kernels.backend import TRITON
from hfaccel.kernels.gemm.tiles import GemmProblem, multiply_add_tile
from hfaccel.kernels.moe.operands import Experts, RoutingRule
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.residual import Residual
from tests.helpers.cards import CARDS, has_fast_dot
from tests.helpers.models import assert_on_graphs
from tests.helpers.pairs import DEVICE, WITH_LOGITS, generate

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("hip", "capability", "words"), [("7.0", 90, "ROCm"), (None, 70, "too old"), (None, 75, None)]
)
def test_which_cards_have_kernels(hip, capability, words, monkeypatch):
    card = runtime.GPUProperties(capability, 40, 64 * 1024)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(runtime, "gpu_properties", lambda device: card)
    monkeypatch.setattr(runtime, "missing_build_tools", lambda: None)
    reason = runtime.why_no_triton(torch.device("cuda"))
    assert words in reason if words else reason is None


def test_turing_leaves_batches_to_torch_only_where_that_has_tensor_cores():
    def has_tile(rows, dtype):
        return multiply_add_tile(
            rows, GemmProblem(4096, 4096, dtype, dtype, False, False), CARDS[75]
        )

    assert has_tile(1, torch.float16) and not has_tile(2, torch.float16)
    assert has_tile(16, torch.bfloat16) and not has_tile(17, torch.bfloat16)


@pytest.mark.parametrize(("extra", "waits"), [(0, False), (1, True)])
def test_turing_loops_over_experts_only_beyond_a_prefill_graph(extra, waits, monkeypatch):
    monkeypatch.setattr(runtime, "gpu_properties", lambda device: CARDS[75])
    kernels = {name: mock.Mock() for name in ("route", "apply_experts", "apply_experts_reference")}
    stack = torch.zeros(2, 8, 8)
    router = Linear(torch.zeros(2, 8), None, torch.float32)
    experts = Experts(router, (stack,) * 3, torch.zeros(3, 2), True, RoutingRule(1, True))
    x = torch.zeros(512 + extra, 8)
    with mock.patch.multiple(layer_ops, **kernels):
        ops = TRITON.prefill_ops
        ops.add_experts(Residual(x), x, experts, ops.router_logits(x, experts), None)
    assert kernels["apply_experts_reference"].called == waits
    assert kernels["apply_experts"].called != waits


@pytest.mark.gpu
def test_kernels_are_compiled_for_the_chosen_card(monkeypatch):
    major, minor = torch.cuda.get_device_capability()
    capability = int(os.environ.get("HFACCEL_TEST_CARD", 10 * major + minor))
    launched, run = [], triton.JITFunction.run
    monkeypatch.setattr(triton.JITFunction, "run", lambda *x, **y: launched.append(run(*x, **y)))
    act_and_mul(*torch.ones(2, 1, 64, device=DEVICE), "silu")
    (kernel,) = launched
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert kernel.metadata.launch_pdl == (capability >= 90)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 2, 70])
def test_torchs_attention_on_packed_prompts(window):
    lengths = [200, 1, 77]
    query, key, value = torch.randn(sum(lengths), 12, 64, device=DEVICE).half().split([8, 2, 2], 1)
    bounds = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    actual = bundled_varlen(
        query.contiguous(),
        key.contiguous(),
        value,
        cu_seqlens_q=bounds,
        cu_seqlens_k=bounds,
        max_seqlen_q=200,
        max_seqlen_k=200,
        softmax_scale=0.2,
        causal=True,
        **{"window_size": (window - 1, 0)} if window else {},
    )
    index = torch.arange(len(query), device=DEVICE)
    sequence = torch.bucketize(index, bounds, right=True)
    back = index[:, None] - index
    mask = (sequence[:, None] == sequence) & (back >= 0) & (back < (window or 200))
    operands = (x.float().transpose(0, 1)[None] for x in (query, key, value))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *operands, mask, scale=0.2, enable_gqa=True
    )
    actual = actual if torch.is_tensor(actual) else actual[0]
    torch.testing.assert_close(actual.float(), exact[0].transpose(0, 1), atol=5e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize(("rows", "length"), [(1, 100), (3, 200)])
def test_real_widths_are_as_accurate_as_stock(rows, length, dtype):
    model = random_model("1b", DEVICE, num_hidden_layers=2, vocab_size=4096).to(dtype)
    ids = torch.randint(4096, (rows, length), device=DEVICE)
    output = generate(hfaccel.patch(model), input_ids=ids, max_new_tokens=16, **WITH_LOGITS)
    assert_on_graphs(model)
    report = hfaccel.report(model)
    is_slow = dtype != torch.float16 and not has_fast_dot()
    assert report.backend == "triton" and ("float16" in str(report)) == is_slow
    logits, ids = torch.stack(output.logits, 1), output.sequences[:, :-1]
    with torch.no_grad():
        rounded = model(ids, logits_to_keep=16, use_cache=False).logits.float()
        exact = model.float()(ids, logits_to_keep=16, use_cache=False).logits
    assert (logits - exact).abs().mean() <= 1.25 * (rounded - exact).abs().mean()
