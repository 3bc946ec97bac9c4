"""A manager's worker, from one `start()` to its end. It follows what happens to the model."""

import logging
import threading
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hfaccel.engine.request import Row
from hfaccel.engine.usage import Usage
from hfaccel.engine.worker import Worker
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.patches.model.report import Report
from hfaccel.patches.model.state import PATCH_STATES, PatchState
from hfaccel.patches.model.watch import ModelWatch
from hfaccel.patches.modes.batching.eligibility import examine_for_batching
from hfaccel.patches.modes.batching.handover import Handover
from hfaccel.patches.modes.batching.monitor import Monitor
from hfaccel.patches.modes.batching.settings import ManagerArguments, kv_budget
from hfaccel.patches.modes.independent_rows import waiting_loop


def leave_report(state: PatchState, executor: Executor, usage: Usage | None = None) -> None:
    """A server's manager never stops, so a lack of graphs counts before the first step."""
    usage = usage or Usage()
    report = state.report_on(executor, replace(usage, steps=1))
    state.latest.report = replace(report, steps=usage.steps)
    state.warn_if_slow()


class Session(Worker):
    """Its jobs are requests, by id."""

    def __init__(
        self, state: PatchState, executor: Executor, given: ManagerArguments, status: Any
    ) -> None:
        """`status` is the manager's `background_thread_status`."""
        batching = given.batching
        budget = kv_budget(state, executor, batching)
        engine = state.new_engine(executor)
        loop = waiting_loop(engine, given.model.device, budget, 1 << 30, state.speculate)
        scheduler = loop.scheduler
        scheduler.max_rows = batching.max_requests_per_batch or scheduler.max_rows
        scheduler.max_tokens = batching.max_batch_tokens or scheduler.max_tokens
        super().__init__(loop)
        self.usage = Usage()
        self.handover: Handover | None = None  # Once set, it has the rows until the session ends.
        self._state = state
        self._given = given
        self._status = status
        self._watch: ModelWatch | None = None
        self._reason: str | None = None  # Why the model could not be served, when last seen.

    # For other threads

    @property
    def batch_processor(self) -> Any:
        stocks = self.handover and self.handover.manager.batch_processor
        return stocks or Monitor(self.loop.scheduler)

    def leave_report(self) -> None:
        if self._reason:
            self._state.latest.report = Report(False, self._reason)
        else:
            leave_report(self._state, self.loop.engine.executor, self.usage)

    def cancel(self, request_id: str) -> None:
        if rows := self.jobs.pop(request_id, None):
            self.post(lambda: self._drop(rows))

    def pause(self) -> None:
        super().pause()
        self.loop.engine.close()  # KV from now on may be of other weights.
        self._watch = None

    def release_memory(self) -> int:
        """While paused, free all KV, which is computed again later. Returns its bytes."""
        scheduler = self.loop.scheduler
        held = scheduler.kv_cache.budget.held
        while scheduler.running:
            scheduler.preempt(scheduler.running[-1])
        scheduler.kv_cache.shrink()
        return held - scheduler.kv_cache.budget.held

    # On the worker's thread

    def end_all(self, error: BaseException) -> None:
        super().end_all(error)
        if self.handover:
            self._drop(self.handover.rows, error)

    def _drop(self, rows: list[Row], error: BaseException | None = None) -> None:
        self.loop.end(rows, error)
        if self.handover:
            self.handover.drop_ended()

    def _admit(self, rows: list[Row]) -> None:
        refusal = None
        if not (self._has_rows() and self._watch) or self._watch.has_changed():
            refusal = self._follow_model()
        for row in rows:
            error = row.error or refusal or self._bad_token_in(row)
            if error or row.max_new_tokens <= 0:
                self.loop.end([row], error)
        rows = [row for row in rows if not row.is_done]
        if self.handover:
            self.handover.add(rows)
        else:
            self.loop.scheduler.add(rows)

    def _bad_token_in(self, row: Row) -> IndexError | None:
        try:
            self.loop.engine.check_ids(row.prompt.tokens)
        except IndexError as error:
            config = self._given.model.config.get_text_config()
            ids = row.prompt.tokens
            # Stock's manager may have a model that has grown since the engine saw it.
            if not (self.handover and ids.min() >= 0 and ids.max() < config.vocab_size):
                return error
        return None

    def _wait(self, resumed: threading.Event) -> None:
        super()._wait(resumed)
        if self._has_rows():
            self._follow_model()

    def _follow_model(self) -> Unsupported | None:
        """Look at the model again. Under `strict`, it returns the error that ended the rows."""
        if self.handover:
            return None
        model = self._given.model
        self._watch = None
        if (state := PATCH_STATES.get(model)) is None:
            self._reason = "the model is not patched"
            self._hand_over()
            return None
        self._state = state
        try:
            executor = state.attempt(self._examine)
        except Unsupported as refusal:
            self.end_all(refusal)
            return refusal
        if executor is None:
            self._hand_over()
            return None
        engine = state.new_engine(executor)
        if not self.loop.scheduler.running:
            engine.update_prefix_cache(True, np.zeros(0), is_first=True)
        self.loop.use_engine(engine)
        self._watch = ModelWatch(model, executor, ())
        self.leave_report()
        return None

    def _examine(self) -> Executor:
        earlier = self.loop.engine.executor
        try:
            executor = examine_for_batching(self._state, self._given.model)
            groups = (executor.cache_groups, executor.state_groups)
            if groups != (earlier.cache_groups, earlier.state_groups):
                raise Unsupported("the dtype, device or layers have changed; restart the manager")
        except Unsupported as unsupported:
            self._reason = str(unsupported)
            raise
        self._reason = None
        return executor

    def _hand_over(self) -> None:
        self.loop.drain()
        self.loop.engine.close()
        self.release_memory()
        self.handover = Handover(self, self._given)
        waiting = self.loop.scheduler.waiting
        self.handover.add([row for row in waiting if not row.is_done])
        waiting.clear()

    def _has_rows(self) -> bool:
        return self.handover.has_rows() if self.handover else super()._has_rows()

    def _survives(self, error: Exception) -> bool:
        """On stock every error is fatal. But the memory of the rows that fail is free again."""
        return isinstance(error, torch.OutOfMemoryError) and not self.handover

    def _close(self) -> None:
        self._watch = None
        if self.handover:
            self.handover.manager.stop(hard_stop=True)
        super()._close()

    def _end(self, error: BaseException, is_fatal: bool) -> None:
        """The error is recorded last, since its readers then stop waiting for results."""
        super()._end(error, is_fatal)
        if is_fatal:
            logging.getLogger(__name__).error("hfaccel's manager has failed", exc_info=error)
            self._status.record_fatal_error(error)
        self._status.mark_as_stopped()

    def _leave_parent(self) -> None:
        """Tell nobody: the parent answers these requests, and its locks may be held."""
        self.jobs.clear()
        self._status = type(self._status)()
        super()._leave_parent()
