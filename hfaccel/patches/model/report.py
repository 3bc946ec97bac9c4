"""The report on one generate() call."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hfaccel.engine.runner import Runner
from hfaccel.engine.usage import Usage

TOO_SHORT = "no CUDA graphs: the answer was too short for one to pay"


@dataclass(frozen=True)
class Report:
    accelerated: bool  # hfaccel's cache or graphs did the work.
    reason: str | None = None  # Why not.
    backend: str = "torch"
    cuda_graph: bool = False  # Decode steps were replayed from a graph.
    prefill_tokens: int = 0  # Prompt tokens that were computed.
    executor: str | None = None  # "fused" or "generic".
    notes: tuple[str, ...] = ()  # What cost the call speed, or let its rounding vary.
    steps: int = 0  # Forward passes after prefill.
    peak_rows: int = 0  # The most sequences in one of those, other threads' included.
    peak_kv_bytes: int = 0  # The most KV and recurrent state that was held at once.
    graph_obstacle: str | None = None  # Why steps on a GPU ran without a graph, with the remedy.

    def __str__(self) -> str:
        if not self.accelerated:
            return f"hfaccel: not accelerated: {self.reason}"
        path = f"{self.executor} executor, {self.backend} backend"
        tokens = f"{self.prefill_tokens} prompt tokens computed"
        if self.graph_obstacle:
            slowdown = _note_on(self.graph_obstacle)
            others = (note for note in self.notes if note != slowdown)
            return "\n  ".join([f"hfaccel: slow, {path}, {slowdown}", tokens, *others])
        graphs = "CUDA graphs" if self.cuda_graph else "no CUDA graphs"
        return "\n  ".join([f"hfaccel: accelerated, {path}, {graphs}, {tokens}", *self.notes])


def report_of(runner: Runner, usage: Usage, own_notes: Iterable[str] = ()) -> Report:
    """Describe a call that was accelerated. A lack of graphs counts only if the call decoded."""
    graph_obstacle = runner.graph_obstacle if usage.steps else None
    notes = (*own_notes, *runner.notes)
    return Report(
        accelerated=True,
        backend=runner.backend,
        cuda_graph=usage.has_replayed,
        prefill_tokens=usage.prefill_tokens,
        executor=runner.executor_name,
        notes=(*notes, _note_on(graph_obstacle)) if graph_obstacle else notes,
        steps=usage.steps,
        peak_rows=usage.peak_rows,
        peak_kv_bytes=usage.peak_kv_bytes,
        graph_obstacle=graph_obstacle,
    )


def joined(first: Report, second: Report) -> Report:
    """Describe two parts of one call. If either fell back or was slow, so was the whole."""
    if not (first.accelerated and second.accelerated):
        return second if first.accelerated else first
    graph_obstacle = first.graph_obstacle or second.graph_obstacle
    has_replayed = first.cuda_graph or second.cuda_graph
    notes = dict.fromkeys((*first.notes, *second.notes))
    return replace(
        second if second.cuda_graph else first,
        cuda_graph=has_replayed and not graph_obstacle,
        prefill_tokens=first.prefill_tokens + second.prefill_tokens,
        notes=tuple(x for x in notes if not (has_replayed and x == TOO_SHORT)),
        steps=first.steps + second.steps,
        peak_rows=max(first.peak_rows, second.peak_rows),
        peak_kv_bytes=max(first.peak_kv_bytes, second.peak_kv_bytes),
        graph_obstacle=graph_obstacle,
    )


def _note_on(graph_obstacle: str) -> str:
    return f"no CUDA graphs: {graph_obstacle}"


def report_of_error(error: BaseException) -> Report:
    return Report(False, f"the call raised {type(error).__name__}")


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
