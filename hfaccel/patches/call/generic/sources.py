"""The rows of an encoder-decoder's arguments. Beams and samples repeat their input's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput


def rows_of(arguments: dict[str, Any], rows: Tensor | slice) -> dict[str, Any]:
    """Take these rows of every tensor, those in `encoder_outputs` too."""
    return _mapped(lambda x: x[rows.to(x.device) if isinstance(rows, Tensor) else rows], arguments)


def has_rows_first(value: Any, num_rows: int) -> bool:
    return all(x.shape[:1] == (num_rows,) for x in _tensors_in(value))


def count_repeats(arguments: dict[str, Any]) -> int:
    """Return the largest size of groups of neighbouring rows that are equal in every tensor."""
    tensors = [x for x in _tensors_in(arguments) if x.numel()]
    changes = [(x[1:] != x[:-1]).reshape(len(x) - 1, -1).any(1) for x in tensors]
    is_new = torch.stack([x.to(changes[0].device) for x in changes]).any(0).cpu().numpy()
    return math.gcd(len(is_new) + 1, *(np.flatnonzero(is_new) + 1).tolist())


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, ModelOutput):  # Stock repeats its tensors, but not those in tuples.
        fields = {name: function(x) if isinstance(x, Tensor) else x for name, x in value.items()}
        return type(value)(**fields)
    if isinstance(value, dict):
        return {name: _mapped(function, x) for name, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, x) for x in value)
    return function(value) if isinstance(value, Tensor) else value


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _mapped(note, value)
    return found
