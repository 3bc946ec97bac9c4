"""Extracts LlamaGen, whose modules have other names and whose q, k and v are one matrix."""

import itertools
from typing import Any

from torch import Tensor

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.context import Context
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.parts import add_to_cache, extract_mlp, extract_norm
from hfaccel.executors.fused.spec import Attention, Layer, TopModules
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from hfaccel.kernels.operands import AttentionParams


def top_modules(context: Context, model: Any) -> TopModules:
    return TopModules(
        model.tok_embeddings, model.layers, model.norm, model.output, model.rotary_emb
    )


def extract_layer(context: Context, module: Any, layer_idx: int) -> Layer:
    parts = context.children(module, "DecoderLayer")
    attention = _extract_attention(context, parts["attention_norm"], parts["attention"], layer_idx)
    mlp = extract_mlp(context, parts["ffn_norm"], parts["feed_forward"])
    return Layer(None, attention, mlp, None)


def _extract_attention(context: Context, norm: Any, module: Any, layer_idx: int) -> Attention:
    context.children(module, "Attention")
    joined = extract_linear(context, module.wqkv)
    weight, ends = joined.weight, [0, *itertools.accumulate(module.widths)]
    has_extras = joined.adapters or joined.bias is not None
    if has_extras or not isinstance(weight, Tensor | ChannelScaledWeight):
        raise Unsupported("wqkv has an adapter or a bias, or no kernel reads its weight")
    qkv = tuple(joined._replace(weight=weight[a:b]) for a, b in itertools.pairwise(ends))
    group, index = add_to_cache(context, layer_idx, qkv[1], module.head_dim, None)
    params = AttentionParams(index, module.head_dim**-0.5, interleaved_rope=True)
    output = extract_linear(context, module.wo)
    return Attention(extract_norm(context, norm), qkv, params, group, output)
