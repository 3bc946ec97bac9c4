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
    """Load the words around each run, how many of them come before it, and its scale.

    A group is aligned only to a word, and loading word by word takes longer than the memory does.
    Each 16 bytes that are loaded include some of the group's, so they are inside its allocation.
    """
    BITS: tl.constexpr = PACKING.bits
    code_words: tl.constexpr = PACKING.group_size * BITS // 32
    loaded = ()
    for row in tl.static_range(ROWS):
        index = (n + row) * K + k
        group = group_of(index, PACKING.group_size)
        start = tensors[0].to(tl.pointer_type(tl.int32)) + group
        run = start + (index >> 5) * BITS
        offset = run.to(tl.int64).to(tl.int32) >> 2 & 3
        words = load_vector(run - offset, 8)
        words += load_vector(run - offset + 8, 4) if BITS == 8 else load_vector(run + 5, 1)
        loaded += ((words, offset, load_vector(start + (group + 1) * code_words, 1)[0]),)
    return loaded


@jit()
def _run_words(around: tl.tuple, offset: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Drop the words before a run. At six bits, its last word was loaded by itself."""
    COUNT: tl.constexpr = 8 if BITS == 8 else 5
    nearer, words = (), ()
    for index in tl.static_range(COUNT + 1):
        nearer += (tl.where(offset >= 2, around[index + 2], around[index]),)
    for index in tl.static_range(COUNT):
        words += (tl.where(offset & 1 == 1, nearer[index + 1], nearer[index]),)
    return words if BITS == 8 else words + (around[8],)  # noqa: RUF005 - Triton has no unpacking


@jit()
def _fp6_bits(words: tl.tuple, PART: tl.constexpr) -> tl.tuple:
    """Move the codes' fields into bf16's, 16 times too small. Every three bytes hold four codes."""
    pairs = ()
    for byte in tl.static_range(6 * PART, 6 * PART + 6, 3):
        for second in tl.static_range(2):
            # Each half gets the two bytes that hold its code.
            spread = permute(
                words[byte // 4], words[(byte + 2) // 4], 0x1010 + 0x1111 * (byte % 4 + second)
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
    words = _run_words(loaded[ROW][0], loaded[ROW][1], PACKING.bits)
    if PACKING.bits == 8:
        codes = fp8_bits(words, PART, 0x38003800, DTYPE)
    else:
        codes = _fp6_bits(words, PART)
    # The scale is split in two, so that a weight is rounded only once.
    scale = loaded[ROW][2].to(tl.float32, bitcast=True) * (256 if PACKING.bits == 8 else 16)
    high, low = pair_of(scale, DTYPE), pair_of(scale - scale.to(DTYPE).to(tl.float32), DTYPE)
    pairs = ()
    for index in tl.static_range(4):
        pairs += (multiply_add(codes[index], high, multiply(codes[index], low, DTYPE), DTYPE),)
    return pairs


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack)
