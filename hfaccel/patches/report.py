"""The report on one generate() call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    accelerated: bool  # hfaccel's cache or graphs did the work.
    reason: str | None = None  # Why not.
    backend: str = "torch"
    cuda_graph: bool = False  # Decode steps were replayed from a graph.
    prefill_tokens: int = 0  # Prompt tokens that were computed.
    executor: str | None = None  # "fused" or "generic".
    notes: tuple[str, ...] = ()  # What cost the call speed.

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
