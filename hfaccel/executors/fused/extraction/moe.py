"""Reads a mixture of experts for the expert kernels, where those can read it."""

from typing import Any, NamedTuple

import numpy as np
from torch import nn

from hfaccel.distributed.tensor_parallel import shard_of
from hfaccel.executors.fused.extraction import opaque
from hfaccel.executors.fused.extraction.linears import LinearExtractor
from hfaccel.inspection import instance_forward
from hfaccel.kernels.gemm.weights import (
    ChannelScaledWeight,
    DeepSpeedFPWeight,
    OpaqueModule,
    Weight,
    storage_of,
)
from hfaccel.kernels.operands import AllReduce, Linear
from hfaccel.quantization.deepspeed import DeepSpeedFPExperts, DeepSpeedFPLinear


class Matrices(NamedTuple):
    by_role: tuple[Any, ...]  # See `Experts.matrices`.
    addresses: np.ndarray
    all_reduce: AllReduce | None


def separate_experts(reader: LinearExtractor, modules: list[list[Any]]) -> Matrices | None:
    """From each expert's gate, up and down modules."""
    roles = [[_linear(reader, x) for x in role] for role in zip(*modules, strict=True)]
    if any(x is None or x.adapters or x.bias is not None for role in roles for x in role):
        return None
    by_role = tuple([x.weight for x in role if x] for role in roles)
    if any(isinstance(matrix, OpaqueModule) for role in by_role for matrix in role):
        return None
    stored = [[storage_of(matrix) for matrix in role] for role in by_role]
    gates_and_ups, downs = stored[0] + stored[1], stored[2]
    if any(len({(x.kind, x.values.shape) for x in half}) > 1 for half in (gates_and_ups, downs)):
        return None
    sums = {x.all_reduce for x in roles[2] if x}
    if len(sums) > 1 or gates_and_ups[0].values.dtype != downs[0].values.dtype:
        return None
    tensors = [[x.values for x in role] for role in stored]
    tensors += [[x.scales for x in role if x.scales is not None] for role in stored]
    addresses = [[tensor.data_ptr() for tensor in role] for role in tensors if role]
    return Matrices(by_role, np.array(addresses), sums.pop())


def stacked_experts(reader: LinearExtractor, module: Any) -> Matrices | None:
    opaque.check_callable(module)
    shard = shard_of(module)
    if instance_forward(module) is not None and shard is None:
        return None
    by_role: tuple[Weight, ...]
    if isinstance(module, DeepSpeedFPExperts):
        if not all([_note_groups(reader, module, name) for name in module.shapes]):
            return None
        by_role = module.matrices()
    else:
        joined, down = reader.matrix(module.gate_up_proj), reader.matrix(module.down_proj)
        if (
            joined is None
            or down is None
            or isinstance(joined, ChannelScaledWeight) != isinstance(down, ChannelScaledWeight)
        ):
            return None
        half = joined.shape[1] // 2
        by_role = (joined[:, :half], joined[:, half:], down)
    stored = [storage_of(role) for role in by_role]
    tensors = [x.values for x in stored] + [x.scales for x in stored if x.scales is not None]
    addresses = [x.data_ptr() + np.arange(len(x)) * x.stride(0) * x.itemsize for x in tensors]
    return Matrices(by_role, np.stack(addresses), reader.all_reduce(shard))


def _linear(reader: LinearExtractor, module: nn.Module) -> Linear | None:
    if not isinstance(module, DeepSpeedFPLinear):
        return reader.linear(module)
    reader.check_plain(module)
    matrix = _note_groups(reader, module, "weight")
    return None if matrix is None else Linear(matrix, None, reader.dtype)


def _note_groups(reader: LinearExtractor, module: Any, name: str) -> DeepSpeedFPWeight | None:
    matrix = module.matrix(name)
    if matrix.groups.device != reader.device or not matrix.is_readable:
        return None
    reader.note(matrix.groups)
    return matrix
