"""Recognises the modules that transformers' tensor parallelism and DeepSpeed's AutoTP shard."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from hfaccel.inspection import instance_forward, is_distributing, package_of


@dataclass(frozen=True)
class GroupAllReduce:
    """Sums a tensor in place over a process group."""

    group: Any

    def __call__(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    @property
    def can_be_captured(self) -> bool:
        return "nccl" in dist.get_backend(self.group)


class Shard(NamedTuple):
    """A sharded module that amounts to a GEMM on its local weights, then an optional all-reduce."""

    all_reduce: GroupAllReduce | None = None


def is_deepspeed(module: Any) -> bool:
    return "mp_group" in module.__dict__ and package_of(type(module)) == "deepspeed"


def tensor_group(module: Any) -> Any:
    if is_deepspeed(module):
        return module.mp_group
    style, mesh = _native_style(module)
    return None if style is None else mesh.get_group("tp" if mesh.ndim > 1 else None)


def shard_of(module: Any) -> Shard | None:
    """Describe a sharded module. None if it is whole, or communicates in some other way."""
    if is_deepspeed(module):
        name = type(module).__name__
        group = module.mp_group
        if name == "LinearAllreduce":
            return Shard(None if group is None else GroupAllReduce(group))
        gathers = getattr(module, "gather_output", False)
        return Shard() if name == "LinearLayer" and not gathers else None

    style, _ = _native_style(module)
    name = type(style).__name__
    if name in ("ColwiseParallel", "UnitColwiseParallel") and style.use_local_output:
        return (
            Shard()
            if style.input_layouts.is_replicate() and style.output_layouts.is_shard()
            else None
        )
    if name in ("RowwiseParallel", "UnitRowwiseParallel") and style.use_local_output:
        if style.input_layouts.is_shard() and style.output_layouts.is_replicate():
            # Ranks that hold copies of one head are left out of each other's sums.
            units = getattr(module, "_unit_mesh", None)
            return Shard(
                GroupAllReduce(tensor_group(module) if units is None else units.get_group(0))
            )
    elif name == "MoeExpertsParallel":
        placements = getattr(getattr(module, "down_proj", None), "placements", ())
        if any(place.is_shard() and place.dim % 3 == 2 for place in placements):
            return Shard(GroupAllReduce(tensor_group(module)))
    return None


def _native_style(module: Any) -> tuple[Any, Any]:
    """The style that installed the module's forward, and its device mesh."""
    forward = instance_forward(module)
    if forward is None or not is_distributing(forward) or not inspect.isfunction(forward):
        return None, None
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    if "self" not in cells or "mesh" not in cells:
        return None, None
    return cells["self"].cell_contents, cells["mesh"].cell_contents
