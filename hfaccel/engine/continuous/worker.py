"""Runs a continuous batch on a thread of its own. Other threads send it work between passes."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from hfaccel.engine.continuous.loop import ContinuousLoop
from hfaccel.kernels.runtime import launching_on

Result = TypeVar("Result")
# How long a pass waits for each owner that samples for itself. Slower ones join a later pass.
PATIENCE_SECONDS = 0.002


class Worker:
    """Only the worker's thread touches the loop, unless a command is holding that thread."""

    def __init__(self, loop: ContinuousLoop) -> None:
        """The thread launches on the caller's stream, and so sees the caller's writes."""
        self.loop = loop
        self._is_stopping = False
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._device = device = loop.engine.executor.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.thread = threading.Thread(target=self._run, name="hfaccel", daemon=True)

    def send(self, command: Callable[[], Result]) -> Future[Result]:
        """Have the worker's thread call `command`, before its next pass."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(command())
            except BaseException as error:
                future.set_exception(error)

        self._inbox.put(run)
        return future

    def stop(self) -> None:
        """Let the thread end, once its rows have."""
        self.send(lambda: setattr(self, "_is_stopping", True))

    def end_all(self, error: BaseException) -> None:
        """End every row with this error. It has to be sent as a command."""
        scheduler = self.loop.scheduler
        self.loop.end([*scheduler.running, *scheduler.waiting], error)

    def _run(self) -> None:
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with torch.no_grad(), launching_on(self._device), stream:
            while not self._is_stopping or self._has_rows():
                self._inbox.get()()
                self._run_passes()
            self.loop.engine.close()
            self.loop.scheduler.kv_cache.close()

    def _run_passes(self) -> None:
        """Run until no row can go on without a command."""
        try:
            while True:
                self._read_inbox()
                if not self.loop.step():
                    break
        except Exception as error:  # It belongs to the rows' owners, and the worker stays usable.
            self.loop.abandon_tokens()
            self.end_all(error)
        if not self._has_rows():
            self.loop.scheduler.kv_cache.shrink()
            self._confirm_prefixes()

    def _confirm_prefixes(self) -> None:
        if prefix_cache := self.loop.engine.prefix_cache:
            prefix_cache.finish([])

    def _read_inbox(self) -> None:
        while True:
            is_awaited = any(row.logits is not None for row in self.loop.scheduler.running)
            try:
                self._inbox.get(is_awaited, PATIENCE_SECONDS)()
            except queue.Empty:
                for row in self.loop.scheduler.running:
                    row.logits = None
                return

    def _has_rows(self) -> bool:
        scheduler = self.loop.scheduler
        return bool(scheduler.running) or not all(row.is_done for row in scheduler.waiting)
