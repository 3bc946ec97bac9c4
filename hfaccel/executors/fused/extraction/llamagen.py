"""Extracts LlamaGen, whose modules have other names."""

from typing import Any

from hfaccel.executors.fused.extraction.attention import check_head_dim, kv_spec
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.parts import extract_mlp, extract_norm
from hfaccel.executors.fused.layers import Attention, Layer, Mixer
from hfaccel.executors.fused.spec import TopModules
from hfaccel.kernels.operands import AttentionParams


def top_modules(context: Context, model: Any) -> TopModules:
    return TopModules(
        model.tok_embeddings, model.layers, model.norm, model.output, model.rotary_emb
    )


def extract_layer(context: Context, module: Any, layer_idx: int) -> Layer:
    parts = context.children(module, "DecoderLayer")
    attention = _extract_attention(context, parts["attention"], layer_idx)
    output = extract_linear(context, parts["attention"].wo)
    mixer = Mixer(extract_norm(context, parts["attention_norm"]), attention, output)
    mlp = extract_mlp(context, parts["feed_forward"], extract_norm(context, parts["ffn_norm"]))
    return Layer(mixer, mlp)


def _extract_attention(context: Context, module: Any, layer_idx: int) -> Attention:
    context.children(module, "Attention")
    check_head_dim(head_dim := module.head_dim)
    joined = extract_linear(context, module.wqkv)
    num_heads, num_kv_heads = (width // head_dim for width in module.widths[:2])
    check_fit(num_kv_heads > 0 and num_heads % num_kv_heads == 0)
    check_fit(joined.out_features == (num_heads + 2 * num_kv_heads) * head_dim)
    spec = kv_spec(context, num_kv_heads, head_dim, None)
    group, index = context.cache_grouper.add(layer_idx, spec)
    params = AttentionParams(index, head_dim**-0.5, interleaved_rope=True)
    rope = context.rope_pairs.setdefault(None, slice(0, head_dim // 2))
    return Attention((joined,), num_heads, head_dim, params, group, rope)
