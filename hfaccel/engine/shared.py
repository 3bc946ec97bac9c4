"""Lets calls from several threads share passes."""

import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.worker import Worker
from hfaccel.forks import free_in_child


class SharedWorkers:
    """One model's workers. Each lasts as long as some call is using it."""

    def __init__(self) -> None:
        self._lock = free_in_child(threading.Lock())
        self._workers: dict[Hashable, Worker] = {}

    @contextmanager
    def join(
        self, key: Hashable, new_worker: Callable[[], Worker], sequences: list[Sequence]
    ) -> Iterator[Worker]:
        """Run sequences on the worker of the calls with this key. They end with the context."""
        with self._lock:
            worker = self._workers.get(key)
            if worker is None or worker.has_ended:
                worker = self._workers[key] = new_worker()
                worker.start()
            worker.add({id(sequences): sequences})
        try:
            yield worker
        finally:
            is_over = all(sequence.is_done for sequence in sequences)
            ended = None if is_over else worker.send(lambda: worker.loop.end(sequences))
            with self._lock:
                del worker.jobs[id(sequences)]
                is_last = not worker.jobs
                if is_last and self._workers.get(key) is worker:
                    del self._workers[key]
            if is_last:
                worker.stop()
                worker.thread.join()
            if ended:  # Until then the worker may still use the sequences.
                ended.exception()


class SharedSteps:
    """The passes of a call that samples in its own thread, for its callbacks' sake. See `Steps`."""

    runs_ahead = False
    worker: Worker

    def __init__(self, sequences: list[Sequence], sampler: Sampler, rows_leave: bool) -> None:
        """The sequences have one request."""
        self._sequences = self._running = sequences
        self._sampler = sampler
        self._rows_leave = rows_leave
        self._arrived = arrived = queue.SimpleQueue[tuple[Sequence, Tensor | None]]()
        sequences[0].request.notify = lambda sequence: arrived.put((sequence, sequence.logits))
        sequences[0].request.is_awaited = True

    def logits(self) -> Tensor:
        """Wait for the logits of every sequence that is running."""
        found: dict[Sequence, Tensor] = {}
        while len(found) < len(self._running):
            sequence, logits = self._arrived.get()
            if sequence.error:
                raise sequence.error
            if logits is not None and not sequence.is_done:
                found[sequence] = logits
        first = next(iter(found.values()))  # For the rows that have left.
        return torch.stack([found.get(sequence, first) for sequence in self._sequences])

    def launch(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        loop = self.worker.loop
        sequences = self._running
        tokens = np.array(next_inputs.tolist())[[sequence.row for sequence in sequences]]
        loop.engine.runner.check_ids(tokens)
        self.worker.post(lambda: loop.feed(sequences, tokens.tolist()))
        return Scores(self.logits(), self._sampler.all_rows)

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        if self._rows_leave and (left := [x for x in self._running if not unfinished[x.row]]):
            self._running = [x for x in self._running if unfinished[x.row]]
            self.worker.post(lambda: self.worker.loop.end(left))

    def commit(self) -> None:
        """The worker has counted the pass."""
