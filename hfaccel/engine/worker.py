"""Runs the free loop on a thread of its own. Other threads send it work between passes."""

import atexit
import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import torch

from hfaccel.engine.drafts.speculation import speculation_for
from hfaccel.engine.engine import Engine
from hfaccel.engine.free_loop import FreeLoop
from hfaccel.engine.sequence import Sequence
from hfaccel.forks import free_in_child, repair_in_child
from hfaccel.kernels.runtime import launching_on

Result = TypeVar("Result")
Command = tuple[Callable[[], Any], Future[Any] | None]
# How long a pass waits for each owner that samples for itself. Slower ones join a later pass.
PATIENCE_SECONDS = 0.002
PATIENCE_AT_EXIT_SECONDS = 1.0

_RUNNING: set["Worker"] = set()


class Worker:
    """Only the worker's thread touches the loop, unless that thread is paused."""

    def __init__(self, engine: Engine, speculate: bool) -> None:
        """The thread launches on the caller's stream, and so sees the caller's writes."""
        self.loop = FreeLoop(engine, speculation_for(engine) if speculate else None)
        self.jobs: dict[
            Hashable, list[Sequence]
        ] = {}  # Calls or requests. Their owners remove them.
        self.has_ended = False
        self._error: BaseException | None = None  # For work that comes after the end.
        self._is_stopping = False
        self._lock = free_in_child(threading.RLock())  # Keeps new work and the end apart.
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._resumed = threading.Event()
        self._device = device = engine.runner.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.thread = threading.Thread(target=self._run, name="hfaccel", daemon=True)

    # For other threads

    def start(self) -> None:
        repair_in_child(self, type(self)._leave_parent)
        _RUNNING.add(self)
        self.thread.start()

    def add(self, jobs: dict[Hashable, list[Sequence]]) -> None:
        """Queue sequences. Each is sure to end, if only with the error that ends the worker."""
        sequences = [sequence for own in jobs.values() for sequence in own]
        with self._lock:
            self.jobs.update(jobs)
            if self._error:
                _abandon(sequences, self._error)
            self.post(lambda: self._admit(sequences))

    def post(self, command: Callable[[], Any]) -> None:
        """Have the thread call `command` before its next pass. An error counts as that pass's."""
        self._inbox.put((command, None))

    def send(self, command: Callable[[], Result]) -> Future[Result]:
        """As `post`, but the result or the error comes back."""
        future: Future[Result] = Future()
        with self._lock:
            if self._error:
                future.set_exception(self._error)
            else:
                self._inbox.put((command, future))
        return future

    def pause(self) -> None:
        """Wait until the thread has read all its tokens. It then stands still until `resume`."""
        self._resumed = resumed = threading.Event()
        settled = self.send(self.loop.drain)
        self.post(lambda: self._wait(resumed))
        settled.result()

    def resume(self) -> None:
        self._resumed.set()

    def stop(self) -> None:
        """Let the thread end, once its sequences have."""
        self.post(lambda: setattr(self, "_is_stopping", True))

    def finish_before_exit(self) -> None:
        """Make the interpreter wait for this stopping thread, as if it were no daemon."""
        with suppress(RuntimeError):  # It is exiting already.
            threading.Thread(target=self.thread.join, name="hfaccel-stop", daemon=False).start()

    def halt(self) -> None:
        """End the thread after this pass. Owners are not told, since that would wake them."""
        self.post(self._halt)
        self.resume()
        if self.thread.is_alive():
            self.thread.join()

    # On the worker's thread

    def end_all(self, error: BaseException) -> None:
        """End every sequence with this error."""
        scheduler = self.loop.scheduler
        self.loop.end([*scheduler.running, *scheduler.waiting], error)

    def _admit(self, sequences: list[Sequence]) -> None:
        self.loop.scheduler.add(sequences)

    def _wait(self, resumed: threading.Event) -> None:
        resumed.wait()

    def _run(self) -> None:
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        try:
            with torch.no_grad(), launching_on(self._device), stream:
                try:
                    while not self._is_stopping or self._has_sequences():
                        self._run_passes()
                finally:
                    self._close()
        except BaseException as error:
            if not self.has_ended:  # Or it was halted.
                self._end(error, is_fatal=True)
        else:
            self._end(RuntimeError("the worker has stopped"), is_fatal=False)
        finally:
            _RUNNING.discard(self)

    def _run_passes(self) -> None:
        """Wait for a command, and run until no sequence can go on without another."""
        try:
            _obey(self._inbox.get())
            while True:
                self._read_inbox()
                if not self.loop.step():
                    break
        except Exception as error:
            if not self._survives(error):
                raise
            self.loop.abandon_tokens()
            self.end_all(error)
        if not self._has_sequences():
            self.loop.scheduler.memory.shrink(is_idle=True)

    def _read_inbox(self) -> None:
        while True:
            is_awaited = any(
                sequence.logits is not None for sequence in self.loop.scheduler.running
            )
            try:
                command = self._inbox.get(is_awaited, PATIENCE_SECONDS)
            except queue.Empty:
                for sequence in self.loop.scheduler.running:
                    sequence.logits = None
                return
            _obey(command)

    def _survives(self, error: Exception) -> bool:
        """Whether a pass's error belongs only to the sequences' owners, and the worker goes on."""
        return True

    def _has_sequences(self) -> bool:
        scheduler = self.loop.scheduler
        return bool(scheduler.running) or not all(
            sequence.is_done for sequence in scheduler.waiting
        )

    def _halt(self) -> None:
        """First let the owners that are sampling finish, and go back to waiting."""
        scheduler = self.loop.scheduler
        with suppress(queue.Empty):
            while any(
                sequence.request.is_awaited and not sequence.num_missing
                for sequence in scheduler.running
            ):
                _obey(self._inbox.get(timeout=PATIENCE_AT_EXIT_SECONDS))
        self.has_ended = True
        raise SystemExit

    def _close(self) -> None:
        self.loop.scheduler.memory.close()

    def _end(self, error: BaseException, is_fatal: bool) -> None:
        """Give the error to all that wait for this worker. The loop may be in any state."""
        with self._lock:
            self.has_ended = True
            self._error = error
            _abandon([sequence for own in list(self.jobs.values()) for sequence in own], error)
            while not self._inbox.empty():
                if future := self._inbox.get()[1]:
                    future.set_exception(error)

    def _leave_parent(self) -> None:
        """In a forked child there is no thread, and its pass may have been half done."""
        _RUNNING.discard(self)
        self._inbox = queue.SimpleQueue()
        self._end(RuntimeError("a shared call cannot go on in a forked child"), is_fatal=False)


def _obey(command: Command) -> None:
    function, future = command
    if future is None:
        function()
        return
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def _abandon(sequences: list[Sequence], error: BaseException) -> None:
    """End sequences without their loop."""
    for sequence in sequences:
        if not sequence.is_done:
            sequence.error = error
            sequence.is_done = True
            if sequence.request.notify:
                sequence.request.notify(sequence)


@atexit.register
def _halt_all() -> None:
    """Python kills daemon threads at exit, and one that is inside torch aborts the process."""
    for worker in _RUNNING.copy():
        worker.halt()
