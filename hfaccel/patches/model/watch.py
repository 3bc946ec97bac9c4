"""Notices what the user's code changes while a call is running, cheaply enough for every step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hfaccel.forks import cached_property
from hfaccel.guards import Guard
from hfaccel.kernels.runtime import start_reading
from hfaccel.patches.model.kept import Look

# Besides those whose names end in one underscore.
_WRITING_FUNCTIONS = {
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"),
    *("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
    *("numpy", "__array__", "broadcast", "all_reduce", "recv", "irecv"),
}


class ModelWatch:
    """Compares the model with a snapshot, and its code with guards.

    The kernels read weights in place, so new values need no notice, except where something was
    computed from them ahead of time. `call` looks for those writes.
    """

    def __init__(
        self,
        look: Look,
        guards: Sequence[Guard],
        device: torch.device,
        tensors: Sequence[Tensor] = (),
        read_ahead: Sequence[Tensor] = (),
    ) -> None:
        """Passes read `tensors` in place, and have the values of `read_ahead` built in."""
        # Cleared if the user's code cannot reach the model. It may still change code or settings.
        self.covers_model = True
        self._look = look
        self._contents = look.contents  # Held, so that no other object takes one's identity.
        self._guards = guards
        self._device = device
        self._tensors = tensors
        self._settings = self._read_settings()
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in read_ahead]
        self._read_buffers: Callable[[], np.ndarray] | None = None
        self._was_written = False

    def start_reading_buffers(self) -> None:
        """Queue the copy that the next comparison reads, so that it waits for no later pass."""
        if self._buffers:
            self._read_buffers = start_reading(_joined([buffer for buffer, _ in self._buffers]))

    def weights_have_moved(self) -> bool:
        return self.covers_model and list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def has_changed(self, compare_buffers: bool = False) -> bool:
        """Compare with the snapshot.

        `compare_buffers` waits for the device. It is for code that `call` did not run.
        """
        if self._was_written or self._read_settings() != self._settings:
            return True
        if not all(guard.is_current() for guard in self._guards):
            return True
        if not self.covers_model:
            return False
        if self.weights_have_moved() or self._look.snapshot.read(self._look.model) is None:
            return True
        return compare_buffers and not self._buffers_are_same()

    def call(self, callback: Callable[..., Any], *args: Any, also: Tensor | None = None) -> Any:
        """Call the user's code, and count it as a change if it writes to a weight or to `also`."""

        if not self.covers_model:
            return callback(*args)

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

    def _read_settings(self) -> tuple[Any, ...]:
        return (
            [*torch_module._global_forward_hooks, *torch_module._global_forward_pre_hooks],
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


def _is_subclass(tensor: Tensor | None) -> bool:
    return tensor is not None and type(tensor) not in (Tensor, nn.Parameter)


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
