"""Solar Pro. Pickled models name their classes by this module."""

from hfaccel.models.solar.modeling import (
    SolarConfig,
    SolarDecoderLayer,
    SolarForCausalLM,
    SolarModel,
)

__all__ = ["SolarConfig", "SolarDecoderLayer", "SolarForCausalLM", "SolarModel"]
