"""DeepSpeed's FP8 and FP6 as a packed format, for bf16 products. See `deepspeed_fp`."""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels.gemm.deepspeed_fp import decode_reference
from hfaccel.kernels.gemm.packed.codes import fp8_bits, group_of
from hfaccel.kernels.gemm.packed.ptx import (
    load_vector,
    mask_and_set,
    multiply,
    multiply_add,
    pair_of,
    permute,
)
from hfaccel.kernels.gemm.packed.weight import PackedFormat, PackedWeight
from hfaccel.kernels.runtime import jit, tl


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    return decode_reference(weight.tensors[0], weight.packing.bits).view(weight.shape)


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
    """Load each run's words and then its scale, one by one: a group is aligned only to a word."""
    BITS: tl.constexpr = PACKING.bits
    code_words: tl.constexpr = PACKING.group_size * BITS // 32
    loaded = ()
    for row in tl.static_range(ROWS):
        index = (n + row) * K + k
        group = group_of(index, PACKING.group_size)
        start, words = tensors[0].to(tl.pointer_type(tl.int32)) + group, ()
        for word in tl.static_range(BITS):
            words += load_vector(start + (index >> 5) * BITS + word, 1)
        loaded += (words + load_vector(start + (group + 1) * code_words, 1),)
    return loaded


@jit()
def _fp6_bits(words: tl.tuple, PART: tl.constexpr) -> tl.tuple:
    """Move the codes' fields into bf16's, 16 times too small. Every three bytes hold four codes."""
    pairs = ()
    for byte in tl.static_range(6 * PART, 6 * PART + 6, 3):
        for second in tl.static_range(2):
            # Each half gets the two bytes that hold its code.
            spread = permute(
                words[byte // 4], words[byte // 4 + 1], 0x1010 + 0x1111 * (byte % 4 + second)
            )
            aligned = permute(spread << (10 - 4 * second), spread << (4 - 4 * second), 0x7610)
            pairs += (
                mask_and_set(
                    aligned >> 5, 0x03E003E0, mask_and_set(aligned, -0x7FFF8000, 0x3C003C00)
                ),
            )
    return pairs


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
    words = loaded[ROW]
    if PACKING.bits == 8:
        codes = fp8_bits(words, PART, 0x38003800, DTYPE)
    else:
        codes = _fp6_bits(words, PART)
    # The scale is split in two, so that a weight is rounded only once.
    scale = words[len(words) - 1].to(tl.float32, bitcast=True) * (256 if PACKING.bits == 8 else 16)
    high, low = pair_of(scale, DTYPE), pair_of(scale - scale.to(DTYPE).to(tl.float32), DTYPE)
    pairs = ()
    for index in tl.static_range(4):
        pairs += (multiply_add(codes[index], high, multiply(codes[index], low, DTYPE), DTYPE),)
    return pairs


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack)
