"""Published model shapes with random weights, which run as fast as trained ones."""

import tempfile
from typing import Any

import torch
import transformers

from hfaccel.models import register_models


def _shape(hidden: int, inner: int, layers: int, heads: int, num_kv_heads: int, vocab: int) -> dict:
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
SHAPES = {
    "1b": ("llama", _shape(2048, 8192, 16, 32, 8, 128_256) | {"tie_word_embeddings": True}),
    "8b": ("llama", _shape(4096, 14336, 32, 32, 8, 128_256)),
    "mistral-7b": ("mistral", _shape(4096, 14336, 32, 32, 8, 32_000)),
    "qwen2.5-7b": ("qwen2", _shape(3584, 18944, 28, 28, 4, 152_064)),
    "moe": ("mixtral", _shape(4096, 14336, 8, 32, 8, 32_000) | {"num_local_experts": 8}),
    "arctic-2l": ("arctic", _shape(7168, 4864, 2, 56, 8, 32_000) | _ARCTIC_EXPERTS),
    "solar-64l": ("solar", _shape(4096, 11008, 64, 32, 32, 32_000)),
    "gemma": (
        "gemma3_text",
        _shape(2560, 10240, 34, 8, 4, 262_208) | _TIED_WIDE_HEADS | {"sliding_window": 1024},
    ),
    "hybrid": ("qwen3_5_text", _shape(2560, 9216, 32, 16, 4, 248_320) | _TIED_WIDE_HEADS),
    "oss": ("gpt_oss", _shape(2880, 2880, 8, 64, 8, 201_088) | _OSS),
    "mla": ("deepseek_v2", _shape(2048, 10944, 12, 16, 16, 102_400) | _MLA),
    "olmo": ("olmo2", _shape(4096, 11008, 32, 32, 32, 100_352)),
    "llamagen-xl": ("llamagen", {"dim": 1280, "n_layer": 36, "n_head": 20, "block_size": 576}),
    "llamagen-3b": ("llamagen", {"dim": 3200, "n_layer": 24, "n_head": 32, "block_size": 576}),
}


def random_model(name: str, device: torch.device, **overrides: Any) -> Any:
    register_models()
    model_type, shape = SHAPES[name]
    fixed = {"max_position_embeddings": 131_072, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **shape | fixed | overrides)
    torch.manual_seed(0)
    auto = transformers.AutoModel if model_type == "llamagen" else transformers.AutoModelForCausalLM
    with device:
        built = auto.from_config(config, dtype=torch.bfloat16)
    # Loading puts in what users get by default, such as kernels from the Hub.
    return type(built).from_pretrained(
        None, config=config, state_dict=built.state_dict(), dtype=torch.bfloat16, device_map=device
    )


def saved_and_loaded(model: Any, **options: Any) -> Any:
    """Return a copy that has been through the disk and a plain `from_pretrained`."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, device_map="auto", **options)
