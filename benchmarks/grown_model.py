"""Grows a small trained Llama to Llama 8B's cost, without changing what it computes.

Speculation needs trained weights, and what it gains depends on the cost of a step. The grown model
has the small one's vocabulary and, up to rounding, its logits.
"""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_NORMS = ("input_layernorm", "post_attention_layernorm")
_LINEARS = ("self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@torch.no_grad()
def grow(
    small: Any,
    hidden: int = 4096,
    feed_forward: int = 14336,
    layers: int = 32,
    heads: int = 64,
    kv_heads: int = 16,
) -> Any:
    """Weights whose results nothing reads stay random, so that the card draws its usual power."""
    old = small.config
    width = old.hidden_size
    shrink = width / hidden  # The residual's new channels stay zero, which lowers its mean square.
    config = copy.deepcopy(old)
    config.update(
        {
            "hidden_size": hidden,
            "intermediate_size": feed_forward,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "rms_norm_eps": old.rms_norm_eps * shrink,
            "tie_word_embeddings": False,
        }
    )
    with small.device:
        big = AutoModelForCausalLM.from_config(config, dtype=small.dtype).eval()
    big.generation_config = copy.deepcopy(small.generation_config)
    big.model.embed_tokens.weight.zero_()[:, :width] = small.model.embed_tokens.weight
    big.lm_head.weight[:, :width] = small.lm_head.weight
    big.model.norm.weight[:width] = small.model.norm.weight.float() * shrink**0.5
    for layer in big.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()

    # Each old query head keeps its KV head.
    group = old.num_attention_heads // old.num_key_value_heads
    old_heads = torch.arange(old.num_attention_heads)
    new_heads = old_heads // group * (heads // kv_heads) + old_heads % group
    queries = (new_heads[:, None] * old.head_dim + torch.arange(old.head_dim)).flatten()
    for layer, source in zip(big.model.layers, small.model.layers, strict=False):
        for name in _NORMS:
            weight = source.get_submodule(name).weight
            layer.get_submodule(name).weight[:width] = weight.float() * shrink**0.5
        for name in _LINEARS:
            weight = source.get_submodule(name).weight
            layer.get_submodule(name).weight[: weight.shape[0], : weight.shape[1]] = weight
        layer.self_attn.q_proj.weight[queries, :width] = source.self_attn.q_proj.weight
        layer.self_attn.o_proj.weight[:width, queries] = source.self_attn.o_proj.weight
    return big
