"""Extracts models whose modules have Llama's names."""

from typing import Any

from hfaccel.executors.fused.extraction.context import Context
from hfaccel.executors.fused.extraction.moe import extract_experts
from hfaccel.executors.fused.extraction.parts import extract_attention, extract_mlp, extract_norm
from hfaccel.executors.fused.spec import Layer, MoE, TopModules


def top_modules(context: Context, model: Any) -> TopModules:
    base = context.children(model.model, "Model")
    return TopModules(
        base["embed_tokens"], base["layers"], base["norm"], model.lm_head, base["rotary_emb"]
    )


def extract_layer(context: Context, module: Any, layer_idx: int) -> Layer:
    parts, family = context.children(module, "DecoderLayer"), context.family
    norm, block = parts["post_attention_layernorm"], parts[family.feed_forward]
    mlp, moe = None, None
    if family.defines(type(block), "SparseMoeBlock"):
        moe = MoE(extract_norm(context, norm), extract_experts(context, block))
        if "residual_mlp" in parts:
            mlp = extract_mlp(context, parts["residual_layernorm"], parts["residual_mlp"])
    elif family.defines(type(block), "DenseBlock"):
        mlp = extract_mlp(context, norm, context.children(block, "DenseBlock")["mlp"])
    else:
        mlp = extract_mlp(context, norm, block)
    attention = extract_attention(context, parts["input_layernorm"], parts["self_attn"], layer_idx)
    context.graph_key.append(skips := family.skips(module))
    return Layer(skips, attention, mlp, moe)
