"""The forms that a weight matrix, [outputs, inputs], can take besides a plain tensor.

A stack of experts' matrices has one more dimension in front, and is indexed like a tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.eight_bit import widen, widen_reference
from hfaccel.kernels.gemm.deepspeed_fp import decode_reference, group_size
from hfaccel.kernels.runtime import ceil_div, jit, tl


@dataclass(frozen=True)
class Scaled:
    """FP8 or int8, with a scale per output."""

    codes: Tensor  # See `eight_bits`.
    scales: Tensor  # [outputs, 1] fp32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, index: Any) -> Scaled:
        return Scaled(self.codes[index], self.scales[index])


@dataclass(frozen=True)
class Grouped:
    """DeepSpeed's layout; see `grouped`. Only experts are stored so."""

    groups: Tensor  # [groups, bytes] uint8
    bits: int
    inputs: int

    @property
    def size(self) -> int:
        return group_size(self.groups, self.bits)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, count, _ = self.groups.shape
        return (*stack, count * self.size // self.inputs, self.inputs)

    @property
    def is_readable(self) -> bool:
        """The kernels decode four weights at a time, from aligned words."""
        aligned = self.groups.is_contiguous() and self.groups.data_ptr() % 4 == 0
        return aligned and self.size % 4 == self.inputs % 4 == 0

    def __getitem__(self, index: Any) -> Grouped:
        return Grouped(self.groups[index], self.bits, self.inputs)


@dataclass(frozen=True)
class Called:
    """A module whose weights no kernel reads, as a function of [tokens, inputs]."""

    function: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


Matrix = Tensor | Scaled | Grouped | Called


class Storage(NamedTuple):
    """What a kernel is told about a matrix."""

    values: Tensor
    scales: Tensor | None = None
    bits: int = 0  # These two are 0 unless it is grouped.
    group: int = 0

    @property
    def kind(self) -> tuple[Any, ...]:
        """Matrices of one kind can share a launch."""
        return self.values.dtype, self.bits, self.group


def storage_of(matrix: Matrix) -> Storage:
    if isinstance(matrix, Tensor):
        return Storage(matrix)
    if isinstance(matrix, Scaled):
        return Storage(matrix.codes, matrix.scales)
    assert isinstance(matrix, Grouped)
    return Storage(matrix.groups, None, matrix.bits, matrix.size)


def dense_reference(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Scaled):
        matrix = widen_reference(matrix.codes).mul_(matrix.scales)
    elif isinstance(matrix, Grouped):
        matrix = decode_reference(matrix.groups, matrix.bits).view(matrix.shape)
    assert isinstance(matrix, Tensor)
    return matrix if matrix.dtype == dtype else matrix.to(dtype)


def dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The matrix as a tensor, for torch's product."""
    if not isinstance(matrix, Scaled):
        return dense_reference(matrix, dtype)
    (outputs, inputs), result = matrix.shape, torch.empty_like(matrix.codes, dtype=dtype)
    grid = (ceil_div(outputs, 8), ceil_div(inputs, 512))
    _dequantise[grid](matrix.codes, matrix.scales, result, OUTPUTS=outputs, INPUTS=inputs)
    return result


@jit()
def _dequantise(
    codes: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    output = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)[:, None]
    channel = tl.program_id(1) * 512 + tl.arange(0, 512)[None, :]
    at, mask = output * INPUTS + channel, (output < OUTPUTS) & (channel < INPUTS)
    scale = tl.load(scales + output, output < OUTPUTS)
    tl.store(result + at, widen(tl.load(codes + at, mask), tl.float32) * scale, mask)
