"""What a patched model keeps between calls."""

import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.engine.cuda_graphs import Graphs
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.fp8_kv import with_fp8_kv
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.patches.report import Report
from hfaccel.quantization.kv_scales import KVScales

Result = TypeVar("Result")


@dataclass
class PatchState:
    """It refers to neither model nor weights."""

    user_class: type
    strict: bool = False
    fp8_kv: bool = False
    kv_scales: KVScales | None = None
    prefix_tree: PrefixTree | None = None
    graphs: Graphs = field(default_factory=Graphs)
    latest: threading.local = field(default_factory=threading.local)
    warned: set[str] = field(default_factory=set)

    def with_kv_format(self, weights: ModelSpec) -> ModelSpec:
        return with_fp8_kv(weights, self.kv_scales) if self.fp8_kv else weights

    def attempt(self, qualify: Callable[[], Result]) -> Result | None:
        """None, after declining the call, if it does not qualify."""
        try:
            return qualify()
        except Unsupported as unsupported:
            self.decline(str(unsupported))
            return None

    def decline(self, reason: str) -> None:
        self.latest.report = Report(False, reason)
        if self.strict:
            raise Unsupported(f"hfaccel cannot accelerate this call: {reason}") from None
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"hfaccel is leaving this to stock transformers: {reason}", stacklevel=2)

    def release(self) -> None:
        self.graphs.clear()
        if self.prefix_tree:
            self.prefix_tree.clear()


PATCH_STATES: weakref.WeakKeyDictionary[Any, PatchState] = weakref.WeakKeyDictionary()
