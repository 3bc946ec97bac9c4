"""Extracts the parts of a layer: norms, attention and the MLP."""

from typing import Any

from torch import nn
from transformers.activations import SiLUActivation

from hfaccel.cache.spec import CacheSpec
from hfaccel.errors import BadSplit, Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.tensors import extract_small_weight
from hfaccel.executors.fused.spec import MLP, Attention
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.operands import AttentionParams, Linear, RMSNorm

MAX_HEAD_DIM = 256


def extract_norm(context: Context, module: Any) -> RMSNorm:
    context.children(module, "RMSNorm")
    context.graph_key.append(module.variance_epsilon)
    weight = extract_small_weight(context, module)
    check_fit(weight.ndim == 1)
    return RMSNorm(weight, module.variance_epsilon)


def extract_attention(context: Context, norm: Any, module: Any, layer_idx: int) -> Attention:
    parts, head_dim = context.children(module, "Attention"), module.head_dim
    if module.training and module.attention_dropout:
        raise Unsupported("attention dropout is active; call model.eval()")
    if module.config is not context.config and vars(module.config) != vars(context.config):
        raise Unsupported("a layer has a config of its own")
    if not module.is_causal:
        raise Unsupported("a layer's attention is not causal")
    if module.layer_idx != layer_idx:
        raise Unsupported("the layers have been reordered")

    qkv = tuple(extract_linear(context, parts[name]) for name in ("q_proj", "k_proj", "v_proj"))
    if context.ranks.tensor is not None:
        _check_sharded_heads(qkv, head_dim, module.num_key_value_groups)
    window = context.family.sliding_window(module)
    if window is not None and window < 2:  # Stock's cache then keeps every token.
        raise Unsupported(f"the sliding window is {window}")
    group, index = add_to_cache(context, layer_idx, qkv[1], head_dim, window)
    params = AttentionParams(index, module.scaling)
    context.graph_key.append(module.scaling)
    if context.family.qk_norm:
        query_norm, key_norm = (extract_norm(context, parts[x]) for x in ("q_norm", "k_norm"))
        check_fit(len(query_norm.weight) == len(key_norm.weight) == head_dim)
        params = params._replace(query_norm=query_norm, key_norm=key_norm)
    output = extract_linear(context, parts["o_proj"])
    return Attention(extract_norm(context, norm), qkv, params, group, output)


def add_to_cache(
    context: Context, layer_idx: int, key: Linear, head_dim: int, sliding_window: int | None
) -> tuple[int, int]:
    """Give a layer its place in the cache: a group, and an index in that group."""
    if head_dim > MAX_HEAD_DIM:
        raise Unsupported(f"the head size, {head_dim}, is above {MAX_HEAD_DIM}")
    check_fit(head_dim > 0 and key.out_features % head_dim == 0)
    spec = CacheSpec(
        num_kv_heads=key.out_features // head_dim,
        head_dim=head_dim,
        dtype=context.compute_dtype,
        device=context.device,
        sliding_window=sliding_window,
        single_slab=not backend_for(context.device).follows_addresses,
    )
    return context.cache_grouper.add(layer_idx, spec)


def extract_mlp(context: Context, norm: Any, module: Any) -> MLP:
    linears = (extract_linear(context, linear) for linear in mlp_modules(context, module))
    return MLP(extract_norm(context, norm), *linears)


def mlp_modules(context: Context, module: Any) -> list[Any]:
    """Return an MLP's gate, up and down modules."""
    parts = context.children(module, "MLP")
    check_silu(context, module.act_fn)
    return [parts[name] for name in context.family.mlp_linears]


def check_silu(context: Context, activation: nn.Module) -> None:
    if type(activation) not in (nn.SiLU, SiLUActivation):
        raise Unsupported(f"the activation is {type(activation).__name__}, not SiLU")
    context.stand_in_for(activation)


def _check_sharded_heads(qkv: tuple[Linear, ...], head_dim: int, group_size: int) -> None:
    """Check that a rank has whole groups of query heads, or part of one with its KV head."""
    queries, keys = (linear.out_features / head_dim for linear in qkv[:2])
    whole = min(queries, keys) >= 1 and queries % 1 == keys % 1 == 0
    grouped = whole and (queries == keys * group_size or (keys == 1 and group_size % queries == 0))
    if not grouped:
        raise BadSplit(
            f"tensor parallelism leaves a rank {queries:g} query heads and {keys:g} KV heads;"
            " choose a number of ranks that divides the model's KV heads"
        )
