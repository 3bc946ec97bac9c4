"""Extracts attention over keys and values, and what latent attention shares with it."""

from typing import Any

import torch

from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.errors import BadSplit, Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.parts import extract_norm
from hfaccel.executors.fused.extraction.tensors import extract_small_tensor
from hfaccel.executors.fused.layers import Attention, norms_fit
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.operands import AttentionParams, Linear
from hfaccel.quantization.formats.compressed import KV_CACHE_HOME, read_kv_scales
from hfaccel.quantization.kv_scales import LayerScales

MAX_HEAD_DIM = 512
# Other implementations refuse sinks, or ignore them.
_ATTENTIONS_WITH_SINKS = ("eager", "flex_attention", "kernels-community/vllm-flash-attn3")


def extract_attention(context: Context, module: Any, layer_idx: int) -> Attention:
    family = context.family
    kv_scales = read_kv_scales(module)
    parts = attention_parts(context, module, layer_idx, KV_CACHE_HOME if kv_scales else None)
    if kv_scales:
        context.kv_scales[layer_idx] = (context.record(kv_scales[0]), context.record(kv_scales[1]))
    head_dim = module.head_dim
    window = family.sliding_window(module)
    if window is not None and window < 2:  # Stock's cache then keeps every token.
        raise Unsupported(f"the sliding window is {window}")
    if module.scaling <= 0:  # The kernels mask scores, and find the largest, before they scale.
        raise Unsupported(f"attention is scaled by {module.scaling}")
    source = _kv_source(context, module) if family.shared_kv else None
    names = ["qkv_proj"] if family.joined_qkv else ["q_proj", "k_proj", "v_proj"]
    if source or (family.shared_kv and module.v_proj is None):
        names = names[: 1 if source else 2]
    inputs = tuple(extract_linear(context, parts[name]) for name in names)

    num_heads, num_kv_heads = _count_heads(context, module, inputs, source)
    spec = kv_spec(context, num_kv_heads, head_dim, window)
    if source is None:
        group, index = context.cache_grouper.add(layer_idx, spec)
    else:
        group = source.cache_group
        index = source.params.layer
        if context.cache_grouper.groups()[group][0] != spec:
            raise Unsupported("a layer reads KV from another device, or of another shape")

    params = AttentionParams(
        index,
        module.scaling,
        norms_span_heads=family.qk_norm == "across heads",
        interleaved_rope=family.interleaved_rope(module),
        softcap=family.softcap(module),
    )
    context.graph_key.append((*params, num_heads, len(inputs), group))
    if family.uses_qk_norm(module):
        params = _with_norms(context, parts, params, source is None)
    sizes = (num_heads, num_kv_heads) if params.norms_span_heads else (1, 1)
    check_fit(norms_fit(sizes[0] * head_dim, params.query_norm))
    check_fit(norms_fit(sizes[1] * head_dim, params.key_norm, params.value_norm))
    if family.sinks:
        params = params._replace(sinks=_extract_sinks(context, module, num_heads))

    rope = rope_pairs(context, layer_idx, head_dim) if family.uses_rope(module) else None
    context.graph_key.append(rope is None)
    grows = family.query_growth(context.config) is not None
    attention = Attention(
        inputs, num_heads, head_dim, params, group, rope, family.gated_attention, grows
    )
    if family.shared_kv and module.store_full_length_kv:
        context.kv_sources[module.layer_type] = attention
    return attention


def attention_parts(
    context: Context, module: Any, layer_idx: int, hooks_from: str | None = None
) -> dict[str, Any]:
    """Check what any attention has to satisfy, and return its submodules."""
    parts = context.children(module, "Attention", hooks_from)
    if module.training and module.attention_dropout:
        raise Unsupported("`attention_dropout` is active; call model.eval() or set it to 0")
    if module.config is not context.config and vars(module.config) != vars(context.config):
        raise Unsupported("a layer has a config of its own")
    if not module.is_causal:
        raise Unsupported("a layer's attention is not causal")
    if module.layer_idx != layer_idx:
        raise Unsupported("the layers have been reordered")
    return parts


def cache_groups(context: Context) -> tuple[CacheGroup, ...]:
    """Group the layers' KV. Where the checkpoint has it rounded to FP8, it is stored so."""
    groups = tuple(CacheGroup(*group) for group in context.cache_grouper.groups())
    if not context.kv_scales:
        return groups
    context.depends_on_values = True
    context.rounds_kv = True
    return tuple(group._replace(scales=_read_scales(context, group.layers)) for group in groups)


