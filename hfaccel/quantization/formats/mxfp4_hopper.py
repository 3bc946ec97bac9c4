"""MXFP4 with its codes swizzled, as the Hub's kernels for gpt-oss hold them on Hopper.

A tile is 16 rows by 64 inputs. Row 8 a + 2 b + c and input 16 d + 8 e + 2 f + g lie in the tile's
line b, at word 16 c + 4 f + d, in half g, as code 2 e + a of that half's four. A line of 128 bytes
is followed by the same line of the next 64 inputs. The exponents are as in `mxfp4`.

The tensors are [lines, tiles, c, 16] words and [outputs, groups] exponents. Gate's and up's rows
alternate, so each is an "interleaved" view with one c. Rows that share words go to one thread.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hfaccel.kernels.gemm.packed.codes import scaled
from hfaccel.kernels.gemm.packed.ptx import load_vector, mask_and_set
from hfaccel.kernels.gemm.packed.weight import PackedFormat, PackedStack, PackedWeight, Packing
from hfaccel.kernels.runtime import jit, tl
from hfaccel.quantization.formats import mxfp4

# Where each of a half's four codes has its bits, from the lowest to the sign.
_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))


def stack_of(codes: Tensor, exponents: Tensor, first_row: int | None = None) -> PackedStack:
    """Do as `mxfp4.stack_of` does, with [experts, outputs / 4, 2 * inputs] swizzled bytes."""
    words = codes.view(torch.int32).unflatten(2, (-1, 2, 16))
    if first_row is not None:
        words = words[:, :, :, first_row : first_row + 1]
        exponents = exponents[:, first_row::2]
    packing = Packing(4, mxfp4.GROUP_SIZE, kind="" if first_row is None else "interleaved")
    shape = (exponents.shape[1], exponents.shape[2] * mxfp4.GROUP_SIZE)
    return PackedStack(PackedWeight(FORMAT, packing, shape, (words, exponents)))


def plain_codes(words: Tensor) -> Tensor:
    """Return one matrix's codes as a checkpoint has them, [outputs, inputs / 2]."""
    num_lines, num_tiles, count, _ = words.shape
    # The lower half's code ends up in bits 0 to 3, and the upper half's in bits 16 to 19.
    spread: list[Any] = [
        sum((words >> at & 0x10001) << bit for bit, at in enumerate(own)) for own in _BITS
    ]
    codes = torch.stack([(x | x >> 12).to(torch.uint8) for x in spread], -1)
    codes = codes.view(num_lines // 4, 4, num_tiles, count, 4, 4, 2, 2)  # b, tile, c, f, d, e, a
    return codes.permute(0, 7, 1, 3, 2, 5, 6, 4).reshape(2 * num_lines * count, -1)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    words, exponents = weight.tensors
    return mxfp4.decode(plain_codes(words), exponents)


@jit()
def _output_at(n: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    half: tl.constexpr = 4 if PACKING.kind == "interleaved" else 8  # Of a tile's outputs.
    return (n & -2 * half) + (n & 1) * half + (n >> 1 & half - 1)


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
    step: tl.constexpr = 2 if PACKING.kind == "interleaved" else 1
    loaded = ()
    for first in tl.static_range(0, ROWS, 2):
        row = step * _output_at(n + first, PACKING)
        line = (row >> 4) * 4 + (row >> 1 & 3)
        start = tensors[0] + line * (K // 2) + (k >> 6) * 32 + (row & 1) * 16 + (k >> 4 & 2)
        words = ()
        for f in tl.static_range(4):
            words += (load_vector(start + 4 * f, 2),)
        exponents = tensors[1] + row * (K // 32) + (k >> 5)
        loaded += ((words, tl.load(exponents)), (words, tl.load(exponents + 8 * (K // 32))))
    return loaded


@jit()
def _tiny_pair(word: tl.tensor, CODE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Make a pair of each half's code, 2^126 times too small in bf16 and 2^14 times in fp16."""
    if CODE < 3:
        pair = word << 3 * CODE & -0x7E3F7E40
    else:
        pair = mask_and_set(word << 1, -0x7FFF8000, word >> 3 & 0x01800180)
        pair = mask_and_set(word >> 7, 0x00400040, pair)
    if tl.float16 == DTYPE:
        pair = mask_and_set(pair << 3, 0x0E000E00, pair & -0x7FFF8000)
    return pair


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
    pairs = ()
    for f in tl.static_range(4):
        pairs += (_tiny_pair(loaded[ROW][0][f][PART // 2], PART % 2 * 2 + ROW % 2, DTYPE),)
    values = scaled(pairs, 0x74007400 if tl.float16 == DTYPE else 0x7E807E80, DTYPE)
    return scaled(values, mxfp4.scale_pair(loaded[ROW][1], DTYPE), DTYPE)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack, output_at=_output_at)
