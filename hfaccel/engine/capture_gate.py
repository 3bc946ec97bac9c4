"""Lets captures and `torch.cuda.synchronize()` take turns.

CUDA fails both a capture and any synchronisation of the whole device that meets it, in every
capture mode. So for as long as some thread is making a graph, torch's synchronisations pass a gate.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hfaccel.forks import free_in_child

MAX_WAIT_SECONDS = 1.0
_SYNCHRONISERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")  # In `torch._C`.


class Gate:
    def __init__(self) -> None:
        self._turn = free_in_child(threading.Lock())
        self._lock = free_in_child(threading.Lock())
        self._num_users = 0
        self._originals: dict[str, Callable[..., Any]] = {}

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for a turn, though not for ever: its holder may be waiting for this thread."""
        has_turn = self._turn.acquire(timeout=MAX_WAIT_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                self._turn.release()

    @contextmanager
    def standing(self) -> Iterator[None]:
        """Make each synchronisation take a turn. Afterwards torch is as it was."""
        with self._lock:
            self._num_users += 1
            if self._num_users == 1:
                self._originals = {name: getattr(torch._C, name) for name in _SYNCHRONISERS}
                for name, original in self._originals.items():
                    setattr(torch._C, name, self.turn()(original))
        try:
            yield
        finally:
            with self._lock:
                self._num_users -= 1
                if not self._num_users:
                    vars(torch._C).update(self._originals)


GATE = Gate()
