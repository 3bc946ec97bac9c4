"""Shared by the kernels' tests."""

import pytest
import torch

from hfaccel.kernels.eight_bit import quantize_fp8_reference
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from tests.helpers.pairs import DEVICE

pytest.importorskip("triton")

# The interpreter's bf16 arithmetic is wrong, so that type is checked on a GPU alone.
each_dtype = pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
    ids=["fp32", "fp16", "bf16"],
)


def random(*shape, dtype, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def scaled(weight, form):
    scales = weight.float().abs().amax(-1, keepdim=True) / (448 if form == "fp8" else 127)
    codes = weight / scales
    return ChannelScaledWeight(
        quantize_fp8_reference(codes) if form == "fp8" else codes.round().char(), scales
    )


def in_fp32(value):
    """The same operands in fp32."""
    if isinstance(value, torch.Tensor):
        return value.to(torch.float32, copy=True) if value.is_floating_point() else value
    if isinstance(value, torch.dtype):
        return torch.float32
    if isinstance(value, tuple):
        items = [in_fp32(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def assert_as_accurate(actual, reference, exact):
    """In fp32, match the reference. In half precision, be as close to fp32 as it is."""
    assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
    if actual.dtype == torch.float32:
        torch.testing.assert_close(actual, exact, atol=2e-5, rtol=2e-5)
        return
    error, reference_error = ((x.float() - exact).norm() for x in (actual, reference))
    # A CPU's attention keeps its weights in fp32; tensor cores take them rounded.
    assert error <= 1.5 * reference_error
