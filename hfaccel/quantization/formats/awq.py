"""AWQ's "gemm" layout, in those of GPTQModel's layers that keep it.

The tensors are [inputs, words] codes, [groups, outputs] scales and [groups, words] zero points. A
word's nibbles belong to outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hfaccel.kernels.gemm.packed.codes import biased_nibbles, group_of, scaled, shifted, zero_point
from hfaccel.kernels.gemm.packed.ptx import load_vector, permute
from hfaccel.kernels.gemm.packed.weight import (
    PackedFormat,
    PackedWeight,
    Packing,
    spread_reference,
    unpack_reference,
)
from hfaccel.kernels.runtime import jit, tl
from hfaccel.quantization.formats.gptq import load_group, plain_tensors, scale_of, stored_with
from hfaccel.quantization.formats.stored import Stored

CLASSES = ("AwqTorchLinear", "AwqGEMMTritonLinear", "AwqGEMMLinear", "TorchAtenAwqLinear")


def stored(module: Any) -> list[Stored]:
    return stored_with(module, (module.in_features, module.out_features * module.bits // 32))


def read(module: Any) -> PackedWeight | None:
    tensors = plain_tensors(module)
    if tensors is None or module.bits != 4:
        return None
    shape = (module.out_features, module.in_features)
    return PackedWeight(FORMAT, Packing(4, module.group_size, kind="awq"), shape, tensors)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    codes, scales, zeros = weight.tensors
    codes, zeros = (
        unpack_reference(x, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T for x in (codes, zeros)
    )
    values = codes.to(scales.dtype) - spread_reference(zeros, weight)
    return values * spread_reference(scales.T, weight)


@jit()
def _load(
    tensors: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    start, words = tensors[0] + k * (N >> 3) + (n >> 3), ()
    for index in tl.static_range(32):
        words += load_vector(start + index * (N >> 3), 1)
    return words, load_group(tensors, n, group_of(k, PACKING.group_size), N, ROWS, 4)


@jit()
def _unpack(
    loaded: tl.tuple,
    tensors: tl.tuple,
    n: tl.tensor,
    N: tl.tensor,
    ROW: tl.constexpr,
    PART: tl.constexpr,
    PACKING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    # Outputs 0 to 3 are in bytes 0 and 2, and the others in bytes 1 and 3.
    byte = ((n >> 2) + ROW // 4) & 1
    shift: tl.constexpr = ROW % 2 * 8 + ROW % 4 // 2 * 4
    pairs = ()
    for index in tl.static_range(8 * PART, 8 * PART + 8, 2):
        both = permute(loaded[0][index], loaded[0][index + 1], 0x6420 + 0x1111 * byte)
        pairs += (biased_nibbles(both >> shift, DTYPE),)
    zeros = permute(loaded[1][1][0], loaded[1][1][0], 0x6420 + 0x1111 * byte)
    pairs = shifted(pairs, zero_point(zeros >> shift, 4, DTYPE), DTYPE)
    return scaled(pairs, scale_of(loaded[1][0], tensors, ROW, DTYPE), DTYPE)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack, min_rows=4)
