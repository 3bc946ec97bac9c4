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
