"""Keeps a compressed-tensors model packed while its own forward runs.

The library unpacks the whole model for good, from a hook on its first call. While a model is
*held*, that hook is replaced, in every thread, and the layers work on their packed weights: on
hfaccel's kernels, or else on a copy that is unpacked for one use.
"""

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hfaccel.inspection import UNPACKING_HOOK, forward_name, is_unpacking_hook
from hfaccel.quantization.formats.compressed import is_compressed, is_quantized_forward
from hfaccel.quantization.kernel_forward import kernel_forward
from hfaccel.quantization.packed import read_packed
from hfaccel.quantization.stand_ins import StandIns, replace_item


class _Passes(threading.local):
    """The held models that this thread is calling. Each pass holds its model too."""

    def __init__(self) -> None:
        self.models: list[nn.Module] = []


_PASSES = _Passes()


@contextmanager
def staying_packed(*models: nn.Module | None) -> Iterator[None]:
    """Hold whatever compressed-tensors would unpack among these models."""
    depth = len(_PASSES.models)
    with ExitStack() as holds:
        for model in _with_unpacking_hook(models):
            _HOLDS.acquire(model)
            holds.callback(_HOLDS.release, model)
        try:
            yield
        finally:
            while len(_PASSES.models) > depth:  # After Ctrl-C, torch calls no hook.
                _HOLDS.release(_PASSES.models.pop())


def _with_unpacking_hook(models: tuple[nn.Module | None, ...]) -> list[nn.Module]:
    if "compressed_tensors" not in sys.modules:
        return []
    modules = (x for model in models if isinstance(model, nn.Module) for x in model.modules())
    return [x for x in modules if any(map(is_unpacking_hook, x._forward_pre_hooks.values()))]


def _install(model: nn.Module, undo: ExitStack) -> None:
    for module in filter(is_compressed, model.modules()):
        _replace_forward(module, undo)
        _offer_weight(module, undo)
    for key, hook in list(model._forward_pre_hooks.items()):
        if is_unpacking_hook(hook):
            _replace_hook(model, key, undo)


def _replace_hook(model: nn.Module, key: int, undo: ExitStack) -> None:
    """Count passes instead of unpacking. torch gives a key to one hook only, so it is free here."""
    replace_item(undo, model._forward_pre_hooks, key, _before_pass)
    replace_item(undo, model._forward_hooks, key, _after_pass)
    replace_item(undo, model._forward_hooks_always_called, key, True)


def _before_pass(model: nn.Module, args: Any) -> None:
    _begin_pass(model)


def _after_pass(model: nn.Module, args: Any, output: Any) -> None:
    _end_pass(model)


for _hook in (_before_pass, _after_pass):  # With the library's name, they are seen as inert.
    _hook.__module__, _hook.__name__ = UNPACKING_HOOK


@torch.compiler.disable
def _begin_pass(model: nn.Module) -> None:
    _HOLDS.acquire(model)
    _PASSES.models.append(model)


@torch.compiler.disable
def _end_pass(model: nn.Module) -> None:
    if _PASSES.models[-1:] == [model]:
        _HOLDS.release(_PASSES.models.pop())


def _replace_forward(module: nn.Module, undo: ExitStack) -> None:
    """Stand in for the library's forward, beneath any that only moves tensors."""
    attributes = vars(module)
    name = forward_name(module)
    if type(attributes.get(name)) is _BoundForward:  # The model was copied during a hold.
        return
    if is_quantized_forward(attributes.get(name)):
        replace_item(undo, attributes, name, _BoundForward(module, attributes[name].__func__))
    elif is_quantized_forward(offloaded := attributes.get("_original_forward_func")):
        replace_item(undo, attributes, "_original_forward_func", _packed_forward(offloaded))


class _BoundForward(NamedTuple):
    """Unlike a bound method, it is known by its parts, so every hold looks alike to a snapshot."""

    module: nn.Module
    own_forward: Callable[..., Tensor]

    def __call__(self, input: Tensor) -> Tensor:
        return _run_packed(self.module, self.own_forward, input)


def _packed_forward(own_forward: Any) -> Callable[..., Tensor]:
    def forward(self: nn.Module, input: Tensor) -> Tensor:
        return _run_packed(self, own_forward, input)

    return forward


@torch.compiler.disable
def _run_packed(module: nn.Module, own_forward: Callable[..., Tensor], input: Tensor) -> Tensor:
    if not torch.is_grad_enabled() and (weight := read_packed(module)):
        return kernel_forward(module, weight, input)
    return own_forward(_unpacked_copy(module) if is_compressed(module) else module, input)


@torch.compiler.disable
def _unpacked_copy(module: nn.Module) -> Any:
    from compressed_tensors.compressors import decompress_module

    unpacked = copy.copy(module)
    unpacked._parameters = dict(module._parameters)
    unpacked._buffers = dict(module._buffers)
    decompress_module(unpacked)
    return unpacked


class _WithWeight(dict[str, Any]):
    """A packed layer's parameters. In a pass, `layer.weight` is an unpacked copy.

    That is for code that reads a weight without calling its layer, as DoRA and Mamba do.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._module = module

    def __contains__(self, name: object) -> bool:
        return self._unpacks(name) or super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        if self._unpacks(name):
            return _unpacked_copy(self._module).weight
        return super().__getitem__(name)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def _unpacks(self, name: object) -> bool:
        return name == "weight" and bool(_PASSES.models) and is_compressed(self._module)


def _offer_weight(module: nn.Module, undo: ExitStack) -> None:
    original = module._parameters
    # Offloading needs its own container, or else reads `weight` to load the codes into it.
    if type(original) is not dict or getattr(original.get("weight"), "is_meta", False):
        return
    parameters = _WithWeight(module)

    def keep_edits() -> None:
        original.update(parameters)
        for name in original.keys() - parameters.keys():
            del original[name]

    replace_item(undo, vars(module), "_parameters", parameters)
    undo.callback(keep_edits)


_HOLDS = StandIns(_install)
