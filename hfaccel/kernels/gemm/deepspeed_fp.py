"""DeepSpeed's FP8 and FP6 weights.

The flattened matrix is cut into groups. A group's bytes are a little-endian stream of codes,
then an fp32 scale. A code is a sign, an exponent and a mantissa, and is always a normal number:
there is no zero, infinity or NaN. A weight is code * scale, rounded to bf16.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.runtime import jit, tl

SCALE_BYTES = 4
_MANTISSA_BITS = {8: 3, 6: 2}
_BIASES = {8: 7, 6: 3}


def group_size(groups: Tensor, bits: int) -> int:
    return (groups.shape[-1] - SCALE_BYTES) * 8 // bits


def encode(values: Tensor, bits: int) -> Tensor:
    """Quantize [..., group size] floats to [..., bytes]. Each gets its nearest code."""
    sizes = _code_values(bits, values.device)[: 1 << bits - 1]
    values = values.float()
    scales = values.abs().amax(-1, keepdim=True) / sizes[-1]
    midpoints = (sizes[1:] + sizes[:-1]) / 2
    codes = torch.bucketize((values.abs() / scales).nan_to_num_(), midpoints, out_int32=True)
    codes |= (values < 0).int() << bits - 1
    if bits == 6:
        shifts = torch.arange(0, 24, 6, device=values.device)
        words = (codes.unflatten(-1, (-1, 4)) << shifts).sum(-1, keepdim=True)
        codes = (words >> torch.arange(0, 24, 8, device=values.device)).flatten(-2)
    return torch.cat([codes.to(torch.uint8), scales.view(torch.uint8)], -1)


def decode_reference(groups: Tensor, bits: int) -> Tensor:
    """Dequantize [..., bytes] to [..., group size] in bf16."""
    codes = groups[..., :-SCALE_BYTES].int()
    scales = groups[..., -SCALE_BYTES:].flatten().clone().view(torch.float32)
    if bits == 6:
        low, middle, high = codes.unflatten(-1, (-1, 3)).unbind(-1)
        words = low | middle << 8 | high << 16
        codes = torch.stack([words >> shift & 63 for shift in range(0, 24, 6)], -1).flatten(-2)
    values = _code_values(bits, groups.device)[codes]
    return values.mul_(scales.view(*groups.shape[:-1], 1)).bfloat16()


def regroup(groups: Tensor, bits: int, size: int) -> Tensor:
    """Return the same weights in groups of `size`, which divides their group size."""
    codes = groups[:, :-SCALE_BYTES].unflatten(1, (-1, size * bits // 8))
    scales = groups[:, None, -SCALE_BYTES:].expand(-1, codes.shape[1], -1)
    return torch.cat([codes, scales], -1).flatten(0, 1)


def _code_values(bits: int, device: torch.device) -> Tensor:
    steps = 1 << _MANTISSA_BITS[bits]
    code = torch.arange(1 << bits - 1, device=device)
    sizes = (1 << code // steps) * (steps + code % steps) / (steps << _BIASES[bits])
    return torch.cat([sizes, -sizes]).float()


@jit()
def load_deepspeed_fp(
    groups: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Load four weights from each flat `index` on, in bf16; 0 where masked.

    GROUP_SIZE and the indices are multiples of 4. The last dimension grows fourfold.
    """
    CODE_BYTES: tl.constexpr = GROUP_SIZE * BITS // 8
    index = index.to(tl.uint32)
    group, quad = groups + index // GROUP_SIZE * (CODE_BYTES + 4), index % GROUP_SIZE // 4
    word = _load_word(group + quad * (BITS // 2), mask, BITS // 2, BITS == 8)
    scale = _load_word(group + CODE_BYTES, mask, 4, CODE_BYTES % 4 == 0)
    scale = scale.to(tl.float32, bitcast=True) * (256 if BITS == 8 else 16)  # See `_code`.
    even = tl.interleave(_code(word, 0, BITS) * scale, _code(word, 2, BITS) * scale)
    odd = tl.interleave(_code(word, 1, BITS) * scale, _code(word, 3, BITS) * scale)
    return tl.interleave(even, odd).to(tl.bfloat16)


@jit()
def _code(word: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Decode one code of a word, over 256 (16 at 6 bits): that exponent bias needs no addition."""
    top = word << (32 - BITS * (PLACE + 1))
    if BITS == 8:
        bits = (top >> 4) & ~0x780FFFFF | (112 << 23)
    else:
        bits = (top >> 5) & ~0x7C1FFFFF | (120 << 23)
    return bits.to(tl.float32, bitcast=True)


@jit()
def _load_word(
    start: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    if ALIGNED:
        word = tl.load(start.to(tl.pointer_type(tl.int32)), mask, 0)
    else:
        word = tl.load(start, mask, 0).to(tl.int32)
        for byte in tl.static_range(1, BYTES):
            word |= tl.load(start + byte, mask, 0).to(tl.int32) << (8 * byte)
    return word
