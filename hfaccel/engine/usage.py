"""What one call has used, for its report."""

from dataclasses import dataclass


@dataclass(eq=False)
class Usage:
    prefill_tokens: int = 0
    steps: int = 0  # Forward passes after prefill.
    peak_rows: int = 0  # In one of those.
    peak_kv_bytes: int = 0
    has_replayed: bool = False

    def count_step(self, num_rows: int, is_replay: bool) -> None:
        self.steps += 1
        self.peak_rows = max(self.peak_rows, num_rows)
        self.has_replayed |= is_replay

    def count_kv(self, num_bytes: int) -> None:
        self.peak_kv_bytes = max(self.peak_kv_bytes, num_bytes)
