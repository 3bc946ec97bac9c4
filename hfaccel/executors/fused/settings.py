"""Readers of the settings that several families' records share."""

import functools
import inspect
from typing import Any

from transformers.integrations import sdpa_attention

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.rotary import QueryGrowth
from hfaccel.kernels.moe.operands import RoutingRule


def config_window(attention: Any) -> int | None:
    return attention.config.sliding_window


def layer_window(attention: Any) -> int | None:
    """Return a layer's window. Masks take it from the config, and FlashAttention from the layer."""
    config = attention.config
    kind = config.layer_types[attention.layer_idx]
    if kind not in ("full_attention", "sliding_attention"):
        raise Unsupported(f"a layer's type is {kind!r}")
    window = config.sliding_window if kind == "sliding_attention" else None
    if getattr(attention, "sliding_window", None) != window:
        raise Unsupported("the config's sliding window is not the layer's; load the model again")
    return window


def mask_window(attention: Any) -> int | None:
    """Return the window of a layer that does not pass it on to FlashAttention."""
    window = layer_window(attention)
    if window is not None and "flash" in (attention.config._attn_implementation or ""):
        raise Unsupported("FlashAttention ignores this model's sliding window")
    return window


def attention_softcap(attention: Any) -> float | None:
    """Return the softcap that stock applies. With sdpa, older releases leave it out."""
    softcap = attention.attn_logit_softcapping
    if softcap is None or attention.config._attn_implementation != "sdpa":
        return softcap
    if _sdpa_refuses_softcap():
        raise Unsupported("sdpa has no softcap; set attn_implementation='eager'")
    return None


def final_softcap(config: Any) -> float | None:
    return config.final_logit_softcapping


def ministral3_growth(config: Any) -> QueryGrowth:
    names = ("llama_4_scaling_beta", "original_max_position_embeddings")
    rate, span = map(config.rope_parameters.get, names)
    if rate is None or span is None:
        raise Unsupported(f"`rope_parameters` lacks {' or '.join(names)}")
    return QueryGrowth(rate, span)


def granite_hybrid_parts(base_model: Any) -> str | None:
    if any(getattr(layer, "mamba", None) is not None for layer in base_model.layers):
        return "Mamba layers"
    if any(getattr(layer, "has_experts", False) for layer in base_model.layers):
        return "Granite's experts"
    return "a model without RoPE" if base_model.rotary_emb is None else None


def qwen_routing(block: Any) -> RoutingRule:
    return RoutingRule(block.gate.top_k, block.gate.norm_topk_prob)


def deepseek_v2_routing(block: Any) -> RoutingRule:
    gate = block.gate
    rule = RoutingRule(gate.top_k, False, scale=gate.routed_scaling_factor)
    if gate.topk_method == "greedy":
        return rule
    if gate.topk_method != "group_limited_greedy":
        raise Unsupported(f"`topk_method` is {gate.topk_method!r}")
    return rule._replace(num_groups=gate.num_group, top_groups=gate.topk_group)


def deepseek_v3_routing(block: Any) -> RoutingRule:
    gate = block.gate
    return RoutingRule(
        gate.top_k,
        gate.norm_topk_prob,
        sigmoid=True,
        scale=gate.routed_scaling_factor,
        choice_bias=gate.e_score_correction_bias,
        num_groups=gate.num_group,
        top_groups=gate.topk_group,
    )


def gemma4_placeholders(config: Any) -> tuple[tuple[int, int], ...]:
    ids = (config.image_token_id, config.video_token_id, config.audio_token_id)
    return tuple((x, config.text_config.pad_token_id) for x in ids if x is not None)


@functools.cache
def _sdpa_refuses_softcap() -> bool:
    return "softcap" in inspect.unwrap(sdpa_attention.sdpa_attention_forward).__code__.co_consts
