"""Extracts a mixture of experts for the expert kernels, where those can read it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hfaccel.distributed.tensor_parallel import shard_of
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_all_reduce, extract_linear
from hfaccel.executors.fused.extraction.opaque import check_callable, extract_opaque
from hfaccel.executors.fused.extraction.parts import (
    activation_in,
    extract_mlp,
    extract_norm,
    mlp_modules,
)
from hfaccel.executors.fused.extraction.tensors import (
    extract_matrix,
    extract_small_tensor,
    extract_tensor,
)
from hfaccel.executors.fused.layers import MoE
from hfaccel.inspection import instance_forward, liger_layer_of
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedStack, PackedWeight
from hfaccel.kernels.gemm.weights import (
    ChannelScaledWeight,
    DeepSpeedFPWeight,
    OpaqueModule,
    Weight,
    storage_of,
)
from hfaccel.kernels.moe.operands import (
    ClampedGating,
    Experts,
    RoutingRule,
    clamped_experts,
    stack_addresses,
)
from hfaccel.kernels.operands import AllReduce, Linear, RMSNorm
from hfaccel.kernels.runtime import upload
from hfaccel.quantization.damage import stored_by
from hfaccel.quantization.deepspeed import DeepSpeedFPExperts, DeepSpeedFPLinear
from hfaccel.quantization.formats import mxfp4_hub
from hfaccel.quantization.formats.finegrained_fp8 import is_fp8_experts, read_experts
from hfaccel.quantization.formats.gptq import HELD_LOOP, is_expert_holder
from hfaccel.quantization.formats.stored import first_fault
from hfaccel.quantization.int4_experts import Int4Experts
from hfaccel.quantization.mxfp4_experts import Mxfp4Experts
from hfaccel.quantization.schemes import describe


class _ExpertWeights(NamedTuple):
    matrices: tuple[Any, ...]  # See `Experts`.
    addresses: np.ndarray
    all_reduce: AllReduce | None


def extract_moe(context: Context, block: Any, norm: RMSNorm | None) -> MoE:
    """Extract a sparse block. If the kernels cannot read it, the whole block is opaque."""
    family = context.family
    # Older releases of transformers give the block a forward of its own for these experts.
    has_hub_experts = mxfp4_hub.is_hub_experts(block._modules.get("experts", block))
    parts = context.children(block, "SparseMoeBlock", mxfp4_hub.HOME if has_hub_experts else None)
    if block.training and getattr(block, "jitter_noise", 0):
        raise Unsupported("router jitter is active; call model.eval()")
    router = _extract_router(context, parts[family.router], parts["experts"])
    experts = None
    # Stock gives a router other shapes than it gives a projection.
    if router and not isinstance(router.weight, OpaqueModule):
        rule = _checked_rule(context, family.routing(block), router.out_features)
        extract = _clamped_experts if family.clamped_experts else _gated_experts
        experts = extract(context, parts["experts"], router, rule)
    if experts is None:
        return MoE(norm, extract_opaque(context, block, ()))

    shared = shared_gate = None
    if family.shared_expert:
        shared = extract_mlp(context, parts[family.shared_expert], None)
        check_fit(shared.down.weight.shape[1] > 0)
    if family.shared_expert_gate:
        shared_gate = extract_linear(context, parts[family.shared_expert_gate])
    return MoE(norm, experts, shared, shared_gate)


def extract_gemma_moe(context: Context, layer_parts: dict[str, Any]) -> MoE:
    """Extract Gemma 4's router, experts and their norms, which all belong to the layer itself."""
    module = layer_parts["router"]
    parts = context.children(module, "Router")
    router_norm = extract_norm(context, parts["norm"])
    check_fit(router_norm.weight is None)
    router_norm = router_norm._replace(weight=extract_small_tensor(context, module.scale))
    router = extract_linear(context, parts["proj"])
    context.graph_key.append(module.scalar_root_size)
    rule = RoutingRule(module.config.top_k_experts, True, expert_scales=module.per_expert_scale)
    rule = _checked_rule(context, rule, router.out_features)
    experts = _gated_experts(context, layer_parts["experts"], router, rule)
    if experts is None:
        raise Unsupported(f"no kernel reads a {describe(layer_parts['experts'])}")
    return MoE(
        extract_norm(context, layer_parts["pre_feedforward_layernorm_2"]),
        experts,
        router_norm=router_norm,
        router_scale=module.scalar_root_size,
        post_norm=extract_norm(context, layer_parts["post_feedforward_layernorm_2"]),
    )


def _extract_router(context: Context, module: Any, experts: Any) -> Linear | None:
    if isinstance(experts, nn.ModuleList) and not context.family.defines(
        type(module), "TopKRouter"
    ):
        return extract_linear(context, module)
    if not context.is_stock(module, "TopKRouter") or instance_forward(module) is not None:
        return None
    context.stand_in_for(module)
    family = context.family
    dtype = context.compute_dtype
    if family.fp32_router:
        weight = extract_small_tensor(context, module.weight)
        return Linear(weight, None, torch.float32 if dtype == context.dtype else dtype)
    if (matrix := extract_matrix(context, module.weight)) is None:
        return None
    bias = extract_tensor(context, module.bias) if family.clamped_experts else None
    check_fit(bias is None or bias.shape == matrix.shape[:1])
    return Linear(matrix, bias, dtype)


