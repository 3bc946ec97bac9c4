"""The report on one generate() call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    accelerated: bool  # The call ran on hfaccel's decoder and cache.
    reason: str | None = None  # Why not.
    backend: str = "torch"
    cuda_graph: bool = False  # Decode steps were replayed from a graph.
    prefill_tokens: int = 0  # Prompt tokens that hfaccel computed.

    def __str__(self) -> str:
        if not self.accelerated:
            return f"hfaccel: not accelerated: {self.reason}"
        graphs = "CUDA graphs" if self.cuda_graph else "no CUDA graphs"
        return (
            f"hfaccel: accelerated, {self.backend} backend, {graphs}, "
            f"{self.prefill_tokens} prompt tokens computed"
        )
