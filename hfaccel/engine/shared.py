"""Lets calls from several threads share passes."""

import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.free_loop import ContinuousLoop
from hfaccel.engine.request import Row
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.engine.worker import Worker
from hfaccel.forks import free_in_child


class SharedWorkers:
    """One model's workers. Each lasts as long as some call is using it."""

    def __init__(self) -> None:
        self._lock = free_in_child(threading.Lock())
        self._workers: dict[Hashable, Worker] = {}

    @contextmanager
    def join(
        self, key: Hashable, new_loop: Callable[[], ContinuousLoop], rows: list[Row]
    ) -> Iterator[Worker]:
        """Run the rows on the worker of the calls with this key. They end with the context."""
        with self._lock:
            worker = self._workers.get(key)
            if worker is None or worker.has_ended:
                worker = self._workers[key] = Worker(new_loop())
                worker.start()
            worker.add({id(rows): rows})
        try:
            yield worker
        finally:
            is_over = all(row.is_done for row in rows)
            ended = None if is_over else worker.send(lambda: worker.loop.end(rows))
            with self._lock:
                del worker.jobs[id(rows)]
                is_last = not worker.jobs
                if is_last and self._workers.get(key) is worker:
                    del self._workers[key]
            if is_last:
                worker.stop()
                worker.thread.join()
            if ended:  # Until then the worker may still use the rows.
                ended.exception()


class SharedSteps:
    """The passes of a call that samples in its own thread, for its callbacks' sake. See `Steps`."""

    runs_ahead = False
    worker: Worker

    def __init__(self, rows: list[Row], sampler: Sampler, rows_leave: bool) -> None:
        self.rows, self.sampler, self.rows_leave = rows, sampler, rows_leave
        self._running = rows
        self._arrived: queue.SimpleQueue[tuple[Row, Tensor | None]] = queue.SimpleQueue()
        for row in rows:
            row.notify = lambda row, arrived=self._arrived: arrived.put((row, row.logits))  # type: ignore[misc]

    def logits(self) -> Scores:
        """Wait for the logits of every row that is running."""
        by_row: dict[Row, Tensor] = {}
        while len(by_row) < len(self._running):
            row, logits = self._arrived.get()
            if row.error:
                raise row.error
            if logits is not None and not row.is_done:
                by_row[row] = logits
        first = next(iter(by_row.values()))  # For the rows that have left.
        return Scores(
            torch.stack([by_row.get(row, first) for row in self.rows]), self.sampler.all_rows
        )

    def execute(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        loop, rows, ids = self.worker.loop, self._running, np.array(next_inputs.tolist())
        tokens = ids[[row.index for row in rows]]
        loop.engine.check_ids(tokens)
        self.worker.post(lambda: loop.feed(rows, tokens.tolist()))
        return self.logits()

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        if self.rows_leave and (left := [x for x in self._running if not unfinished[x.index]]):
            self._running = [row for row in self._running if unfinished[row.index]]
            self.worker.post(lambda: self.worker.loop.end(left))

    def accept(self) -> None:
        """The worker has counted the pass."""
