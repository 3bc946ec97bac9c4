"""The kernels for packed weights against their references."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from hfaccel.kernels import layer_ops
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.gemm.packed import tiles
from hfaccel.kernels.gemm.packed.activations import quantize_activations, round_activations
from hfaccel.kernels.gemm.packed.dequantize import dequantize_packed
from hfaccel.kernels.gemm.packed.reference import (
    quantize_activations_reference,
    round_activations_reference,
)
from hfaccel.kernels.gemm.packed.skinny import packed_skinny_gemm
from hfaccel.kernels.moe.experts import apply_experts, apply_experts_reference
from hfaccel.kernels.moe.routing import route_reference
from hfaccel.kernels.residual import Residual
from tests.helpers.cards import has_fast_dot
from tests.helpers.kernels import assert_as_accurate, in_fp32, random
from tests.helpers.packed import WEIGHT_ONLY, WITH_ACTIVATIONS, packed_experts, packed_weight
from tests.helpers.pairs import DEVICE
from tests.kernels.gemm.test_layer_ops import random_linear, random_norm

FP16, BF16 = torch.float16, torch.bfloat16


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def in_both_dtypes(names):
    """The quick run takes turns. bf16 works too, since its arithmetic is all in PTX."""
    cases = [(name, dtype) for name in names for dtype in (FP16, BF16)]
    cases = [case if i % 4 in (0, 3) else exhaustive(*case) for i, case in enumerate(cases)]
    return pytest.mark.parametrize(("name", "dtype"), cases, ids=str)


half_dtypes = pytest.mark.parametrize(
    "dtype", [FP16, pytest.param(BF16, marks=pytest.mark.gpu)], ids=str
)


def has_kernel(rows, dtype):
    return has_fast_dot() or dtype == FP16 or rows <= 8


def packed_linear(name, outputs, inputs, dtype, **extras):
    weight = packed_weight(name, outputs, inputs, dtype, DEVICE)
    assert weight.is_readable
    return random_linear(outputs, inputs, dtype, **extras)._replace(weight=weight)


@pytest.fixture
def launches(monkeypatch):
    """List the launches that serve a layer's linears together."""
    spy = mock.Mock(wraps=layer_ops.packed_gemm)
    monkeypatch.setattr(layer_ops, "packed_gemm", spy)
    return spy.call_args_list


@pytest.fixture
def compare(launches):
    """Run `operation(ops, x, *operands)` on both backends, and count the kernel's launches."""

    def compare(operation, x, *operands):
        actual, reference = (
            operation(backend.decode_ops, x.clone(), *operands) for backend in (TRITON, TORCH)
        )
        assert_as_accurate(actual, reference, operation(TORCH.decode_ops, *in_fp32((x, *operands))))
        return len(launches)

    return compare


@in_both_dtypes(WEIGHT_ONLY)
def test_unpacking(name, dtype):
    weight = packed_weight(name, 32, 576 if DEVICE.type == "cuda" else 64, dtype, DEVICE)
    expected = weight.format.dequantize_reference(weight)
    # NF4's table and scale are each rounded, and then their product. Most do not differ at all.
    rtol = 1.5 * torch.finfo(dtype).eps if name.startswith("nf4") else 0
    if name == "nvfp4":  # Its reference is in fp32, and is rounded once.
        rtol = 0.51 * torch.finfo(dtype).eps
    atol = torch.finfo(dtype).smallest_normal * rtol
    actual = dequantize_packed(weight, dtype).to(expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    ("name", "rows", "tile"),
    [
        ("w4-zeros", 3, tiles.PackedTile(8, 2, 2, 2, 1)),
        exhaustive("gptq", 13, tiles.PackedTile(16, 8, 1, 2, 2)),
        exhaustive("gptq8", 5, tiles.PackedTile(8, 8, 1, 4, 1)),
        exhaustive("w8-zeros", 5, tiles.PackedTile(8, 8, 1, 4, 1)),
        exhaustive("awq", 40, tiles.PackedTile(32, 8, 1, 2, 1)),
    ],
    ids=str,
)
def test_tiles_that_only_large_weights_get(name, rows, tile):
    linear, x = packed_linear(name, 64, 672, FP16, bias=True), random(rows, 672, dtype=FP16)
    actual = packed_skinny_gemm(x, [linear], tile).sum(0).half()
    exact = TORCH.decode_ops.linear(*in_fp32((x, linear)))
    assert_as_accurate(actual, TORCH.decode_ops.linear(x, linear), exact)


