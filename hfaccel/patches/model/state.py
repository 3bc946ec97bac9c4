"""What a patched model keeps between calls."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.distributed.ranks import Ranks
from hfaccel.engine import graph_capture
from hfaccel.engine.engine import Engine
from hfaccel.engine.memory import default_budget
from hfaccel.engine.scheduler import MAX_RUNNING_ROWS
from hfaccel.engine.shared import SharedWorkers
from hfaccel.engine.step_graph import GraphCache
from hfaccel.engine.traced_graph import PlanCache
from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported, warn
from hfaccel.executors.base import Executor
from hfaccel.executors.fused.executor import FusedExecutor
from hfaccel.executors.fused.extraction.model import extract_model
from hfaccel.executors.fused.fp8_kv import with_fp8_kv
from hfaccel.patches.model.report import LatestCalls, Report, report_of
from hfaccel.quantization.kv_scales import KVScales

Result = TypeVar("Result")


@dataclass
class PatchState:
    """Per-model state. Holds no reference to the model, so `del model` frees it."""

    strict: bool = False
    executor: str | None = None  # The one that the user insists on.
    fp8_kv: bool = False
    kv_scales: KVScales | None = None
    prefix_tree: PrefixTree | None = None
    kv_memory: int | None = None
    batch_threads: bool = False
    speculate: bool = True
    workers: SharedWorkers = field(default_factory=SharedWorkers)
    graphs: GraphCache = field(default_factory=GraphCache)
    plans: PlanCache = field(default_factory=PlanCache)
    latest: LatestCalls = field(default_factory=LatestCalls)
    warned: set[str] = field(default_factory=set)

    def new_executor(
        self, model: Any, ranks: Ranks, autocast: torch.dtype | None, with_head: bool
    ) -> FusedExecutor:
        """Make an executor of the model as it is now, or raise Unsupported."""
        spec = extract_model(model, ranks, autocast, with_head)
        if self.fp8_kv:
            spec = with_fp8_kv(spec, self.kv_scales)
        return FusedExecutor(spec, stops_before_head=not with_head)

    def new_engine(self, executor: Executor) -> Engine:
        return Engine(executor, self.graphs, self.prefix_tree)

    def kv_budget(self, executor: Executor, num_rows: int = MAX_RUNNING_ROWS) -> int:
        return self.kv_memory or default_budget(executor, num_rows)

    def report_on(self, executor: Executor, usage: Usage, own_notes: Iterable[str] = ()) -> Report:
        """Describe a fused call. To its own notes, add what slows any call on this executor."""
        notes = [*own_notes, *executor.notes]
        if self.prefix_tree and executor.state_groups:
            notes.append("prefix_cache was not used: recurrent layers keep no state for a prefix")
        if self.fp8_kv and not executor.cache_groups[0].scales:
            notes.append('kv_cache="fp8" was not used: latent attention keeps its own precision')
        obstacle = None
        if graph_capture.is_expected(executor.device):
            obstacle = executor.graph_obstacle or graph_capture.obstacle_on(executor.device)
        return report_of(usage, executor.backend, "fused", tuple(notes), obstacle)

    def warn_if_slow(self) -> None:
        """Warn if this thread's latest call decoded without graphs."""
        report = self.latest.report
        if report and report.graph_obstacle:
            self._warn_once(f"hfaccel is slow without CUDA graphs: {report.graph_obstacle}")

    def attempt(self, examine: Callable[[], Result]) -> Result | None:
        """Return `examine`'s result. If it raises Unsupported, decline the call and return None."""
        try:
            return examine()
        except Unsupported as unsupported:
            self.decline(str(unsupported))
            return None

    def decline(self, reason: str) -> None:
        self.latest.report = Report(False, reason)
        if self.strict:
            raise Unsupported(f"hfaccel cannot accelerate this call: {reason}") from None
        self._warn_once(f"hfaccel is leaving this to stock transformers: {reason}")

    def _warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)

    def release(self) -> None:
        self.graphs.clear()
        self.plans.clear()
        if self.prefix_tree:
            self.prefix_tree.clear()


PATCH_STATES: weakref.WeakKeyDictionary[Any, PatchState] = weakref.WeakKeyDictionary()
