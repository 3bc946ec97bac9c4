"""A weight that transformers' tensor parallelism has split: a DTensor around this rank's part."""

from typing import Any

from torch import Tensor


def is_dtensor(tensor: Tensor | None) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def split_group(tensor: Any, dim: int) -> Any:
    """The process group over which that dimension is split, if it is."""
    for axis, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if placement.is_shard() and placement.dim % tensor.ndim == dim % tensor.ndim:
            return tensor.device_mesh.get_group(axis)
    return None
