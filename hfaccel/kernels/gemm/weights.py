"""The forms that a weight, [out_features, in_features], can take besides a plain tensor.

A stack of experts' weights has one more dimension in front, and is indexed like a tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.eight_bit import dequantize_8bit, dequantize_8bit_reference
from hfaccel.kernels.gemm.deepspeed_fp import decode_reference, group_size
from hfaccel.kernels.gemm.packed import deepspeed
from hfaccel.kernels.gemm.packed.dequantize import dequantize_packed
from hfaccel.kernels.gemm.packed.scaled_bytes import scaled_bytes
from hfaccel.kernels.gemm.packed.weight import PackedWeight, Packing
from hfaccel.kernels.runtime import ceil_div, jit, tl


@dataclass(frozen=True)
class ChannelScaledWeight:
    """An FP8 or int8 weight with one scale per output channel."""

    codes: Tensor  # See `eight_bit`.
    scales: Tensor  # [out_features, 1] fp32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, index: Any) -> ChannelScaledWeight:
        return ChannelScaledWeight(self.codes[index], self.scales[index])


@dataclass(frozen=True)
class DeepSpeedFPWeight:
    """An expert's weight in DeepSpeed's FP8 or FP6 layout; see `deepspeed_fp`."""

    groups: Tensor  # [groups, bytes] uint8
    bits: int
    in_features: int

    @property
    def group_size(self) -> int:
        return group_size(self.groups, self.bits)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, count, _ = self.groups.shape
        return (*stack, count * self.group_size // self.in_features, self.in_features)

    @property
    def is_readable(self) -> bool:
        """Whether the kernels, which decode four weights from each aligned word, can read it."""
        aligned = self.groups.is_contiguous() and self.groups.data_ptr() % 4 == 0
        return aligned and self.group_size % 4 == self.in_features % 4 == 0

    def __getitem__(self, index: Any) -> DeepSpeedFPWeight:
        return DeepSpeedFPWeight(self.groups[index], self.bits, self.in_features)


@dataclass(frozen=True)
class OpaqueModule:
    """A module for whose weights hfaccel has no kernel, so that its own `forward` is called.

    `function` takes packed tokens, [tokens, in_features].
    """

    function: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


Weight = Tensor | ChannelScaledWeight | DeepSpeedFPWeight | PackedWeight | OpaqueModule


class WeightStorage(NamedTuple):
    """A weight's tensors and format, as a kernel takes them."""

    values: Tensor
    scales: Tensor | None = None
    bits: int = 0  # These two are 0 unless the format is DeepSpeed's.
    group_size: int = 0

    @property
    def kind(self) -> tuple[Any, ...]:
        """The format. Weights of one kind can share a launch."""
        return self.values.dtype, self.bits, self.group_size


def storage_of(weight: Weight) -> WeightStorage:
    if isinstance(weight, Tensor):
        return WeightStorage(weight)
    if isinstance(weight, ChannelScaledWeight):
        return WeightStorage(weight.codes, weight.scales)
    assert isinstance(weight, DeepSpeedFPWeight)
    return WeightStorage(weight.groups, None, weight.bits, weight.group_size)


def as_packed(weight: Weight, dtype: torch.dtype) -> PackedWeight | None:
    """Return a weight as the packed kernels take it, if they multiply it in `dtype`."""
    if isinstance(weight, ChannelScaledWeight):
        has_tensor_cores = runtime.gpu_properties(weight.codes.device).sums_in_order(dtype)
        packed = scaled_bytes(weight.codes, weight.scales, (1, 0))
        return packed if has_tensor_cores and packed and packed.is_readable else None
    if isinstance(weight, DeepSpeedFPWeight) and dtype == torch.bfloat16:
        packing = Packing(weight.bits, weight.group_size)
        out_features, in_features = weight.shape
        packed = PackedWeight(
            deepspeed.FORMAT, packing, (out_features, in_features), (weight.groups,)
        )
        return packed if packed.fits_tiles else None
    return weight if isinstance(weight, PackedWeight) else None


def rounds_input(weight: Weight) -> TypeGuard[PackedWeight]:
    return isinstance(weight, PackedWeight) and weight.activations is not None


def dequantize_reference(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, ChannelScaledWeight):
        weight = dequantize_8bit_reference(weight.codes).mul_(weight.scales)
    elif isinstance(weight, DeepSpeedFPWeight):
        weight = decode_reference(weight.groups, weight.bits).view(weight.shape)
    elif isinstance(weight, PackedWeight):
        weight = weight.format.dequantize_reference(weight)
    assert isinstance(weight, Tensor)
    return weight if weight.dtype == dtype else weight.to(dtype)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Return the weight as a plain tensor, for torch's GEMM."""
    if isinstance(weight, PackedWeight):
        return dequantize_packed(weight, dtype)
    if not isinstance(weight, ChannelScaledWeight):
        return dequantize_reference(weight, dtype)
    out_features, in_features = weight.shape
    result = torch.empty_like(weight.codes, dtype=dtype)
    grid = (ceil_div(out_features, 8), ceil_div(in_features, 512))
    _dequantize[grid](
        weight.codes, weight.scales, result, N=out_features, K=in_features, enable_fp_fusion=True
    )
    return result


@jit()
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    n_offsets = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)[:, None]
    k_offsets = tl.program_id(1) * 512 + tl.arange(0, 512)[None, :]
    offsets, mask = n_offsets * K + k_offsets, (n_offsets < N) & (k_offsets < K)
    scale = tl.load(scales + n_offsets, n_offsets < N)
    tl.store(
        result + offsets, dequantize_8bit(tl.load(codes + offsets, mask), tl.float32) * scale, mask
    )
