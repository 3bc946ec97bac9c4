"""Extracts linear layers in every form: plain, quantised, sharded, offloaded or with LoRA."""

from typing import Any

from torch import nn

from hfaccel.distributed.tensor_parallel import GroupAllReduce, Shard, is_deepspeed, shard_of
from hfaccel.errors import END_DROPOUT, Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.opaque import check_callable, extract_opaque
from hfaccel.executors.fused.extraction.packed import extract_packed, extract_unpacked
from hfaccel.executors.fused.extraction.tensors import (
    extract_matrix,
    extract_small_weight,
    extract_tensor,
    parameter,
)
from hfaccel.inspection import call_alteration, instance_forward
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import Linear, Lora
from hfaccel.quantization.dtensor import local
from hfaccel.quantization.formats.compressed import is_quantized_forward

# Each of these adds the same update to whatever its base layer gives.
_LORA_CLASSES = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
    ("peft.tuners.lora.torchao", "TorchaoLoraLinear"),
    ("peft.tuners.lora.gptq", "GPTQLoraLinear"),
    ("peft.tuners.lora.awq", "AwqLoraLinear"),
}


def extract_linear(context: Context, module: Any) -> Linear:
    cls = type(module)
    shard = None
    if (cls.__module__, cls.__name__) in _LORA_CLASSES:
        return _extract_lora_linear(context, module)
    if cls is not nn.Linear or call_alteration(module):
        if quantized := extract_packed(context, module) or extract_unpacked(context, module):
            return quantized
        shard = shard_of(module) if cls is nn.Linear or is_deepspeed(module) else None
        if shard is None:
            return opaque_linear(context, module, _features(module))
        check_callable(module)
        if not local(module.weight).numel() and backend_for(context.device) is TRITON:
            raise Unsupported("a rank's shard of a projection is empty; use fewer ranks")
    weight = extract_matrix(context, parameter(module, "weight"))
    if weight is None:
        shape = (local(module.weight) if shard else module.weight).shape
        return opaque_linear(context, module, tuple(shape))
    bias = local(parameter(module, "bias"))
    all_reduce = extract_all_reduce(context, shard)
    if all_reduce and all_reduce.group.rank():
        bias = None  # The sum needs it once.
    context.graph_key.append(bias is None)
    check_fit(bias is None or bias.shape == weight.shape[:1])
    bias = None if bias is None else extract_tensor(context, bias)
    return Linear(weight, bias, context.compute_dtype, (), all_reduce)


def halves_of(linear: Linear) -> tuple[Linear, Linear] | None:
    """View a linear as two that each have half of its outputs, unless it is opaque or packed."""
    weight = linear.weight
    bias = linear.bias
    half = linear.out_features // 2
    if isinstance(weight, OpaqueModule | PackedWeight):
        return None
    first, second = (
        linear._replace(
            weight=weight[rows],
            bias=None if bias is None else bias[rows],
            adapters=tuple(adapter._replace(b=adapter.b[rows]) for adapter in linear.adapters),
        )
        for rows in (slice(half), slice(half, None))
    )
    return first, second


def opaque_linear(context: Context, module: Any, shape: tuple[int, ...]) -> Linear:
    return Linear(extract_opaque(context, module, shape), None, context.compute_dtype)


def extract_all_reduce(context: Context, shard: Shard | None) -> GroupAllReduce | None:
    if shard is None or shard.all_reduce is None:
        return None
    if not shard.all_reduce.can_be_captured:
        context.prevent_graphs("the ranks' sums pass through the host; use the NCCL backend")
    context.graph_key.append(shard.all_reduce)
    return shard.all_reduce


def _extract_lora_linear(context: Context, module: Any) -> Linear:
    context.stand_in_for(module)
    if module.disable_adapters and module.merged:
        module.unmerge()  # As its next forward would.
    idle = module.disable_adapters or module.merged
    names = [] if idle else [name for name in module.active_adapters if name in module.lora_A]
    variants = {type(kind).__name__ for x, kind in module.lora_variant.items() if x in names}
    if unknown := variants - {"DoraLinearVariant"}:
        raise Unsupported(f"an adapter is a {min(unknown)}; merge it")
    if variants or any(module.lora_B[name].bias is not None for name in names):
        return opaque_linear(context, module, _features(module))
    base = extract_linear(context, module.base_layer)
    own_forward = instance_forward(module.base_layer)
    is_sharded = own_forward and not is_quantized_forward(own_forward)
    if names and (is_sharded or is_deepspeed(module.base_layer)):
        raise Unsupported("a sharded projection has an adapter; merge it before sharding")
    adapters = tuple(_extract_adapter(context, module, name) for name in names)
    for a, b, _ in adapters:
        check_fit((len(b), a.shape[1]) == base.weight.shape and b.shape[1] == len(a))
    return base._replace(adapters=base.adapters + adapters)


def _extract_adapter(context: Context, module: Any, name: str) -> Lora:
    dropout = module.lora_dropout[name]
    linears = (module.lora_A[name], module.lora_B[name])
    if dropout.training and getattr(dropout, "p", 0):
        raise Unsupported(f"`lora_dropout` is active; {END_DROPOUT}")
    for part in (dropout, *linears):
        context.stand_in_for(part)
    plain_dropout = type(dropout) in (nn.Dropout, nn.Identity)
    if not plain_dropout or any(type(linear) is not nn.Linear for linear in linears):
        raise Unsupported("an adapter's own modules have been replaced")
    context.graph_key.append(module.scaling[name])
    a, b = (extract_small_weight(context, linear, any_dtype=True) for linear in linears)
    return Lora(a, b, module.scaling[name])


def _features(module: Any) -> tuple[int, int]:
    cls = type(module)
    if not (hasattr(module, "out_features") and hasattr(module, "in_features")):
        raise Unsupported(f"a projection is a {cls.__module__}.{cls.__name__}")
    if shard_of(module):
        raise Unsupported(f"a sharded projection is a {cls.__name__}; use fp8 or int8 weights")
    return module.out_features, module.in_features
