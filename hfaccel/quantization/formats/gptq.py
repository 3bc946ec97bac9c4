"""GPTQ, in those of GPTQModel's layers that keep the checkpoint's layout.

The tensors are [words, outputs] codes, [groups, outputs] scales and [groups, words] zero points.
With activation order (`desc_act`) a fourth gives each input's group.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hfaccel.kernels.gemm.packed.codes import (
    group_of,
    integers,
    scaled,
    shifted,
    zero_point,
    zero_points,
)
from hfaccel.kernels.gemm.packed.ptx import load_vector, multiply, pair_of, permute, subtract
from hfaccel.kernels.gemm.packed.weight import (
    HALF_DTYPES,
    PackedFormat,
    PackedWeight,
    Packing,
    unpack_reference,
)
from hfaccel.kernels.runtime import ceil_div, jit, tl
from hfaccel.quantization.formats.stored import FLOATS, Stored, attribute

CLASSES = ("TorchLinear", "TritonV2Linear", "TorchAtenLinear")
HELD_LOOP = "linear_loop"  # The experts implementation that calls the holders' layers.
_EXPERTS_HOME = "defuser.modeling.moe_experts_interface"
_ORDERS = WeakIdKeyDictionary()  # By `g_idx`: its state, and what `is_reordered` found.


def stored(module: Any) -> list[Stored]:
    words = module.in_features * module.bits // 32
    tensors = stored_with(module, (words, module.out_features))
    return tensors and [*tensors, attribute(module, "g_idx", (module.in_features,), torch.int32)]


def stored_with(module: Any, codes_shape: tuple[int, int]) -> list[Stored]:
    """List a GPTQModel layer's codes, scales and zero points, unless it has rearranged them."""
    outputs = module.out_features
    is_repacked = getattr(module, "_cpu_transformed", False) or getattr(module, "planar", False)
    is_ragged = module.in_features * module.bits % 32 or outputs * module.bits % 32
    if is_repacked or is_ragged or module.pack_dtype != torch.int32:
        return []
    groups = ceil_div(module.in_features, module.group_size)
    return [
        attribute(module, "qweight", codes_shape, torch.int32),
        attribute(module, "scales", (groups, outputs), torch.float16, *FLOATS),
        attribute(module, "qzeros", (groups, outputs * module.bits // 32), torch.int32),
    ]


def read(module: Any) -> PackedWeight | None:
    tensors = plain_tensors(module)
    if tensors is None or module.bits not in (4, 8) or (order := is_reordered(module)) is None:
        return None
    packing = Packing(module.bits, module.group_size)
    shape = (module.out_features, module.in_features)
    return PackedWeight(FORMAT, packing, shape, (*tensors, module.g_idx) if order else tensors)


def is_expert_holder(module: Any) -> bool:
    """Whether GPTQModel has put it into a module of stacked experts, for one expert's layers."""
    cls = type(module)
    return (cls.__module__, cls.__name__) == (_EXPERTS_HOME, "_ExpertContainer")


def plain_tensors(module: Any) -> tuple[Tensor, ...] | None:
    """Return a GPTQModel layer's codes, scales and zero points, if it only multiplies by them."""
    extras = ("adapter", "online_full_had", "online_partial_had")
    if any(getattr(module, x, None) for x in extras) or module.scales.dtype not in HALF_DTYPES:
        return None
    return module.qweight, module.scales, module.qzeros


def is_reordered(module: Any) -> bool | None:
    """Say whether the inputs are reordered, or None if one has no valid group.

    The layer's `desc_act` does not tell. Looking waits for the card, so the answer is kept.
    """
    groups = module.g_idx
    group_size = module.group_size
    state = (groups.data_ptr(), 0 if groups.is_inference() else groups._version, group_size)
    if _ORDERS.get(groups, (None,))[0] != state:
        own = groups.cpu()
        plain = torch.arange(len(groups), device="cpu") // group_size
        is_valid = own.min() >= 0 and own.max() <= plain[-1]
        _ORDERS[groups] = state, bool((own != plain).any()) if is_valid else None
    return _ORDERS[groups][1]


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    codes, scales, zeros, *order = weight.tensors
    bits, group_size, *_ = weight.packing
    groups = order[0] if order else torch.arange(weight.shape[1], device=codes.device) // group_size
    values = unpack_reference(codes.T, bits).to(scales.dtype)
    return (values - unpack_reference(zeros, bits)[groups].T) * scales[groups].T


@jit()
def load_group(
    tensors: tl.tuple,
    n: tl.tensor,
    group: tl.tensor,
    N: tl.tensor,
    ROWS: tl.constexpr,
    BITS: tl.constexpr,
    CONSTANT: tl.constexpr = False,
) -> tl.tuple:
    """Load the pairs that hold ROWS outputs' scales, and the words that hold their zero points."""
    index = group * N + n
    zeros = load_vector(
        tensors[2] + group_of(index, 32 // BITS), (ROWS * BITS + 31) // 32, CONSTANT=CONSTANT
    )
    return load_vector(tensors[1] + index, ROWS // 2, CONSTANT=CONSTANT), zeros


@jit()
def scale_of(
    scales: tl.tuple, tensors: tl.tuple, ROW: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Make a pair of one of the scales from `load_group`."""
    word = scales[ROW // 2]
    if tensors[1].dtype.element_ty == DTYPE:
        scale = permute(word, word, 0x1010 + 0x2222 * (ROW % 2))
    else:
        stored = (word >> 16 * (ROW % 2)).to(tl.int16).to(tensors[1].dtype.element_ty, bitcast=True)
        scale = pair_of(stored.to(tl.float32), DTYPE)
    return scale


@jit()
def _zero_of(zeros: tl.tuple, n: tl.tensor, ROW: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    return zeros[ROW * BITS // 32] >> ((n + ROW) * BITS & 31)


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
    BITS: tl.constexpr = PACKING.bits
    start, words = tensors[0] + (k >> 5) * BITS * N + n, ()
    for index in tl.static_range(BITS):
        words += (load_vector(start + index * N, ROWS, ONCE=True),)
    if len(tensors) == 4:
        loaded = (words, k)
    else:
        loaded = (words, load_group(tensors, n, group_of(k, PACKING.group_size), N, ROWS, BITS))
    return loaded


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
    BITS: tl.constexpr = PACKING.bits
    words = ()
    for index in tl.static_range(BITS):
        words += (loaded[0][index][ROW],)
    pairs = integers(words, PART, BITS, DTYPE)
    if len(tensors) == 3:
        zero = zero_point(_zero_of(loaded[1][1], n, ROW, BITS), BITS, DTYPE)
        weights = scaled(
            shifted(pairs, zero, DTYPE), scale_of(loaded[1][0], tensors, ROW, DTYPE), DTYPE
        )
    else:
        weights = _apply_own_groups(
            pairs, tensors, n, loaded[1] + 8 * PART, N, ROW, len(loaded[0][0]), BITS, DTYPE
        )
    return weights


@jit()
def _apply_own_groups(
    pairs: tl.tuple,
    tensors: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    ROW: tl.constexpr,
    ROWS: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Shift and scale each weight by its own input's group. A thread's outputs share the loads."""
    groups, weights = load_vector(tensors[3] + k, 8, CONSTANT=True), ()
    for index in tl.static_range(4):
        first = load_group(tensors, n, groups[2 * index], N, ROWS, BITS, CONSTANT=True)
        second = load_group(tensors, n, groups[2 * index + 1], N, ROWS, BITS, CONSTANT=True)
        zero = permute(_zero_of(first[1], n, ROW, BITS), _zero_of(second[1], n, ROW, BITS), 0x0400)
        scale = permute(
            scale_of(first[0], tensors, ROW, DTYPE),
            scale_of(second[0], tensors, ROW, DTYPE),
            0x5410,
        )
        difference = subtract(pairs[index], zero_points(zero, BITS, DTYPE), DTYPE)
        weights += (multiply(difference, scale, DTYPE),)
    return weights


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack, min_rows=4)
