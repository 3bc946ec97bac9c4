"""Extracts linear layers that another library has quantised."""

from typing import Any

from torch import Tensor, nn

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.tensors import (
    extract_matrix,
    extract_small_tensor,
    extract_tensor,
)
from hfaccel.inspection import has_hooks, is_unpacking_hook
from hfaccel.kernels import runtime
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import Linear
from hfaccel.quantization.formats.compressed import is_compressed, read_unpacked
from hfaccel.quantization.packed import prefers_own_forward, read_packed


def extract_packed(context: Context, module: Any) -> Linear | None:
    """Return the layer with its weight in place, or None if it has to be called."""
    weight = None if has_hooks(module) else read_packed(module)
    dtype = context.compute_dtype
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
    context.casts_inputs |= weight.dtype not in (None, dtype)
    context.depends_on_values |= hasattr(module, "g_idx")  # GPTQ's order of the inputs.
    context.graph_key += (weight.packing, weight.activations, weight.dtype, module.bias is None)
    for tensor in weight.all_tensors:
        context.record(tensor)
    return Linear(weight, None if module.bias is None else context.record(module.bias), dtype)


def extract_unpacked(context: Context, module: Any) -> Linear | None:
    """Return a layer that compressed-tensors has unpacked, or None if it has to be called."""
    rounding = None if has_hooks(module) else read_unpacked(module)
    matrix = None if rounding is None else extract_matrix(context, module.weight)
    if rounding is None or not isinstance(matrix, Tensor):
        return None
    bias = None if module.bias is None else extract_tensor(context, module.bias)
    check_fit(bias is None or bias.shape == matrix.shape[:1])
    context.graph_key += (rounding.activations, bias is None)
    dtype = context.compute_dtype
    plain = Linear(matrix, bias, dtype)
    if rounding.activations is None:
        return plain
    if rounding.input_scale is not None:
        extract_small_tensor(context, rounding.input_scale)
    ops = backend_for(context.device).decode_ops

    def multiply(x: Tensor) -> Tensor:
        return ops.linear(ops.rounded_input(x.to(dtype).contiguous(), rounding), plain)

    return Linear(OpaqueModule(multiply, tuple(matrix.shape)), None, dtype)


def compressed_linears(model: nn.Module) -> list[nn.Module]:
    """List the layers that cannot be called until compressed-tensors has unpacked the model."""
    if not any(map(is_unpacking_hook, model._forward_pre_hooks.values())):
        return []
    modules = list(filter(is_compressed, model.modules()))
    if any(type(module) is not nn.Linear for module in modules):
        raise Unsupported("a module that is no linear layer is compressed")
    return modules
