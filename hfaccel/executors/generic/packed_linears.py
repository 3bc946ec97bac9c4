"""Puts hfaccel's kernels in place of quantised linears' own code, for one forward pass.

A trace sees the product as one operation. A compressed-tensors model is not unpacked.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.inspection import is_unpacking_hook
from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.linear import packed_linear
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.packed import prefers_own_forward, read_packed

_LAYOUTS: list[PackedWeight] = []  # Without tensors. The operation names one by its place.
_PASS = threading.local()  # `model` is set while this thread's pass has the stand-ins.
_LOCK = threading.RLock()
_INSTALLED: dict[int, "_StandIns"] = {}  # By model, while any thread's pass needs them.


def _multiply(
    x: Tensor,
    tensors: list[Tensor],
    input_scale: Tensor | None,
    bias: Tensor | None,
    layout: int,
    is_decode: bool,
) -> Tensor:
    weight = replace(_LAYOUTS[layout], tensors=tuple(tensors), input_scale=input_scale)
    if not runtime.triton_runs_on(x.device):
        return packed_reference(x, weight, bias)
    with runtime.launching_on(x.device):
        return packed_linear(x, weight, bias, is_decode)


_LIBRARY = torch.library.Library("hfaccel", "FRAGMENT")
_LIBRARY.define(
    "packed_linear(Tensor x, Tensor[] tensors, Tensor? input_scale, Tensor? bias, int layout,"
    " bool is_decode) -> Tensor"
)
_LIBRARY.impl("packed_linear", _multiply, "CompositeExplicitAutograd")


def calling_kernels(model: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the model's call, so that the packed linears that kernels can read go to those."""
    if not any(map(read_packed, model.modules())):
        return call

    def wrapped(**inputs: Any) -> Any:
        with _standing_in(model):
            return call(**inputs)

    return wrapped


class _StandIns:
    """Replacements in a model, through which other threads still reach the originals."""

    def __init__(self, model: nn.Module) -> None:
        self.users = 0
        self._originals: list[tuple[dict[Any, Any], Any, Any]] = []
        weights = {x: weight for x in model.modules() if (weight := read_packed(x))}
        if not _can_stay_compressed(model, weights):
            weights = {x: weight for x, weight in weights.items() if not is_compressed(x)}
        else:
            for key, hook in list(model._forward_pre_hooks.items()):
                if is_unpacking_hook(hook):
                    self._replace(model._forward_pre_hooks, key, _skipping(model, hook))
        for module, weight in weights.items():
            # accelerate's own forward moves the input, and then calls this one.
            name = "_old_forward" if "_hf_hook" in vars(module) else "forward"
            self._replace(
                vars(module), name, _forward(model, module, weight, getattr(module, name))
            )

    def _replace(self, holder: dict[Any, Any], key: Any, value: Any) -> None:
        self._originals.append((holder, key, holder.get(key)))
        holder[key] = value

    def remove(self) -> None:
        for holder, key, original in self._originals:
            if original is None:
                holder.pop(key, None)
            elif key in holder:
                holder[key] = original


@contextmanager
def _standing_in(model: nn.Module) -> Iterator[None]:
    with _LOCK:
        stand_ins = _INSTALLED[id(model)] = _INSTALLED.get(id(model)) or _StandIns(model)
        stand_ins.users += 1
    earlier, _PASS.model = getattr(_PASS, "model", None), model
    try:
        yield
    finally:
        _PASS.model = earlier
        with _LOCK:
            stand_ins.users -= 1
            if not stand_ins.users:
                _INSTALLED.pop(id(model)).remove()


def _skipping(model: nn.Module, hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def unpack_for_others(*args: Any) -> None:
        if getattr(_PASS, "model", None) is not model:
            hook(*args)

    return unpack_for_others


def _forward(
    model: nn.Module, module: Any, weight: PackedWeight, original: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    layout = replace(weight, tensors=(), input_scale=None)
    if layout not in _LAYOUTS:
        _LAYOUTS.append(layout)
    operands = (list(weight.tensors), weight.input_scale, module.bias, _LAYOUTS.index(layout))

    def forward(input: Tensor) -> Tensor:
        device, dtype = input.device, input.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        is_own_pass = getattr(_PASS, "model", None) is model
        if not is_own_pass or prefers_own_forward(module, weight, dtype):
            return original(input)
        if input.shape[-1] != weight.shape[1] or device != weight.device:
            raise RuntimeError(f"an input of {list(input.shape)} on {device} does not fit {module}")
        x, is_decode = input.reshape(-1, weight.shape[1]), input.shape[1:-1] == (1,)
        output = torch.ops.hfaccel.packed_linear(x.to(weight.dtype or dtype), *operands, is_decode)
        # Under autocast, only a plain linear returns another type than it was given.
        return output.view(*input.shape[:-1], -1).to(
            dtype if type(module) is nn.Linear else input.dtype
        )

    return forward


def _can_stay_compressed(model: nn.Module, weights: dict[nn.Module, PackedWeight]) -> bool:
    """Whether kernels read all that compressed-tensors would unpack, and nothing else does."""
    for parent in model.modules():
        children = [x for x in parent._modules.values() if x is not None and is_compressed(x)]
        cls: type = type(parent)
        if children and (any(x not in weights for x in children) or _reads_weights(cls)):
            return False
    return True


@functools.cache
def _reads_weights(cls: type) -> bool:
    """Whether a module's forward pass may look at a `weight`, which could be its child's."""
    if cls.__module__ == "peft.tuners.lora.layer":  # Those of its adapters.
        return False
    methods = (
        inspect.unwrap(value)
        for base in cls.__mro__[: cls.__mro__.index(nn.Module)]
        for name, value in vars(base).items()
        if inspect.isfunction(value) and name != "__init__"
    )
    return any("weight" in x.__code__.co_names for x in methods if inspect.isfunction(x))
