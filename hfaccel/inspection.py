"""Looks for users' and libraries' additions to a module: hooks and replaced functions."""

import sys
from typing import Any

from accelerate.hooks import AlignDevicesHook
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

USER_CLASS = "_hfaccel_user_class"  # On the subclasses that `patch` makes.
# What transformers' forwards look up in their module, where scripts put their own RoPE or mask.
_HELPERS = (
    *("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)


def unpatched(cls: type) -> type:
    return vars(cls).get(USER_CLASS, cls)


def package_of(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = module.__dict__.get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def only_moves_tensors(hook: Any) -> bool:
    return type(hook) is AlignDevicesHook


def instance_forward(module: Any) -> Any:
    """Return the instance's own forward, unless it only moves tensors between devices."""
    own = module.__dict__.get("forward")
    if own is None:
        return None
    moves = all(map(only_moves_tensors, accelerate_hooks(module)))
    if moves and package_of(getattr(own, "func", None)) == "accelerate":
        own = module._old_forward
    return None if getattr(own, "__func__", None) is type(module).forward else own


def is_distributing(forward: Any) -> bool:
    """Whether transformers installed this forward, to compute on a shard."""
    return _home(forward).startswith("transformers.distributed.")


def call_alteration(module: nn.Module, may_be_sharded: bool = False) -> str | None:
    """Describe what has been added to the module's call, if anything."""
    if has_hooks(module):
        return "a hook"
    own = instance_forward(module)
    if own is not None and not (may_be_sharded and is_distributing(own)):
        return "a replaced forward"
    return None


def is_foreign(function: Any) -> bool:
    """Whether a library, such as Liger, has put it in the place of transformers' own."""
    # transformers decorates its methods with its own, torch's and `kernels`' functions.
    return _home(function).partition(".")[0] not in ("transformers", "torch", "kernels", "hfaccel")


def replaced_helper(classes: set[type], attention: str) -> str | None:
    """Name a function that these classes' forwards would call, if it is not the stock one."""
    homes = {base.__module__ for cls in classes for base in cls.__mro__}
    scopes = (vars(sys.modules[x]) for x in homes if x.startswith("transformers.models."))
    used = [(name, scope[name]) for scope in scopes for name in _HELPERS if name in scope]
    used += [(f"{cls.__name__}.forward", cls.forward) for cls in (nn.Linear, nn.Embedding)]
    if attention in ("eager", "sdpa", "flex_attention") and attention in ALL_ATTENTION_FUNCTIONS:
        used.append((f"the {attention} attention function", ALL_ATTENTION_FUNCTIONS[attention]))
    return min((name for name, function in used if is_foreign(function)), default=None)


def has_hooks(module: nn.Module) -> bool:
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(map(_is_inert, hooks))


def _home(function: Any) -> str:
    """Name the module that defines a function. Unlike `__module__`, wrappers do not copy it."""
    if isinstance(function, nn.Module):  # The `kernels` package makes functions into modules.
        return type(function).__module__
    return getattr(function, "__globals__", {}).get("__name__", "")


def _is_inert(hook: Any) -> bool:
    """Whether a hook only collects outputs on request, or prepares for a backward pass."""
    name = getattr(hook, "__name__", "")
    if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
        return True
    if name == "tp_forward_pre_hook":
        return hook.__qualname__.startswith("ReplicatedWithGradAllReduce.")
    library = package_of(hook) in ("transformers", "peft", "trl")
    return library and name.startswith("make_inputs_require_grad")
