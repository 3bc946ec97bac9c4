"""RoPE's cosines and sines, from the model's own rotary module so that every kind matches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.kernels.runtime import upload

# Decode steps' values are computed ahead, to save launches, within both of these limits.
MAX_STEPS_AHEAD = 128
MAX_TOKENS_AHEAD = 8192


class Rotary:
    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module = module
        # Its frequencies change with the highest position that it is given.
        self.depends_on_length = "dynamic" in module.rope_type or module.rope_type == "longrope"
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._ahead = self._like  # [steps, rows, 2, head_dim]
        self._ahead_from = np.zeros(0, np.int64)

    def cos_sin(self, positions: np.ndarray, max_position: int) -> Tensor:
        """Return [tokens, 2, head_dim]. See `Executor.cos_sin`."""
        position_ids = upload(np.append(positions, max_position)[None], self._like.device)
        cos, sin = self.module(self._like, position_ids)
        return torch.stack([cos[0, :-1], sin[0, :-1]], 1).to(self._like.device)

    def decode_cos_sin(self, positions: np.ndarray, num_steps: int) -> Tensor:
        """Return [num_steps, rows, 2, head_dim], from `positions` on."""
        if self.depends_on_length:
            return self.cos_sin(positions, int(positions.max()))[None]
        if len(positions) == len(self._ahead_from):
            moved = positions - self._ahead_from
            if 0 <= moved[0] <= len(self._ahead) - num_steps and (moved == moved[0]).all():
                return self._ahead[int(moved[0]) : int(moved[0]) + num_steps]
        count = max(num_steps, min(MAX_STEPS_AHEAD, MAX_TOKENS_AHEAD // len(positions)))
        ahead = positions + np.arange(count)[:, None]
        self._ahead = self.cos_sin(ahead.ravel(), 0).unflatten(0, ahead.shape)
        self._ahead_from = positions.copy()
        return self._ahead[:num_steps]
