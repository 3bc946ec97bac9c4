"""A manager's worker, from one `start()` to its end. It follows what happens to the model."""

import logging
import threading
from dataclasses import replace
from typing import Any

import torch

from hfaccel.engine.drafts.speculation import speculation_for
from hfaccel.engine.engine import Engine
from hfaccel.engine.runner import Runner
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.usage import Usage
from hfaccel.engine.worker import Worker
from hfaccel.errors import Unsupported
from hfaccel.patches.model.report import Report, report_of
from hfaccel.patches.model.state import PATCH_STATES, PatchState
from hfaccel.patches.model.watch import ModelWatch
from hfaccel.patches.modes.batching.eligibility import batching_runner
from hfaccel.patches.modes.batching.handover import Handover
from hfaccel.patches.modes.batching.monitor import Monitor
from hfaccel.patches.modes.batching.requests import CHILD_MARK, answer_of
from hfaccel.patches.modes.batching.settings import ManagerArguments


def leave_report(state: PatchState, runner: Runner, usage: Usage | None = None) -> None:
    """A server's manager never stops, so a lack of graphs counts before the first step."""
    usage = usage or Usage()
    report = report_of(runner, replace(usage, steps=1))
    state.latest.report = replace(report, steps=usage.steps)
    state.warn_if_slow()


class Session(Worker):
    """Its jobs are requests, by id."""

    def __init__(
        self, state: PatchState, runner: Runner, given: ManagerArguments, status: Any
    ) -> None:
        """`status` is the manager's `background_thread_status`."""
        engine = Engine(runner, rows_may_wait=True)
        scheduler = engine.scheduler
        scheduler.max_rows = given.batching.max_requests_per_batch or scheduler.max_rows
        scheduler.max_tokens = given.batching.max_batch_tokens or scheduler.max_tokens
        super().__init__(engine, speculate=False)
        self.usage = Usage()
        self.handover: Handover | None = (
            None  # Once set, it has the sequences until the session ends.
        )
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
            leave_report(self._state, self.loop.engine.runner, self.usage)

    def cancel(self, request_id: str) -> None:
        """Drop one sample. As on stock, a request's others exist only from its first token on."""
        job = request_id if request_id in self.jobs else str(request_id).rpartition(CHILD_MARK)[0]
        sequences = self.jobs.get(job, [])
        is_whole = job == request_id and not any(x.answer_len for x in sequences)
        dropped = [x for x in sequences if is_whole or answer_of(x).request_id == request_id]
        for sequence in dropped:
            answer_of(sequence).cancel()
        if dropped and all(answer_of(x).is_complete for x in sequences):
            self.jobs.pop(job, None)
        if dropped:
            self.post(lambda: self._drop(dropped))

    def pause(self) -> None:
        super().pause()
        self.loop.scheduler.memory.close_prefix_cache()  # KV from now on may be of other weights.
        self._watch = None

    def release_memory(self) -> int:
        """While paused, free all KV, which is computed again later. Returns its bytes."""
        scheduler = self.loop.scheduler
        held = scheduler.memory.budget.held
        while scheduler.running:
            scheduler.preempt(scheduler.running[-1])
        scheduler.memory.shrink()
        return held - scheduler.memory.budget.held

    # On the worker's thread

    def end_all(self, error: BaseException) -> None:
        super().end_all(error)
        if self.handover:
            self._drop(self.handover.sequences, error)

    def _drop(self, sequences: list[Sequence], error: BaseException | None = None) -> None:
        self.loop.end(sequences, error)
        if self.handover:
            self.handover.drop_ended()

    def _admit(self, sequences: list[Sequence]) -> None:
        refusal = None
        if not (self._has_sequences() and self._watch) or self._watch.has_changed():
            refusal = self._follow_model()
        for sequence in sequences:
            error = sequence.error or refusal or self._bad_token_in(sequence)
            error = error or self._limit_to_positions(sequence)
            if error or sequence.tokens_left <= 0:
                self.loop.end([sequence], error)
        sequences = [sequence for sequence in sequences if not sequence.is_done]
        if self.handover:
            self.handover.add(sequences)
        else:
            self.loop.scheduler.add(sequences)

    def _bad_token_in(self, sequence: Sequence) -> IndexError | None:
        ids = sequence.shown_ids()
        try:
            self.loop.engine.runner.check_ids(ids)
        except IndexError as error:
            config = self._given.model.config.get_text_config()
            # Stock's manager may have a model that has grown since the engine saw it.
            if not (self.handover and ids.min() >= 0 and ids.max() < config.vocab_size):
                return error
        return None

    def _limit_to_positions(self, sequence: Sequence) -> IndexError | None:
        """Let it end at the model's last position. Returns an error if its prompt is too long."""
        limit = self.loop.engine.runner.max_positions
        room = limit - sequence.prompt_len + 1
        sequence.request.max_new_tokens = min(sequence.request.max_new_tokens, room)
        if room < 1:
            return IndexError(f"the prompt is longer than the model's {limit} positions")
        return None

    def _wait(self, resumed: threading.Event) -> None:
        super()._wait(resumed)
        if self._has_sequences():
            self._follow_model()

    def _follow_model(self) -> Unsupported | None:
        """Look at the model again. Under `strict`, it returns the error that ended all."""
        if self.handover:
            return None
        model = self._given.model
        self._watch = None
        if (state := PATCH_STATES.get(model)) is None:
            self._reason = "the model is not patched"
            self._hand_over()
            return None
        self._state = state
        self.loop.drain()
        look = state.keeper.look_at(model)
        try:
            runner = state.attempt(self._use_new_runner)
        except Unsupported as refusal:
            self.end_all(refusal)
            return refusal
        if runner is None:
            self._hand_over()
            return None
        if not self.loop.scheduler.running:
            runner.memory.open_prefix_cache()
        self._watch = ModelWatch(look, runner.guards, runner.device)
        self.leave_report()
        return None

    def _use_new_runner(self) -> Runner:
        try:
            runner = batching_runner(self._state, self._given.model, self._given.batching)
            self.loop.engine.use_runner(runner)
        except Unsupported as unsupported:
            self._reason = str(unsupported)
            raise
        self._reason = None
        speculate = self._state.options.speculate
        self.loop.speculation = speculation_for(self.loop.engine) if speculate else None
        return runner

    def _hand_over(self) -> None:
        self.loop.drain()
        self.loop.scheduler.memory.close_prefix_cache()
        self.release_memory()
        self.handover = Handover(self, self._given)
        waiting = self.loop.scheduler.waiting
        self.handover.add([sequence for sequence in waiting if not sequence.is_done])
        waiting.clear()

    def _has_sequences(self) -> bool:
        return self.handover.has_sequences() if self.handover else super()._has_sequences()

    def _survives(self, error: Exception) -> bool:
        """On stock every error is fatal. But the memory of those that fail is free again."""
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
