"""The continuous-batching manager. Reading results is transformers' own code, which it inherits."""

import itertools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from transformers.generation.continuous_batching import continuous_api as stock

from hfaccel.engine.continuous.rows import Prompt, Row
from hfaccel.engine.continuous.worker import Worker
from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported, warn
from hfaccel.patches.batching.eligibility import examine_for_batching
from hfaccel.patches.batching.monitor import Monitor
from hfaccel.patches.batching.requests import Answer
from hfaccel.patches.batching.settings import SamplingSettings, kv_budget
from hfaccel.patches.independent_rows import waiting_loop
from hfaccel.patches.state import PatchState


class BatchingManager(stock.ContinuousBatchingManager):
    def __init__(self, model: Any, state: PatchState, config: Any, batching: Any) -> None:
        """Raises Unsupported. It leaves out stock's own set-up, which would change the model."""
        self.model, self._state = model, state
        self.generation_config, self.continuous_batching_config = config, batching
        self._executor = examine_for_batching(state, model)
        self._settings = SamplingSettings(model, config, batching)
        self.logit_processor, self.is_tp_driver, self.warmed_up = self._settings.stock, True, False
        self.num_return_sequences = config.num_return_sequences or 1
        self.output_router = stock.OutputRouter()
        self.background_thread_status = stock.BackgroundThreadStatus()
        self._lock, self._counter = threading.RLock(), itertools.count()
        self._rows: dict[str, list[Row]] = {}  # By request. Only the worker's thread uses it.
        self._pausers: list[threading.Thread] = []
        self._resumed = threading.Event()
        self._generation_thread: threading.Thread | None = None
        self._new_worker()

    def leave_report(self) -> None:
        self._state.latest.report = self._state.report_on(self._executor, self._usage)
        self._state.warn_if_slow()

    # Control

    def warmup(self) -> None:
        """Graphs are captured as they are needed."""
        self.warmed_up = True

    def switch_to_cb_friendly_attn(self, *args: Any) -> None:
        """The model's own attention is not used."""

    def start(self) -> None:
        with self._lock:
            if self.is_running():
                return
            if self._worker.thread.ident is not None:
                self._new_worker()
            self._generation_thread = self._worker.thread
            self._generation_thread.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        with self._lock:
            if (thread := self._generation_thread) is None:
                return
            if threading.current_thread() in self._pausers:
                raise RuntimeError("Cannot stop the manager from inside a pause.")
            worker, self._is_stopping = self._worker, True
            if hard_stop:
                worker.send(lambda: worker.end_all(RuntimeError("the manager was stopped")))
            worker.stop()
        if block:
            thread.join(timeout)
            self._generation_thread = thread if thread.is_alive() else None
        if keep_for_next_session:
            self.model._cached_continuous_batching_manager = self
        self.leave_report()

    def destroy(self) -> None:
        self.stop(hard_stop=True)

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """Hold the batch between passes. Released KV is computed again afterwards."""
        if not self.is_running():
            raise RuntimeError("Cannot pause generation while no generation loop is running.")
        worker, scheduler = self._worker, self._worker.loop.scheduler
        try:
            with self._lock:
                self._pausers.append(threading.current_thread())
                if len(self._pausers) == 1:
                    self._resumed = threading.Event()
                    settled = worker.send(worker.loop.drain)
                    worker.send(self._resumed.wait)
                    worker.send(lambda: self._follow_model(worker))
                    settled.result()
                    worker.loop.engine.close()  # KV from now on may be of other weights.
                held = scheduler.kv_cache.budget.held
                if release_memory:
                    while scheduler.running:
                        scheduler.preempt(scheduler.running[-1])
                    scheduler.kv_cache.shrink()
            yield held - scheduler.kv_cache.budget.held if release_memory else None
        finally:
            with self._lock:
                self._pausers.remove(threading.current_thread())
                if not self._pausers:
                    self._resumed.set()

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
        request_id = f"req_{next(self._counter)}" if request_id is None else request_id
        options = (max_new_tokens, streaming, record_timestamps, eos_token_id)
        is_added = self._add({request_id: input_ids}, *options, logit_processor_kwargs)
        return request_id if is_added else None

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **logit_processor_kwargs: Any,
    ) -> list[str]:
        requests = {f"req_{next(self._counter)}": input_ids for input_ids in inputs}
        eos_token_id = self.generation_config.eos_token_id
        if eos_token_id is None:
            eos_token_id = getattr(self.model.config, "eos_token_id", None)
        options = (max_new_tokens, streaming, record_timestamps, eos_token_id)
        self._add(requests, *options, logit_processor_kwargs)
        return list(requests)

    def cancel_request(self, request_id: str) -> None:
        """Drop a request, with no further result."""
        loop = self._worker.loop

        def cancel() -> None:
            rows = self._rows.pop(request_id, [])
            for row in rows:
                row.notify = None
            loop.end(rows)

        self._worker.send(cancel)

    def __iter__(self) -> Iterator[Any]:
        while self.is_running() or not self.output_router.output_queue.empty():
            if (result := self.get_result(timeout=0.1)) is not None:
                yield result

    def _add(
        self,
        requests: dict[str, list[int]],
        max_new_tokens: int | None,
        streaming: bool,
        record_timestamps: bool,
        eos_token_id: int | list[int] | None,
        overrides: dict[str, Any],
    ) -> bool:
        """Queue requests all at once, so that their tokens do not depend on timing."""
        config, worker = self.generation_config, self._worker
        limit = config.max_new_tokens if max_new_tokens is None else max_new_tokens
        eos_token_id = config.eos_token_id if eos_token_id is None else eos_token_id
        eos = frozenset(() if eos_token_id is None else np.ravel(eos_token_id).tolist())
        rows: dict[str, list[Row]] = {}
        refused: list[tuple[Row, Exception | None]] = []
        prompts: dict[bytes, Prompt] = {}
        for request_id, given in requests.items():
            ids, problem, sampling = np.array(given, np.int64), None, None
            prompt = prompts.setdefault(ids.tobytes(), Prompt(ids, np.arange(ids.size), ids))
            try:
                if ids.ndim != 1 or not len(ids):
                    raise ValueError("a prompt has to be a list of token ids, and not empty")
                worker.loop.engine.check_ids(ids)
                sampling = self._settings.for_request(overrides)
            except (IndexError, TypeError, ValueError) as error:
                problem = error
            children = (f"{request_id}__child#{x}" for x in range(self.num_return_sequences - 1))
            rows[request_id] = []
            for name in (request_id, *children):
                row = Row(prompt, sampling, self._usage, math.inf if limit is None else limit, eos)
                row.notify = Answer(name, ids.tolist(), record_timestamps, streaming, self._deliver)
                row.streams = streaming or record_timestamps
                rows[request_id].append(row)
                if problem or row.max_new_tokens <= 0:
                    refused.append((row, problem))

        def add() -> None:
            scheduler = worker.loop.scheduler
            is_idle = not (scheduler.running or scheduler.waiting)
            self._rows |= rows
            scheduler.add([row for own in rows.values() for row in own])
            for row, error in refused:
                worker.loop.end([row], error)
            if is_idle:
                self._follow_model(worker)

        with self._lock:
            if self._is_stopping:
                warn("hfaccel: the manager has been stopped, so it drops new requests")
                return False
            worker.send(add)
        return True

    def _deliver(self, output: Any) -> None:
        request_id = str(output.request_id).partition("__child#")[0]
        if output.is_finished() and all(x.is_done for x in self._rows.get(request_id, ())):
            self._rows.pop(request_id, None)
        self.output_router.deliver(output)

    # The worker

    def _new_worker(self) -> None:
        state, batching = self._state, self.continuous_batching_config
        engine, budget = (
            state.new_engine(self._executor),
            kv_budget(state, self._executor, batching),
        )
        loop = waiting_loop(engine, self.model.device, budget, 1 << 30, state.speculate)
        scheduler = loop.scheduler
        scheduler.max_rows = batching.max_requests_per_batch or scheduler.max_rows
        scheduler.max_tokens = batching.max_batch_tokens or scheduler.max_tokens
        self._worker, self._usage, self._is_stopping = Worker(loop), Usage(), False
        self.batch_processor = Monitor(scheduler)

    def _follow_model(self, worker: Worker) -> None:
        """Look at the model again, which the user may have changed while no pass was running."""
        try:
            executor = examine_for_batching(self._state, self.model)
            groups = (executor.cache_groups, executor.state_groups)
            if groups != (self._executor.cache_groups, self._executor.state_groups):
                raise Unsupported("its dtype, device or layers have changed")
        except Unsupported as unsupported:
            return worker.end_all(RuntimeError(f"the model needs a new manager: {unsupported}"))
        self._executor = executor
        engine = self._state.new_engine(executor)
        if not worker.loop.scheduler.running:
            engine.update_prefix_cache(True, np.zeros(0), is_first=True)
        worker.loop.use_engine(engine)
