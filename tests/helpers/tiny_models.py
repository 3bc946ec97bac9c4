"""Tiny random models of any architecture in the installed transformers, text or vision-language."""
# ruff: noqa: E501

import copy
import inspect
import os

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.helpers.hub import as_loaded

DEVICE = torch.device(os.environ.get("HFACCEL_TEST_DEVICE", "cpu"))
VOCAB_SIZE, WINDOW, IMAGE_TOKEN = 128, 16, 120
TEXT_TYPES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION_TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

# A field is set only where the config has it.
SIZES = dict(
    vocab_size=VOCAB_SIZE, vocab_size_per_layer_input=VOCAB_SIZE, hidden_size=64, intermediate_size=96,
    num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, head_dim=16, global_head_dim=32,
    max_position_embeddings=512, sliding_window=WINDOW, attention_chunk_size=WINDOW,
    pad_token_id=0, bos_token_id=1, eos_token_id=2, ffn_dim=96, word_embed_proj_dim=64, rotary_dim=8,
    num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1,
    moe_intermediate_size=32, shared_expert_intermediate_size=32, intermediate_size_mlp=96,
    shared_intermediate_size=32, moe_shared_expert_intermediate_size=32, first_k_dense_replace=1,
    linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4,
    hidden_size_per_layer_input=16, mamba_d_state=8, mamba_chunk_size=16, ssm_state_size=8,
)  # fmt: skip
LATENT = dict(
    kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16, num_key_value_heads=4
)  # fmt: skip
MAMBA = dict(mamba_n_heads=8, mamba_d_head=16)
EXTRA = {
    "bamba": dict(MAMBA, attn_layer_indices=[1]),
    "falcon_h1": dict(MAMBA, mamba_d_ssm=128),
    "gemma3n_text": dict(
        num_kv_shared_layers=2, laurel_rank=8, activation_sparsity_pattern=[0.5, 0.0, 0.0, 0.0]
    ),
    "gemma4_text": dict(num_kv_shared_layers=2),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], window_size=WINDOW),
    "granitemoehybrid": dict(MAMBA, layer_types=["mamba", "attention"] * 2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "mamba2": dict(num_heads=8, n_groups=1, state_size=8, chunk_size=16),
    "nemotron_h": dict(
        mamba_num_heads=8, mamba_head_dim=16, n_groups=1, chunk_size=16, use_mamba_kernels=False
    ),
}


def settings_for(kind, **overrides):
    config_class = transformers.CONFIG_MAPPING[kind]
    default = config_class()
    sizes = SIZES | LATENT if hasattr(default, "kv_lora_rank") else SIZES
    settings = {
        name: value
        for name, value in sizes.items()
        if name in vars(default)
        or name in default.attribute_map
        or name in inspect.signature(config_class).parameters
        if not isinstance(getattr(config_class, name, None), property)
    }
    if "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
    if kinds := list(dict.fromkeys(vars(default).get("layer_types") or ())):
        settings["layer_types"] = (kinds * 4)[:4]
    return settings | EXTRA.get(kind, {}) | overrides


