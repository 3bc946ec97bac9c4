"""gpt-oss's experts as transformers loads them for the Hub's kernels.

A matrix is then no parameter but an object of that library's, whose layout depends on the card:
a checkpoint's own, that with padded rows on Blackwell, or a swizzled one on Hopper. Each holds its
tensor as [experts, inputs, outputs], with the inputs contiguous.
"""

from typing import Any

import torch
from torch import Tensor

from hfaccel.guards import home_of
from hfaccel.kernels.gemm.packed.weight import PackedStack
from hfaccel.quantization.dtensor import is_dtensor
from hfaccel.quantization.formats import mxfp4, mxfp4_hopper
from hfaccel.quantization.formats.stored import FLOATS, Stored, attribute

HOME = "transformers.integrations.mxfp4"
MATRICES = ("gate_up_proj", "down_proj")
_STRIDED = "StridedLayout"
_PADDED = "BlackwellMXValueLayout"
_SWIZZLED = "HopperMXValueLayout"
_OTHER_PRECISION = ("act_scale", "out_scale", "out_dtype")
_KNOWN_SWIZZLES: dict[tuple[Any, ...], bool] = {}  # By a layout's class and settings.


def is_hub_experts(module: Any) -> bool:
    cls = type(module)
    is_own_code = home_of(cls.forward) == HOME
    return (cls.__module__, cls.__name__) == (HOME, "Mxfp4GptOssExperts") and is_own_code


def storages_of(module: Any, name: str) -> tuple[Any, Any]:
    """Return the library's records of a matrix's codes and exponents; None for one not loaded."""
    precision = getattr(module, f"{name}_precision_config")
    if precision is None:
        return None, None
    return getattr(module, name).storage, getattr(precision.weight_scale, "storage", None)


def stored(module: Any) -> list[Stored]:
    if is_dtensor(module.down_proj_bias) or getattr(module, "_is_hooked", False):  # It is sharded.
        return []
    hidden = module.hidden_size
    inner = module.intermediate_size
    tensors = []
    for name, outputs, inputs in zip(MATRICES, (2 * inner, hidden), (hidden, inner), strict=True):
        values, scales = storages_of(module, name)
        rows = (module.num_experts, outputs)
        # Other layouts may be padded.
        is_tiled = layout_of(values) == _SWIZZLED and outputs % 16 == inputs % 64 == 0
        if values is None or is_tiled or layout_of(values) == _STRIDED:
            codes = getattr(values, "data", None)
            count = module.num_experts * outputs * inputs // 2
            tensors.append(Stored(f"{name}_blocks", codes, count, (torch.uint8,)))
        if layout_of(scales) == _STRIDED:
            shape = (*rows, inputs // mxfp4.GROUP_SIZE)
            tensors.append(Stored(f"{name}_scales", scales.data.mT, shape, (torch.uint8,)))
        tensors.append(attribute(module, f"{name}_bias", rows, *FLOATS))
    return tensors


def read_experts(module: Any) -> tuple[PackedStack, ...] | None:
    """Return the gate, up and down weights, if they are in a layout that is known."""
    gate_up = _read_matrix(module, "gate_up_proj", (0, 1))
    down = _read_matrix(module, "down_proj", (None,))
    return gate_up + down if gate_up and down else None


def _read_matrix(
    module: Any, name: str, first_rows: tuple[int | None, ...]
) -> tuple[PackedStack, ...] | None:
    values, scales = storages_of(module, name)
    precision = getattr(module, f"{name}_precision_config")
    if any(getattr(precision, x, None) is not None for x in _OTHER_PRECISION):
        return None
    if layout_of(scales) != _STRIDED or not layout_of(values):
        return None
    codes = values.data.mT
    exponents = scales.data.mT
    if exponents.ndim != 3 or {codes.dtype, exponents.dtype} != {torch.uint8}:
        return None
    count, outputs, groups = exponents.shape
    if not (codes.is_contiguous() and exponents.is_contiguous()):
        return None
    if layout_of(values) in (_STRIDED, _PADDED):
        fits = codes.shape[:-1] == (count, outputs) and codes.shape[-1] >= 16 * groups
        if not fits or codes.shape[-1] % 16:
            return None
        blocks = codes.unflatten(2, (-1, 16))[:, :, :groups]
        return tuple(mxfp4.stack_of(blocks, exponents, x) for x in first_rows)
    fits = codes.shape == (count, outputs / 4, 64 * groups) and outputs % 16 == groups % 2 == 0
    if not (fits and _is_known_swizzle(values.layout)):
        return None
    return tuple(mxfp4_hopper.stack_of(codes, exponents, x) for x in first_rows)


def layout_of(storage: Any) -> str | None:
    return type(storage.layout).__name__ if hasattr(storage, "layout") else None


def _is_known_swizzle(layout: Any) -> bool:
    """Ask the library, whose code may change on the Hub, what it reads from one tile."""
    if type(layout).__name__ != _SWIZZLED:
        return False
    key = (type(layout), repr(vars(layout)))
    if key not in _KNOWN_SWIZZLES:
        generator = torch.Generator().manual_seed(0)
        tile = torch.randint(256, (1, 4, 128), generator=generator, dtype=torch.uint8, device="cpu")
        theirs: Tensor = layout.unswizzle_data(tile.mT).mT[0]
        own = mxfp4_hopper.plain_codes(tile.view(torch.int32).view(4, 1, 2, 16))
        _KNOWN_SWIZZLES[key] = torch.equal(own, theirs)
    return _KNOWN_SWIZZLES[key]
