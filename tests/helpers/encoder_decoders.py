"""Tiny random encoder-decoders of any type in the installed transformers, and inputs for them."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.helpers.tiny_models import DEVICE, SIZES, VOCAB_SIZE, randomise, text_prompts

_AUTO_CLASSES = {
    transformers.AutoModelForImageTextToText: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    transformers.AutoModelForSpeechSeq2Seq: "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    transformers.AutoModelForSeq2SeqLM: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
}
AUTO_CLASSES = {
    kind: auto for auto, name in _AUTO_CLASSES.items() for kind in getattr(modeling_auto, name)
}
MEL_BINS, IMAGE_SIZE = 8, 16
# A field is set only where the config has it.
_SIZES = SIZES | dict(
    d_model=64, d_kv=16, d_ff=96, num_layers=2, num_decoder_layers=2, num_encoder_layers=2,
    num_hidden_layers=2, num_heads=4, encoder_layers=2, decoder_layers=2, encoder_ffn_dim=96,
    decoder_ffn_dim=96, encoder_attention_heads=4, decoder_attention_heads=4, num_mel_bins=MEL_BINS,
    encoder_num_hidden_layers=2, decoder_num_hidden_layers=2, encoder_num_attention_heads=4,
    decoder_num_attention_heads=4, encoder_num_key_value_heads=2, decoder_num_key_value_heads=2,
    num_encoder_attention_heads=4, num_decoder_attention_heads=4, decoder_vocab_size=VOCAB_SIZE,
    src_vocab_size=VOCAB_SIZE, tgt_vocab_size=VOCAB_SIZE, decoder_start_token_id=1, init_std=0.2,
    image_size=IMAGE_SIZE, patch_size=8, cross_attention_hidden_size=64, attention_window=8,
    input_feat_per_channel=MEL_BINS, conv_channels=16, block_size=8, expert_capacity=512,
    num_sparse_encoder_layers=1, num_sparse_decoder_layers=1, encoder_sparse_step=2,
    decoder_sparse_step=2, relative_attention_num_buckets=8, relative_attention_max_distance=16,
    conv_dim=(8,) * 7, num_conv_pos_embedding_groups=2, patch_embed_hidden_size=12,
    subsampling_conv_channels=8, speech_encoder_layers=1, t2u_encoder_layers=1,
    t2u_decoder_layers=1, forced_eos_token_id=None,
)  # fmt: skip
_PAIRS = {
    "encoder-decoder": ("bert", "bert"),
    "speech-encoder-decoder": ("wav2vec2", "bert"),
    "vision-encoder-decoder": ("vit", "trocr"),
}
_EXTRA = {
    "bigbird_pegasus": dict(attention_type="original_full"),
    "moonshine": dict(
        decoder_num_key_value_heads=4, encoder_num_key_value_heads=4, pad_head_dim_to_multiple_of=24
    ),
    "whisper": dict(max_source_positions=50, max_target_positions=128, suppress_tokens=[3]),
}


def _settings(config_class, default):
    """Shrink a config, and those inside it."""
    names = {*vars(default), *default.attribute_map, *inspect.signature(config_class).parameters}
    settings = {
        name: value
        for name, value in _SIZES.items()
        if name in names and not isinstance(getattr(config_class, name, None), property)
        if isinstance(vars(default).get(name), list | tuple) == isinstance(value, tuple)
    }
    if kinds := list(dict.fromkeys(vars(default).get("layer_types") or ())):
        settings["layer_types"] = (kinds * 2)[:2]
    for name, inner in vars(default).items():
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[name] = _settings(type(inner), inner) | {"model_type": inner.model_type}
    return settings


def _config(kind, **overrides):
    config_class = transformers.CONFIG_MAPPING[kind]
    if kind in _PAIRS:
        return config_class.from_encoder_decoder_configs(*map(_config, _PAIRS[kind]))
    settings = _settings(config_class, config_class())
    return config_class(**settings | _EXTRA.get(kind, {}) | overrides)


def encoder_decoder(kind, attention=None, **overrides):
    config = _config(kind, **overrides)
    if not config.is_encoder_decoder:
        raise ValueError(f"{kind} has no encoder")
    build = AUTO_CLASSES[kind].from_config
    with torch.device("meta"):
        if build(config, attn_implementation=attention).num_parameters() > 3e7:
            raise ValueError(f"{kind} did not shrink")
    torch.manual_seed(0)
    model = randomise(build(config, attn_implementation=attention), 0)
    model.generation_config.decoder_start_token_id = 1
    model.generation_config.use_cache = True
    return model


def sources(model, *lengths, seed=0):
    """Inputs of any modality, padded on the right. Lengths count tokens, or frames of sound."""
    inputs = {name: x.flip(1) for name, x in text_prompts(*lengths, seed=seed).items()}
    mask, name, config = inputs["attention_mask"], model.main_input_name, model.config
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(len(lengths), *shape, generator=generator).to(DEVICE, model.dtype)

    if config.model_type == "whisper":
        return {name: noise(MEL_BINS, 2 * config.max_source_positions)}
    if name == "pixel_values":
        return {name: noise(3, IMAGE_SIZE, IMAGE_SIZE)}
    if name == "flattened_patches":
        return {name: noise(mask.shape[1], 14).abs(), "attention_mask": mask}
    if name == "input_features":
        mask = mask.repeat_interleave(4, 1)
        return {name: noise(mask.shape[1], MEL_BINS), "attention_mask": mask}
    if name in ("input_values", "inputs") or config.model_type == "speecht5":
        mask = mask.repeat_interleave(320, 1)
        return {"inputs": noise(mask.shape[1]), "attention_mask": mask}
    return inputs
