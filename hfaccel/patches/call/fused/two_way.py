"""Reads from the masks that Gemma makes for its decoder which tokens attend both ways."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.kernels.runtime import upload

MAX_MASK_VALUES = 1 << 24  # Compared at a time.


def lookaheads(
    masks: dict[str, Any], is_token: np.ndarray, count: int, executor: Executor
) -> np.ndarray:
    """Return [rows, count, cache groups]: how many later tokens each of the last columns sees.

    `is_token` is the attention mask. Raises Unsupported unless the masks are otherwise causal, and
    such tokens come in runs that see just one another.
    """
    windows = [group.spec.sliding_window for group in executor.cache_groups]
    by_window = {}
    for window in set(windows):
        name = "full_attention" if window is None else "sliding_attention"
        if name not in masks:
            raise Unsupported(f"there is no mask for {name}")
        by_window[window] = _lookahead(masks[name], is_token, count, window)
    ahead = np.stack([by_window[window] for window in windows], 2)
    most = ahead.max(2)
    next_is_in_run = (most[:, 1:] == most[:, :-1] - 1) & is_token[:, -count:][:, 1:]
    if ((most[:, :-1] > 0) & ~next_is_in_run).any():
        raise Unsupported("tokens that attend both ways do not come in runs")
    return ahead


def _lookahead(mask: Any, is_token: np.ndarray, count: int, window: int | None) -> np.ndarray:
    num_rows, num_columns = is_token.shape
    if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):  # The kernel is causal.
        return np.zeros((num_rows, count), np.int64)
    if not isinstance(mask, Tensor) or mask.shape[:3] != (num_rows, 1, count):
        raise Unsupported("a mask has an unknown form")
    if (num_keys := mask.shape[3]) > num_columns:
        raise Unsupported("a mask has spare columns")
    keys = torch.arange(num_columns - num_keys, num_columns, device=mask.device)
    own = keys[-count:]
    is_in_window = keys > own[:, None] - (window or num_columns)
    size = max(MAX_MASK_VALUES // mask[0].numel(), 1)
    pairs = zip(mask.split(size), upload(is_token, mask.device).split(size), strict=True)
    results = []
    for part, tokens in pairs:
        sees = part[:, 0] if part.dtype == torch.bool else part[:, 0] == 0
        ahead = (sees & (keys > own[:, None])).sum(2) * tokens[:, -count:]
        expected = (keys <= (own + ahead)[..., None]) & is_in_window & tokens[:, None, -num_keys:]
        results.append(torch.where((sees != expected).any(2) & tokens[:, -count:], -1, ahead))
    joined = torch.cat(results).cpu().numpy()
    if (joined < 0).any():
        raise Unsupported("a mask hides tokens that attention would see")
    return joined