def _checked_rule(context: Context, rule: RoutingRule, num_experts: int) -> RoutingRule:
    if not 0 < rule.top_groups <= rule.num_groups or num_experts % rule.num_groups:
        raise Unsupported("n_group or topk_group does not fit the experts")
    group_size = num_experts // rule.num_groups
    if not 0 < rule.top_k <= rule.top_groups * group_size or (rule.sigmoid and group_size < 2):
        raise Unsupported("num_experts_per_tok or the router does not fit the experts")
    context.graph_key.append(rule._replace(choice_bias=None, expert_scales=None))

    def per_expert(tensor: Tensor | None) -> Tensor | None:
        check_fit(tensor is None or tensor.shape == (num_experts,))
        return None if tensor is None else extract_small_tensor(context, tensor)

    return rule._replace(
        choice_bias=per_expert(rule.choice_bias), expert_scales=per_expert(rule.expert_scales)
    )


def _gated_experts(
    context: Context, module: Any, router: Linear, rule: RoutingRule
) -> Experts | None:
    if isinstance(module, nn.ModuleList):
        modules, activations = zip(*(mlp_modules(context, x) for x in module), strict=True)
        activation, *others = set(activations)
        weights = None if others else _separate_experts(context, list(modules))
    elif is_fp8_experts(module) or type(module) is Int4Experts:
        activation = activation_in(context, module, "act_fn")
        weights = _packed_stacks(context, module)
    elif context.is_stock(module, "Experts") and is_expert_holder(module._modules.get("0")):
        activation = activation_in(context, module, "act_fn")
        weights = _held_experts(context, module)
    elif isinstance(module, DeepSpeedFPExperts) or context.is_stock(module, "Experts"):
        activation = activation_in(context, module, "act_fn")
        weights = _stacked_experts(context, module)
    else:
        return None
    if weights is None:
        return None
    matrices, addresses, all_reduce = weights
    aligned = not (addresses % 16).any()
    table = upload(addresses, context.device)
    return Experts(router, matrices, table, aligned, rule, all_reduce, activation=activation)


def _clamped_experts(
    context: Context, module: Any, router: Linear, rule: RoutingRule
) -> Experts | None:
    if type(module) is Mxfp4Experts or mxfp4_hub.is_hub_experts(module):
        return _mxfp4_experts(context, module, router, rule)
    is_own = context.is_stock(module, "Experts") and not liger_layer_of(module)
    if not is_own or instance_forward(module) is not None or not hasattr(module, "down_proj"):
        return None
    if not all(getattr(module, flag, True) for flag in ("has_bias", "has_gate", "is_transposed")):
        return None
    context.stand_in_for(module)
    names = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
    tensors = [extract_matrix(context, getattr(module, name)) for name in names]
    plain = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    if len(plain) < len(names):
        return None
    gate_up, down, gate_up_bias, down_bias = plain
    check_fit(gate_up_bias.shape == gate_up.shape[::2] and down_bias.shape == down.shape[::2])
    context.graph_key.append(gating := ClampedGating(module.alpha, module.limit))
    return clamped_experts(router, gate_up, down, (gate_up_bias, down_bias), gating, rule)


def _separate_experts(context: Context, modules: list[list[Any]]) -> _ExpertWeights | None:
    """Extract experts that each have their own gate, up and down modules."""
    roles = [[_expert_linear(context, x) for x in role] for role in zip(*modules, strict=True)]
    if any(x is None or x.adapters or x.bias is not None for role in roles for x in role):
        return None
    matrices = tuple(tuple(x.weight for x in role if x) for role in roles)
    if any(isinstance(matrix, OpaqueModule) for role in matrices for matrix in role):
        return None
    if any(isinstance(matrix, PackedWeight) for role in matrices for matrix in role):
        return _packed_experts(context, matrices)
    stored = [[storage_of(matrix) for matrix in role] for role in matrices]
    gates_and_ups = stored[0] + stored[1]
    downs = stored[2]
    if any(len({(x.kind, x.values.shape) for x in half}) > 1 for half in (gates_and_ups, downs)):
        return None
    all_reduces = {x.all_reduce for x in roles[2] if x}
    if len(all_reduces) > 1 or gates_and_ups[0].values.dtype != downs[0].values.dtype:
        return None
    tensors = [[x.values for x in role] for role in stored]
    tensors += [[x.scales for x in role if x.scales is not None] for role in stored]
    addresses = [[tensor.data_ptr() for tensor in role] for role in tensors if role]
    return _ExpertWeights(matrices, np.array(addresses), all_reduces.pop())


