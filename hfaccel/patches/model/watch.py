"""Notices what the user's code changes while a call is running, cheaply enough for every step."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hfaccel.engine.in_step import start_reading
from hfaccel.guards import Guard
from hfaccel.inspection import modules_and_kernel_funcs

_BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module()))
# Besides those whose names end in one underscore.
_WRITING_FUNCTIONS = {
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"),
    *("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
    *("numpy", "__array__", "broadcast", "all_reduce", "recv", "irecv"),
}


class Watched(Protocol):
    """What stands in for the model's code: a traced graph, or an `Executor`, which see."""

    device: torch.device
    guards: list[Guard]
    tensors: list[Tensor]
    read_ahead: list[Tensor]
    stateful_modules: list[nn.Module]


class ModelWatch:
    """A shallow snapshot of the model: attributes, hooks, configs, classes and weights' addresses.

    The kernels read weights in place, so new values need no notice, except where something was
    computed from them ahead of time. `call` looks for those writes.
    """

    def __init__(self, model: nn.Module, executor: Watched, guards: Sequence[Guard]) -> None:
        self._guards, self._device = [*guards, *executor.guards], executor.device
        self._modules = modules_and_kernel_funcs(model)
        self._tensors = executor.tensors
        containers: list[Any] = [
            torch_module._global_forward_hooks,
            torch_module._global_forward_pre_hooks,
        ]
        configs = {}
        for module in self._modules:
            attributes = vars(module)
            containers += (module._forward_hooks, module._forward_pre_hooks)
            if module in executor.stateful_modules:
                continue
            containers += (attributes, module._modules, module._parameters, module._buffers)
            containers += _inner_containers(attributes, attributes.keys() - _BUILT_IN_ATTRIBUTES)
            containers += (vars(x) for x in module._parameters.values() if _is_subclass(x))
            if (config := attributes.get("config")) is not None:
                configs[id(config)] = vars(config)
        for attributes in configs.values():
            containers += (attributes, *_inner_containers(attributes, attributes))

        self._empty = [container for container in containers if not container]
        self._filled = [container for container in containers if container]
        self._copies = [container.copy() for container in self._filled]
        self._facts, self._addresses = self._read_facts(), list(map(Tensor.data_ptr, self._tensors))
        self._buffers = [(buffer, copy.deepcopy(buffer)) for buffer in executor.read_ahead]
        self._read_buffers: Callable[[], np.ndarray] | None = None
        self._was_written = False

    def start_reading_buffers(self) -> None:
        """Queue the copy that the next comparison reads, so that it waits for no later pass."""
        if self._buffers:
            self._read_buffers = start_reading(_joined([buffer for buffer, _ in self._buffers]))

    def weights_have_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def has_changed(self, compare_buffers: bool = False) -> bool:
        """Compare with the snapshot.

        `compare_buffers` waits for the device. It is for code that `call` did not run.
        """
        if self._was_written or self.weights_have_moved():
            return True
        if any(self._empty) or self._read_facts() != self._facts:
            return True
        try:
            if self._filled != self._copies:  # Identical items are equal without being compared.
                return True
        except (RuntimeError, TypeError, ValueError):  # Two different tensors or arrays.
            return True
        if not all(guard.is_current() for guard in self._guards):
            return True
        return compare_buffers and not self._buffers_are_same()

    def call(self, callback: Callable[..., Any], *args: Any, also: Tensor | None = None) -> Any:
        """Call the user's code, and count it as a change if it writes to a weight or to `also`."""

        def on_write(tensor: Tensor) -> None:
            if _is_subclass(tensor) or tensor.layout != torch.strided:
                self._was_written = True
                return
            address = _storage_address(tensor)
            is_also = also is not None and address == _storage_address(also)
            self._was_written |= is_also or address in self._storages

        with _ReportWrites(on_write):
            return callback(*args)

    def _buffers_are_same(self) -> bool:
        read = self._read_buffers
        self._read_buffers = None
        if read is None:
            return all(torch.equal(*pair) for pair in self._buffers)
        return np.array_equal(read(), self._first_values)

    @cached_property
    def _first_values(self) -> np.ndarray:
        return _joined([first for _, first in self._buffers]).cpu().numpy()

    @cached_property
    def _storages(self) -> set[int]:
        return set(map(_storage_address, self._tensors))

    def _read_facts(self) -> tuple[Any, ...]:
        return (
            list(map(type, self._modules)),
            torch.is_autocast_enabled(self._device.type),
            torch.backends.cuda.matmul.fp32_precision,
        )


class _ReportWrites(TorchFunctionMode):
    """Reports the targets of in-place operations. Writes through `.data` bump no version."""

    def __init__(self, on_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.on_write = on_write

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            name = getattr(function, "__name__", "").partition(".")[0]
            in_place = name.endswith("_") and not name.endswith("__")
            targets = kwargs.get("out")
            if in_place or name in _WRITING_FUNCTIONS or kwargs.get("inplace"):
                targets = args[0] if args else kwargs
            if targets is not None:
                for target in tree_leaves(targets):
                    if isinstance(target, Tensor):
                        self.on_write(target)
        return function(*args, **kwargs)


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.flatten() for buffer in buffers]).float()


def _inner_containers(attributes: dict[str, Any], names: Any) -> list[Any]:
    return [attributes[name] for name in names if type(attributes[name]) in (dict, list, set)]


def _is_subclass(tensor: Tensor | None) -> bool:
    return tensor is not None and type(tensor) not in (Tensor, nn.Parameter)


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
