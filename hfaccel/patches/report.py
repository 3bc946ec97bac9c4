"""The report on one generate() call."""

import threading
from dataclasses import dataclass

from hfaccel.engine.usage import Usage


@dataclass(frozen=True)
class Report:
    accelerated: bool  # hfaccel's cache or graphs did the work.
    reason: str | None = None  # Why not.
    backend: str = "torch"
    cuda_graph: bool = False  # Decode steps were replayed from a graph.
    prefill_tokens: int = 0  # Prompt tokens that were computed.
    executor: str | None = None  # "fused" or "generic".
    notes: tuple[str, ...] = ()  # What cost the call speed.
    steps: int = 0  # Forward passes after prefill.
    peak_rows: int = 0  # The most sequences in one of those, other threads' included.
    peak_kv_bytes: int = 0  # The most KV and recurrent state that was held at once.

    def __str__(self) -> str:
        if not self.accelerated:
            return f"hfaccel: not accelerated: {self.reason}"
        executor = "generic executor, " if self.executor == "generic" else ""
        graphs = "CUDA graphs" if self.cuda_graph else "no CUDA graphs"
        summary = (
            f"hfaccel: accelerated, {executor}{self.backend} backend, {graphs}, "
            f"{self.prefill_tokens} prompt tokens computed"
        )
        return "\n  ".join([summary, *self.notes])


def report_of(usage: Usage, backend: str, executor: str, notes: tuple[str, ...]) -> Report:
    """Describe a call that was accelerated."""
    counts = (usage.steps, usage.peak_rows, usage.peak_kv_bytes)
    return Report(
        True, None, backend, usage.has_replayed, usage.prefill_tokens, executor, notes, *counts
    )


class LatestCalls:
    """What is known of each thread's latest call, and of the very latest."""

    def __init__(self) -> None:
        self.thread = threading.local()
        self.of_any_thread: Report | None = None

    @property
    def report(self) -> Report | None:
        """This thread's. It is None from the start of a call until the path is chosen."""
        return getattr(self.thread, "report", None)

    @report.setter
    def report(self, report: Report | None) -> None:
        self.thread.report = report
        self.of_any_thread = report or Report(False, "a generate() call has only just begun")
