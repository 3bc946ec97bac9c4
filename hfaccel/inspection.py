"""Looks for users' and libraries' additions to a module: hooks and replaced methods."""

from typing import Any

from accelerate.hooks import AlignDevicesHook
from torch import nn
from torch.nn.modules import module as torch_module

from hfaccel.equivalents import LigerLayer, is_equivalent_forward, is_own_kernel_func, liger_layer
from hfaccel.errors import Unsupported
from hfaccel.guards import home_of, instance_override, is_own_method

USER_CLASS = "_hfaccel_user_class"  # On the subclasses that `patch` makes.
# What calling a module runs, and what the forwards that hfaccel stands in for call on `self`.
MODULE_METHODS = (
    *("forward", "__call__", "_wrapped_call_impl", "_call_impl", "__getattr__"),
    *("_apply_gate", "_check_forward_args", "_cast_input_dtype", "forward_routed"),
    *("_norm", "expand_kv", "fix_query_key_value_ordering", "_maybe_slice_kv_shared_inputs"),
    *("get_per_layer_inputs", "project_per_layer_inputs", "recomposition_frequencies"),
    *("get_input_embeddings", "get_placeholder_mask"),
    *("active_adapter", "active_adapters", "disable_adapters", "merged"),
)
UNPACKING_HOOK = ("compressed_tensors", "ct_decompress_hook")  # Its package and name.
_HELPER_METHODS = frozenset(MODULE_METHODS[1:])


def unpatched(cls: type) -> type:
    return vars(cls).get(USER_CLASS, cls)


def package_of(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = module.__dict__.get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def only_moves_tensors(hook: Any) -> bool:
    return type(hook) is AlignDevicesHook


def forward_name(module: Any) -> str:
    """Name the attribute that holds the module's forward. accelerate's hooks call that one."""
    attributes = module.__dict__
    if "_hf_hook" not in attributes:
        return "forward"
    is_hooked = package_of(getattr(attributes.get("forward"), "func", None)) == "accelerate"
    return "_old_forward" if is_hooked else "forward"


def forward_of(module: Any) -> Any:
    return getattr(module, forward_name(module), None)


def liger_layer_of(module: Any) -> LigerLayer | None:
    """Say what the module computes, if it runs one of Liger's forwards."""
    return liger_layer(forward_of(module))


def instance_forward(module: Any) -> Any:
    """Return the instance's own forward, unless it is the class's or a known equivalent."""
    if "forward" not in module.__dict__:
        return None
    if not all(map(only_moves_tensors, accelerate_hooks(module))):
        return module.forward
    own = forward_of(module)
    is_known = is_own_method(module, "forward", own) or is_equivalent_forward(module, own)
    return None if is_known else own


def kernel_funcs(module: Any) -> dict[str, Any]:
    """Return the functions, such as RoPE, that `kernels` has made into the module's own modules."""
    return module.__dict__.get("_kernel_funcs", {})


def modules_and_kernel_funcs(model: nn.Module) -> list[nn.Module]:
    modules = list(model.modules())
    entries = (entry for module in modules for entry in kernel_funcs(module).values())
    return [*modules, *(entry for entry in entries if isinstance(entry, nn.Module))]


def replaced_kernel_func(module: Any) -> str | None:
    for name, entry in kernel_funcs(module).items():
        if not is_own_kernel_func(module, name, entry) or call_alteration(entry):
            return name
    return None


def rope_depends_on_length(module: Any) -> bool:
    """Whether it is a rotary module whose frequencies change with the highest position."""
    rope_type = getattr(module, "rope_type", None)
    kinds = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any("dynamic" in kind or kind == "longrope" for kind in map(str, kinds))


def wraps_decoder(model: Any) -> bool:
    """Whether its text decoder is a part with its own config, as in a vision model."""
    return model.config.get_text_config(decoder=True) is not model.config


def declares_static_cache(model: Any) -> bool:
    """Whether its class, or that of the decoder that it wraps, says that a static cache works."""
    parts = (model, model.get_decoder()) if wraps_decoder(model) else (model,)
    return any(getattr(part, "_can_compile_fullgraph", False) for part in parts)


def is_distributing(forward: Any) -> bool:
    """Whether transformers installed this forward, to compute on a shard."""
    return home_of(forward).startswith("transformers.distributed.")


def call_alteration(
    module: nn.Module, may_be_sharded: bool = False, hooks_from: str | None = None
) -> str | None:
    """Describe what has been added to the module's call, if anything.

    Hooks and a forward that the Python module `hooks_from` defines do not count.
    """
    if has_hooks(module, hooks_from):
        return "a hook"
    own = instance_forward(module)
    is_expected = own is None or home_of(own) == hooks_from
    if not (is_expected or (may_be_sharded and is_distributing(own))):
        return "a replaced forward"
    if name := replaced_kernel_func(module):
        return f"its own {name}"
    if not _HELPER_METHODS.isdisjoint(vars(module)):
        name = instance_override(module, MODULE_METHODS[1:])
        return name and f"its own {name}"
    return None


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module, hooks_from: str | None = None) -> bool:
    """Hooks that the Python module `hooks_from` defines do not count."""
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(_is_inert(hook) or home_of(hook) == hooks_from for hook in hooks)


def is_unpacking_hook(hook: Any) -> bool:
    """Whether it is the hook with which compressed-tensors unpacks a model at its first call."""
    return (package_of(hook), getattr(hook, "__name__", "")) == UNPACKING_HOOK


def _is_inert(hook: Any) -> bool:
    """Whether a hook only collects outputs on request, or prepares for a backward pass.

    Unpacking changes no result either, and the executors let it happen where it is needed.
    """
    name = getattr(hook, "__name__", "")
    if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
        return True
    if is_unpacking_hook(hook):
        return True
    if name == "tp_forward_pre_hook":
        return hook.__qualname__.startswith("ReplicatedWithGradAllReduce.")
    library = package_of(hook) in ("transformers", "peft", "trl")
    return library and name.startswith("make_inputs_require_grad")


def check_keeps_weights(module: nn.Module) -> None:
    """Decline a module whose weights would show that padding was skipped, or a draft tried."""
    if isinstance(module, nn.Embedding) and module.max_norm is not None:
        raise Unsupported("an embedding has `max_norm`, so each token changes its weights")
