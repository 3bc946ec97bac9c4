"""Stands in for the model's call during one generate() call on the generic executor."""

from typing import Any

from torch import Tensor

from hfaccel.cache.budget import Budget
from hfaccel.engine.traced_graph import GenericRunner
from hfaccel.engine.usage import Usage
from hfaccel.errors import NO_REMEDY
from hfaccel.executors.generic.dense_cache import DenseCache, held_bytes
from hfaccel.executors.generic.executor import GenericExecutor
from hfaccel.inspection import USER_CLASS
from hfaccel.patches.model.in_flight import state_of
from hfaccel.patches.model.overrides import overridden
from hfaccel.patches.model.report import Report, report_of
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.model.watch import ModelWatch


class GenericForward:
    def __init__(
        self,
        model: Any,
        state: PatchState,
        cache: Any,
        cache_keyword: str,
        prompt_columns: int,
        max_columns: int,
        has_callbacks: bool,
    ) -> None:
        """With `has_callbacks`, the user's code runs between passes and may change anything."""
        self.model, self.state, self.cache, self.cache_keyword = model, state, cache, cache_keyword
        self.dense = DenseCache(cache, max_columns)
        stock_call = overridden(getattr(type(model), USER_CLASS), "__call__", model)
        executor = GenericExecutor(model, stock_call, self.dense)
        self.runner = GenericRunner(executor, state.plans, has_callbacks)
        self.notes: list[str] = []
        self.usage, self.prompt_columns = Usage(), prompt_columns
        self._num_columns = int(cache.get_seq_length()) if self.dense.filled_layers() else 0
        self.has_callbacks = has_callbacks
        self.may_draft = False
        self._watch: ModelWatch | None = None
        self._takes_other_steps = False  # Than those of one token id per row.

    def begin_wave(self, cache: Any) -> Any:
        """Start again with other rows and this empty cache, which it returns."""
        self._count_kv()
        self.runner.drop_graph(is_planned=True)
        self.cache, self.dense, self._num_columns = (
            cache,
            DenseCache(cache, self.dense.max_columns),
            0,
        )
        self.runner.executor.cache = self.dense
        return cache

    def serves(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether this is one of the call's own passes, and not, say, that of its guidance."""
        is_ours = model is self.model and any(x is self.cache for x in kwargs.values())
        return is_ours and not args and state_of(model) is self.state

    def __call__(self, inputs: dict[str, Any]) -> Any:
        output = self._run(inputs)
        if self.state.kv_memory:
            Budget(self.state.kv_memory).check(self._count_kv())
        return output

    def count_column(self) -> None:
        """Note a column that a draft's pass has computed."""
        self._num_columns += 1

    def _count_kv(self) -> int:
        self.usage.count_kv(num_bytes := held_bytes(self.cache))
        return num_bytes

    def _run(self, inputs: dict[str, Any]) -> Any:
        ids, embeds = inputs.get("input_ids"), inputs.get("inputs_embeds")
        tokens = ids if embeds is None else embeds
        num_rows, num_columns = tokens.shape[:2] if isinstance(tokens, Tensor) else (0, 0)
        in_prompt = max(min(self.prompt_columns - self._num_columns, num_columns), 0)
        self.usage.prefill_tokens += num_rows * in_prompt
        if not in_prompt:
            self.usage.count_step(num_rows, is_replay=False)
        self._num_columns += num_columns
        runner, graph = self.runner, self.runner.graph
        if in_prompt or embeds is not None or getattr(ids, "shape", None) != (num_rows, 1):
            self._takes_other_steps |= not in_prompt
            return runner.executor.run(inputs)

        if graph and self._watch:
            has_changed = self._watch.has_changed(compare_buffers=True)
            if has_changed or (graph.observation and graph.observation.has_changed()):
                runner.drop_graph()
        output = runner.run_step(inputs, self.dense.max_columns - self._num_columns)
        if self.has_callbacks and runner.graph is not graph:
            self._watch = ModelWatch(self.model, runner.graph, ()) if runner.graph else None
        return output

    def report(self) -> Report:
        runner = self.runner
        if not (runner.has_replayed or self.dense.was_used):
            return Report(
                False, "the model's keys and values are not in the cache that it was given"
            )
        notes = list(self.notes)
        obstacle = runner.obstacle
        if runner.wants_graphs and not runner.has_replayed:
            if self._takes_other_steps:
                obstacle = f"the model's code feeds it more than a token id per step; {NO_REMEDY}"
            else:
                notes.append("no CUDA graphs: the answer was too short for one to pay")
        backend = "triton" if runner.has_replayed and runner.executor.uses_triton else "torch"
        self._count_kv()
        self.usage.has_replayed = runner.has_replayed
        return report_of(self.usage, backend, "generic", tuple(notes), obstacle)

    def close(self, cache_is_kept: bool) -> None:
        self.runner.drop_graph()
        self._watch = None
        if cache_is_kept:
            self.dense.compact()
