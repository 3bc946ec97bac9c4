"""Extracts linear layers that another library has quantised."""

from typing import Any

from torch import nn

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.context import Context
from hfaccel.inspection import has_hooks, is_unpacking_hook
from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES
from hfaccel.kernels.operands import Linear
from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.packed import prefers_own_forward, read_packed


def extract_packed(context: Context, module: Any) -> Linear | None:
    """Return the layer with its weight in place, or None if it has to be called."""
    weight, dtype = None if has_hooks(module) else read_packed(module), context.compute_dtype
    if (
        weight is None
        or weight.device != context.device
        or prefers_own_forward(module, weight, dtype)
    ):
        return None
    if not runtime.triton_runs_on(weight.device) or (weight.dtype or dtype) not in HALF_DTYPES:
        context.note(
            "packed weights are unpacked at every step, since their kernels need a GPU and half"
            " precision; if memory allows, load with CompressedTensorsConfig(dequantize=True)"
        )
    context.packed_modules.add(module)
    context.graph_key += (weight.packing, weight.activations, weight.dtype, module.bias is None)
    for tensor in weight.all_tensors:
        context.record(tensor)
    return Linear(weight, None if module.bias is None else context.record(module.bias), dtype)


def check_none_is_left_compressed(context: Context, model: nn.Module) -> None:
    """Decline a model with a layer that compressed-tensors would have to unpack first."""
    if not any(map(is_unpacking_hook, model._forward_pre_hooks.values())):
        return
    for name, module in model.named_modules():
        if is_compressed(module) and module not in context.packed_modules:
            raise Unsupported(f"{name} is compressed, and the fused executor cannot read it so")
