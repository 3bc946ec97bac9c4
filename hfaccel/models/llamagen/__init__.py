"""LlamaGen. Every module class is listed, because older pickles look for it here."""

from hfaccel.models.llamagen.modeling import (
    LlamaGenAttention,
    LlamaGenConfig,
    LlamaGenDecoderLayer,
    LlamaGenForImageGeneration,
    LlamaGenMLP,
    LlamaGenRotaryEmbedding,
)

__all__ = [
    "LlamaGenAttention",
    "LlamaGenConfig",
    "LlamaGenDecoderLayer",
    "LlamaGenForImageGeneration",
    "LlamaGenMLP",
    "LlamaGenRotaryEmbedding",
]
