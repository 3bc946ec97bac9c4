"""The rows of an encoder-decoder's arguments. Beams and samples repeat their input's."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache


def rows_of(arguments: dict[str, Any], rows: Tensor | slice) -> dict[str, Any]:
    """Take these rows of every tensor, those in `encoder_outputs` too."""

    def taken(x: Tensor) -> Tensor:
        return x[rows.to(x.device) if isinstance(rows, Tensor) else rows]

    return tree_map_only(Tensor, taken, arguments, is_leaf=_is_cache)


def has_rows_first(value: Any, num_rows: int) -> bool:
    return all(x.shape[:1] == (num_rows,) for x in _tensors_in(value))


def count_repeats(arguments: dict[str, Any]) -> int:
    """Return the largest size of groups of neighbouring rows that are equal in every tensor."""
    tensors = [x for x in _tensors_in(arguments) if x.ndim < 4]  # Attention weights follow suit.
    changes = [(x[1:] != x[:-1]).reshape(len(x) - 1, -1).any(1) for x in tensors if x.numel()]
    is_new = torch.stack([x.to(changes[0].device) for x in changes]).any(0).cpu().numpy()
    return math.gcd(len(is_new) + 1, *(np.flatnonzero(is_new) + 1).tolist())


def _tensors_in(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value, is_leaf=_is_cache) if isinstance(x, Tensor)]


def _is_cache(value: Any) -> bool:
    return isinstance(value, Cache)