@half_dtypes
@pytest.mark.parametrize(
    ("name", "rows", "zero_centered"),
    [("w4", 1, False), exhaustive("gptq", 1, True), exhaustive("fp8-tensor", 9, False)],
)
def test_norm_and_three_projections(compare, name, rows, zero_centered, dtype):
    linears = tuple(
        packed_linear(name, outputs, 160, dtype, bias=bias, rank=rank)
        for outputs, bias, rank in [(64, True, 4), (32, False, 0), (32, True, 19)]
    )
    x, norm = random(rows, 160, dtype=dtype, scale=300), random_norm(160, dtype, zero_centered)

    def project(ops, x, *rest):
        return torch.cat(list(ops.norm_linears(Residual(x), *rest)), 1)

    assert compare(project, x, norm, linears) == has_kernel(rows, dtype)


@half_dtypes
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("int8-channel", 1),
        exhaustive("w4-zeros", 12),
        *(exhaustive(name, 1 + 17 * (i % 3)) for i, name in enumerate(WEIGHT_ONLY)),
    ],
)
def test_an_mlp(compare, name, rows, dtype):
    gate_up = tuple(packed_linear(name, 64, 128, dtype, rank=4) for _ in range(2))

    def mlp(ops, x, gate_up, down):
        residual = Residual(x)
        ops.add_linear(residual, ops.norm_glu(residual, None, gate_up, "silu"), down)
        return residual.materialize()

    x, down = random(rows, 128, dtype=dtype), packed_linear(name, 128, 64, dtype, bias=True)
    assert compare(mlp, x, gate_up, down) == 2 * has_kernel(rows, dtype)


@half_dtypes
@pytest.mark.parametrize("name", WITH_ACTIVATIONS)
def test_activations_get_the_references_codes(name, dtype):
    weight, x = packed_weight(name, 16, 480, dtype, DEVICE), random(5, 480, dtype=dtype)
    x[1], x[2, 7] = 0, 500
    codes, scales = quantize_activations_reference(x, weight)
    own_codes, own_scales = quantize_activations(x, weight)
    assert torch.equal(own_codes.view(codes.dtype).float(), codes.flatten(1).float())
    assert torch.equal(own_scales, scales.float().expand(*codes.shape[:2], 1)[..., 0])
    rounded = (codes.to(scales.dtype) * scales).flatten(1).to(dtype)
    assert torch.equal(round_activations(x, weight), rounded)


@half_dtypes
@pytest.mark.pairwise
@pytest.mark.parametrize(("rows", "skinny"), [(1, True), (20, True), (9, False)])
@pytest.mark.parametrize("name", WITH_ACTIVATIONS)
def test_products_with_quantised_activations(name, rows, skinny, dtype, launches):
    linears = tuple(packed_linear(name, 32, 160, dtype, bias=True) for _ in range(2))
    x, ops = random(rows, 160, dtype=dtype), TRITON.decode_ops if skinny else TRITON.prefill_ops
    codes, scales = quantize_activations_reference(x, linears[0].weight)
    inputs = (codes.float() * scales).flatten(1)
    gate, up = (
        inputs @ each.weight.format.dequantize_reference(each.weight).float().T + each.bias
        for each in linears
    )
    actual, reference = (
        own.norm_glu(Residual(x), None, linears, "silu") for own in (ops, TORCH.decode_ops)
    )
    assert_as_accurate(actual, reference, torch.nn.functional.silu(gate) * up)
    is_unpacked = not (has_fast_dot() or (skinny and has_kernel(rows, dtype)))
    assert len(launches) == (0 if is_unpacked else 2 if name == "fp8-static" else 1)


