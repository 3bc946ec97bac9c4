"""Whether skipping a module's own call would skip anything of the user's."""

from typing import Any

from torch import nn

from hfaccel.patches.reading.placement import accelerate_hooks, only_moves_tensors

USER_CLASS = "_hfaccel_user_class"  # On the subclasses that `patch` makes.


def unpatched(cls: type) -> type:
    return vars(cls).get(USER_CLASS, cls)


def package_of(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def own_forward(module: Any) -> Any:
    """The instance's forward, if it has one that does more than move tensors between devices."""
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


def alteration(module: nn.Module, may_be_sharded: bool = False) -> str | None:
    """What has been added to the module's call, if anything."""
    if has_hooks(module):
        return "a hook"
    own = own_forward(module)
    if own is not None and not (may_be_sharded and is_distributing(own)):
        return "a replaced forward"
    return None


def is_foreign(function: Any) -> bool:
    """Whether a library, such as Liger, has put it in the place of transformers' own."""
    # transformers decorates its methods with its own, torch's and `kernels`' functions.
    return _home(function).partition(".")[0] not in ("transformers", "torch", "kernels", "hfaccel")


def has_hooks(module: nn.Module) -> bool:
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(map(_is_inert, hooks))


def _home(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def _is_inert(hook: Any) -> bool:
    """transformers' hooks that collect outputs on request, or prepare for a backward pass."""
    name = getattr(hook, "__name__", "")
    if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
        return True
    if name == "tp_forward_pre_hook":
        return hook.__qualname__.startswith("ReplicatedWithGradAllReduce.")
    library = package_of(hook) in ("transformers", "peft", "trl")
    return library and name.startswith("make_inputs_require_grad")
