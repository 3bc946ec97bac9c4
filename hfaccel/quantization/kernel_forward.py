"""A packed linear's `forward` on hfaccel's kernels. A trace sees the product as one operation."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.linear import packed_linear
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.kernels.gemm.packed.weight import PackedWeight

_LAYOUTS: list[PackedWeight] = []  # Without tensors. The operation names one by its place.


def kernel_forward(module: Any, weight: PackedWeight, input: Tensor) -> Tensor:
    """Compute `module(input)`, without gradients, given what `read_packed` found in the module."""
    if input.shape[-1] != weight.shape[1] or input.device != weight.device:
        raise RuntimeError(
            f"an input of {list(input.shape)} on {input.device} does not fit {module}"
        )
    layout = replace(weight, tensors=(), input_scale=None)
    if layout not in _LAYOUTS:
        _LAYOUTS.append(layout)
    dtype = product_dtype(input)
    output = torch.ops.hfaccel.packed_linear(
        input.reshape(-1, weight.shape[1]).to(weight.dtype or dtype),
        list(weight.tensors),
        weight.input_scale,
        module.bias,
        _LAYOUTS.index(layout),
        input.shape[1:-1] == (1,),
    )
    # Under autocast, only a plain linear returns another type than it was given.
    output_dtype = dtype if type(module) is nn.Linear else input.dtype
    return output.view(*input.shape[:-1], weight.shape[0]).to(output_dtype)


def product_dtype(input: Tensor) -> torch.dtype:
    kind = input.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype


def _multiply(
    x: Tensor,
    tensors: list[Tensor],
    input_scale: Tensor | None,
    bias: Tensor | None,
    layout: int,
    is_decode: bool,
) -> Tensor:
    weight = replace(_LAYOUTS[layout], tensors=tuple(tensors), input_scale=input_scale)
    if not runtime.triton_runs_on(x.device):
        return packed_reference(x, weight, bias)
    with runtime.launching_on(x.device):
        return packed_linear(x, weight, bias, is_decode)


_LIBRARY = torch.library.Library("hfaccel", "FRAGMENT")
_LIBRARY.define(
    "packed_linear(Tensor x, Tensor[] tensors, Tensor? input_scale, Tensor? bias, int layout,"
    " bool is_decode) -> Tensor"
)
_LIBRARY.impl("packed_linear", _multiply, "CompositeExplicitAutograd")
