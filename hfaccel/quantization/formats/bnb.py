"""bitsandbytes' NF4 and FP4: a code is an index into a table, and a byte's high nibble is first.

The tensors are the codes, a scale for each block of the flattened matrix, and the table. With
double quantisation the scales are codes too, and their own table, their scales and their offset
follow.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hfaccel.kernels.gemm.packed.codes import group_of, load_run, scaled
from hfaccel.kernels.gemm.packed.ptx import (
    load_constant,
    load_vector,
    mask_and_set,
    pair_of,
    permute,
)
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedFormat, PackedWeight, Packing
from hfaccel.kernels.runtime import ceil_div, jit, tl
from hfaccel.quantization.formats.stored import Stored

NESTED_BLOCK = 256  # Scales that share a scale.


def stored(module: Any) -> list[Stored]:
    state = getattr(module.weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return []
    count = module.out_features * module.in_features
    blocks = ceil_div(count, state.blocksize)
    storage = module.weight.quant_storage
    floats = (torch.float32,)
    tensors = [
        Stored("weight", module.weight.data, ceil_div(count, 2 * storage.itemsize), (storage,)),
        Stored("weight.absmax", state.absmax, blocks, (torch.uint8,) if state.nested else floats),
        Stored("weight.quant_map", state.code, 16, floats),
    ]
    if state.nested:
        outer = ceil_div(blocks, state.state2.blocksize)
        tensors.append(Stored("weight.nested_quant_map", state.state2.code, 256, floats))
        tensors.append(Stored("weight.nested_absmax", state.state2.absmax, outer, floats))
    elif state.absmax.dtype == torch.uint8:  # The loader has found nothing to decode them with.
        tensors.insert(0, Stored("weight.nested_absmax", None, 0, floats))
    return tensors


def read(module: Any) -> PackedWeight | None:
    state = module.weight.quant_state
    shape = (module.out_features, module.in_features)
    if state.shape != shape:
        return None
    tensors: tuple[Any, ...] = (
        module.weight.data.view(-1).view(torch.uint8),
        state.absmax,
        state.code,
    )
    if state.nested:
        offset = Stored("offset", state.offset, 1, (torch.float32,))
        if state.state2.blocksize != NESTED_BLOCK or offset.fault():
            return None
        tensors += (state.state2.code, state.state2.absmax, state.offset)
    # Its fp32, which is the default, gives a half-precision input nothing but other rounding.
    dtype = module.compute_dtype if module.compute_dtype in HALF_DTYPES else None
    return PackedWeight(FORMAT, Packing(4, state.blocksize), shape, tensors, dtype=dtype)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    codes, scales, table, *nested = weight.tensors
    if nested:
        outer = nested[1].repeat_interleave(NESTED_BLOCK)[: len(scales)]
        scales = nested[0][scales.int()] * outer + nested[2]
    values = table[torch.stack([codes >> 4, codes & 15], -1).flatten().int()]
    scales = scales.repeat_interleave(weight.packing.group_size)[: len(values)]
    return values.mul_(scales).view(weight.shape)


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
    loaded = ()
    for row in tl.static_range(ROWS):
        block = group_of((n + row) * K + k, PACKING.group_size)
        own = (load_run(tensors[0], n + row, k, K, 4), tl.load(tensors[1] + block))
        if len(tensors) > 3:
            own += (tl.load(tensors[4] + (block >> 8)),)
        loaded += (own,)
    return loaded


@jit()
def _byte_planes(table: tl.tensor, n: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Round the table to DTYPE. Returns its low bytes in four words, and its high bytes."""
    entries, lows, highs = load_vector(table + n * 0, 16, CONSTANT=True), (), ()
    for start in tl.static_range(0, 16, 4):
        halves = ()
        for index in tl.static_range(start, start + 4):
            halves += (pair_of(entries[index].to(tl.float32, bitcast=True), DTYPE),)
        first, second = permute(halves[0], halves[1], 0x5140), permute(halves[2], halves[3], 0x5140)
        lows += (permute(first, second, 0x5410),)
        highs += (permute(first, second, 0x7632),)
    return lows, highs


@jit()
def _look_up(plane: tl.tuple, indices: tl.tensor, sides: tl.tensor) -> tl.tensor:
    """Look up four bytes. One permutation reaches eight entries, so `sides` picks among two."""
    return permute(
        permute(plane[0], plane[1], indices), permute(plane[2], plane[3], indices), sides
    )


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
    word, scale = loaded[ROW][0][PART], loaded[ROW][1]
    if len(tensors) > 3:
        scale = load_constant(tensors[3] + scale.to(tl.int32)) * loaded[ROW][2]
        scale += load_constant(tensors[5] + n * 0)
    lows, highs = _byte_planes(tensors[2], n, DTYPE)
    indices, sides, pairs = word & 0x77777777, mask_and_set(word >> 1, 0x44444444, 0x32103210), ()
    for shift in tl.static_range(0, 32, 16):
        low = _look_up(lows, indices >> shift, sides >> shift)
        high = _look_up(highs, indices >> shift, sides >> shift)
        pairs += (permute(low, high, 0x4051), permute(low, high, 0x6273))
    return scaled(pairs, pair_of(scale, DTYPE), DTYPE)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack)
