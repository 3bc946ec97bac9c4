"""Writes operations out in simpler ones, which can then be fused with their neighbours."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hfaccel.executors.generic.codegen import MAX_TILE
from hfaccel.executors.generic.fusion import MAX_FUSED_NUMEL
from hfaccel.executors.generic.operations import Operation, View
from hfaccel.executors.generic.rewrites import FLOATS

aten = torch.ops.aten


def decomposed(operations: Sequence[Operation], outputs: Sequence[View]) -> list[Operation]:
    used = {view.buffer for view in outputs}.union(*(x.reads for x in operations))
    last_buffer = max((buffer for x in operations for buffer in x.creates), default=0)
    new_buffers = itertools.count(last_buffer + 1)
    simpler = []
    for operation in operations:
        if operation.function is aten.stack.default:
            simpler.append(_as_concatenation(operation))
        elif _is_plain_layer_norm(operation, used):
            simpler += _layer_norm(operation, new_buffers)
        else:
            simpler.append(operation)
    return simpler


def _as_concatenation(stack: Operation) -> Operation:
    named = stack.named_arguments()
    dim = named["dim"] % len(stack.output.shape)
    parts = tuple(
        x._replace(
            shape=(*x.shape[:dim], 1, *x.shape[dim:]), stride=(*x.stride[:dim], 1, *x.stride[dim:])
        )
        for x in named["tensors"]
    )
    return Operation(aten.cat.default, (parts, dim), (), stack.outputs)


def _is_plain_layer_norm(operation: Operation, used: set[int]) -> bool:
    """Whether it is over one dimension, fits one launch, and nothing reads its statistics."""
    if operation.function is not aten.native_layer_norm.default:
        return False
    x, normalized_shape = operation.args[:2]
    statistics = operation.creates - {operation.output.buffer}
    is_dense = x.is_contiguous and operation.output.is_contiguous
    fits = 1 < x.shape[-1] <= MAX_TILE and 0 < x.numel <= MAX_FUSED_NUMEL
    is_last_dim = len(normalized_shape) == 1
    return is_dense and fits and is_last_dim and x.dtype in FLOATS and used.isdisjoint(statistics)


def _layer_norm(norm: Operation, new_buffers: Iterator[int]) -> list[Operation]:
    """Like torch's kernel, these compute in fp32 and round once."""
    x, _, weight, bias, epsilon = norm.args
    row_shape = (*x.shape[:-1], 1)
    steps = []

    def step(function: Any, shape: tuple[int, ...], *args: Any, **kwargs: Any) -> View:
        stride = torch.empty(shape, device="meta").stride()
        result = View(next(new_buffers), torch.float32, shape, stride, 0)
        steps.append(Operation(function, args, tuple(kwargs.items()), (result,)))
        return result

    wide = step(aten._to_copy.default, x.shape, x, dtype=torch.float32)
    mean = step(aten.mean.dim, row_shape, wide, (-1,), True)
    centred = step(aten.sub.Tensor, x.shape, wide, mean)
    squares = step(aten.mul.Tensor, x.shape, centred, centred)
    variance = step(aten.mean.dim, row_shape, squares, (-1,), True)
    variance = step(aten.add.Tensor, row_shape, variance, epsilon)
    result = step(aten.mul.Tensor, x.shape, centred, step(aten.rsqrt.default, row_shape, variance))
    if weight:
        result = step(aten.mul.Tensor, x.shape, result, weight)
    if bias:
        result = step(aten.add.Tensor, x.shape, result, bias)
    rounding = (("dtype", norm.output.dtype),)
    return [*steps, Operation(aten._to_copy.default, (result,), rounding, (norm.output,))]
