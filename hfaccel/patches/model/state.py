"""What a patched model keeps between calls."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.engine.graphs import Graphs
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.shared import SharedWorkers
from hfaccel.errors import Unsupported, warn
from hfaccel.executors.base import Executor
from hfaccel.kernels.drafts.table import CandidateTable
from hfaccel.patches.model.kept import Keeper
from hfaccel.patches.model.report import LatestCalls, Report
from hfaccel.quantization.kv_scales import KVScales

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    """The arguments of `patch`. A call keeps those that it began with."""

    strict: bool = False
    executor: str | None = None  # The one that the user insists on.
    fp8_kv: bool = False
    kv_scales: KVScales | None = None
    prefix_tree: PrefixTree | None = None
    kv_memory: int | None = None
    batch_threads: bool = False
    speculate: bool = True
    forward: bool = False


@dataclass
class PatchState:
    """Per-model state. Holds no reference to the model, so `del model` frees it."""

    options: Options = Options()
    workers: SharedWorkers = field(default_factory=SharedWorkers)
    graphs: Graphs = field(default_factory=Graphs)
    keeper: Keeper = field(default_factory=Keeper)
    candidates: dict[Hashable, CandidateTable] = field(default_factory=dict)  # At most one.
    # The states of models that have assisted this one without being patched themselves.
    assistants: "weakref.WeakKeyDictionary[Any, PatchState]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    latest: LatestCalls = field(default_factory=LatestCalls)
    warned: set[str] = field(default_factory=set)

    def paged_runner(self, executor: Executor, options: Options) -> PagedRunner:
        runner = PagedRunner(executor, self.graphs, options.prefix_tree, self.candidates)
        notes = runner.notes
        if options.fp8_kv and not executor.cache_groups[0].scales:
            notes.append('kv_cache="fp8" was not used: latent attention keeps its own precision')
        return runner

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
        if self.options.strict:
            raise Unsupported(f"hfaccel cannot accelerate this call: {reason}") from None
        self._warn_once(f"hfaccel is leaving this to stock transformers: {reason}")

    def _warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)

    def release(self) -> None:
        self.graphs.clear()
        self.keeper.clear()
        self.candidates.clear()
        self.assistants.clear()
        if self.options.prefix_tree:
            self.options.prefix_tree.clear()


PATCH_STATES: weakref.WeakKeyDictionary[Any, PatchState] = weakref.WeakKeyDictionary()
