"""Settings and assertions that tests of whole models share."""

import importlib.util

import pytest
import torch

import hfaccel
from hfaccel.engine import graph_capture
from hfaccel.executors.fused.bits import bits_note
from tests.helpers.cards import has_fast_dot
from tests.helpers.pairs import DEVICE, assert_accelerated, prompts

_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 48}
_MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_GEMMA = _MIXED_WINDOWS | {"head_dim": 16, "tie_word_embeddings": False}
_SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_GROUPED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_DEEPSEEK = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 8.0,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.8,
}
_GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
# Settings with which what is special about a family changes the answer.
TINY = {
    "mixtral": _EXPERTS | {"head_dim": 16},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "arctic": _EXPERTS | {"moe_layer_frequency": 1, "parallel_attn_mlp_res": True},
    "solar": {
        "num_hidden_layers": 4,
        "bskcn_1": [0, 2],
        "bskcn_2": [1],
        "bskcn_3": [1, 3],
        "bskcn_4": [3],
    },
    "ministral": _MIXED_WINDOWS | {"head_dim": 16},
    "qwen2_moe": _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT,
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _SHARED_EXPERT,
    "gemma2": _GEMMA
    | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0},
    "gemma3": _GEMMA | {"query_pre_attn_scalar": 20},
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * _MIXED_WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 104,
        "hidden_size_per_layer_input": 8,
    },
    "phi3": {"partial_rotary_factor": 0.75},
    "glm4": {"head_dim": 16},
    "olmo2": {},
    "olmo3": _MIXED_WINDOWS,
    "granite": _GRANITE,
    "smollm3": {"no_rope_layers": [1, 0], "tie_word_embeddings": False},
    "gpt_oss": _EXPERTS | _MIXED_WINDOWS | {"head_dim": 16, "swiglu_limit": 2.0},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 24},
    "ministral3": {"head_dim": 16, "rope_parameters": _GROWING_QUERIES},
    "gemma4_moe": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified": _GEMMA4,
    "glm4_moe": _GROUPED_EXPERTS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 24, "n_group": 1, "topk_group": 1},
    "granite4": _GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 112,
    },
}
ON_GPU = DEVICE.type == "cuda"
RETURNED = {"return_dict_in_generate": True}
needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")


def ids_of(length, seed=0):
    return prompts(length, seed=seed)["input_ids"]


def same_state(first, second):
    states = [module.state_dict() for module in (first, second)]
    return list(states[0]) == list(states[1]) and all(
        map(torch.equal, *(x.values() for x in states))
    )


def assert_on_graphs(model):
    assert_accelerated(model)
    assert hfaccel.report(model).cuda_graph == graph_capture.works_on(DEVICE)


def speed_notes(report):
    """Leave out what a card says of every model in some dtype: on rounding, or Turing's on fp16."""
    notes = [note for note in report.notes if not note.startswith(bits_note(""))]
    return [note for note in notes if has_fast_dot() or "fast only in fp16" not in note]
