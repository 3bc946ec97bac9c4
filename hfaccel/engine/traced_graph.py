"""The generic executor's decode step: traced from the model, captured, and kept for later calls."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hfaccel.engine.graph_capture import Graph
from hfaccel.engine.graphs import Graphs, remember
from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.executor import GenericExecutor, OutputLayout, split_output
from hfaccel.executors.generic.observation import Observation
from hfaccel.executors.generic.plan import Plan, Trace, make_plan
from hfaccel.executors.generic.recorder import Recorder
from hfaccel.executors.generic.references import SWITCH_LOCK, References
from hfaccel.guards import Guard
from hfaccel.inspection import has_global_hooks

MAX_PLANS = 32
MAX_IDLE_BYTES = 128 << 20  # Of the buffers and outputs of the graphs that wait for another call.
MAX_IDLE_SOURCE_BYTES = 1 << 30  # The same with an encoder. One window of Whisper large has 245 MB.
_TELLTALE = 3e4  # In spare columns, it shows any attention that reads them. fp16 can hold it.
# How far a graph's logits may lie from the model's own, as a share of their norm.
_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.05}
_FP32_TOLERANCE = 1e-3
_TF32_TOLERANCE = 0.05


class TracedStep(NamedTuple):
    plan: Plan
    layout: OutputLayout
    guard: Guard
    # For each tensor that the plan reads: its place in the inputs and the model, or a constant.
    sources: list[int | torch.UntypedStorage]
    changes_only_the_cache: bool


class _Captured(NamedTuple):
    graph: Graph
    inputs: list[Tensor]  # See `StepInputs.tensors`.
    outputs: list[Tensor]

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in (*self.inputs, *self.outputs))


class KeptSteps:
    """Steps that were traced from one state of a model, and idle graphs. Neither holds a weight."""

    def __init__(self) -> None:
        self.steps: dict[Hashable, TracedStep] = {}
        self.idle: dict[Hashable, _Captured] = {}  # Oldest first.


class TracedGraph:
    def __init__(
        self,
        executor: GenericExecutor,
        inputs: dict[str, Any],
        graphs: Graphs,
        kept: KeptSteps | None,
        model_tensors: list[Tensor],
        has_callbacks: bool,
        pads_source: bool,
    ) -> None:
        """Raises Uncapturable. `model_tensors` have the same order whenever `kept` is given."""
        self.executor = executor
        self.inputs = executor.step_inputs(inputs, pads_source)
        self.num_replays = 0
        self.was_traced = False  # Rather than taken from `kept`.
        # Set if the graph skips code that is neither stock's nor a known equivalent.
        self.observation: Observation | None = None
        self.host_scalars: list[Tensor] = []  # Their values are built in.
        self._cache = executor.cache
        self._graphs = graphs
        self._model_tensors = model_tensors
        self._has_callbacks = has_callbacks
        self._key = (self.inputs.signature(), _torch_settings(executor.device))
        self._kept = None if None in self._key else kept
        step = self._kept.steps.get(self._key) if self._kept else None
        if step and step.guard.is_current():
            self._bind(step)
            if self._conditions_hold():
                self._reuse(step)
                return
        self._trace(inputs)

    def load(self, inputs: dict[str, Any]) -> bool:
        """Take a step's inputs. False if the model would now do something else than was traced."""
        return self.inputs.load(inputs, self._has_callbacks) and self._conditions_hold()

    def replay(self) -> Any:
        outputs = self._replay()
        self.num_replays += 1
        for kv in self.inputs.layers:
            kv.advance(1)
        self._cache.stepping = self.inputs.layers
        return outputs

    def step_on(self, tokens: Tensor) -> Tensor | None:
        """Run the step after the latest, and return its logits. None if it needs `load`."""
        cache = self._cache
        is_next = cache.stepping is self.inputs.layers
        if not (is_next and self.inputs.step_on(tokens) and self._conditions_hold()):
            return None
        with self._graphs.turn(self.executor.device):
            self._captured.graph.replay()
            logits = self._captured.outputs[self.step.layout.logits].clone()
        self.num_replays += 1
        cache.num_unshown += 1
        return logits

    @property
    def may_be_kept(self) -> bool:
        is_small = self._captured.nbytes <= self._max_idle_bytes
        return self._kept is not None and is_small and not self._has_callbacks

    @property
    def _max_idle_bytes(self) -> int:
        return MAX_IDLE_SOURCE_BYTES if self.inputs.source else MAX_IDLE_BYTES

    def close(self, cache_is_needed: bool) -> None:
        """Leave the graph to later calls, if it is small. A callback might hold its buffers."""
        self._cache.settle()
        kept = self._kept
        if kept is None or not self.may_be_kept:
            return
        if cache_is_needed:
            self.inputs.detach()
        with self._graphs.turn(self.executor.device):
            if kept.steps.get(self._key) is self.step:
                remember(kept.idle, self._key, self._captured, MAX_PLANS)
            while sum(x.nbytes for x in kept.idle.values()) > self._max_idle_bytes:
                del kept.idle[next(iter(kept.idle))]

    def _reuse(self, step: TracedStep) -> None:
        assert self._kept is not None
        with self._graphs.turn(self.executor.device):
            if idle := None if self._has_callbacks else self._kept.idle.pop(self._key, None):
                self.inputs.move_to(idle.inputs)
                self._bind(step)
                self._captured = idle
            else:
                self._capture(needs_warm_up=False)

    def _trace(self, inputs: dict[str, Any]) -> None:
        executor = self.executor
        if obstacle := executor.graph_obstacle():
            raise Uncapturable(obstacle)
        self.was_traced = True
        references = References(executor.model)
        observation = None if executor.is_stock() else executor.observation(references)
        trace, recorder, layout = executor.trace(self.inputs, references, observation)
        if self._has_callbacks and observation and observation.ran_scripts:
            raise Uncapturable(
                "a callback could change what your code in the model reads; leave either out"
            )
        self.observation = observation if observation and observation.ran_foreign_code else None
        self.host_scalars = [recorder.tensors[~buffer] for buffer in trace.host_buffers]
        known = self._graphs.plans.get(trace)
        places = {x.untyped_storage(): i for i, x in enumerate(self._tensors()) if _is_dense(x)}
        sources = [places.get(storage, storage) for storage in recorder.externals]
        only_cache = all(self.inputs.holds(x) for x, _ in recorder.overwritten)
        step = TracedStep(known or make_plan(trace), layout, executor.guard(), sources, only_cache)
        self._bind(step)
        try:
            with self._graphs.turn(executor.device):
                self._capture(needs_warm_up=known is None)
        finally:
            recorder.undo()
        if not known or self.observation:
            with SWITCH_LOCK:
                self._compare_with_model(inputs, trace, recorder.undo)
        if observation or not self._holds_for_later_calls(recorder):
            self._kept = None
        with self._graphs.turn(executor.device):
            remember(self._graphs.plans, trace, step.plan, MAX_PLANS)
            if self._kept:
                self._kept.idle.pop(self._key, None)
                remember(self._kept.steps, self._key, step, MAX_PLANS)

    def _holds_for_later_calls(self, recorder: Recorder) -> bool:
        """Whether the step depends on nothing but what the key and the model's snapshot show."""
        device = self.executor.device
        if any(x.device != device for x in self._model_tensors):  # The host's results are built in.
            return False
        others = (x for x in self.step.sources if not isinstance(x, int))
        has_only_constants = all(x in recorder.constants or x.device != device for x in others)
        leaves = self.step.layout.leaves
        return has_only_constants and all(x is None or isinstance(x, type) for x in leaves)

    def _tensors(self) -> list[Tensor]:
        return [*self.inputs.tensors(), *self._model_tensors]

    def _bind(self, step: TracedStep) -> None:
        tensors = self._tensors()
        self.step = step
        self._externals = [
            tensors[x].untyped_storage() if isinstance(x, int) else x for x in step.sources
        ]

    def _conditions_hold(self) -> bool:
        source = self.inputs.source
        for program, value, runs_on_host, is_constant in self.step.plan.conditions:
            if is_constant and source and not source.is_new:
                continue
            host = [self.inputs.host_counters.untyped_storage()]
            if bool(program.run(host if runs_on_host else self._externals)[0]) != value:
                return False
        if source:
            source.is_new = False
        return True

    def _capture(self, needs_warm_up: bool) -> None:
        device = self.executor.device

        def run(is_warm_up: bool) -> Any:
            if is_warm_up and not needs_warm_up:
                return None
            with torch.autocast(device.type, enabled=False):  # The trace has its casts.
                return self.step.plan.program.run(self._externals)

        graph, outputs = self._graphs.capture(run, device)
        self._captured = _Captured(graph, self.inputs.tensors(), list(outputs))

    def _replay(self) -> Any:
        with self._graphs.turn(self.executor.device):
            self._captured.graph.replay()
            outputs = [tensor.clone() for tensor in self._outputs()]
        return self.step.layout.fill(outputs, self.executor.cache.cache, self.inputs.given_mask)

    def _outputs(self) -> list[Tensor]:
        """Return the graph's own tensors, without the spare columns."""
        pairs = zip(self._captured.outputs, self.step.layout.by_column, strict=True)
        return [x[..., : self.inputs.length] if by_column else x for x, by_column in pairs]

    def _compare_with_model(
        self, inputs: dict[str, Any], trace: Trace, undo: Callable[[], None]
    ) -> None:
        """Check a plan against the model's own step, with its own kernels and true lengths."""
        executor = self.executor
        snapshot = executor.snapshot()
        try:
            with self._telltale_columns():
                actual = self._replay().logits
            undo()
            with self.observation.trial() if self.observation else nullcontext():
                output = executor.run(inputs)
                mask = inputs.get(executor.names.mask)
                expected = split_output(output, executor.cache.cache, mask)[1]
            shapes_agree = [x.shape for x in self._outputs()] == [x.shape for x in expected]
            dtypes = {view.dtype for x in trace.operations for view in x.outputs if view}
            if not (shapes_agree and is_close(actual, output.logits, dtypes)):
                raise Uncapturable("the model computes something else on a cache of fixed size")
        finally:
            snapshot.restore()
            undo()
            for kv in self.inputs.layers:
                kv.reserve(1)
        if not self.inputs.load(inputs):
            raise Uncapturable("the model rearranges its cache in a decode step")

    @contextmanager
    def _telltale_columns(self) -> Iterator[None]:
        """Fill the spare values, if nothing else shows that the model masks them."""
        is_unproven = self.observation or self.inputs.source
        layers = self.inputs.layers if is_unproven else []
        spare = [kv.buffers[1][:, :, kv.end + 1 :] for kv in layers]
        try:
            for values in spare:
                values.fill_(_TELLTALE)
            yield
        finally:
            for values in spare:
                values.zero_()


def is_close(actual: Tensor, expected: Tensor, dtypes: set[torch.dtype]) -> bool:
    """Compare logits within the rounding of the coarsest dtype that the step computes in."""
    is_tf32 = actual.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    least = _TF32_TOLERANCE if is_tf32 else _FP32_TOLERANCE
    tolerance = max(_TOLERANCES.get(dtype, least) for dtype in dtypes)
    is_finite = expected.abs() < 1e4  # Some models ban tokens with the dtype's minimum.
    actual, expected = (x.float().where(is_finite, 0) for x in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not is_traceable_wrapper_subclass(tensor)


def _torch_settings(device: torch.device) -> Hashable | None:
    """Return those that decide what a step does. None under a mode, which may do anything."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return None
    cuda = torch.backends.cuda
    return (
        has_global_hooks(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )
