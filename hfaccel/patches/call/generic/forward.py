"""Stands in for the model's call on the generic executor, and replays decode steps from a graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hfaccel.engine import graph_capture
from hfaccel.engine.traced_graph import TracedGraph
from hfaccel.errors import NO_REMEDY, Uncapturable
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.executor import GenericExecutor
from hfaccel.executors.generic.source_inputs import check_not_empty
from hfaccel.kernels.runtime import launching_on
from hfaccel.patches.call.generic.examination import Facts
from hfaccel.patches.model.in_flight import state_of
from hfaccel.patches.model.snapshot import has_rope_deltas
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.model.watch import ModelWatch

MIN_GRAPH_STEPS = 4  # Tracing and capturing cost about as much as so many plain steps.
MAX_SHORT_LIVED_GRAPHS = 3


class GenericForward:
    """See `Server`."""

    def __init__(self, state: PatchState, model: Any, facts: Facts, dense: DenseCache) -> None:
        self.executor = GenericExecutor(model, facts.call_of(model), dense)
        self.graph: TracedGraph | None = None
        self.steps_left: float = 0  # Whoever makes a pass sets it. A prompt has none.
        self.has_callbacks = False  # The user's code runs between passes.
        self.may_be_changed = False  # That code could reach the model.
        self.wants_graphs = graph_capture.works_on(self.executor.device)
        self.has_replayed = False
        self.has_used_cache = False
        self._obstacle = graph_capture.obstacle_on(self.executor.device)
        self._takes_other_steps = False  # Than those of one token id per row.
        self._num_short_lived = 0
        self._state = state
        self._facts = facts
        self._watch: ModelWatch | None = None
        if facts.graph_obstacle:
            self.give_up_graphs(facts.graph_obstacle)

    @property
    def obstacle(self) -> str | None:
        """Why it has no graphs, with the remedy."""
        if self.wants_graphs and self._takes_other_steps and not self.has_replayed:
            return f"the model's code feeds it more than a token id per step; {NO_REMEDY}"
        return self._obstacle

    def give_up_graphs(self, obstacle: str) -> None:
        """`obstacle` has its remedy after a semicolon, if there is one."""
        if self.wants_graphs:
            self.wants_graphs = False
            self._obstacle = obstacle if ";" in obstacle else f"{obstacle}; {NO_REMEDY}"

    def use(self, dense: DenseCache) -> None:
        """Go on with another batch's cache."""
        if dense is not self.executor.cache:
            self.drop_graph()
            self.executor.cache = dense

    def drop_graph(self, cache_is_needed: bool = True) -> None:
        graph = self.graph
        self.graph = self._watch = None
        if graph:
            graph.close(cache_is_needed)

    def forward_pass(
        self, module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        executor = self.executor
        if module is not executor.model or args or state_of(module) is not self._state:
            return stock_call(*args, **kwargs)
        ids = kwargs.get(executor.names.ids)
        is_step = kwargs.get(executor.names.embeds) is None and getattr(ids, "shape", ())[1:] == (
            1,
        )
        self._takes_other_steps |= self.steps_left > 0 and not is_step
        with launching_on(executor.device):
            if is_step and self.steps_left and (graph := self._graph_for(kwargs)):
                self.has_replayed = True
                return graph.replay()
            output = executor.run(kwargs)
        self.has_used_cache = self.has_used_cache or executor.cache.was_used
        return output

    def step_on(self, dense: DenseCache, tokens: Tensor) -> Tensor | None:
        """Replay the next step without the model's call, if nothing can have come between."""
        if self.graph is None or self.has_callbacks or dense is not self.executor.cache:
            return None
        return self.graph.step_on(tokens)

    def _graph_for(self, inputs: dict[str, Any]) -> TracedGraph | None:
        if (graph := self.graph) and (self._has_changed(graph) or not graph.load(inputs)):
            self.drop_graph()
            self._num_short_lived += graph.num_replays < MIN_GRAPH_STEPS
            if self._num_short_lived == MAX_SHORT_LIVED_GRAPHS:
                self.give_up_graphs("the model, its inputs or its cache change at every step")
        if self.graph is None and self.wants_graphs and self.steps_left >= MIN_GRAPH_STEPS:
            try:
                with _collector_paused():
                    self._make_graph(inputs)
            except Uncapturable as obstacle:
                self.give_up_graphs(str(obstacle))
        return self.graph

    def _has_changed(self, graph: TracedGraph) -> bool:
        if self._watch is None:
            return False
        is_observed_change = graph.observation is not None and graph.observation.has_changed()
        return is_observed_change or self._watch.has_changed(compare_buffers=True)

    def _make_graph(self, inputs: dict[str, Any]) -> None:
        executor = self.executor
        # A pass or a callback may have changed the model.
        look = self._state.keeper.look_at(executor.model)
        tensors = look.contents.tensors if look.kept else []
        # Without positions, Qwen-VL reads the one attribute that a snapshot leaves out.
        is_covered = inputs.get("position_ids") is not None or not has_rope_deltas(executor.model)
        kept = look.kept.steps if look.kept and is_covered else None
        given = (executor, inputs, self._state.graphs, kept, tensors, self.has_callbacks)
        if executor.cache.cross:
            check_not_empty(inputs)
        pads_source = self._facts.pads_source and executor.cache.cross is not None
        try:
            graph = TracedGraph(*given, pads_source)
        except Uncapturable:
            if not pads_source:
                raise
            self._facts.pads_source = False
            graph = TracedGraph(*given, pads_source=False)
        self.graph = graph
        if graph.was_traced:
            look.confirm()
        if self.has_callbacks:
            guards = [graph.step.guard]
            self._watch = ModelWatch(look, guards, executor.device, read_ahead=graph.host_scalars)
            self._watch.covers_model = self.may_be_changed


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace's many small tuples would set off full collections, which take longer than it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
