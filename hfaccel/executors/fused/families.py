"""What each supported family does differently. There is one decoder for them all."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from hfaccel.errors import Unsupported
from hfaccel.inspection import unpatched
from hfaccel.models.solar.modeling import Skips


class Family(NamedTuple):
    name: str  # The prefix of its classes.
    home: str  # Their module.
    task: str = "ForCausalLM"
    borrowed: Mapping[str, "Family"] = {}  # Parts that are another family's classes.
    sliding_window: Callable[[Any], int | None] = lambda attention: None
    qk_norm: bool = False  # `q_norm` and `k_norm` come before RoPE.
    feed_forward: str = "mlp"  # The layer's attribute.
    mlp_linears: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    renormalizes: Callable[[Any], bool] = lambda block: True  # The chosen experts' weights.
    skips: Callable[[Any], Skips | None] = lambda layer: None
    logit_scale: Callable[[Any], float] = lambda config: 1.0

    def defines(self, cls: type, part: str) -> bool:
        """Whether `cls` is the family's own class for this part, such as "MLP"."""
        owner, cls = self.borrowed.get(part, self), unpatched(cls)
        return cls.__name__ == owner.name + part and cls.__module__ == owner.home


def _stock(name: str, folder: str, **differences: Any) -> Family:
    return Family(name, f"transformers.models.{folder}.modeling_{folder}", **differences)


def _config_window(attention: Any) -> int | None:
    return attention.config.sliding_window


def _layer_window(attention: Any) -> int | None:
    """Return a layer's window. Masks take it from the config, and FlashAttention from the layer."""
    config = attention.config
    slides = config.layer_types[attention.layer_idx] == "sliding_attention"
    if attention.sliding_window != (config.sliding_window if slides else None):
        raise Unsupported("the config's sliding window is not the layer's; load the model again")
    return attention.sliding_window


_LLAMA = _stock("Llama", "llama")
_MISTRAL = _stock("Mistral", "mistral", sliding_window=_config_window)
FAMILIES = (
    _LLAMA,
    _MISTRAL,
    _stock("Mixtral", "mixtral", sliding_window=_config_window),
    _stock("Qwen2", "qwen2", sliding_window=_layer_window),
    _stock("Qwen3", "qwen3", sliding_window=_layer_window, qk_norm=True),
    _stock(
        "Qwen3Moe",
        "qwen3_moe",
        sliding_window=_config_window,
        qk_norm=True,
        renormalizes=lambda block: block.gate.norm_topk_prob,
    ),
    Family(
        "Arctic",
        "hfaccel.models.arctic.modeling",
        borrowed={"Attention": _MISTRAL, "RMSNorm": _LLAMA, "RotaryEmbedding": _LLAMA},
        sliding_window=_config_window,
        feed_forward="block_sparse_moe",
        mlp_linears=("w1", "w3", "w2"),
        renormalizes=lambda block: block.top_k > 1,
    ),
    Family(
        "Solar",
        "hfaccel.models.solar.modeling",
        borrowed=dict.fromkeys(("Attention", "MLP", "RMSNorm", "RotaryEmbedding"), _LLAMA),
        sliding_window=_config_window,
        skips=lambda layer: layer.self_attn.config.skips(layer.self_attn.layer_idx, layer.training),
        logit_scale=lambda config: config.logit_scale,
    ),
    Family(
        "LlamaGen",
        "hfaccel.models.llamagen.modeling",
        task="ForImageGeneration",
        borrowed={"RMSNorm": _LLAMA},
        mlp_linears=("w1", "w3", "w2"),
    ),
)


def family_of(model: nn.Module) -> tuple[Family, Any]:
    """Return the model's family, and that family's class which it is or derives from."""
    for cls in type(model).__mro__:
        for family in FAMILIES:
            if unpatched(cls) is cls and family.defines(cls, family.task):
                return family, cls
    supported = ", ".join(family.name + family.task for family in FAMILIES)
    raise Unsupported(f"{type(model).__name__} is not a supported architecture ({supported})")


def has_family(model: nn.Module) -> bool:
    try:
        family_of(model)
    except Unsupported:
        return False
    return True
