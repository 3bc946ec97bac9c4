"""The modules that are known to treat each token alone, and so may be given packed tokens."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from hfaccel.executors.fused.extraction.context import Context
from hfaccel.guards import home_of, is_foreign
from hfaccel.inspection import package_of
from hfaccel.quantization.deepspeed import DeepSpeedFPExperts, DeepSpeedFPLinear
from hfaccel.quantization.dtensor import local
from hfaccel.quantization.formats import finegrained_fp8, mxfp4_hub
from hfaccel.quantization.formats.gptq import is_expert_holder
from hfaccel.quantization.int4_experts import Int4Experts
from hfaccel.quantization.mxfp4_experts import Mxfp4Experts

_PLAIN_CLASSES = (
    *(nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Identity, nn.Dropout),
    *(nn.SiLU, SiLUActivation, DeepSpeedFPExperts, DeepSpeedFPLinear, Int4Experts, Mxfp4Experts),
)
_FAMILY_PARTS = ("SparseMoeBlock", "TopKRouter", "Experts", "MLP")
# The PEFT methods whose update is a function of one token. See `train_mode.py` before adding one.
PEFT_METHODS = (
    *("lora", "adalora", "ia3", "loha", "lokr", "oft", "boft", "vera", "vblora", "fourierft"),
    *("hra", "randlora", "shira", "c3a", "road", "miss"),
)
_PEFT_MODULES = tuple(f"peft.tuners.{name}." for name in PEFT_METHODS)


def treats_tokens_independently(context: Context, module: nn.Module) -> bool:
    """Whether a token's result is sure to depend neither on the other tokens nor on its place."""
    return all(_is_token_wise(context, part) for part in module.modules())


def is_known_peft_module(module: nn.Module) -> bool:
    """Whether one of PEFT's modules belongs to one of `PEFT_METHODS`."""
    cls = type(module)
    variants = {type(x).__name__ for x in getattr(module, "lora_variant", {}).values()}
    is_known = cls.__module__.startswith(_PEFT_MODULES) and variants <= {"DoraLinearVariant"}
    return is_known or cls.__name__ == "BufferDict"


def reads_whole_batch(module: Any) -> bool:
    """Whether it quantises or normalises its input in a way that depends on all the tokens."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.training or module.running_mean is None
    if type(module).__module__.startswith("torch.ao."):
        return True
    if type(module).__name__ == "Linear8bitLt":  # It chooses its outliers over the whole batch.
        return bool(module.state.threshold)
    weight = local(module._parameters.get("weight"))
    activations = getattr(weight, "act_quant_kwargs", None)  # torchao's.
    granularity = type(getattr(activations, "granularity", None)).__name__
    return activations is not None and granularity != "PerRow"


def _is_token_wise(context: Context, module: Any) -> bool:
    """Judge the module's own code, without its children's."""
    cls = type(module)
    package = package_of(type(module))
    if is_foreign(cls.forward) and not home_of(cls.forward).startswith(f"{package}."):
        return False
    if reads_whole_batch(module):
        return False
    if cls in (nn.Linear, nn.Embedding) or context.family.defines(cls, "ScaledWordEmbedding"):
        weight_class = type(local(module.weight))
        return weight_class in (Tensor, nn.Parameter) or package_of(weight_class) == "torchao"
    if package == "bitsandbytes":
        return cls.__name__ in ("Linear4bit", "Linear8bitLt")
    if cls.__module__ == finegrained_fp8.HOME:  # A scale is a token's own, or is calibrated.
        return cls.__name__ in ("FP8Linear", "FP8Experts")
    if package == "peft":
        return is_known_peft_module(module)
    if mxfp4_hub.is_hub_experts(module) or is_expert_holder(module):
        return True
    is_stock = any(context.family.defines(cls, part) for part in _FAMILY_PARTS)
    return is_stock or cls in _PLAIN_CLASSES or package in ("gptqmodel", "deepspeed")
