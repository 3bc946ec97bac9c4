"""RoPE's cosines and sines, from the model's own rotary module so that every kind matches."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.inspection import rope_depends_on_length
from hfaccel.kernels.runtime import upload

# Decode steps' values are computed ahead, to save launches, within both of these limits.
MAX_STEPS_AHEAD = 128
MAX_TOKENS_AHEAD = 8192


# What a rotary module returns: cosines and sines with each pair's value in both halves, twice in
# a row, or once; or one complex number per pair.
RotaryForm = Literal["halves", "interleaved", "pairs", "complex"]


class QueryGrowth(NamedTuple):
    """Queries are multiplied by 1 + rate * log(1 + position // span)."""

    rate: float
    span: int

    def factors(self, positions: Tensor) -> Tensor:
        return (positions / self.span).floor().log1p() * self.rate + 1


class RotarySpec(NamedTuple):
    module: Any
    form: RotaryForm
    # Those that it is asked for, or one None. Their pairs lie side by side in `cos_sin`.
    layer_types: tuple[str | None, ...]
    is_multimodal: bool  # It takes three positions per token, which are equal for text.
    query_growth: QueryGrowth | None  # Its factors follow the last pair in `cos_sin`.

    def cos_sin(self, like: Tensor, position_ids: Tensor) -> Tensor:
        """Turn [tokens], or [3, tokens] if it is multimodal, into [tokens, 2, pairs]."""
        position_ids = position_ids[..., None, :]
        position_ids = position_ids.expand(3, 1, -1) if self.is_multimodal else position_ids
        parts = []
        for layer_type in self.layer_types:
            result = self.module(like, position_ids, *([layer_type] if layer_type else []))
            cos, sin = (result.real, result.imag) if self.form == "complex" else result
            if self.form == "halves":
                cos = cos[..., : cos.shape[2] // 2]
                sin = sin[..., : sin.shape[2] // 2]
            elif self.form == "interleaved":
                cos = cos[..., ::2]
                sin = sin[..., ::2]
            parts.append(torch.stack([cos[0], sin[0]], 1))
        if self.query_growth:
            factors = self.query_growth.factors(position_ids).to(parts[0])
            parts.append(factors.view(-1, 1, 1).expand(-1, 2, 1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


class Rotary:
    def __init__(self, spec: RotarySpec, dtype: torch.dtype, device: torch.device) -> None:
        self.spec = spec
        self.depends_on_length = rope_depends_on_length(spec.module)
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._ahead = self._like  # [steps, rows, 2, pairs]
        self._ahead_from = np.zeros(0, np.int64)
        self._table = self._like  # [consecutive positions, 2, pairs]
        self._table_from = 0

    def cos_sin(self, positions: np.ndarray, max_position: int) -> Tensor:
        """Return [tokens, 2, pairs]. See `Executor.cos_sin`."""
        highest = np.full((*positions.shape[:-1], 1), max_position)
        position_ids = upload(np.concatenate([positions, highest], -1), self._like.device)
        return self.spec.cos_sin(self._like, position_ids)[:-1].to(self._like.device)

    def look_up(self, positions: np.ndarray) -> Tensor:
        """Return what `cos_sin` does, from a table that is kept for nearby positions."""
        low = int(positions.min())
        high = int(positions.max())
        if self.depends_on_length or high - low > MAX_TOKENS_AHEAD:
            return self.cos_sin(positions, high)
        if low < self._table_from or high >= self._table_from + len(self._table):
            table = self.cos_sin(np.arange(low, high + 4 * MAX_STEPS_AHEAD), 0)
            self._table = table
            self._table_from = low
        if high - low + 1 == len(positions) and (np.diff(positions) == 1).all():
            return self._table[low - self._table_from : high + 1 - self._table_from]
        return self._table[upload(positions - self._table_from, self._like.device)]

    def decode_cos_sin(self, positions: np.ndarray, num_steps: int) -> Tensor:
        """Return [num_steps, rows, 2, pairs], from `positions` on."""
        if self.depends_on_length:
            return self.cos_sin(positions, int(positions.max()))[None]
        if len(positions) == len(self._ahead_from):
            moved = positions - self._ahead_from
            if 0 <= moved[0] <= len(self._ahead) - num_steps and (moved == moved[0]).all():
                return self._ahead[int(moved[0]) : int(moved[0]) + num_steps]
        count = max(num_steps, min(MAX_STEPS_AHEAD, MAX_TOKENS_AHEAD // len(positions)))
        ahead = positions + np.arange(count)[:, None]
        self._ahead = self.look_up(ahead.ravel()).unflatten(0, ahead.shape)
        self._ahead_from = positions.copy()
        return self._ahead[:num_steps]
