"""The norm, SwiGLU and few-row kernels against their references."""

import pytest
import torch

from hfaccel.kernels import layer_ops as projection
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.operands import Linear, Lora, RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.rms_norm import add_rms_norm, add_rms_norm_reference
from hfaccel.kernels.swiglu import swiglu, swiglu_reference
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


def random_norm(width, dtype):
    return RMSNorm(1 + random(width, dtype=dtype, scale=0.2), 0.01)


@pytest.fixture
def compare(monkeypatch):
    """Run `operation(projections, *operands)` on both backends; the kernel has to run."""
    launches, launch = [], projection.skinny_gemm

    def counted(*args, **kwargs):
        launches.append(args)
        return launch(*args, **kwargs)

    monkeypatch.setattr(projection, "skinny_gemm", counted)

    def compare(operation, x, *operands):
        kernels, references = TRITON.decode_ops, TORCH.decode_ops
        actual = operation(kernels, x.clone(), *operands)
        reference = operation(references, x.clone(), *operands)
        assert_as_accurate(actual, reference, operation(references, *in_fp32((x, *operands))))
        assert launches or (x.dtype == torch.float32 and len(x) > 16)

    return compare


@each_dtype
@pytest.mark.parametrize(("tokens", "width", "terms"), [(1, 64, 0), (5, 577, 1), (3, 4096, 3)])
def test_add_rms_norm(dtype, tokens, width, terms):
    total, norm = random(tokens, width, dtype=dtype), random_norm(width, dtype)
    pending = random(terms, tokens, width, dtype=dtype) if terms else None

    def run(operation, total, pending, norm):
        residual = Residual(total.clone(), pending)
        normed = operation(residual, norm, total.dtype)
        assert residual.pending is None
        return torch.cat([normed, residual.hidden_states])

    operands = (total, pending, norm)
    assert_as_accurate(
        run(add_rms_norm, *operands),
        run(add_rms_norm_reference, *operands),
        run(add_rms_norm_reference, *in_fp32(operands)),
    )


@each_dtype
@pytest.mark.parametrize("shape", [(1, 112), (3, 4099)], ids=str)
def test_swiglu(dtype, shape):
    gate, up = random(*shape, dtype=dtype, scale=4), random(*shape, dtype=dtype)
    gate[0, :2] = torch.tensor([-200.0, 200.0])
    exact = swiglu_reference(*in_fp32((gate, up)))
    assert_as_accurate(swiglu(gate.clone(), up), swiglu_reference(gate.clone(), up), exact)


@each_dtype
@each_height
@each_extra
def test_norm_and_three_projections(compare, dtype, rows, extras):
    linears = tuple(
        random_linear(outputs, 200, dtype, bias=extras and bias, rank=extras * rank)
        for outputs, bias, rank in [(70, True, 4), (21, False, 0), (21, True, 19)]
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
def test_norm_gate_up_and_swiglu(compare, dtype, rows, extras):
    compare(
        lambda ops, x, *rest: ops.norm_swiglu(Residual(x), *rest),
        random(rows, 256, dtype=dtype),
        random_norm(256, dtype),
        *(random_linear(96, 256, dtype, bias=extras, rank=8 * extras) for _ in range(2)),
    )


@each_dtype
@each_height
@each_extra
@pytest.mark.parametrize("inputs", [72, 2500], ids=["short", "split"])
def test_projection_added_to_the_stream(compare, dtype, rows, extras, inputs):
    def add(ops, total, x, linear, norm):
        residual = Residual(total)
        ops.add_linear(residual, x, linear)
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
def test_scaled_weights(compare, dtype, rows, form):
    def linear(outputs, inputs, **extras):
        plain = random_linear(outputs, inputs, dtype, **extras)
        sizes = 0.5 + random(outputs, 1, dtype=dtype).abs()
        return plain._replace(weight=scaled(plain.weight * sizes, form))

    def layer(ops, x, norm, qkv, gate, up, wide, down):
        residual = Residual(x)
        results = [
            *ops.norm_linears(residual, norm, qkv),
            ops.norm_swiglu(residual, norm, gate, up),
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
