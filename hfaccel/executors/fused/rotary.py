"""Cosines and sines, from the model's own rotary module so that every RoPE kind matches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.batch_info import upload

STEPS_AHEAD = 128


def depends_on_length(rotary: Any) -> bool:
    """Whether its frequencies change with the highest position that it is given."""
    return "dynamic" in rotary.rope_type or rotary.rope_type == "longrope"


class Rotary:
    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module = module
        self.depends_on_length = depends_on_length(module)
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._ahead = self._like  # [STEPS_AHEAD, rows, 2, head_dim]
        self._ahead_from = np.zeros(0, np.int64)

    def cos_sin(self, positions: np.ndarray, highest: int) -> Tensor:
        """[tokens, 2, head_dim]. `highest` is the highest position in stock's whole batch."""
        position_ids = upload(np.append(positions, highest)[None], self._like.device)
        cos, sin = self.module(self._like, position_ids)
        return torch.stack([cos[0, :-1], sin[0, :-1]], 1).to(self._like.device)

    def decode_cos_sin(self, positions: np.ndarray, steps: int) -> Tensor:
        """[steps, rows, 2, head_dim] from `positions` on. More are computed, to save launches."""
        if self.depends_on_length:
            return self.cos_sin(positions, int(positions.max()))[None]
        if len(positions) == len(self._ahead_from):
            moved = positions - self._ahead_from
            if 0 <= moved[0] <= STEPS_AHEAD - steps and (moved == moved[0]).all():
                return self._ahead[int(moved[0]) : int(moved[0]) + steps]
        ahead = positions + np.arange(STEPS_AHEAD)[:, None]
        self._ahead = self.cos_sin(ahead.ravel(), 0).unflatten(0, ahead.shape)
        self._ahead_from = positions.copy()
        return self._ahead[:steps]
