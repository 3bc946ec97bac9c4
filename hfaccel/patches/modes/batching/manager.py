"""The continuous-batching manager. Reading results is transformers' own code, which it inherits."""

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from transformers.generation.continuous_batching import continuous_api as stock

from hfaccel.engine.sequence import Request, Sequence
from hfaccel.errors import warn
from hfaccel.forks import free_in_child, repair_in_child
from hfaccel.patches.model.state import PATCH_STATES, PatchState
from hfaccel.patches.modes.batching.eligibility import batching_runner
from hfaccel.patches.modes.batching.requests import (
    CHILD_MARK,
    Answer,
    Options,
    answer_of,
    read_eos,
    read_limit,
    read_prompt,
)
from hfaccel.patches.modes.batching.session import Session, leave_report
from hfaccel.patches.modes.batching.settings import ManagerArguments, SamplingSettings

_NO_IDS = np.zeros(0, np.int64)
_NO_OPTIONS = Options(None, False, False, None, {})


class BatchingManager(stock.ContinuousBatchingManager):
    def __init__(self, state: PatchState, given: ManagerArguments) -> None:
        """Raises Unsupported. It leaves out stock's own set-up, which would change the model."""
        self._state = state
        self._given = given
        self.model = given.model
        self.generation_config = given.config
        self.continuous_batching_config = given.batching
        self._runner = batching_runner(state, self.model, given.batching)
        self._settings = SamplingSettings(self.model, given.config, given.batching)
        self.logit_processor = self._settings.stock
        self.is_tp_driver = True
        self.warmed_up = False
        self.num_return_sequences = given.config.num_return_sequences or 1
        self.output_router = stock.OutputRouter()
        self.background_thread_status = stock.BackgroundThreadStatus()
        self._lock = free_in_child(threading.RLock())
        self._counter = itertools.count()
        self._rows = itertools.count()  # A sample's noise follows from its number.
        self._pausers: list[threading.Thread] = []
        self._generation_thread: threading.Thread | None = None
        self._starts_on_demand = False
        self._session = self._new_session()
        repair_in_child(self, BatchingManager._leave_parent)
        leave_report(state, self._runner)

    @property
    def batch_processor(self) -> Any:
        return self._session.batch_processor

    def look_at_model(self) -> None:
        """Prepare to be used again, and report whether the model as it is now can be served."""
        if (state := PATCH_STATES.get(self.model)) is None:
            return
        self._state = state
        if runner := state.attempt(
            lambda: batching_runner(state, self.model, self._given.batching)
        ):
            self._runner = runner
            leave_report(state, runner)

    # Control

    def warmup(self) -> None:
        """Graphs are captured as they are needed."""
        self.warmed_up = True

    def switch_to_cb_friendly_attn(self, *args: Any) -> None:
        """The model's own attention is not used."""

    def start(self) -> None:
        """If an earlier session is still draining, wait for it."""
        with self._lock:
            if self.is_running() and not self.background_thread_status.can_accept_new_requests():
                return
            if self._session.thread.ident is not None:
                self._session.thread.join()
                self.look_at_model()
                if self._settings.device != self.model.device:
                    self._settings = SamplingSettings(*self._given[:3])
                self._session = self._new_session()
            self.background_thread_status.clear()
            self._starts_on_demand = False
            self._session.start()
            self._generation_thread = self._session.thread

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        if threading.current_thread() in self._pausers:
            raise RuntimeError("Cannot stop the manager from inside a pause.")
        with self._lock:
            self._starts_on_demand = False
            if (thread := self._generation_thread) is None:
                return
            session = self._session
            status = self.background_thread_status
            status.request_stop(status.HARD_STOP if hard_stop else status.FLUSH_AND_STOP, 0)
            if hard_stop:
                session.post(lambda: session.end_all(RuntimeError("the manager was stopped")))
            session.stop()
        if block:
            thread.join(timeout)
        if thread.is_alive():
            session.finish_before_exit()
        elif self._generation_thread is thread:
            self._generation_thread = None
        if keep_for_next_session:
            self.model._cached_continuous_batching_manager = self
        session.leave_report()

    def destroy(self) -> None:
        """Wait for the requests that are left, as stock does."""
        self.stop()

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """Hold the batch between passes. Released KV is computed again afterwards."""
        if not self.is_running():
            raise RuntimeError("Cannot pause generation while no generation loop is running.")
        session = self._session
        try:
            with self._lock:
                self._pausers.append(threading.current_thread())
                if len(self._pausers) == 1:
                    session.pause()
                released = session.release_memory() if release_memory else None
            if session.handover is None:
                yield released
            else:
                with session.handover.manager.pause(release_memory) as released:
                    yield released
        finally:
            with self._lock:
                self._pausers.remove(threading.current_thread())
                if not self._pausers:
                    session.resume()

    def _new_session(self) -> Session:
        return Session(self._state, self._runner, self._given, self.background_thread_status)

    def _leave_parent(self) -> None:
        """In a forked child, forget the parent's requests. One of the child's starts it again."""
        if self._generation_thread is not None:
            self._generation_thread = None
            self._starts_on_demand = not self.background_thread_status.can_accept_new_requests()
            self._pausers = [x for x in self._pausers if x is threading.current_thread()]
            self.output_router = stock.OutputRouter()
            self.background_thread_status = stock.BackgroundThreadStatus()

    # Requests

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **logit_processor_kwargs: Any,
    ) -> str | None:
        """A malformed request gets a failed result. One with an id that is in use raises."""
        request_id = self._new_id() if request_id is None else request_id
        options = Options(
            max_new_tokens, streaming, record_timestamps, eos_token_id, logit_processor_kwargs
        )
        return request_id if self._add({request_id: input_ids}, options) else None

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **logit_processor_kwargs: Any,
    ) -> list[str]:
        requests = {self._new_id(): input_ids for input_ids in inputs}
        eos_token_id = self.generation_config.eos_token_id
        if eos_token_id is None:
            eos_token_id = getattr(self.model.config, "eos_token_id", None)
        options = Options(
            max_new_tokens, streaming, record_timestamps, eos_token_id, logit_processor_kwargs
        )
        self._add(requests, options)
        return list(requests)

    def cancel_request(self, request_id: str) -> None:
        """Drop a request, with no further result."""
        self._session.cancel(request_id)

    def __iter__(self) -> Iterator[Any]:
        while self.is_running() or not self.output_router.output_queue.empty():
            if (result := self.get_result(timeout=0.1)) is not None:
                yield result

    def _new_id(self) -> str:
        names = (f"req_{number}" for number in self._counter)
        return next(name for name in names if name not in self._session.jobs)

    def _add(self, requests: dict[str, Any], options: Options) -> bool:
        """Queue requests all at once, so that their tokens do not depend on timing."""
        with self._lock:
            if self._starts_on_demand:
                self.start()
            session = self._session
            if self.background_thread_status.fatal_error is not None:
                warn("hfaccel: the manager has had a fatal error, so it drops new requests")
                return False
            if self.background_thread_status.can_accept_new_requests() or session.has_ended:
                warn("hfaccel: the manager has been stopped, so it drops new requests")
                return False
            jobs: dict[Any, list[Sequence]] = {}
            prompts: dict[bytes, np.ndarray] = {}
            owner = object()
            for request_id, input_ids in requests.items():
                if request_id in session.jobs:  # A failed result would seem to be the other's.
                    raise ValueError(f"the request id {request_id!r} is already in use")
                jobs[request_id] = self._sequences(request_id, input_ids, options, prompts)
                for sequence in jobs[request_id]:
                    sequence.request.owner = owner
            session.add(jobs)
        return True

    def _sequences(
        self, request_id: str, input_ids: Any, options: Options, prompts: dict[bytes, np.ndarray]
    ) -> list[Sequence]:
        """Make a sequence for each sample. Those of a malformed request have an `error`."""
        config = self.generation_config
        limit = config.max_new_tokens if options.max_new_tokens is None else options.max_new_tokens
        eos = config.eos_token_id if options.eos_token_id is None else options.eos_token_id
        request = Request(self._session.usage)
        ids = _NO_IDS
        error = None
        try:
            ids = read_prompt(input_ids)
            request.sampler = self._settings.for_request(options.sampling)
            request.streams = bool(options.streaming) | bool(options.record_timestamps)
            request.max_new_tokens = read_limit(limit)
            request.eos_token_ids = read_eos(eos)
        except Exception as raised:  # noqa: BLE001 - the caller's own objects may raise anything
            error = raised
            options = _NO_OPTIONS
        sequences: list[Sequence] = []
        deliver = functools.partial(self._deliver, self._session, request_id, sequences)
        shown = prompts.setdefault(ids.tobytes(), ids)
        children = (f"{request_id}{CHILD_MARK}{x}" for x in range(self.num_return_sequences - 1))
        for name in (request_id, *children):
            own = replace(request, notify=Answer(name, ids.tolist(), options, deliver))
            row = next(self._rows)
            sequences.append(Sequence(request=own, row=row, shown_prompt=shown, error=error))
            sequences[-1].give(ids, np.arange(len(ids)))
        return sequences

    def _deliver(
        self, session: Session, request_id: str, sequences: list[Sequence], output: Any
    ) -> None:
        if session.jobs.get(request_id) is not sequences:  # It was cancelled.
            return
        # Before the last result, since its reader may use the id again at once.
        if output.is_finished() and all(answer_of(sequence).is_complete for sequence in sequences):
            session.jobs.pop(request_id, None)
        with suppress(RuntimeError):  # The event loop of this request's handler has closed.
            self.output_router.deliver(output)
