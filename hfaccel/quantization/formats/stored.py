"""What a format expects of each tensor that it stores."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.eight_bit import FP8

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FP8_OR_CAST = (FP8, *FLOATS)  # `model.to(dtype)` casts FP8 too, and the model still runs.


class Stored(NamedTuple):
    name: str  # As in a checkpoint, after its module's.
    tensor: Any
    shape: tuple[int, ...] | int  # A number stands for any shape with so many elements.
    dtypes: tuple[torch.dtype, ...]

    def fault(self) -> str | None:
        """Say what is wrong with the tensor, if anything."""
        tensor = self.tensor
        if not isinstance(tensor, Tensor):
            return "is missing"
        if tensor.dtype not in self.dtypes:
            return f"is {tensor.dtype}, not {self.dtypes[0]}"
        if isinstance(self.shape, int):
            fits = tensor.numel() == self.shape
            return None if fits else f"has {tensor.numel()} elements, not {self.shape}"
        if tensor.shape == self.shape or tensor.numel() == math.prod(self.shape) == 1:
            return None
        return f"is {list(tensor.shape)}, not {list(self.shape)}"


def attribute(module: Any, name: str, shape: tuple[int, ...] | int, *dtypes: torch.dtype) -> Stored:
    return Stored(name, getattr(module, name, None), shape, dtypes)


def first_fault(stored: Iterable[Stored]) -> str | None:
    """Name the first tensor that does not fit, and say why."""
    return next((f"{x.name} {fault}" for x in stored if (fault := x.fault())), None)