def randomise(model, seed):
    """The default initialisation gives near-uniform attention and all-ones norms, which hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.add_(0.1 * noise)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return as_loaded(model.to(DEVICE).eval())


def text_model(kind, seed=0, **overrides):
    config = transformers.CONFIG_MAPPING[kind](**settings_for(kind, **overrides))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
            raise ValueError(f"{kind} did not shrink")
    torch.manual_seed(seed)
    return randomise(transformers.AutoModelForCausalLM.from_config(config), seed)


TOWER = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=16,
    patch_size=4,
)
QWEN_TOWER = dict(
    depth=2, hidden_size=32, intermediate_size=48, num_heads=2, patch_size=4, out_hidden_size=64
)
QWEN_TOKENS = dict(video_token_id=121, vision_start_token_id=122, vision_end_token_id=123)


def mrope(*sections, **more):
    return dict(
        rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=sections, **more)
    )


# Text decoder, its settings, the vision tower, other fields, and tokens per 16 x 16 image.
VISION = {
    "llava": ("llama", {}, dict(TOWER, model_type="clip_vision_model"), {}, 16),
    "gemma3": ("gemma3_text", {}, TOWER, dict(mm_tokens_per_image=4), 4),
    "paligemma": ("gemma", {}, dict(TOWER, model_type="siglip_vision_model"), dict(projection_dim=64, hidden_size=64), 16),
    "idefics3": ("llama", {}, TOWER, {}, 4),
    "smolvlm": ("llama", {}, TOWER, {}, 4),
    "mistral3": ("mistral", {}, dict(TOWER, model_type="pixtral", head_dim=16), {}, 4),
    "mistral3-ministral3": ("ministral3", {}, dict(TOWER, model_type="pixtral", head_dim=16), {}, 4),
    "paligemma-2": ("gemma2", {}, dict(TOWER, model_type="siglip_vision_model"), dict(projection_dim=64, hidden_size=64), 16),
    "gemma4_unified": ("gemma4_unified_text", dict(use_bidirectional_attention="vision"), dict(patch_size=4, pooling_kernel_size=2, mm_embed_dim=32, mm_posemb_size=4, output_proj_dims=32), dict(video_token_id=121, audio_token_id=122), 4),
    "gemma4": ("gemma4_text", dict(use_bidirectional_attention="vision", hidden_size_per_layer_input=8, vocab_size_per_layer_input=128), dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, head_dim=16, patch_size=4, pooling_kernel_size=2, position_embedding_size=8), dict(video_token_id=121, audio_token_id=122), 4),
    "qwen2_vl": ("qwen2_vl_text", mrope(2, 3, 3), dict(depth=2, embed_dim=32, hidden_size=64, num_heads=2, patch_size=4), QWEN_TOKENS, 4),
    "qwen2_5_vl": ("qwen2_5_vl_text", mrope(2, 3, 3), dict(QWEN_TOWER, fullatt_block_indexes=[1], window_size=16), QWEN_TOKENS, 4),
    "qwen3_vl": ("qwen3_vl_text", mrope(4, 2, 2), dict(QWEN_TOWER, deepstack_visual_indexes=[0], num_position_embeddings=16), QWEN_TOKENS, 4),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", mrope(4, 2, 2), dict(QWEN_TOWER, deepstack_visual_indexes=[0], num_position_embeddings=16), QWEN_TOKENS, 4),
    "qwen3_5": ("qwen3_5_text", mrope(2, 1, 1, partial_rotary_factor=0.5), dict(QWEN_TOWER, num_position_embeddings=16), QWEN_TOKENS, 4),
}  # fmt: skip


def vision_model(kind, seed=0):
    text, text_fields, tower, fields, _ = VISION[kind]
    config = transformers.CONFIG_MAPPING[kind.partition("-")[0]](
        text_config=dict(settings_for(text, **text_fields), model_type=text),
        vision_config=dict(tower),
        **fields,
    )
    config.image_token_id = IMAGE_TOKEN
    torch.manual_seed(seed)
    return randomise(transformers.AutoModelForImageTextToText.from_config(config), seed)


def text_prompts(*lengths, seed=0):
    """Left-padded `input_ids` and `attention_mask`."""
    ids = torch.randint(
        3, 100, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed)
    )
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def image_prompts(kind, *lengths, seed=0):
    """As `text_prompts`, with one image before each row's last three tokens."""
    inputs, rows, count = text_prompts(*lengths, seed=seed), len(lengths), VISION[kind][-1]
    ids = inputs["input_ids"]
    ids[:, -3 - count : -3] = IMAGE_TOKEN
    is_image = (ids == IMAGE_TOKEN).long()
    pixels = torch.randn(rows, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    if kind.startswith("qwen"):
        ids[:, -4 - count], ids[:, -3] = (
            QWEN_TOKENS["vision_start_token_id"],
            QWEN_TOKENS["vision_end_token_id"],
        )
        pixels = pixels.reshape(rows * 16, 48).repeat(1, 2)
        inputs |= {
            "image_grid_thw": torch.tensor([[1, 4, 4]] * rows),
            "mm_token_type_ids": is_image,
        }
    elif kind in ("idefics3", "smolvlm"):
        pixels = pixels[:, None]
    elif kind == "gemma4_unified":
        pixels = pixels.view(rows, 4, -1)
        places = torch.cartesian_prod(*[torch.arange(2)] * 2).expand(rows, -1, -1)
        inputs |= {"image_position_ids": places, "mm_token_type_ids": is_image}
    elif kind == "gemma4":
        pixels = pixels.view(rows, 16, -1)
        places = torch.cartesian_prod(*[torch.arange(4)] * 2).expand(rows, -1, -1)
        inputs |= {"image_position_ids": places, "mm_token_type_ids": is_image}
    elif kind.startswith("paligemma"):
        inputs["token_type_ids"] = torch.zeros_like(is_image)
    elif kind.startswith("mistral3"):
        inputs["image_sizes"] = torch.tensor([[16, 16]] * rows)
    elif kind == "gemma3":
        inputs["token_type_ids"] = is_image
    return {name: value.to(DEVICE) for name, value in (inputs | {"pixel_values": pixels}).items()}


AUDIO_TOKEN = 120
# The class, its text decoder, other fields, tokens per sound, and the shape of a sound's features.
AUDIO = {
    "qwen2_audio": ("Qwen2AudioForConditionalGeneration", "qwen2", dict(
        audio_config=dict(model_type="qwen2_audio_encoder", num_mel_bins=8, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=32, d_model=32, max_source_positions=16),
    ), 8, (8, 32)),
    "granite_speech": ("GraniteSpeechForConditionalGeneration", "granite", dict(
        encoder_config=dict(input_dim=8, num_layers=2, hidden_dim=32, num_heads=2, dim_head=16, output_dim=8, context_size=10, max_pos_emb=16, conv_kernel_size=3),
        projector_config=dict(model_type="blip_2_qformer", hidden_size=32, encoder_hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, cross_attention_frequency=1),
        has_lora_adapter=False,
    ), 6, (30, 8)),
}  # fmt: skip


def audio_model(kind, seed=0):
    name, text, fields, _, _ = AUDIO[kind]
    text_config = dict(settings_for(text), model_type=text)
    config = transformers.CONFIG_MAPPING[kind](
        text_config=text_config, audio_token_index=AUDIO_TOKEN, **copy.deepcopy(fields)
    )
    torch.manual_seed(seed)
    return randomise(getattr(transformers, name)(config), seed)


def audio_prompts(kind, *lengths, seed=0):
    """As `text_prompts`, with one sound before each row's last three tokens."""
    *_, count, shape = AUDIO[kind]
    inputs = text_prompts(*lengths, seed=seed)
    inputs["input_ids"][:, -3 - count : -3] = AUDIO_TOKEN
    features = torch.randn(len(lengths), *shape, generator=torch.Generator().manual_seed(seed))
    if kind == "qwen2_audio":
        inputs["feature_attention_mask"] = torch.ones_like(features[:, 0], device=DEVICE).long()
    return inputs | {"input_features": features.to(DEVICE)}
