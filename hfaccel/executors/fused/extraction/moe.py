"""Extracts a mixture of experts for the expert kernels, where those can read it."""

from typing import Any, NamedTuple

import numpy as np
from torch import nn

from hfaccel.distributed.tensor_parallel import shard_of
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.context import Context
from hfaccel.executors.fused.extraction.linears import extract_all_reduce, extract_linear
from hfaccel.executors.fused.extraction.opaque import check_callable, extract_opaque
from hfaccel.executors.fused.extraction.parts import check_silu, mlp_modules
from hfaccel.executors.fused.extraction.tensors import extract_matrix
from hfaccel.inspection import instance_forward
from hfaccel.kernels.gemm.weights import (
    ChannelScaledWeight,
    DeepSpeedFPWeight,
    OpaqueModule,
    Weight,
    storage_of,
)
from hfaccel.kernels.moe.operands import Experts, RoutingRule
from hfaccel.kernels.operands import AllReduce, Linear
from hfaccel.kernels.runtime import upload
from hfaccel.quantization.deepspeed import DeepSpeedFPExperts, DeepSpeedFPLinear


class _ExpertWeights(NamedTuple):
    matrices: tuple[Any, ...]  # See `Experts`.
    addresses: np.ndarray
    all_reduce: AllReduce | None


def extract_experts(context: Context, block: Any) -> Experts | OpaqueModule:
    """Extract a sparse block. If the kernels cannot read it, the whole block is opaque."""
    parts = context.children(block, "SparseMoeBlock")
    if block.training and getattr(block, "jitter_noise", 0):
        raise Unsupported("router jitter is active; call model.eval()")
    gate, experts, router, weights = parts["gate"], parts["experts"], None, None
    if isinstance(experts, nn.ModuleList):
        router, top_k = extract_linear(context, gate), block.top_k
        weights = _separate_experts(context, [mlp_modules(context, x) for x in experts])
    elif context.is_stock(gate, "TopKRouter") and instance_forward(gate) is None:
        context.stand_in_for(gate)
        weight, top_k = extract_matrix(context, gate.weight), gate.top_k
        router = None if weight is None else Linear(weight, None, context.compute_dtype)
        if isinstance(experts, DeepSpeedFPExperts) or context.is_stock(experts, "Experts"):
            check_silu(context, experts.act_fn)
            weights = _stacked_experts(context, experts)
    # Stock gives a router other shapes than it gives a projection.
    if router is None or weights is None or isinstance(router.weight, OpaqueModule):
        return extract_opaque(context, block, ())
    matrices, addresses, all_reduce = weights
    if not top_k <= router.out_features == addresses.shape[1]:
        raise Unsupported("num_experts_per_tok or the router does not fit the experts")
    context.graph_key += (top_k, renormalize := context.family.renormalizes(block))
    aligned, table = not (addresses[:3] % 16).any(), upload(addresses, context.device)
    return Experts(router, matrices, table, aligned, RoutingRule(top_k, renormalize), all_reduce)


def _separate_experts(context: Context, modules: list[list[Any]]) -> _ExpertWeights | None:
    """Extract experts that each have their own gate, up and down modules."""
    roles = [[_expert_linear(context, x) for x in role] for role in zip(*modules, strict=True)]
    if any(x is None or x.adapters or x.bias is not None for role in roles for x in role):
        return None
    matrices = tuple([x.weight for x in role if x] for role in roles)
    if any(isinstance(matrix, OpaqueModule) for role in matrices for matrix in role):
        return None
    stored = [[storage_of(matrix) for matrix in role] for role in matrices]
    gates_and_ups, downs = stored[0] + stored[1], stored[2]
    if any(len({(x.kind, x.values.shape) for x in half}) > 1 for half in (gates_and_ups, downs)):
        return None
    all_reduces = {x.all_reduce for x in roles[2] if x}
    if len(all_reduces) > 1 or gates_and_ups[0].values.dtype != downs[0].values.dtype:
        return None
    tensors = [[x.values for x in role] for role in stored]
    tensors += [[x.scales for x in role if x.scales is not None] for role in stored]
    addresses = [[tensor.data_ptr() for tensor in role] for role in tensors if role]
    return _ExpertWeights(matrices, np.array(addresses), all_reduces.pop())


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
    addresses = [x.data_ptr() + np.arange(len(x)) * x.stride(0) * x.itemsize for x in tensors]
    return _ExpertWeights(matrices, np.stack(addresses), extract_all_reduce(context, shard))


def _expert_linear(context: Context, module: nn.Module) -> Linear | None:
    if not isinstance(module, DeepSpeedFPLinear):
        return extract_linear(context, module)
    context.stand_in_for(module)
    weight = _deepspeed_weight(context, module, "weight")
    return None if weight is None else Linear(weight, None, context.compute_dtype)


def _deepspeed_weight(context: Context, module: Any, name: str) -> DeepSpeedFPWeight | None:
    weight = module.matrix(name)
    if weight.groups.device != context.device or not weight.is_readable:
        return None
    context.record(weight.groups)
    return weight
