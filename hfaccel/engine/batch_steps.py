"""The decode loop's steps on paged sequences: the scheduler plans each, and the runner runs it."""

import math

import numpy as np
from torch import Tensor

from hfaccel.cache.kv_cache import KVCache
from hfaccel.engine.drafts import DraftCosts
from hfaccel.engine.engine import Engine
from hfaccel.engine.paged_blocks import Step, steps_worth_describing
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.runtime import upload


class ScheduledSteps:
    """See `VerifyingSteps`."""

    step: Step  # The latest that was executed.

    def __init__(
        self,
        engine: Engine,
        sampler: Sampler,
        kv_cache: KVCache,
        sequences: list[Sequence],
        *,
        may_run_ahead: bool = True,
        rows_may_leave: bool = False,
    ) -> None:
        self.engine, self.sampler = engine, sampler
        self.vocab_size = engine.executor.vocab_size
        self.scheduler, executor = engine.scheduler(kv_cache, sequences), engine.executor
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
        self._num_alike = math.inf  # Steps since a row last left.

    @property
    def has_finished_rows(self) -> bool:
        return not self._unfinished.all()

    def execute(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        most = steps_worth_describing(len(self.scheduler.running), self._num_alike)
        self.step = self.scheduler.schedule(self.engine.max_scheduled_steps(min(tokens_left, most)))
        self._num_alike += 1
        if self._running is not None:
            next_inputs = next_inputs.index_select(0, self._running)
        logits = self.engine.run_step(self.step, next_inputs[:, None])
        return Scores(logits[:, 0], self._logit_rows)

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self._tokens = tokens
        if self.sampler.pad_token_id is not None:  # Otherwise stopped rows go on generating.
            self._finish(np.flatnonzero(self._unfinished > unfinished))
        if not self.runs_ahead:
            self.engine.check_ids(tokens)

    def accept(self) -> None:
        self.engine.advance(self.scheduler, self.step, self._tokens[:, None])

    def max_draft(self, costs: DraftCosts, tokens_left: float) -> float:
        return costs.limit(self.scheduler.sequences[0].seq_len, tokens_left)

    def verify(self, ids: list[int]) -> list[Tensor]:
        engine, tokens = self.engine, np.array([ids])
        engine.check_ids(tokens[:, :1])
        step = self.scheduler.schedule(query_len=len(ids))
        positions = step.batch.sequences[0].next_position + np.arange(len(ids))
        logits = engine.run_step(step, upload(tokens, engine.executor.device), positions)
        # Each `accept` counts one token of it.
        self.step = Step(step.batch._replace(query_lens=np.ones(1, np.int64)), 0)
        return list(logits.unbind(1))

    def take(self, next_inputs: Tensor, logits: Tensor) -> Scores:
        return Scores(logits, self.sampler.all_rows)

    def _finish(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        self._unfinished[rows] = False
        self.scheduler.finish(rows, self.rows_leave)
        if self.rows_leave:
            device, self._num_alike = self.sampler.device, 0
            self._running = upload(self.scheduler.running, device)
            self._logit_rows = upload(np.maximum(self._unfinished.cumsum() - 1, 0), device)
