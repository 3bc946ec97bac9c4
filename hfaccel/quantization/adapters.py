"""Makes PEFT refuse the adapters that it would drop or spoil on hfaccel's formats.

PEFT skips a parameter that it cannot find, and gives a model no say in what is done to it. So three
methods of its `BaseTuner` are wrapped. The wrappers act only on modules that `mark` has marked.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.stand_ins import replace_item

_MARK = "_hfaccel_formats"  # By the name that a weight had, its format.
_MERGE_FIRST = "load the adapter first, call merge_and_unload(), and then quantise"


def check_adapters(model: nn.Module, keys: Iterable[str]) -> None:
    """Raise ValueError if an adapter in the model needs one of these weights unquantised."""
    for key in keys:
        *path, name = key.split(".")
        for depth in range(len(path)):
            wrapper: Any = model.get_submodule(".".join(path[:depth]))
            if path[depth] == "modules_to_save" or vars(wrapper).get("parameter_name") == name:
                raise ValueError(
                    f"an adapter needs {key} unquantised; call merge_and_unload() first"
                )
            if vars(wrapper).get("merged_adapters"):
                raise ValueError(
                    f"an adapter is merged into {key}, and could not be taken out again;"
                    " call unmerge_adapter() or merge_and_unload() first"
                )


def mark(module: nn.Module, name: str, weight_format: str) -> None:
    """Record that the module's weight of this name has been quantised."""
    vars(module).setdefault(_MARK, {})[name] = weight_format
    _wrap_peft()


def _formats(module: nn.Module) -> dict[str, str]:
    is_unpacked = vars(module).get("quantization_status") == "decompressed"
    return {} if is_unpacked else vars(module).get(_MARK, {})


def _quantized_weights(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield each one's key, as an adapter's config would name it, and its format."""
    for path, module in model.named_modules():
        for name, weight_format in _formats(module).items():
            yield f"{path.replace('.base_layer', '')}.{name}", weight_format


@functools.cache
def _wrap_peft() -> None:
    if not find_spec("peft"):
        return
    from peft.tuners.tuners_utils import BaseTuner

    guards: dict[str, Any] = {
        "inject_adapter": _injecting,
        "_inject_parameters": _injecting_parameters,
        "_check_merge_allowed": _merging,
    }
    for name, guard in guards.items():
        if hasattr(BaseTuner, name):  # An old PEFT cannot target parameters.
            setattr(BaseTuner, name, _within(guard, getattr(BaseTuner, name)))


def _within(
    guard: Callable[..., AbstractContextManager[None]], method: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with guard(*args, **kwargs):
            return method(*args, **kwargs)

    return guarded


@contextmanager
def _injecting(
    tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """Refuse trained copies of quantised modules, and let PEFT wrap compressed linears."""
    copied = getattr(tuner.peft_config[adapter_name], "modules_to_save", None) or ()
    for key, weight_format in _quantized_weights(model):
        if any(f".{name}." in f".{key}" for name in copied):
            raise ValueError(
                f"modules_to_save covers {key}, which is stored as {weight_format}; {_MERGE_FIRST}"
            )
    with ExitStack() as undo:
        for path, module in model.named_modules():
            if _formats(module) and is_compressed(module):
                replace_item(undo, vars(module), "weight", _Outline(module, path))
        yield


@contextmanager
def _injecting_parameters(
    tuner: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[None]:
    for key, weight_format in _quantized_weights(model):
        if any(f".{key}".endswith(f".{target}") for target in peft_config.target_parameters):
            raise ValueError(
                f"an adapter targets {key}, which is stored as {weight_format}; {_MERGE_FIRST}"
            )
    yield


@contextmanager
def _merging(tuner: Any) -> Iterator[None]:
    for path, layer in tuner.model.named_modules():
        base = layer._modules.get("base_layer")
        name = vars(layer).get("parameter_name", "weight")
        # That class quantises the sum again, but leaves out what a variant such as DoRA adds.
        can_merge = type(layer).__name__ == "TorchaoLoraLinear" and not layer.lora_variant
        if base is not None and name in _formats(base) and not can_merge:
            raise ValueError(
                f"an adapter cannot be merged into {path}, which is stored as"
                f" {_formats(base)[name]}; leave it unmerged, or {_MERGE_FIRST}"
            )
    yield


class _Outline(Tensor):
    """A packed weight without its values: PEFT takes an adapter's dtype and device from it."""

    problem: str

    def __new__(cls, module: Any, path: str) -> "_Outline":
        scale = module.weight_scale
        shape = (module.out_features, module.in_features)
        outline = Tensor._make_wrapper_subclass(cls, shape, dtype=scale.dtype, device=scale.device)
        outline.problem = (
            f"this adapter starts from the weight of {path}, which is stored as"
            f" {_formats(module)['weight']}; add it before quantising"
        )
        return outline

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = tree_leaves((args, kwargs))
        raise ValueError(next(x.problem for x in operands if isinstance(x, cls)))
