"""What each supported family does differently. There is one decoder for them all."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from hfaccel.patches.outcome import Unsupported


class Family(NamedTuple):
    name: str  # The prefix of its classes in transformers.
    window: Callable[[Any], int | None] = lambda attention: None
    head_norms: bool = False  # `q_norm` and `k_norm` come before RoPE.

    def defines(self, cls: type, part: str) -> bool:
        """Whether `cls` is transformers' own class for this part, such as "MLP"."""
        folder = self.name.lower()
        module = f"transformers.models.{folder}.modeling_{folder}"
        cls = vars(cls).get("_hfaccel_user_class", cls)
        return cls.__name__ == self.name + part and cls.__module__ == module


FAMILIES = (
    Family("Llama"),
    Family("Mistral", window=lambda attention: attention.config.sliding_window),
    Family("Qwen2", window=lambda attention: attention.sliding_window),
    Family("Qwen3", window=lambda attention: attention.sliding_window, head_norms=True),
)


def family_of(model: nn.Module) -> tuple[Family, type]:
    """The model's family, and transformers' class that it is or derives from."""
    for cls in reversed(type(model).__mro__):
        for family in FAMILIES:
            if family.defines(cls, "ForCausalLM"):
                return family, cls
    supported = ", ".join(f"{family.name}ForCausalLM" for family in FAMILIES)
    raise Unsupported(f"{type(model).__name__} is not a supported architecture ({supported})")
