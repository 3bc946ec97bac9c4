"""Opaque modules: those whose own `forward` is called, because no kernel reads their weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.distributed.device_map import stays_on
from hfaccel.errors import OFFLOADED, Unsupported
from hfaccel.executors.fused.extraction.context import Context
from hfaccel.executors.fused.extraction.token_wise import treats_tokens_independently
from hfaccel.executors.fused.extraction.train_mode import check_not_random
from hfaccel.inspection import call_alteration, instance_forward, package_of
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.quantization.dtensor import local
from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.schemes import describe

_PACKED_FORMATS = ("bitsandbytes", "gptqmodel")
_CAPTURED_WEIGHTS = ("Params4bit", "Float8Tensor", "Int8Tensor")
_CAPTURED_GPTQ_LAYERS = ("MarlinLinear", "AwqMarlinLinear", "MacheteLinear", "AwqMacheteLinear")


def extract_opaque(
    context: Context, module: Any, shape: tuple[int, ...], is_embedding: bool = False
) -> OpaqueModule:
    check_callable(module)
    state = state_of(module)
    context.num_opaque_modules += 1
    is_independent = treats_tokens_independently(context, module)
    batch_shape = context.batch_shape
    context.tokens_are_independent &= is_independent
    if not (state is not None and is_independent and can_be_captured(module, context.device)):
        context.prevent_graphs(_why_called(context, module))
    elif backend_for(context.device) is TRITON and not is_embedding:
        context.note(_why_called(context, module))
    context.weights_are_known &= state is not None
    for leaf in state or ():
        if isinstance(leaf, Tensor):
            context.record(leaf)
        else:
            context.graph_key.append(leaf)
    dtype = context.compute_dtype
    is_autocast = context.compute_dtype != context.dtype
    output_dtype = context.dtype if is_embedding else dtype

    def function(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, dtype, is_autocast, cache_enabled=False):
            if is_independent:
                return _first(module(x[None]))[0].to(x.device, output_dtype).contiguous()
            # Stock's shape. The decoder overwrites the output, which the module may have kept.
            output = _first(module(x.unflatten(0, (batch_shape.num_rows, -1)))).flatten(0, 1)
            return output.to(x.device, output_dtype, copy=True).contiguous()

    return OpaqueModule(function, shape)


def _why_called(context: Context, module: Any) -> str:
    if any(x.is_meta for x in module.parameters()):
        return OFFLOADED
    precision = " in fp32" if context.compute_dtype == torch.float32 else ""
    note = f"{describe(module)} has no kernel{precision}, so its own forward is called"
    if any(package_of(type(x)) == "peft" for x in module.modules()):
        return f"{note}; merge the adapter"
    if any(package_of(type(x)) == "gptqmodel" for x in module.modules()):
        return f'{note}; load 4 or 8 bits with backend="gptq_triton" or "gemm_triton"'
    return f"{note}; see docs/quantisation.md for the formats that have one"


def check_callable(module: nn.Module) -> None:
    """Decline a module with hooks, or with random numbers that would differ from stock's."""
    for part in module.modules():
        if is_compressed(part):
            raise Unsupported(
                f"a {describe(part)} is compressed, and the fused executor cannot read it so; if"
                " memory allows, load with CompressedTensorsConfig(dequantize=True)"
            )
        if change := call_alteration(part, may_be_sharded=True):
            raise Unsupported(f"a {describe(part)} module has {change}")
        if type(part).__module__.startswith("torch.ao."):
            raise Unsupported("torch.ao's quantisation scales a whole batch, its padding included")
    check_not_random(module)


def can_be_captured(module: Any, device: torch.device) -> bool:
    """Whether the module is known to have no host sync, and to ignore a graph's padding rows."""
    if instance_forward(module) is not None or not stays_on(module, device):
        return False
    if package_of(type(module)) == "gptqmodel":
        return type(module).__name__ in _CAPTURED_GPTQ_LAYERS and not module.adapter
    kind = type(getattr(module, "weight", None)).__name__
    return kind in _CAPTURED_WEIGHTS


def state_of(module: Any) -> list[Any] | None:
    """List the tensors and settings that decide the module's result, or None if unknown."""
    plain = type(module) in (nn.Linear, nn.Embedding)
    if not plain and package_of(type(module)) not in _PACKED_FORMATS:
        return None
    held = [*module.parameters(), *module.buffers(), getattr(module, "state", None)]
    if type(module).__name__ in _CAPTURED_GPTQ_LAYERS:  # Not all of their tensors are buffers.
        held += (x for x in vars(module).values() if isinstance(x, Tensor))
    state = [leaf for value in held for leaf in _leaves(value)]
    if any(isinstance(leaf, Tensor) and not _is_in_memory(leaf) for leaf in state):
        return None
    return [*state, getattr(module, "compute_dtype", None)]


def _first(output: Any) -> Tensor:
    """Drop the router's scores, which some sparse blocks return too."""
    return output[0] if isinstance(output, tuple) else output


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether its values are the bytes at its address."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (tensor.is_meta or wraps)


def _leaves(value: Any) -> Iterator[Any]:
    value = local(value)
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        names, settings = value.__tensor_flatten__()
        yield repr(settings)
        yield from (leaf for name in names for leaf in _leaves(getattr(value, name)))
    elif isinstance(value, Tensor | int | float | str):
        yield value
    # bitsandbytes keeps its scales beside the weight.
    if package_of(type(value)) == "bitsandbytes":
        names = ("quant_state", "SCB", "absmax", "code", "offset", "state2", "threshold")
        yield from (leaf for name in names for leaf in _leaves(getattr(value, name, None)))
