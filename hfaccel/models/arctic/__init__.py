"""Snowflake Arctic. Every module class is listed, because older pickles look for it here."""

from hfaccel.models.arctic.modeling import (
    ArcticConfig,
    ArcticDecoderLayer,
    ArcticDenseBlock,
    ArcticForCausalLM,
    ArcticMLP,
    ArcticModel,
    ArcticSparseMoeBlock,
)

__all__ = [
    "ArcticConfig",
    "ArcticDecoderLayer",
    "ArcticDenseBlock",
    "ArcticForCausalLM",
    "ArcticMLP",
    "ArcticModel",
    "ArcticSparseMoeBlock",
]
