"""Whether skipping a module's own call would skip anything of the user's."""

from typing import Any

from torch import nn


def alteration(module: nn.Module) -> str | None:
    """What has been added to the module's call, if anything."""
    if has_hooks(module):
        return "a hook"
    own = module.__dict__.get("forward")
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        return "a replaced forward"
    return None


def is_rebound(cls: Any) -> bool:
    """Whether a library, such as Liger, has given the class another forward."""
    home = getattr(cls.forward, "__globals__", {}).get("__name__", "")
    # transformers decorates its forwards with its own, torch's and `kernels`' functions.
    return home.partition(".")[0] not in ("transformers", "torch", "kernels", "hfaccel")


def has_hooks(module: nn.Module) -> bool:
    if module._forward_pre_hooks:
        return True
    return bool(module._forward_hooks) and not all(map(_is_inert, module._forward_hooks.values()))


def _is_inert(hook: Any) -> bool:
    """transformers' hooks that collect outputs on request, or prepare for a backward pass."""
    source = getattr(hook, "__module__", None) or ""
    if source == "transformers.utils.output_capturing":
        return True
    library = source.partition(".")[0] in ("transformers", "peft", "trl")
    return library and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
