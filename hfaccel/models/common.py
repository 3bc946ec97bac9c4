"""What Arctic and Solar share: Mistral's model around layers of their own."""

from typing import Any

from torch import nn
from transformers import (
    MistralConfig,
    MistralForCausalLM,
    MistralModel,
    MistralPreTrainedModel,
    PreTrainedConfig,
)
from transformers.models.llama.modeling_llama import LlamaRMSNorm, LlamaRotaryEmbedding

ATTENTION_TP_PLAN = {
    f"layers.*.self_attn.{name}_proj": "rowwise" if name == "o" else "colwise" for name in "qkvo"
}


class DecoderConfig(PreTrainedConfig):
    base_model_pp_plan = MistralConfig.base_model_pp_plan

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    initializer_range: float = 0.02
    attention_dropout: float = 0.0
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    tie_word_embeddings: bool = False
    rope_parameters: dict | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        kwargs.pop("auto_map", None)  # It names code that a saved copy would not have.
        super().__post_init__(**kwargs)
        self.check_fields()

    def check_fields(self) -> None:
        """Raise ValueError naming a field that cannot work. Models call it again."""


class DecoderModel(MistralModel):
    layer_class: Any

    def __init__(self, config: DecoderConfig) -> None:
        config.check_fields()
        MistralPreTrainedModel.__init__(self, config)  # Not MistralModel's: it builds layers.
        self.padding_idx = config.pad_token_id
        self.vocab_size = config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
        layers = (self.layer_class(config, index) for index in range(config.num_hidden_layers))
        self.layers = nn.ModuleList(layers)
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()


class DecoderForCausalLM(MistralForCausalLM):
    model_class: Any
    _keys_to_ignore_on_load_unexpected = [r"rotary_emb\."]

    def __init__(self, config: DecoderConfig) -> None:
        MistralPreTrainedModel.__init__(self, config)
        self.model = self.model_class(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
