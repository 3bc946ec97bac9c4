"""Runs the generic executor's passes, and replays its decode steps from a CUDA graph.

Every call traces a step anew, so nothing can go stale between calls. A graph lasts only as long as
the buffers of the call's cache. What is kept is the plan that was made from an equal trace.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hfaccel.engine import graph_capture
from hfaccel.engine.graph_capture import CaptureStreams, Graph
from hfaccel.errors import NO_REMEDY, Uncapturable
from hfaccel.executors.generic.executor import GenericExecutor, split_output
from hfaccel.executors.generic.plan import Plan, Trace, make_plan
from hfaccel.executors.generic.references import SWITCH_LOCK, References
from hfaccel.executors.generic.step_inputs import StepInputs
from hfaccel.forks import free_in_child
from hfaccel.kernels.runtime import launching_on

MAX_PLANS = 16
MIN_GRAPH_STEPS = 4  # Tracing and capturing cost about as much as so many plain steps.
MAX_SHORT_LIVED_GRAPHS = 3
# How far a graph's logits may lie from the model's own, as a share of their norm.
_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.05}
_FP32_TOLERANCE, _TF32_TOLERANCE = 1e-3, 0.05


class PlanCache:
    """One model's checked plans, and the scratch memory of its finished graphs."""

    def __init__(self) -> None:
        self.lock = free_in_child(threading.Lock())  # Held while a graph is made.
        self._streams: CaptureStreams = {}
        self.plans: dict[Trace, Plan] = {}
        # Never replayed again. A new graph takes one's memory pool, which torch would not reuse.
        self._retired: dict[torch.device, list[Graph]] = {}

    def capture(self, function: Callable[[bool], Any], device: torch.device) -> tuple[Graph, Any]:
        """Capture a graph for one call. The caller holds the lock."""
        retired = self._retired.get(device)
        return graph_capture.capture(
            function, retired.pop() if retired else None, self._streams, device
        )

    def retire(self, graph: Graph, device: torch.device) -> None:
        self._retired.setdefault(device, []).append(graph)

    def clear(self) -> None:
        with self.lock:
            self.plans.clear()
            self._retired.clear()
            self._streams.clear()


class TracedGraph:
    """A decode step, traced from the model and captured."""

    def __init__(
        self,
        executor: GenericExecutor,
        inputs: dict[str, Any],
        kept: PlanCache,
        has_callbacks: bool,
    ) -> None:
        self.executor = executor
        self.num_replays = 0
        self.inputs = StepInputs(executor.cache, inputs, executor.device, executor.takes_mask)
        references = References(executor.model)
        observation = None if executor.is_stock() else executor.observation(references)
        trace, recorder, self._layout = executor.trace(self.inputs, references, observation)
        # Set if the graph skips code that is neither stock's nor a known equivalent.
        self.observation = observation if observation and observation.ran_foreign_code else None
        if has_callbacks and observation and observation.ran_scripts:
            raise Uncapturable(
                "a callback could change what your code in the model reads; leave either out"
            )
        self._externals, self.tensors = recorder.externals, executor.model_tensors()
        self.guards, self.device = [executor.guard()], executor.device
        self.read_ahead = [recorder.tensors[~buffer] for buffer in trace.host_buffers]
        self.stateful_modules: list[torch.nn.Module] = []
        self.changes_only_the_cache = all(self.inputs.holds(x) for x, _ in recorder.overwritten)

        with kept.lock:
            known = kept.plans.pop(trace, None)
            self.plan = known or make_plan(trace)
            self._needs_warm_up = known is None
            try:
                self.graph, self._outputs = kept.capture(self._run, self.device)
            finally:
                recorder.undo()
        if not known or self.observation:
            with SWITCH_LOCK:
                self._compare_with_model(inputs, trace, recorder.undo)
        with kept.lock:
            kept.plans[trace] = self.plan
            if len(kept.plans) > MAX_PLANS:
                del kept.plans[next(iter(kept.plans))]

    def load(self, inputs: dict[str, Any]) -> bool:
        """Take a step's inputs. False if the model would now do something else than was traced."""
        if not self.inputs.load(inputs):
            return False
        for program, value, runs_on_host in self.plan.conditions:
            host = [self.inputs.host_counters.untyped_storage()]
            if bool(program.run(host if runs_on_host else self._externals)[0]) != value:
                return False
        return True

    def replay(self) -> Any:
        self.graph.replay()
        self.num_replays += 1
        for kv in self.inputs.layers:
            kv.advance(1)
        return self._layout.fill([tensor.clone() for tensor in self._outputs])

    def _run(self, is_warm_up: bool) -> Any:
        if is_warm_up and not self._needs_warm_up:
            return None
        with torch.autocast(self.device.type, enabled=False):  # The trace has its casts.
            return self.plan.program.run(self._externals)

    def _compare_with_model(
        self, inputs: dict[str, Any], trace: Trace, undo: Callable[[], None]
    ) -> None:
        """Check a plan against the model's own step, with its own kernels and true lengths."""
        snapshot = self.executor.snapshot()
        try:
            self.graph.replay()
            actual = [tensor.clone() for tensor in self._outputs]
            undo()
            with self.observation.trial() if self.observation else nullcontext():
                output = self.executor.run(inputs)
                logits, expected = output.logits, split_output(output)[1]
            shapes_agree = [x.shape for x in actual] == [x.shape for x in expected]
            dtypes = {view.dtype for x in trace.operations for view in x.outputs if view}
            if not (shapes_agree and is_close(self._layout.fill(actual).logits, logits, dtypes)):
                raise Uncapturable("the model computes something else on a cache of fixed size")
        finally:
            snapshot.restore()
            undo()
            for kv in self.inputs.layers:
                kv.reserve(1)
        if not self.inputs.load(inputs):
            raise Uncapturable("the model rearranges its cache in a decode step")