def _packed_experts(context: Context, matrices: tuple[Any, ...]) -> _ExpertWeights | None:
    """Extract separate experts in one packed format, which has groups and no calibrated inputs."""
    first = matrices[0][0]
    for role in matrices:
        if not all(isinstance(x, PackedWeight) and x.kind == first.kind for x in role):
            return None
        check_fit(all(x.shape == role[0].shape for x in role))
    if first.input_scale is not None or not first.packing.group_size:
        return None
    if first.dtype not in (None, context.compute_dtype):
        return None
    if not _has_packed_kernels(context):
        context.prevent_graphs("the host picks the experts to unpack; load in half precision")
    count = len(first.tensors)
    addresses = [[x.tensors[i].data_ptr() for x in role] for i in range(count) for role in matrices]
    return _ExpertWeights(matrices, np.array(addresses), None)


def _has_packed_kernels(context: Context) -> bool:
    """Whether the backend's experts take packed weights. The reference takes them in any type."""
    return context.compute_dtype in HALF_DTYPES or backend_for(context.device) is not TRITON


def _held_experts(context: Context, module: Any) -> _ExpertWeights | None:
    """Extract a module of stacked experts whose stacks GPTQModel has split into linear layers."""
    if instance_forward(module) is not None or module.config._experts_implementation != HELD_LOOP:
        return None
    context.stand_in_for(module)
    holders = [module._modules.get(str(index)) for index in range(module.num_experts)]
    if not all(is_expert_holder(x) and hasattr(x, "gate_proj") for x in holders):
        return None
    return _separate_experts(context, [[x.gate_proj, x.up_proj, x.down_proj] for x in holders])


def _mxfp4_experts(
    context: Context, module: Any, router: Linear, rule: RoutingRule
) -> Experts | None:
    weights = _packed_stacks(context, module)
    if weights is None:
        return None
    biases = (module.gate_up_proj_bias, module.down_proj_bias)
    table = upload(weights.addresses, context.device)
    context.graph_key.append(gating := ClampedGating(module.alpha, module.limit))
    return Experts(router, weights.matrices, table, True, rule, None, gating, biases)


def _packed_stacks(context: Context, module: Any) -> _ExpertWeights | None:
    """Stand in for stacked experts in a packed format, if the kernels can read them in place."""
    if instance_forward(module) is not None:
        return None
    context.stand_in_for(module)
    own = list(module.parameters())
    if not all(type(x) is nn.Parameter and x.is_contiguous() for x in own):
        return None
    stored = stored_by(module)
    if not (stored and _has_packed_kernels(context)) or first_fault(stored):
        return None
    if is_fp8_experts(module):
        matrices = read_experts(module)
    elif mxfp4_hub.is_hub_experts(module):
        matrices = mxfp4_hub.read_experts(module)
        storages = (x for name in mxfp4_hub.MATRICES for x in mxfp4_hub.storages_of(module, name))
        own += [x.data for x in storages] if matrices else []
    else:
        matrices = module.matrices()
    if matrices is None or not all(role.stacked.fits_tiles for role in matrices):
        return None
    if any(x.device != context.device for x in own):
        return None
    if backend_for(context.device) is TRITON and any(x.data_ptr() % 16 for x in own):
        return None
    for tensor in own:
        context.record(tensor)
    context.graph_key += (role.stacked.packing for role in matrices)
    return _ExpertWeights(matrices, _addresses_of(matrices), None)


def _addresses_of(matrices: tuple[PackedStack, ...]) -> np.ndarray:
    by_kind = zip(*(role.stacked.tensors for role in matrices), strict=True)
    return stack_addresses([tensor for roles in by_kind for tensor in roles])


def _stacked_experts(context: Context, module: Any) -> _ExpertWeights | None:
    """Extract experts that share one tensor for gate and up, and one for down."""
    check_callable(module)
    shard = shard_of(module)
    if instance_forward(module) is not None and shard is None:
        return None
    context.classes[type(module)] = None
    matrices: tuple[Weight, ...]
    if isinstance(module, DeepSpeedFPExperts):
        if not all([_deepspeed_weight(context, module, name) for name in module.shapes]):
            return None
        matrices = module.matrices()
    else:
        gate_up, down = (
            extract_matrix(context, x) for x in (module.gate_up_proj, module.down_proj)
        )
        if gate_up is None or down is None:
            return None
        if isinstance(gate_up, ChannelScaledWeight) != isinstance(down, ChannelScaledWeight):
            return None
        half = gate_up.shape[1] // 2
        matrices = (gate_up[:, :half], gate_up[:, half:], down)
    stored = [storage_of(role) for role in matrices]
    tensors = [x.values for x in stored] + [x.scales for x in stored if x.scales is not None]
    return _ExpertWeights(matrices, stack_addresses(tensors), extract_all_reduce(context, shard))


def _expert_linear(context: Context, module: nn.Module) -> Linear | None:
    if not isinstance(module, DeepSpeedFPLinear):
        return extract_linear(context, module)
    context.stand_in_for(module)
    weight = _deepspeed_weight(context, module, "weight")
    return None if weight is None else Linear(weight, None, context.compute_dtype)


def _deepspeed_weight(context: Context, module: Any, name: str) -> DeepSpeedFPWeight | None:
    if first_fault(module.stored()):
        return None
    weight = module.matrix(name)
    if weight.groups.device != context.device or not weight.is_readable:
        return None
    context.record(weight.groups)
    return weight
