"""The loop of every greedy or sampled call: schedule, execute, update, sample.

With graphs, the next forward pass *runs ahead*: it is queued before the host learns whether to
stop, so the GPU never waits for Python. Nothing else runs ahead, so callbacks and the random
generator see stock's calls.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.kv_cache import KVCache
from hfaccel.engine.engine import Engine
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.engine.scheduler import Scheduler, Step
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.runtime import upload


class Request(Protocol):
    """The call that the loop serves. Its methods see every row, finished ones too."""

    tokens_left: float  # How many more each row may get. `check_stop` keeps it up to date.

    def process_logits(self, logits: Scores) -> Scores:
        """Apply whatever the sampler cannot."""

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        """Clear `unfinished` for rows that stop here. Returns each sequence's next input."""

    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        """Take a step's tokens, which have reached the host."""

    def can_run_ahead(self) -> bool:
        """Whether a pass can be queued harmlessly before `is_stale` is asked."""

    def is_stale(self) -> bool:
        """Whether a callback has changed the model or the cache, so that the loop has to end.

        A pass that ran ahead is then dropped, and the request's owner goes on from there.
        """

    def on_advance(self) -> None:
        """Note that every running sequence has one more token in the cache."""


class _Sampled(NamedTuple):
    next_inputs: Tensor
    read_status: Callable[[], np.ndarray]  # Waits for the sampler's result.


class DecodeLoop:
    def __init__(
        self,
        engine: Engine,
        sampler: Sampler,
        request: Request,
        *,
        may_run_ahead: bool = True,
        rows_may_leave: bool = False,
    ) -> None:
        self.engine, self.sampler, self.request = engine, sampler, request
        executor = engine.executor
        # An unknown pad id is an error, but only once a finished row feeds it back.
        can_skip = executor.can_skip_work and 0 <= (sampler.pad_token_id or 0) < executor.vocab_size
        is_async = engine.runner.uses_graphs and sampler.device.type == executor.device.type
        self.runs_ahead = can_skip and may_run_ahead and is_async
        self.rows_leave = can_skip and rows_may_leave
        if executor.ranks.are_several:
            # They have to run the same passes, even if their generators differ.
            wishes = (self.runs_ahead, self.rows_leave and not sampler.do_sample)
            self.runs_ahead, self.rows_leave = map(
                all, zip(*executor.ranks.gather(wishes), strict=True)
            )
        self._tokens = np.zeros(0, np.int64)  # The latest that reached the host.
        self._unfinished = np.ones(len(sampler.all_rows), bool)
        self._running: Tensor | None = None  # The running rows on the device, once some have left.
        self._logit_rows = sampler.all_rows

    def run(self, logits: Tensor, kv_cache: KVCache, sequences: list[Sequence]) -> None:
        """Generate from prefill's logits, [sequences, vocab_size], until the request ends."""
        engine, request = self.engine, self.request
        scheduler = engine.scheduler(kv_cache, sequences)
        sampled = self._sample(logits, self._logit_rows)
        while request.tokens_left > 0:
            del logits
            runs_ahead = self.runs_ahead and request.can_run_ahead()
            if not runs_ahead and not self._update(scheduler, sampled):
                return
            step = scheduler.schedule(engine.max_scheduled_steps(request.tokens_left))
            logits, logit_rows = self._execute(step, sampled.next_inputs), self._logit_rows
            if runs_ahead and not self._update(scheduler, sampled):
                return
            engine.advance(scheduler, step, self._tokens[:, None])
            request.on_advance()
            sampled = self._sample(logits, logit_rows)
        self._update(scheduler, sampled)

    def _execute(self, step: Step, next_inputs: Tensor) -> Tensor:
        if self._running is not None:
            next_inputs = next_inputs.index_select(0, self._running)
        return self.engine.runner.run_step(step, next_inputs[:, None])[:, 0]

    def _sample(self, logits: Tensor, logit_rows: Tensor) -> _Sampled:
        status = self.sampler.sample(self.request.process_logits(Scores(logits, logit_rows)))
        next_inputs = self.request.check_stop(status[0], status[1])
        return _Sampled(next_inputs, _start_reading(status))

    def _update(self, scheduler: Scheduler, sampled: _Sampled) -> bool:
        """Wait for the sampled tokens and act on them. Returns whether generation goes on."""
        self._tokens, flags, is_invalid = sampled.read_status()
        if is_invalid.any():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        self.request.emit(self._tokens, flags)
        if self.request.tokens_left <= 0 or not flags.any() or self.request.is_stale():
            return False
        if self.sampler.pad_token_id is not None:  # Otherwise stopped rows go on generating.
            self._finish(scheduler, np.flatnonzero(self._unfinished > flags))
        if not self.runs_ahead:
            self.engine.check_ids(self._tokens)
        return True

    def _finish(self, scheduler: Scheduler, rows: np.ndarray) -> None:
        if not len(rows):
            return
        self._unfinished[rows] = False
        scheduler.finish(rows, self.rows_leave)
        if self.rows_leave:
            device = self.sampler.device
            self._running = upload(scheduler.running, device)
            self._logit_rows = upload(np.maximum(self._unfinished.cumsum() - 1, 0), device)


def _start_reading(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The result waits for that copy, not for later work."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy().copy()
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return host.numpy().copy()

    return wait
