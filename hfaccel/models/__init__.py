"""Families that transformers lacks, as ordinary transformers models that need no patch."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hfaccel import pickle_aliases
from hfaccel.models.arctic.modeling import ArcticConfig, ArcticForCausalLM, ArcticModel
from hfaccel.models.llamagen.modeling import LlamaGenConfig, LlamaGenForImageGeneration
from hfaccel.models.llamagen.vq import LlamaGenVQConfig, LlamaGenVQModel
from hfaccel.models.solar.modeling import SolarConfig, SolarForCausalLM, SolarModel
from hfaccel.quantization.deepspeed import DeepSpeedFPConfig, register_quantizer

__all__ = [
    "ArcticConfig",
    "ArcticForCausalLM",
    "DeepSpeedFPConfig",
    "LlamaGenConfig",
    "LlamaGenForImageGeneration",
    "LlamaGenVQConfig",
    "LlamaGenVQModel",
    "SolarConfig",
    "SolarForCausalLM",
]

pickle_aliases.add_to_models()


def register_models() -> None:
    """Let the Auto classes load these models and DeepSpeed's formats, in this whole process.

    These classes then win over a checkpoint's own code, even with `trust_remote_code=True`.
    """
    register_quantizer()
    for config, base, causal in (
        (ArcticConfig, ArcticModel, ArcticForCausalLM),
        (SolarConfig, SolarModel, SolarForCausalLM),
        (LlamaGenConfig, LlamaGenForImageGeneration, None),
        (LlamaGenVQConfig, LlamaGenVQModel, None),
    ):
        AutoConfig.register(config.model_type, config, exist_ok=True)
        AutoModel.register(config, base, exist_ok=True)
        if causal:
            AutoModelForCausalLM.register(config, causal, exist_ok=True)
