"""The bytes that one batch's pools hold, and may hold."""

import math

import torch


class Budget:
    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.held = 0
        self.peak = 0

    @property
    def room(self) -> float:
        return self.limit - self.held

    def check(self, num_bytes: int) -> None:
        """Raise unless so many more bytes fit."""
        if num_bytes > self.room:
            raise torch.OutOfMemoryError(
                f"the KV cache needs {self.held + num_bytes} bytes, and kv_memory is {self.limit}"
            )

    def add(self, num_bytes: int) -> None:
        self.held += num_bytes
        self.peak = max(self.peak, self.held)

    def renew(self, limit: float) -> None:
        """Begin another call on the same pools."""
        self.limit = limit
        self.peak = self.held
