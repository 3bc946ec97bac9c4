"""Finds the format of a linear layer that another library has quantised."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.guards import home_of
from hfaccel.inspection import instance_forward, package_of
from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedWeight
from hfaccel.quantization.formats import awq, bnb, compressed, finegrained_fp8, gptq
from hfaccel.quantization.formats.stored import Stored, first_fault

# By package and class, a file with `stored(module)` and `read(module)`. The first lists the tensors
# of a layout that it knows, and the second may rely on their shapes and types.
_FORMATS: dict[tuple[str, str], ModuleType] = {
    ("bitsandbytes", "Linear4bit"): bnb,
    ("transformers", "FP8Linear"): finegrained_fp8,
    ("torch", "Linear"): compressed,
    **{("gptqmodel", name): gptq for name in gptq.CLASSES},
    **{("gptqmodel", name): awq for name in awq.CLASSES},
}


def stored_by_linear(module: Any) -> list[Stored]:
    """List a packed layer's tensors. There are none, if its layout is not known."""
    format = _format_of(module)
    return format.stored(module) if format else []


def _format_of(module: Any) -> ModuleType | None:
    return _FORMATS.get((package_of(type(module)), type(module).__name__))


def _has_its_librarys_forward(module: Any) -> bool:
    cls = type(module)
    own_forward = instance_forward(module)
    if cls is nn.Linear:
        return compressed.is_quantized_forward(own_forward)
    return own_forward is None and home_of(cls.forward).startswith(f"{package_of(cls)}.")


def read_packed(module: Any) -> PackedWeight | None:
    """Return the layer's weight, if its `forward` is its library's and the kernels can read it."""
    format = _format_of(module)
    if format is None or not _has_its_librarys_forward(module):
        return None
    held = (x for kind in (module._parameters, module._buffers) for x in kind.values())
    if not all(x is None or _is_in_memory(x) for x in held):
        return None
    stored = format.stored(module)
    if not stored or first_fault(stored):
        return None
    weight = format.read(module)
    bias = module.bias
    if weight is None or not weight.is_readable:
        return None
    if bias is not None and (bias.shape, bias.device) != (weight.shape[:1], weight.device):
        return None
    return weight if bias is None or bias.is_contiguous() else None


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether it is neither offloaded nor a wrapper, such as a shard."""
    return not tensor.is_meta and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def prefers_own_forward(module: nn.Module, weight: PackedWeight, dtype: torch.dtype) -> bool:
    """Whether no kernel multiplies in `dtype` there, and the layer runs without being unpacked."""
    has_kernel = runtime.triton_runs_on(weight.device) and (weight.dtype or dtype) in HALF_DTYPES
    return not has_kernel and type(module) is not nn.Linear
