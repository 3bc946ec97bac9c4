"""Extracts DeepSeek's latent attention."""

from typing import Any

import torch

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.attention import attention_parts, kv_spec, rope_pairs
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.parts import extract_norm
from hfaccel.executors.fused.layers import LatentAttention, norms_fit
from hfaccel.kernels.gemm.weights import OpaqueModule, rounds_input
from hfaccel.kernels.latent_attention.operands import LatentDims, LatentParams
from hfaccel.kernels.latent_attention.tiles import LARGEST_DIMS, kernels_fit


def extract_latent_attention(context: Context, module: Any, layer_idx: int) -> LatentAttention:
    parts = attention_parts(context, module, layer_idx)
    family = context.family
    latent_dim = module.kv_lora_rank
    rope_dim = module.qk_rope_head_dim
    nope_dim = module.qk_nope_head_dim
    value_dim = module.v_head_dim
    check_fit(min(latent_dim, rope_dim, nope_dim, value_dim) > 0)

    query_expansion = None
    if module.q_lora_rank is None:
        first = query = extract_linear(context, parts["q_proj"])
    else:
        first, query = (extract_linear(context, parts[x]) for x in ("q_a_proj", "q_b_proj"))
        query_expansion = (query_norm := extract_norm(context, parts["q_a_layernorm"]), query)
        check_fit(query.weight.shape[1] == first.out_features)
        check_fit(norms_fit(first.out_features, query_norm))
    compression = extract_linear(context, parts["kv_a_proj_with_mqa"])
    expansion = extract_linear(context, parts["kv_b_proj"])
    if isinstance(expansion.weight, OpaqueModule) or expansion.bias is not None:
        raise Unsupported("`kv_b_proj` has a bias, or no kernel reads its weight")
    if rounds_input(weight := expansion.weight):
        # Stock rounds stored latents again, and only this scheme then leaves them as they are.
        is_dynamic_fp8 = weight.packing.kind == "fp8" and weight.input_scale is None
        if expansion.adapters or not is_dynamic_fp8:
            raise Unsupported(
                "`kv_b_proj` rounds its input, so it cannot be folded into the queries"
            )
        context.rounds_kv = True
    norm = extract_norm(context, parts["kv_a_layernorm"])

    num_heads, remainder = divmod(query.out_features, nope_dim + rope_dim)
    check_fit(num_heads > 0 and not remainder and module.qk_head_dim == nope_dim + rope_dim)
    check_fit(expansion.weight.shape == (num_heads * (nope_dim + value_dim), latent_dim))
    check_fit(compression.out_features == latent_dim + rope_dim and norms_fit(latent_dim, norm))
    check_fit(module.num_key_value_groups == 1)
    if not kernels_fit(dims := LatentDims(num_heads, latent_dim, rope_dim, nope_dim, value_dim)):
        raise Unsupported(f"latent attention has {dims}, and the most is {LARGEST_DIMS}")

    spec = kv_spec(context, 1, latent_dim + rope_dim, None)._replace(latent_dim=latent_dim)
    group, index = context.cache_grouper.add(layer_idx, spec)
    # Complex numbers keep a pair together. Otherwise stock moves its channels apart to turn it.
    interleaved = bool(family.interleaved_rope(module))
    form = (nope_dim, value_dim, interleaved, interleaved and family.rotary_form != "complex")
    params = LatentParams(index, module.scaling, norm, torch.empty(0), *form)
    context.graph_key += (module.scaling, *form)
    rope = rope_pairs(context, layer_idx, rope_dim)
    return LatentAttention((first, compression), query_expansion, expansion, params, group, rope)