@half_dtypes
def test_activations_get_the_references_fp4_values(dtype):
    weight = packed_weight("nvfp4-inputs", 16, 480, dtype, DEVICE)
    x = random(40, 480, dtype=dtype)
    x[1] = 0
    x[2, 7] = 500  # Its group's scale saturates.
    assert torch.equal(round_activations(x, weight), round_activations_reference(x, weight))


@half_dtypes
@pytest.mark.parametrize(("rows", "skinny"), [(1, True), exhaustive(20, True), (9, False)])
def test_products_with_fp4_activations(rows, skinny, dtype):
    linear = packed_linear("nvfp4-inputs", 32, 160, dtype, bias=True)
    x = random(rows, 160, dtype=dtype)
    ops = TRITON.decode_ops if skinny else TRITON.prefill_ops
    matrix = linear.weight.format.dequantize_reference(linear.weight)
    exact = round_activations_reference(x, linear.weight).float() @ matrix.T + linear.bias
    assert_as_accurate(ops.linear(x, linear), TORCH.decode_ops.linear(x, linear), exact)


@half_dtypes
@pytest.mark.parametrize(
    ("tokens", "skinny"), [(1, True), exhaustive(9, True), (9, False), exhaustive(520, False)]
)
def test_experts_round_the_inputs_of_both_products(tokens, skinny, dtype, monkeypatch):
    monkeypatch.setattr("hfaccel.kernels.moe.experts.MIN_PRODUCTS_TO_UNPACK", 0)
    experts = packed_experts("fp8-fine", 3, 2, 64, 32, dtype, DEVICE)
    routing = route_reference(random(tokens, 3, dtype=torch.float32), experts.rule)
    x = random(tokens, 64, dtype=dtype)
    plain = tuple([replace(x, activations=None) for x in role] for role in experts.matrices)
    unrounded = apply_experts_reference(x.float(), experts._replace(matrices=plain), routing)[0]
    expected = apply_experts_reference(x.float(), experts, routing)[0]
    actual = apply_experts(x, experts, routing, skinny).sum(0)
    # Half precision moves a few of the second product's inputs to the next code.
    assert (actual - expected).norm() < 0.7 * (unrounded - expected).norm()


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "skinny"),
    [
        ("mxfp4", BF16, 1, True),
        ("mxfp4-hopper", BF16, 1, True),
        exhaustive("mxfp4-hopper", FP16, 9, True),
        exhaustive("mxfp4-hopper", BF16, 40, False),
        exhaustive("mxfp4-padded", BF16, 2, True),
        exhaustive("w4", BF16, 3, True),
        exhaustive("awq", FP16, 3, True),
        ("deepspeed6", BF16, 2, True),
        exhaustive("mxfp4", FP16, 9, True),
        exhaustive("mxfp4", BF16, 40, False),
        exhaustive("deepspeed8", BF16, 9, True),
        exhaustive("gptq", FP16, 3, True),
        exhaustive("nf4-nested", BF16, 3, True),
        exhaustive("fp8", BF16, 1, True),
        exhaustive("int8", FP16, 9, True),
        exhaustive("fp8", FP16, 40, False),
    ],
    ids=str,
)
def test_experts(name, dtype, tokens, skinny, monkeypatch):
    if name in ("fp8", "int8") and not has_fast_dot():
        pytest.skip("on Turing these are not read as packed")
    monkeypatch.delattr("hfaccel.kernels.moe.experts.grouped_gemm")  # That is for plain weights.
    hidden, inner = (192, 64) if name == "mxfp4-hopper" else (64, 32)
    experts = packed_experts(name, 3, 2, hidden, inner, dtype, DEVICE)
    routing = route_reference(random(tokens, 3, dtype=torch.float32), experts.rule)
    x = random(tokens, hidden, dtype=dtype)
    actual = apply_experts(x, experts, routing, skinny).sum(0)
    reference, exact = (apply_experts_reference(own, experts, routing)[0] for own in (x, x.float()))
    assert_as_accurate(actual, reference, exact)