class GenericRunner:
    def __init__(self, executor: GenericExecutor, kept: PlanCache, has_callbacks: bool) -> None:
        self.executor, self._kept, self._has_callbacks = executor, kept, has_callbacks
        self.graph: TracedGraph | None = None
        self.wants_graphs = graph_capture.works_on(executor.device)
        self.obstacle = graph_capture.obstacle_on(executor.device)  # Why it has no graphs.
        self.has_replayed = False
        self._num_short_lived = 0

    def give_up_graphs(self, obstacle: str) -> None:
        """`obstacle` has its remedy after a semicolon, if there is one."""
        if self.wants_graphs:
            self.wants_graphs = False
            self.obstacle = obstacle if ";" in obstacle else f"{obstacle}; {NO_REMEDY}"

    def run_step(self, inputs: dict[str, Any], steps_left: float) -> Any:
        """Run a pass with one token for each row."""
        with launching_on(self.executor.device):
            if self.graph is not None and not self.graph.load(inputs):
                self.drop_graph()
            if self.graph is None and self.wants_graphs and steps_left >= MIN_GRAPH_STEPS:
                if obstacle := self.executor.graph_obstacle():
                    self.give_up_graphs(obstacle)
                else:
                    self._capture(inputs)
            if self.graph is None:
                return self.executor.run(inputs)
            self.has_replayed = True
            return self.graph.replay()

    def drop_graph(self, is_planned: bool = False) -> None:
        if (graph := self.graph) is None:
            return
        self.graph = None
        self._kept.retire(graph.graph, graph.device)
        self._num_short_lived += graph.num_replays < MIN_GRAPH_STEPS and not is_planned
        if self._num_short_lived == MAX_SHORT_LIVED_GRAPHS:
            self.give_up_graphs("the model, its inputs or its cache change at every step")

    def _capture(self, inputs: dict[str, Any]) -> None:
        try:
            with _collector_paused():
                self.graph = TracedGraph(self.executor, inputs, self._kept, self._has_callbacks)
        except Uncapturable as obstacle:
            self.give_up_graphs(str(obstacle))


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


def is_close(actual: Tensor, expected: Tensor, dtypes: set[torch.dtype]) -> bool:
    """Compare logits within the rounding of the coarsest dtype that the step computes in."""
    is_tf32 = actual.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    least = _TF32_TOLERANCE if is_tf32 else _FP32_TOLERANCE
    tolerance = max(_TOLERANCES.get(dtype, least) for dtype in dtypes)
    is_finite = expected.abs() < 1e4  # Some models ban tokens with the dtype's minimum.
    actual, expected = (x.float().where(is_finite, 0) for x in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm())
