"""Turns words of codes into pairs, for the formats. Each function gives eight weights, in order.

A card has about five instructions to spend on a 4-bit weight before they take longer than its
memory does, and its integer conversion is slower still. So codes are set into a float's bits.
"""

from __future__ import annotations

from hfaccel.kernels.gemm.packed.ptx import (
    load_vector,
    mask_and_set,
    multiply,
    permute,
    subtract,
)
from hfaccel.kernels.runtime import jit, tl


@jit()
def load_run(
    codes: tl.tensor, n: tl.tensor, k: tl.tensor, K: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    """Load a run's BITS words from a matrix that has a row for each output."""
    start = codes.to(tl.pointer_type(tl.int8)) + n * (K * BITS // 8) + (k >> (2 - BITS // 4))
    return load_vector(start, BITS, ONCE=True)


@jit()
def group_of(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Number the group that an input or an output is in. A SIZE of 0 means one group."""
    return index * 0 if SIZE == 0 else (index.to(tl.uint32) // SIZE).to(tl.int32)


@jit()
def biased_nibbles(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Make a pair of each half's lowest nibble, plus 1024 in fp16 and 128 in bf16."""
    return mask_and_set(word, 0x000F000F, 0x64006400 if tl.float16 == DTYPE else 0x43004300)


@jit()
def zero_point(word: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Make a pair of the unsigned code in the lowest bits, to subtract from `integers`."""
    return zero_points(permute(word, word, 0x0000), BITS, DTYPE)


@jit()
def zero_points(word: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Do as `zero_point` does, with a code from each half."""
    return biased_nibbles(word, DTYPE) if BITS == 4 else _signed_bytes(word ^ 0x00800080, DTYPE)


@jit()
def integers(
    words: tl.tuple, PART: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Convert a run's unsigned codes exactly, but for the constant that `zero_point` has too."""
    pairs = ()
    for index in tl.static_range(4):
        if BITS == 4:
            word = words[PART]
            pairs += (biased_nibbles(permute(word, word >> 4, 0x0400 + 0x0101 * index), DTYPE),)
        else:
            word = words[2 * PART + index // 2] ^ -0x7F7F7F80  # Less 128.
            pairs += (_signed_bytes(permute(word, word, 0x0100 + 0x0202 * (index % 2)), DTYPE),)
    return pairs


@jit()
def signed_bytes(words: tl.tuple, PART: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    pairs = ()
    for index in tl.static_range(4):
        word = words[2 * PART + index // 2]
        pairs += (_signed_bytes(permute(word, word, 0x0100 + 0x0202 * (index % 2)), DTYPE),)
    return pairs


@jit()
def _signed_bytes(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert each half's low byte. bf16 has room for seven bits, so the sign is subtracted."""
    bias: tl.constexpr = 0x64006400 if tl.float16 == DTYPE else 0x43004300
    return subtract(
        mask_and_set(word, 0x007F007F, bias), mask_and_set(word, 0x00800080, bias), DTYPE
    )


@jit()
def fp8_bits(
    words: tl.tuple, PART: tl.constexpr, EXPONENT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Move e4m3's fields into DTYPE's, beneath the bits of EXPONENT.

    Without those, the values come out 2^8 times too small in fp16, and 2^120 times in bf16.
    """
    shift: tl.constexpr = 7 if tl.float16 == DTYPE else 4
    keep: tl.constexpr = (0x007F007F << shift) - 0x7FFF8000
    pairs = ()
    for index in tl.static_range(4):
        word = words[2 * PART + index // 2]
        extended = permute(word, word, 0x9180 + 0x2222 * (index % 2))
        pairs += (mask_and_set(extended << shift, keep, EXPONENT),)
    return pairs


@jit()
def fp4_values(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Convert a word's e2m1 codes exactly."""
    is_fp16: tl.constexpr = tl.float16 == DTYPE
    low = word & 0x0F0F0F0F
    high = word >> 4 & 0x0F0F0F0F
    pairs = ()
    for index in tl.static_range(4):
        codes = permute(low, high, 0x8480 + 0x0101 * index)  # A byte's sign gives the zeros.
        # The sign goes to the top, and the other bits astride DTYPE's exponent and mantissa.
        if is_fp16:
            pairs += (mask_and_set(codes << 9, 0x0E000E00, codes << 12 & -0x7FFF8000),)
        else:  # The copies at bits 6 and 12 do not overlap, so one product makes both.
            pairs += (codes * 0x1040 & -0x7E3F7E40,)
    return scaled(pairs, 0x74007400 if is_fp16 else 0x7E807E80, DTYPE)  # 2^14 or 2^126


@jit()
def scaled(pairs: tl.tuple, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    products = ()
    for index in tl.static_range(len(pairs)):
        products += (multiply(pairs[index], scale, DTYPE),)
    return products


@jit()
def shifted(pairs: tl.tuple, zero: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    differences = ()
    for index in tl.static_range(len(pairs)):
        differences += (subtract(pairs[index], zero, DTYPE),)
    return differences
