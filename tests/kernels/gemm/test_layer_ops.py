"""The norm, activation and few-row kernels against their references."""

import pytest
import torch

from hfaccel.kernels import layer_ops as projection
from hfaccel.kernels.activation import act_and_mul, act_and_mul_reference
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.moe.operands import Experts, RoutingRule
from hfaccel.kernels.moe.routing import route, route_reference
from hfaccel.kernels.operands import Linear, Lora, RMSNorm
from hfaccel.kernels.residual import Branch, Residual
from hfaccel.kernels.residual_norm import add_rms_norms, add_rms_norms_reference
from tests.helpers.cards import has_fast_dot
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random, scaled

pytestmark = pytest.mark.pairwise

each_height = pytest.mark.parametrize("rows", [1, 3, 16, 40])
each_extra = pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias-lora"])


def random_linear(outputs, inputs, dtype, bias=False, rank=0):
    adapters = ()
    if rank:
        down = random(rank, inputs, dtype=torch.float32, scale=inputs**-0.5)
        adapters = (Lora(down, random(outputs, rank, dtype=torch.float32, scale=0.2), 0.7),)
    weight = random(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    return Linear(weight, random(outputs, dtype=dtype) if bias else None, dtype, adapters)


def random_norm(width, dtype, zero_centered=False):
    return RMSNorm(random(width, dtype=dtype, scale=0.2) + (not zero_centered), 0.01, zero_centered)


@pytest.fixture
def compare(monkeypatch):
    """Run `operation(projections, *operands)` on both backends; the kernel has to run."""
    launches, launch = [], projection.gemm

    def counted(*args, **kwargs):
        launches.append(args)
        return launch(*args, **kwargs)

    monkeypatch.setattr(projection, "gemm", counted)

    def compare(operation, x, *operands):
        kernels, references = TRITON.decode_ops, TORCH.decode_ops
        actual = operation(kernels, x.clone(), *operands)
        reference = operation(references, x.clone(), *operands)
        assert_as_accurate(actual, reference, operation(references, *in_fp32((x, *operands))))
        if has_fast_dot():
            assert launches or (x.dtype == torch.float32 and len(x) > 16)
        else:
            assert launches or len(x) > (1 if x.dtype == torch.float16 else 16)

    return compare


@each_dtype
@pytest.mark.parametrize(("tokens", "width", "terms"), [(1, 64, 0), (5, 577, 1), (3, 4096, 3)])
@pytest.mark.parametrize("form", ["plain", "sandwich", "post-norm", "weightless", "branches"])
def test_add_rms_norm(dtype, tokens, width, terms, form):
    total, norm = random(tokens, width, dtype=dtype), random_norm(width, dtype, form == "sandwich")
    pending = tuple(
        random(count, tokens, width, dtype=dtype) for count in (terms, terms // 2) if count
    )
    post_norm = norm if form in ("sandwich", "post-norm", "branches") else None
    multiplier = random(1, dtype=dtype) if form == "sandwich" else None
    norms = (({"post-norm": None, "weightless": RMSNorm(None, 0.01)}.get(form, norm), 1),)
    branches = ()
    if form == "branches":
        others = [random_norm(width, dtype, x)._replace(eps=0.3 + x) for x in (False, True)]
        branches = tuple(
            Branch(random(count, tokens, width, dtype=dtype), own)
            for count, own in zip((1, 3), others, strict=True)
        )
        norms += ((others[0], 0.4), (others[1], 1))

    def run(operation, total, pending, post_norm, multiplier, branches, norms):
        residual = Residual(total.clone(), list(pending), post_norm, multiplier, list(branches))
        normed = operation(residual, norms, total.dtype)
        assert residual.is_current and residual.post_norm is None
        return torch.cat([*normed, residual.hidden_states])

    operands = (total, pending, post_norm, multiplier, branches, norms)
    assert_as_accurate(
        run(add_rms_norms, *operands),
        run(add_rms_norms_reference, *operands),
        run(add_rms_norms_reference, *in_fp32(operands)),
    )


@each_dtype
@pytest.mark.parametrize("shape", [(1, 112), (3, 4099), (3, 5, 24)], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid"])
@pytest.mark.parametrize("layout", ["apart", "joined", "one-gate"])
def test_act_and_mul(dtype, shape, activation, layout):
    gate, up = random(*shape, dtype=dtype, scale=4), random(*shape, dtype=dtype)
    gate.view(-1)[1:3] = torch.tensor([-200.0, 200.0])
    if layout == "joined":
        gate, up = torch.cat([gate, up], -1).chunk(2, -1)
    elif layout == "one-gate":
        gate = gate[..., :1].clamp(min=-3)  # Below, torch's own GELU cancels, even in fp32.
    exact = act_and_mul_reference(*in_fp32((gate, up)), activation)
    reference = act_and_mul_reference(gate, up, activation)
    assert_as_accurate(act_and_mul(gate, up, activation), reference, exact)


@each_dtype
@each_height
@each_extra
def test_norm_and_four_projections(compare, dtype, rows, extras):
    linears = tuple(
        random_linear(outputs, 200, dtype, bias=extras and bias, rank=extras * rank)
        for outputs, bias, rank in [(70, True, 4), (21, False, 0), (21, True, 19), (2, False, 0)]
    )
    compare(
        lambda ops, x, *rest: torch.cat(list(ops.norm_linears(Residual(x), *rest)), 1),
        random(rows, 200, dtype=dtype),
        random_norm(200, dtype),
        linears,
    )


@each_dtype
@each_height
@each_extra
@pytest.mark.parametrize(("activation", "count"), [("silu", 2), ("gelu_tanh", 2), ("silu", 1)])
def test_norm_gate_up_and_activation(compare, dtype, rows, extras, activation, count):
    compare(
        lambda ops, x, *rest: ops.norm_glu(Residual(x), *rest, activation),
        random(rows, 256, dtype=dtype),
        random_norm(256, dtype, zero_centered=activation == "gelu_tanh"),
        tuple(random_linear(96, 256, dtype, bias=extras, rank=8 * extras) for _ in range(count)),
    )


@each_dtype
@each_height
@each_extra
@pytest.mark.parametrize("inputs", [72, 2500], ids=["short", "split"])
@pytest.mark.parametrize("form", ["plain", "scaled", "post-norm"])
def test_projection_added_to_the_stream(compare, dtype, rows, extras, inputs, form):
    def add(ops, total, x, linear, norm):
        residual = Residual(total)
        linear = linear._replace(scale=0.3 if form == "scaled" else 1.0)
        ops.add_linear(residual, x, linear, norm if form == "post-norm" else None)
        ops.norm(residual, norm, total.dtype)
        return residual.hidden_states

    compare(
        add,
        random(rows, 50, dtype=dtype),
        random(rows, inputs, dtype=dtype),
        random_linear(50, inputs, dtype, bias=extras, rank=4 * extras),
        random_norm(50, dtype),
    )


@each_dtype
@pytest.mark.parametrize("rows", [1, 3, 70, 150])
@pytest.mark.parametrize("form", ["fp8", "int8"])
@pytest.mark.pairwise(strength=1)
def test_scaled_weights(compare, dtype, rows, form):
    def linear(outputs, inputs, **extras):
        plain = random_linear(outputs, inputs, dtype, **extras)
        sizes = 0.5 + random(outputs, 1, dtype=dtype).abs()
        return plain._replace(weight=scaled(plain.weight * sizes, form))

    def layer(ops, x, norm, qkv, gate, up, wide, down):
        residual = Residual(x)
        results = [
            *ops.norm_linears(residual, norm, qkv),
            ops.norm_glu(residual, norm, (gate, up), "silu"),
        ]
        ops.add_linear(residual, wide, down)
        return torch.cat([*results, residual.materialize()], 1)

    qkv = (linear(70, 72, rank=4), linear(21, 72, bias=True), linear(21, 72))
    compare(
        layer,
        random(rows, 72, dtype=dtype),
        random_norm(72, dtype),
        qkv,
        linear(40, 72, bias=True),
        linear(40, 72, rank=4),
        random(rows, 2500, dtype=dtype),
        linear(72, 2500, bias=True),
    )


@pytest.mark.parametrize("rows", [1, 5])
def test_fp32_weights_under_autocast(compare, rows):
    linear = random_linear(64, 128, torch.float32, bias=True)._replace(dtype=torch.float16)
    compare(lambda ops, *rest: ops.linear(*rest), random(rows, 128, dtype=torch.float16), linear)


def test_a_product_waits_for_what_is_made_from_a_ready_input(monkeypatch):
    waits = []

    def note(x, *args, x_is_ready, **fused):
        waits.append(not x_is_ready)
        return x[None]

    monkeypatch.setattr(projection, "gemm", note)
    x, linear = random(3, 64, dtype=torch.float32), random_linear(64, 64, torch.float32)
    ops = TRITON.decode_ops.beside_experts(x)
    ops.norm_linears(Residual(x), None, [linear])
    ops.norm_linears(Residual(x), random_norm(64, x.dtype), [linear])
    packed_router = Experts(
        linear._replace(weight=scaled(linear.weight, "fp8")), (), None, True, None
    )
    TRITON.decode_ops.beside_router(x, packed_router).linear(x, linear)
    assert waits == [False, True, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_router_in_fp32_is_not_rounded_to_the_models_dtype(dtype, rows):
    router, x = random_linear(24, 600, torch.float32, bias=True), random(rows, 600, dtype=dtype)
    rule = RoutingRule(3, False)
    experts = Experts(router, (), None, True, rule)
    actual = route(TRITON.decode_ops.router_logits(x, experts), rule)
    expected = route_reference(TORCH.decode_ops.linear(x, router), rule)
    assert torch.equal(actual.topk_ids, expected.topk_ids)
    torch.testing.assert_close(actual.topk_weights, expected.topk_weights, rtol=5e-5, atol=0)