def _read_scales(context: Context, layers: tuple[int, ...]) -> LayerScales:
    if not all(layer in context.kv_scales for layer in layers):
        raise Unsupported("only some layers round their keys and values")
    scales = torch.cat([x.view(1) for layer in layers for x in context.kv_scales[layer]]).cpu()
    if not (scales.isfinite() & (scales > 0)).all():
        raise Unsupported("a `k_scale` or `v_scale` is not a positive number")
    return tuple(map(tuple, scales.view(-1, 2).tolist()))


def kv_spec(context: Context, num_kv_heads: int, head_dim: int, window: int | None) -> CacheSpec:
    single_slab = not backend_for(context.device).follows_addresses
    return CacheSpec(
        num_kv_heads, head_dim, context.compute_dtype, context.device, window, single_slab
    )


def rope_pairs(context: Context, layer_idx: int, head_dim: int) -> slice:
    """Give a layer its pairs in `BatchInfo.cos_sin`. Some families have a RoPE per layer type."""
    rotary = context.rotary
    by_type = context.rope_pairs
    kind = context.config.layer_types[layer_idx] if isinstance(rotary.rope_type, dict) else None
    if kind not in by_type:
        inv_freq = getattr(rotary, f"{kind}_inv_freq" if kind else "inv_freq", None)
        if inv_freq is None:
            raise Unsupported(f"the rotary embedding has no frequencies for {kind}")
        start = max((pairs.stop for pairs in by_type.values()), default=0)
        by_type[kind] = slice(start, start + len(inv_freq))
    pairs = by_type[kind]
    rope_dim = 2 * (pairs.stop - pairs.start)
    check_fit(0 < rope_dim <= head_dim if context.family.partial_rope else rope_dim == head_dim)
    context.graph_key += (pairs.start, pairs.stop)
    return pairs


def check_head_dim(head_dim: int) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise Unsupported(f"the head size, {head_dim}, is above {MAX_HEAD_DIM}")
    check_fit(head_dim > 0)


def _kv_source(context: Context, module: Any) -> Attention | None:
    if not module.is_kv_shared_layer:
        return None
    if module.layer_type not in context.kv_sources:
        raise Unsupported("a layer shares the KV of a layer that this process does not have")
    return context.kv_sources[module.layer_type]


def _count_heads(
    context: Context, module: Any, inputs: tuple[Linear, ...], source: Attention | None
) -> tuple[int, int]:
    """Return this rank's numbers of query heads and KV heads."""
    check_head_dim(head_dim := module.head_dim)
    family = context.family
    sizes = [linear.out_features / head_dim for linear in inputs]
    if family.joined_qkv:
        queries = context.config.num_attention_heads
        keys = module.num_key_value_heads
        check_fit(sizes == [queries + 2 * keys])
    else:
        queries = sizes[0] / 2 if family.gated_attention else sizes[0]
        keys = source.inputs[1].out_features / head_dim if source else sizes[1]
        check_fit(len(set(sizes[1:])) <= 1)
    group_size = module.num_key_value_groups
    whole = queries % 1 == keys % 1 == 0
    whole &= min(queries, keys) >= 1
    # A rank has whole groups of query heads, or part of one with its KV head.
    grouped = whole and (queries == keys * group_size or (keys == 1 and group_size % queries == 0))
    if context.ranks.tensor is not None and not grouped:
        raise BadSplit(
            f"tensor parallelism leaves a rank {queries:g} query heads and {keys:g} KV heads;"
            " choose a number of ranks that divides the model's KV heads"
        )
    check_fit(whole and queries % keys == 0)
    return int(queries), int(keys)


def _with_norms(
    context: Context, parts: dict[str, Any], params: AttentionParams, has_own_kv: bool
) -> AttentionParams:
    family = context.family
    if family.qk_norm:
        params = params._replace(query_norm=extract_norm(context, parts["q_norm"]))
    if family.qk_norm and has_own_kv:
        params = params._replace(key_norm=extract_norm(context, parts["k_norm"]))
    if family.value_norm and has_own_kv:
        params = params._replace(value_norm=extract_norm(context, parts["v_norm"]))
    return params


def _extract_sinks(context: Context, module: Any, num_heads: int) -> Any:
    implementation = context.config._attn_implementation or "eager"
    if implementation not in _ATTENTIONS_WITH_SINKS:
        raise Unsupported(f"the attention implementation, {implementation!r}, may ignore sinks")
    sinks = extract_small_tensor(context, module.sinks)
    check_fit(sinks.shape == (num_heads,))
    return sinks
