"""A packed weight, and what its format has to supply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime

RUN = 32  # The inputs that a thread loads at once. They share their scale.
HALF_DTYPES = (torch.bfloat16, torch.float16)
FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # An e2m1 code's highest bit is its sign.


class PackedFormat(NamedTuple):
    """How to read one layout. A thread reads a run of inputs from k on, for ROWS outputs from n on.

    `load(tensors, n, k, N, K, ROWS, PACKING)` returns a tuple of all that the thread needs from
    memory. `unpack(loaded, tensors, n, N, ROW, PART, PACKING, DTYPE)` turns that into four pairs:
    the weights of output n + ROW for the eight inputs from k + 8 * PART on.
    """

    dequantize_reference: Callable[[PackedWeight], Tensor]
    load: Any
    unpack: Any
    # `(tensors, n, PACKING)`: for a weight with one group, the scales that `unpack` left out.
    load_output_scales: Any = None
    min_rows: int = 2  # The least ROWS.
    # `(n, PACKING)`: for experts whose outputs are read in another order, the one that n means.
    output_at: Any = None


class Packing(NamedTuple):
    """A format's settings, which kernels are compiled for."""

    bits: int
    group_size: int  # Inputs that share a scale; 0 for all.
    block_size: int = 1  # Outputs that share a scale; 0 for all.
    kind: str = ""  # The format's own name for a variant.
    row_stride: int = 0  # Codes from one output's to the next's, in a format whose rows lie apart.


class ActivationScheme(NamedTuple):
    """How a layer quantises its input: symmetrically, to its weight's own type.

    NVFP4's "fp4" has an FP8 scale for each group, which is divided by the `input_scale`.
    """

    kind: Literal["fp8", "int8", "fp4"]
    group_size: int  # Inputs of one token that share a scale; 0 for all.
    rounds: bool  # The scale and the quotient are rounded to the input's type, not kept in fp32.


class InputRounding(NamedTuple):
    """`PackedWeight`'s fields for the input, of a layer whose weight is not packed."""

    activations: ActivationScheme | None
    input_scale: Tensor | None


@dataclass(frozen=True)
class PackedWeight:
    format: PackedFormat
    packing: Packing
    shape: tuple[int, int]  # Unpacked, as [out_features, in_features].
    tensors: tuple[Tensor, ...]  # The codes, their scales, and whatever else the format has.
    activations: ActivationScheme | None = None
    input_scale: Tensor | None = None  # [1] A calibrated scale; otherwise tokens give their own.
    dtype: torch.dtype | None = None  # What the input is cast to for the product, if anything.

    @property
    def fits_tiles(self) -> bool:
        """Whether the kernels, which load without masks, can cover its shape."""
        out_features, in_features = self.shape
        return (
            out_features % (8 * self.format.min_rows) == 0
            and in_features % RUN == self.packing.group_size % RUN == 0
            and 0 < out_features * in_features < 2**31
        )

    @property
    def is_readable(self) -> bool:
        """Whether the kernels can read it in place."""
        in_place = all(x.is_contiguous() and x.device == self.device for x in self.all_tensors)
        # On a CPU, a tensor may still lie anywhere in its checkpoint's file.
        aligned = not any(x.data_ptr() % 16 for x in self.tensors)
        return in_place and self.fits_tiles and (aligned or not runtime.triton_runs_on(self.device))

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def all_tensors(self) -> tuple[Tensor, ...]:
        return self.tensors if self.input_scale is None else (*self.tensors, self.input_scale)

    @property
    def kind(self) -> tuple[Any, ...]:
        """All that a kernel is compiled for, but the shape."""
        dtypes = tuple(x.dtype for x in self.all_tensors)
        return self.format, self.packing, self.activations, self.dtype, dtypes


@dataclass(frozen=True)
class PackedStack:
    """Experts' packed weights, whose tensors have one more dimension in front."""

    stacked: PackedWeight

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.stacked.shape

    def __len__(self) -> int:
        return len(self.stacked.tensors[0])

    def __getitem__(self, expert: int) -> PackedWeight:
        return replace(self.stacked, tensors=tuple(x[expert] for x in self.stacked.tensors))


def unpack_reference(words: Tensor, bits: int) -> Tensor:
    """Split the last dimension's bytes into their codes, lowest bits first."""
    codes = words.contiguous().view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def unpack_fp4_reference(words: Tensor) -> Tensor:
    # Filled on the device, since a graph cannot hold a copy from the host.
    sizes = torch.stack([words.new_full((), size, dtype=torch.float32) for size in FP4_SIZES])
    return torch.cat([sizes, -sizes])[unpack_reference(words, 4).int()]


def spread_reference(values: Tensor, weight: PackedWeight) -> Tensor:
    """Repeat [blocks, groups] scales or zero points, so that they broadcast over the weight."""
    for dim, size in enumerate((weight.packing.block_size, weight.packing.group_size)):
        if size > 1:
            values = values.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
    return values
