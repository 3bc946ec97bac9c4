"""Removes a trace's repeated work, and gives attention and products to hfaccel's kernels."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hfaccel.executors.generic.cross_attention import shared_attention, shared_product
from hfaccel.executors.generic.cross_kv import SPREAD
from hfaccel.executors.generic.operations import Operation, View, map_views
from hfaccel.kernels import runtime
from hfaccel.kernels.attention.masked import (
    MAX_HEAD_DIM,
    MAX_QUERIES,
    masked_attention,
    masked_attention_reference,
)
from hfaccel.kernels.gemm.grouped import grouped_gemm, grouped_gemm_reference
from hfaccel.kernels.gemm.linear import gemm
from hfaccel.kernels.gemm.tiles import gemv_tile
from hfaccel.kernels.operands import Linear

aten = torch.ops.aten
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MAX_JOINED_GEMVS = 4
_FIRST_ADDED_BUFFER = 1 << 30  # Beyond any that a trace has.
ATTENTION = (masked_attention, masked_attention_reference)
_TORCH_ATTENTION = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)


def without_repeats(operations: Sequence[Operation], outputs: Sequence[View]) -> list[Operation]:
    """Compute equal operations once. Each layer converts the same mask, for instance."""
    fixed = {buffer for operation in operations for buffer in operation.writes}
    returned = {view.buffer for view in outputs}
    first: dict[Any, Operation] = {}
    renamed: dict[int, int] = {}

    def rename(view: View) -> View:
        return view._replace(buffer=renamed[view.buffer]) if view.buffer in renamed else view

    kept = []
    for operation in operations:
        if not renamed.keys().isdisjoint(operation.reads):
            args, kwargs = map_views(rename, (operation.args, operation.kwargs))
            operation = operation._replace(args=args, kwargs=kwargs)
        if len(operation.outputs) == 1 and fixed.isdisjoint(operation.reads | operation.creates):
            earlier = first.setdefault((*operation[:3], operation.output[1:]), operation)
            if earlier is not operation and operation.output.buffer not in returned:
                renamed[operation.output.buffer] = earlier.output.buffer
                continue
        kept.append(operation)
    return kept


class Rewriter:
    """Replaces operations by kernels that compute the same from the same arguments."""

    def __init__(
        self, operations: Sequence[Operation], uses_triton: bool, source_is_padded: bool = False
    ) -> None:
        self._operations = operations
        self._uses_triton = uses_triton
        self._source_is_padded = source_is_padded
        self._rewritten: list[Operation] = []
        self._source_masks: dict[View, View] = {}  # The model's, each with the bias added.
        self._made_at = {x: i for i, op in enumerate(operations) for x in op.creates}
        self._new_buffers = itertools.count(_FIRST_ADDED_BUFFER)
        self._writes: dict[int, list[int]] = {}  # By buffer, the operations that change it.
        for index, operation in enumerate(operations):
            for buffer in operation.writes:
                self._writes.setdefault(buffer, []).append(index)
        self._written_at = {buffer: indices[-1] for buffer, indices in self._writes.items()}
        self._read = {buffer for operation in operations for buffer in operation.reads}

    def rewrite(self) -> list[Operation]:
        rewritten = self._rewritten
        for index, operation in enumerate(self._operations):
            if operation.function in _TORCH_ATTENTION:
                operation = self._attention(operation, index) or operation
            elif operation.function in (aten._grouped_mm.default, aten.bmm.default):
                rules = (self._experts, self._by_kv_head, self._by_input)
                operation = next(filter(None, (rule(operation) for rule in rules)), operation)
            rewritten.append(operation)
        return self._with_gemvs(rewritten) if self._uses_triton else rewritten

    def _copied_from(self, view: View, function: Any) -> Operation | None:
        """Return the operation whose whole result `view` is, if its inputs are still unchanged."""
        index = self._made_at.get(view.buffer)
        if index is None or view.buffer in self._written_at:
            return None
        operation = self._operations[index]
        if operation.function is not function or not operation.output.is_contiguous:
            return None
        is_whole = view.is_contiguous and (view.numel, view.offset) == (operation.output.numel, 0)
        is_fresh = all(self._written_at.get(buffer, -1) < index for buffer in operation.reads)
        return operation if is_whole and is_fresh and view.dtype == operation.output.dtype else None

    def _attention(self, operation: Operation, index: int) -> Operation | None:
        named = operation.named_arguments()
        query = named["query"]
        mask = named.get("attn_bias") or named.get("attn_mask")
        others = operation.creates - {operation.output.buffer}
        if named["is_causal"] or others & self._read or query.dtype not in FLOATS:
            return None
        key = self._unrepeated(named["key"])
        value = self._unrepeated(named["value"])
        if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0]:
            return None
        num_queries = query.shape[1] // key.shape[1] * query.shape[2]
        is_wide = max(key.shape[3], value.shape[3]) * key.dtype.itemsize > 2 * MAX_HEAD_DIM
        if num_queries > MAX_QUERIES or is_wide:
            return None
        scale = query.shape[3] ** -0.5 if named["scale"] is None else named["scale"]
        attend = ATTENTION[not self._uses_triton]
        keys, values = (self._spread_to(self._unpadded(x)) for x in (key, value))
        if keys and values:
            buffer, repeats, bias = keys.args
            if num_queries * repeats > MAX_QUERIES or bias.dtype != query.dtype:
                return None
            mask = self._source_mask(mask, bias) if mask else bias
            layout = (operation.output.shape, operation.output.stride)
            shared = (attend, query, buffer, values.args[0], mask, scale, *layout)
            return Operation(shared_attention, shared, (), operation.outputs[:1])
        if not mask:
            return None
        start = None
        keys, values = (
            self._copied_from(x, torch.ops.hfaccel.window.default) for x in (key, value)
        )
        shapes = (
            keys
            and values
            and keys.args[1:] == values.args[1:]
            and (keys.output.shape, values.output.shape)
        )
        if keys and values and shapes == (key.shape, value.shape):
            key, start, _ = keys.args
            value = values.args[0]
        key, key_tail = self._joined_from(key, index) or (key, None)
        args = (
            query,
            key,
            value,
            mask,
            start,
            named["key"].shape[2],
            scale,
            operation.output.stride,
            key_tail,
        )
        return Operation(attend, args, (), operation.outputs[:1])

    def _unpadded(self, states: View) -> View:
        """Undo a padding of each head with zeros, which some models add for torch's kernels."""
        pad = self._copied_from(states, aten.constant_pad_nd.default)
        if pad is None or pad.output.shape != states.shape:
            return states
        source, sizes, value = pad.named_arguments().values()
        return source if len(sizes) == 2 and sizes[0] == 0 <= sizes[1] and not value else states

    def _spread_to(self, states: View) -> Operation | None:
        """Return the operation that has copied cross-attention's `states` to their rows."""
        spread = self._copied_from(states, SPREAD)
        return spread if spread and spread.output.shape[2:] == states.shape[-2:] else None

    def _source_mask(self, mask: View, bias: View) -> View:
        """Hide a source's spare columns, whatever the model's own mask makes of them."""
        if not self._source_is_padded:
            return mask
        if mask.buffer in self._written_at or mask not in self._source_masks:
            sizes = (
                size if step else 1 for size, step in zip(mask.shape, mask.stride, strict=True)
            )
            distinct = mask._replace(shape=(*sizes,)[:-1] + bias.shape[-1:])
            stride = torch.empty(distinct.shape, device="meta").stride()
            total = View(next(self._new_buffers), bias.dtype, distinct.shape, stride, 0)
            self._rewritten.append(Operation(_masks_added, (distinct, bias), (), (total,)))
            self._source_masks[mask] = total
        return self._source_masks[mask]

    def _by_input(self, operation: Operation) -> Operation | None:
        """Let an eager attention's product read each input's cross-attention KV once."""
        x, states = operation.args[:2]
        if operation.function is not aten.bmm.default or self._source_is_padded:
            return None
        is_transposed = not states.is_contiguous
        spread = self._spread_to(states.transposed() if is_transposed else states)
        if not (spread and operation.output.is_contiguous):
            return None
        return Operation(shared_product, (x, spread.args[0], is_transposed), (), operation.outputs)

    def _joined_from(self, key: View, before: int) -> tuple[View, ...] | None:
        """Return the two unchanged tensors that were set side by side to make `key`, if any."""
        cat = self._copied_from(key, aten.cat.default)
        parts = cat.args[0] if cat and cat.output.shape == key.shape else self._copies(key, before)
        if len(parts) != 2 or sum(part.numel for part in parts) != key.numel:
            return None
        # Each is padded by itself, so two wide ones could outgrow the shared memory.
        are_halves = all(
            (part.dtype, part.shape[:-1]) == (key.dtype, key.shape[:-1])
            and 0 < part.shape[-1] * part.dtype.itemsize <= MAX_HEAD_DIM
            for part in parts
        )
        return parts if are_halves else None

    def _copies(self, view: View, before: int) -> tuple[View, ...]:
        """Return what was copied to consecutive channels of `view`, if that is all it was given."""
        sources = []
        offset = view.offset
        for index in self._writes.get(view.buffer, ()):
            copy = self._operations[index]
            if copy.function is not aten.copy_.default or index > before or not view.is_contiguous:
                return ()
            target, source = copy.args[:2]
            is_fresh = self._written_at.get(source.buffer, -1) < index
            if not is_fresh or target != view._replace(shape=source.shape, offset=offset):
                return ()
            sources.append(source)
            offset += source.shape[-1]
        return tuple(sources)

    def _unrepeated(self, states: View) -> View:
        """Undo `repeat_kv`, which gives each query head a copy of its KV head."""
        if states.stride[1] == 0:
            return states._replace(shape=(states.shape[0], 1, *states.shape[2:]))
        clone = self._copied_from(states, aten.clone.default)
        source = clone.args[0] if clone else states
        if len(source.shape) != 5 or source.stride[2] != 0:
            return states
        shape, stride = ((*x[:2], *x[3:]) for x in (source.shape, source.stride))
        if (shape[0], *shape[2:]) != (states.shape[0], *states.shape[2:]):
            return states
        return source._replace(shape=shape, stride=stride)

    def _by_kv_head(self, operation: Operation) -> Operation | None:
        """Undo `repeat_kv` in an eager attention's product: a KV head's queries become its rows."""
        x, states, result = *operation.args[:2], operation.output
        if operation.function is not aten.bmm.default or x.shape[1] > 1 or not result.is_contiguous:
            return None
        is_transposed = not states.is_contiguous
        states = states.transposed() if is_transposed else states
        clone = self._copied_from(states, aten.clone.default)
        source = clone.args[0] if clone else states  # [rows, kv_heads, group, tokens, head_dim]
        if source.shape[3:] != states.shape[1:] or source.stride[2] != 0:
            return None
        num_rows, num_kv_heads, group_size = source.shape[:3]
        if num_rows > 1 and source.stride[0] != num_kv_heads * source.stride[1]:
            return None
        count = num_rows * num_kv_heads

        def grouped(view: View) -> View:
            stride = (group_size * view.stride[0], view.stride[0], view.stride[2])
            return view._replace(shape=(count, group_size, view.shape[2]), stride=stride)

        stride = (source.stride[1], *source.stride[3:])
        shared = source._replace(shape=(count, *states.shape[1:]), stride=stride)
        args = (grouped(x), shared.transposed() if is_transposed else shared)
        return Operation(aten.bmm.default, args, (), (grouped(result),))

    def _experts(self, operation: Operation) -> Operation | None:
        """Read experts' weights in place, for `grouped_mm` and for `bmm` with gathered weights."""
        function = grouped_gemm if self._uses_triton else grouped_gemm_reference
        x, weights, result = *operation.args[:2], operation.output
        if not (x.dtype == weights.dtype == result.dtype and x.dtype in FLOATS):
            return None
        if operation.function is aten._grouped_mm.default:
            named = operation.named_arguments()
            if (len(x.shape), len(weights.shape)) != (2, 3) or named["bias"]:
                return None
            args = (x, weights, named["offs"], None, result.stride[0])
            return Operation(function, args, (), operation.outputs)
        for rows, matrices, is_transposed in ((x, weights, False), (weights.transposed(), x, True)):
            gather = self._copied_from(matrices, aten.index.Tensor)
            if not (gather and rows.shape[1] == 1 and result.is_contiguous):
                continue
            source, (ids, *more) = gather.args
            if more or (ids.shape, source.shape[1:]) != (rows.shape[:1], matrices.shape[1:]):
                continue
            rows = rows._replace(shape=rows.shape[::2], stride=rows.stride[::2])
            source = source.transposed() if is_transposed else source
            return Operation(function, (rows, source, None, ids, source.shape[2]), (), (result,))
        return None

    def _with_gemvs(self, operations: list[Operation]) -> list[Operation]:
        """Use `gemm` for one row, with a single launch for the products that share an input."""
        by_input: dict[Any, list[int]] = defaultdict(list)
        for index, operation in enumerate(operations):
            if self._is_gemv(operation):
                x = operation.args[-2]
                is_joinable = x.buffer not in self._written_at and operation.output.numel % 8 == 0
                by_input[x if is_joinable else index].append(index)
        replaced: list[Operation | None] = list(operations)
        for indices in by_input.values():
            for begin in range(0, len(indices), MAX_JOINED_GEMVS):
                joined = indices[begin : begin + MAX_JOINED_GEMVS]
                parts = [operations[index] for index in joined]
                weights = tuple(part.args[-1].transposed() for part in parts)
                biases = tuple(part.args[0] if len(part.args) == 3 else None for part in parts)
                args = (parts[0].args[-2], weights, biases)
                outputs = tuple(x.output for x in parts)
                for index in joined:
                    replaced[index] = None
                replaced[joined[0]] = Operation(gemv, args, (), outputs)
        return [operation for operation in replaced if operation is not None]

    def _is_gemv(self, operation: Operation) -> bool:
        if operation.function not in (aten.mm.default, aten.addmm.default) or operation.kwargs:
            return False
        *bias, x, weight = operation.args
        # The kernel loads weights before the kernel ahead of it has finished.
        constants = (*bias, weight.transposed())
        return (
            x.shape[0] == 1
            and x.is_contiguous
            and x.dtype in FLOATS
            and weight.numel > 0
            and all(view.numel == weight.shape[1] for view in bias)
            and all(view.is_external and view.is_contiguous for view in constants)
            and all(view.buffer not in self._written_at for view in constants)
        )


def _masks_added(mask: Tensor, bias: Tensor) -> Tensor:
    return (mask + bias).to(bias.dtype).contiguous()


def gemv(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Apply linear layers to one row, in one launch."""
    sizes = [len(weight) for weight in weights]
    gpu = runtime.gpu_properties(x.device)
    linears = [Linear(*pair, x.dtype) for pair in zip(weights, biases, strict=True)]
    tile = gemv_tile(sum(sizes), x.shape[1], x.itemsize, False, gpu)
    return gemm(x, linears, tile)[0].split(sizes, 1)
