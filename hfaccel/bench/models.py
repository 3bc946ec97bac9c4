"""Published model shapes with random weights, which run as fast as trained ones."""

import tempfile
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from hfaccel.models import register_models


class Shape(NamedTuple):
    model_type: str
    settings: dict[str, Any]  # Of its config.
    description: str  # For `hfaccel bench --help`.


def _sizes(hidden: int, inner: int, layers: int, heads: int, num_kv_heads: int, vocab: int) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": num_kv_heads,
        "vocab_size": vocab,
    }


_ARCTIC_EXPERTS = {
    "num_local_experts": 128,
    "num_experts_per_tok": 2,
    "moe_layer_frequency": 1,
    "parallel_attn_mlp_res": True,
}
_TIED_WIDE_HEADS = {"head_dim": 256, "tie_word_embeddings": True}
_OSS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
_MLA = {
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
_GEMMA4 = _TIED_WIDE_HEADS | {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
}
_GEMMA4_EXPERTS = {
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_GRANITE4 = {
    "layer_types": ["attention"] * 40,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "shared_intermediate_size": 8192,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 1 / 64,
    "logits_scaling": 10.0,
}
SHAPES = {
    "1b": Shape(
        "llama",
        _sizes(2048, 8192, 16, 32, 8, 128_256) | {"tie_word_embeddings": True},
        "Llama 3.2 1B",
    ),
    "8b": Shape("llama", _sizes(4096, 14336, 32, 32, 8, 128_256), "Llama 3.1 8B"),
    "mistral-7b": Shape(
        "mistral", _sizes(4096, 14336, 32, 32, 8, 32_000), "Mistral 7B, with a sliding window"
    ),
    "qwen2.5-7b": Shape("qwen2", _sizes(3584, 18944, 28, 28, 4, 152_064), "Qwen2.5 7B"),
    "moe": Shape(
        "mixtral",
        _sizes(4096, 14336, 8, 32, 8, 32_000) | {"num_local_experts": 8},
        "Eight layers of Mixtral 8x7B, a mixture of experts",
    ),
    "arctic-2l": Shape(
        "arctic",
        _sizes(7168, 4864, 2, 56, 8, 32_000) | _ARCTIC_EXPERTS,
        "Two layers of Snowflake Arctic, with very many experts",
    ),
    "solar-64l": Shape(
        "solar",
        _sizes(4096, 11008, 64, 32, 32, 32_000),
        "A deep Solar model, whose later layers blend in earlier ones' results",
    ),
    "gemma": Shape(
        "gemma3_text",
        _sizes(2560, 10240, 34, 8, 4, 262_208) | _TIED_WIDE_HEADS | {"sliding_window": 1024},
        "Gemma 3 4B, with a sliding window in most layers",
    ),
    "hybrid": Shape(
        "qwen3_5_text",
        _sizes(2560, 9216, 32, 16, 4, 248_320) | _TIED_WIDE_HEADS,
        "Qwen3.5 4B, with recurrent state in place of attention in most layers",
    ),
    "oss": Shape(
        "gpt_oss",
        _sizes(2880, 2880, 8, 64, 8, 201_088) | _OSS,
        "Eight layers of gpt-oss, a mixture of experts",
    ),
    "mla": Shape(
        "deepseek_v2",
        _sizes(2048, 10944, 12, 16, 16, 102_400) | _MLA,
        "Twelve layers of DeepSeek-V2-Lite, with latent attention and experts",
    ),
    "olmo": Shape("olmo2", _sizes(4096, 11008, 32, 32, 32, 100_352), "OLMo 2 7B"),
    # What these leave out is their config class's default.
    "ministral": Shape("ministral3", _sizes(4096, 14336, 34, 32, 8, 131_072), "Ministral 3 8B"),
    "granite": Shape(
        "granitemoehybrid", _sizes(2560, 8192, 40, 40, 8, 100_352) | _GRANITE4, "Granite 4.0 Micro"
    ),
    "gemma-12b": Shape(
        "gemma4_unified_text",
        _sizes(3840, 15360, 48, 16, 8, 262_144) | _GEMMA4 | {"num_global_key_value_heads": 1},
        "Gemma 4 12B",
    ),
    "gemma-26b": Shape(
        "gemma4_text",
        _sizes(2816, 2112, 30, 16, 8, 262_144) | _GEMMA4 | _GEMMA4_EXPERTS,
        "Gemma 4 26B, with experts beside each MLP",
    ),
    "glm-air": Shape(
        "glm4_moe",
        _sizes(4096, 10944, 12, 96, 8, 151_552) | {"head_dim": 128, "attention_bias": True},
        "Twelve layers of GLM-4.5-Air, a mixture of experts",
    ),
    "glm-flash": Shape(
        "glm4_moe_lite",
        _sizes(2048, 10240, 47, 20, 20, 154_880),
        "GLM-4.7-Flash, with latent attention and experts",
    ),
    "qwen-moe": Shape(
        "qwen3_moe",
        _sizes(2048, 6144, 12, 32, 4, 151_936) | {"head_dim": 128, "norm_topk_prob": True},
        "Twelve layers of Qwen3-30B-A3B, with many small experts",
    ),
    "llamagen-xl": Shape(
        "llamagen",
        {"dim": 1280, "n_layer": 36, "n_head": 20, "block_size": 576},
        "LlamaGen XL, which makes pictures",
    ),
    "llamagen-3b": Shape(
        "llamagen",
        {"dim": 3200, "n_layer": 24, "n_head": 32, "block_size": 576},
        "LlamaGen 3B, which makes pictures",
    ),
}


def config_of(name: str, **overrides: Any) -> Any:
    register_models()
    model_type, settings, _ = SHAPES[name]
    fixed = {"max_position_embeddings": 131_072, "eos_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **settings | fixed | overrides)


def random_model(name: str, device: torch.device, **overrides: Any) -> Any:
    config = config_of(name, **overrides)
    torch.manual_seed(0)
    is_text = config.model_type != "llamagen"
    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModel
    with device:
        built = auto.from_config(config, dtype=torch.bfloat16)
    # Loading puts in what users get by default, such as kernels from the Hub. It takes the weights
    # as they are, but would first reserve as much memory again.
    options = {"config": config, "dtype": torch.bfloat16, "device_map": device}
    with mock.patch("transformers.modeling_utils.caching_allocator_warmup"):
        return type(built).from_pretrained(None, state_dict=built.state_dict(), **options)


def saved_and_loaded(model: Any, **options: Any) -> Any:
    """Return a copy that has been through the disk and a plain `from_pretrained`."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, device_map="auto", **options)
