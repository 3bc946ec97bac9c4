"""A stand-in for CUDA graphs on the CPU.

Capturing records a step's operations, each with the memory and the Python values that it was
given. Replaying runs those again on the same buffers, and none of the Python around them. So a
value that is frozen into a graph gives a wrong result here too, and a host sync is an error.

Triton's interpreter is too slow for most tests, so the references stand in for the kernels. Like
kernels, they follow the block table's addresses and leave garbage in padding rows.
"""

import dataclasses
import threading
import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hfaccel.cache.slab_pool import SlabPool
from hfaccel.engine import graph_capture
from hfaccel.kernels import backend, layer_ops, runtime
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE

_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.item)
_capturing = threading.local()


class HostSyncError(RuntimeError):
    """Where CUDA says that an operation is not permitted while a stream is capturing."""


def frozen(value):
    """Return `value` with each tensor replaced by a view of the memory that it has now."""
    if isinstance(value, Tensor):
        geometry = (value.storage_offset(), value.shape, value.stride())
        return torch.empty(0, dtype=value.dtype, device="cpu").set_(
            value.untyped_storage(), *geometry
        )
    if dataclasses.is_dataclass(value):
        fields = {x.name: frozen(getattr(value, x.name)) for x in dataclasses.fields(value)}
        return type(value)(**fields)
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [frozen(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class RecordedGraph:
    def __init__(self):
        self.operations = []
        self.overwritten = []  # While it was recorded, each with its earlier value.

    def add(self, function, args, kwargs, outputs=()):
        with _not_capturing():
            self.operations.append((function, *frozen((args, kwargs, tree_leaves(outputs)))))

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, outputs in self.operations:
                results = tree_leaves(function(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    if isinstance(output, Tensor):
                        output.copy_(result)


class _RecordOperations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        graph, kwargs = _current_graph(), kwargs or {}
        if any(cls is not Tensor for cls in types):
            return NotImplemented  # A quantised tensor first turns it into plain operations.
        if graph and _waits_for_values(operation, args):
            raise HostSyncError(f"{operation} waits for the device during a capture")
        for argument, value in zip(
            operation._schema.arguments if graph else (), args, strict=False
        ):
            if argument.alias_info and argument.alias_info.is_write:
                written = filter(_is_allocated, frozen(tree_leaves(value)))
                graph.overwritten += ((x, x.clone()) for x in written)
        result = operation(*args, **kwargs)
        only_allocates = "empty" in operation.__name__
        # In inference mode `reshape` and `contiguous` arrive whole, and may copy.
        is_view = operation.is_view and not _is_copy(result, args[0])
        if graph and not (is_view or only_allocates):
            graph.add(operation, args, kwargs, () if operation._schema.is_mutable else result)
        return result


def _is_copy(result, source):
    return isinstance(result, Tensor) and result.untyped_storage() is not source.untyped_storage()


class _RefuseHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _HOST_READS and _current_graph():
            raise HostSyncError(f"{function.__name__}() waits for the device during a capture")
        return function(*args, **kwargs or {})


def _is_allocated(tensor):
    """Whether it is no view of the address space. While captured, those write only to spares."""
    return tensor.untyped_storage().nbytes() < 1 << 40


def _waits_for_values(operation, args):
    if operation is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        operation.tags
    )


def _current_graph():
    return getattr(_capturing, "graph", None)


@contextmanager
def _capturing_into(graph):
    earlier, _capturing.graph = _current_graph(), graph
    try:
        yield
    finally:
        _capturing.graph = earlier


def _not_capturing():
    return _capturing_into(None)


def capture(forward, sibling=None, streams=None, device=None):
    """Stands in for `graph_capture.capture`."""
    forward(True)
    graph = RecordedGraph()
    with _capturing_into(graph), _RefuseHostReads(), _RecordOperations():
        output = forward(False)
    while graph.overwritten:  # A real capture runs nothing.
        torch.Tensor.copy_(*graph.overwritten.pop())
    return graph, output


def as_one_launch(function):
    """Record calls of `function` whole, as those of a kernel, which may read any values."""

    def launch(*args, **kwargs):
        graph = _current_graph()
        with _not_capturing():
            result = function(*args, **kwargs)
        if graph:
            graph.add(function, args, kwargs, result)
        return result

    return launch


class AddressSpace:
    """Finds blocks by address. An address that is in no pool's memory is an error."""

    def __init__(self):
        self._pools, self._lock = weakref.WeakSet(), threading.Lock()

    def add(self, pool):
        with self._lock:
            self._pools.add(pool)

    def block_at(self, address, shape):
        with self._lock:
            slabs = [slab for pool in self._pools for slab in pool.slabs]
        for slab in slabs:
            if 0 <= (offset := address - slab.data_ptr()) < slab.nbytes:
                start = offset // slab.itemsize
                return slab.view(-1)[start : start + torch.Size(shape).numel()].view(shape)
        raise AssertionError("a block table names memory that has been given back")

    def following_addresses(self, reference, reads_cu_seqlens=False):
        """Make an attention reference behave as its kernel does."""

        def kernel(*operands):
            *inputs, params, metadata = operands
            num_padded, count = len(metadata.seq_lens), int(metadata.seq_lens.count_nonzero())
            if not count:  # A warm-up. Only the shapes matter.
                return _garbage_like_result(reference, inputs, params, metadata)
            if metadata.trees:
                return self._on_trees(reference, inputs, params, metadata)
            starts, seq_lens = metadata.block_table_starts[:count], metadata.seq_lens[:count]
            table = metadata.block_table[: (starts + (seq_lens - 1) // BLOCK_SIZE).max() + 1]
            addresses, numbers = table.unique(return_inverse=True)
            shape = metadata.layout.block_shape(int(metadata.block_size))
            blocks = [self.block_at(address, shape) for address in addresses.tolist()]
            storage, windows = torch.stack(blocks), metadata.window_starts
            gathered = dataclasses.replace(
                metadata,
                block_table=storage.data_ptr() + numbers * storage[0].nbytes,
                block_table_starts=starts,
                seq_lens=seq_lens,
                window_starts=None if windows is None else windows[:count],
                cu_seqlens_q=_bounds(metadata) if reads_cu_seqlens else torch.arange(count + 1),
                storage=storage,
            )
            result = reference(*_first_rows(inputs, count), params, gathered)
            torch._foreach_copy_(blocks, list(storage))
            if isinstance(result, Tensor):
                return _with_garbage_rows(result, num_padded)
            return tuple(_with_garbage_rows(x, num_padded) for x in result)

        return as_one_launch(kernel)

    def _on_trees(self, reference, inputs, params, metadata):
        """Their padding rows may be anywhere, which the references allow in a graph."""
        is_live = metadata.seq_lens > 0
        padded = dataclasses.replace(metadata, max_keys=int(metadata.seq_lens.max()))
        written = (metadata.block_table_starts + padded.slots // BLOCK_SIZE)[is_live]
        for address in metadata.block_table[written].unique().tolist():
            self.block_at(address, metadata.layout.block_shape(int(metadata.block_size)))
        result = reference(*inputs, params, padded)
        for output in filter(torch.is_tensor, tree_leaves(result)):
            output[~is_live] = torch.nan
        return result

    def following_table(self, reference):
        """Make the beams' reordering behave as its kernel does."""

        def kernel(table, parents, num_beams, layout, block_size, storage):
            addresses, numbers = table[:, 1 + num_beams :].unique(return_inverse=True)
            shape = layout.block_shape(block_size)
            blocks = [self.block_at(address, shape) for address in addresses.tolist()]
            storage, table = torch.stack(blocks), table.clone()
            table[:, 1 + num_beams :] = storage.data_ptr() + numbers * storage[0].nbytes
            reference(table, parents, num_beams, layout, block_size, storage)
            torch._foreach_copy_(blocks, list(storage))

        return kernel

    def following_states(self, reference, is_decode):
        """Make the delta rule's reference behave as its kernel does."""

        def kernel(inputs, params, metadata):
            num_padded, count = len(inputs.z), int(metadata.targets.count_nonzero())
            if not count:
                return inputs.z.new_full((num_padded, inputs.z[0].numel()), torch.nan)
            if metadata.trees:
                return reference(inputs, params, dataclasses.replace(metadata))
            named = torch.stack([metadata.sources[:count], metadata.targets[:count]])
            assert len({*named[1].tolist()} - {*named[0].tolist()}) == count
            addresses, shape = named[named != 0].unique(), metadata.layout.block_shape()
            blocks = [self.block_at(address, shape) for address in addresses.tolist()]
            storage = torch.stack(blocks)
            moved = storage.data_ptr() + torch.searchsorted(addresses, named) * storage[0].nbytes
            bounds = torch.arange(count + 1) if is_decode else _bounds(metadata)
            gathered = type(metadata)(metadata.layout, *(moved * (named != 0)), bounds, storage)
            result = reference(type(inputs)(*_first_rows(inputs, bounds[-1])), params, gathered)
            torch._foreach_copy_(blocks, list(storage))
            return _with_garbage_rows(result, num_padded)

        return as_one_launch(kernel)


def _bounds(metadata):
    """Leave out the empty sequences that pad a graph."""
    assert (metadata.cu_seqlens_q.diff() >= 0).all()
    return metadata.cu_seqlens_q.unique()


def _first_rows(tensors, count):
    return [None if tensor is None else tensor[:count] for tensor in tensors]


def _with_garbage_rows(tensor, num_rows):
    if tensor is None:
        return None
    garbage = tensor.new_full((num_rows - len(tensor), *tensor.shape[1:]), torch.nan)
    return torch.cat([tensor, garbage])


def _garbage_like_result(reference, inputs, params, metadata):
    query = inputs[0]
    if reference.__name__.startswith("rope"):
        return tuple(None if x is None else x.new_full(x.shape, torch.nan) for x in inputs[:2])
    size = query[0].numel()
    if reference.__name__.startswith("latent"):
        size = params.dims(metadata.layout).num_heads * params.value_dim
    return query.new_full((len(query), size), torch.nan)


def install_capture(monkeypatch):
    """Make hfaccel capture and replay graphs on the CPU, as on a GPU that has no kernels."""
    monkeypatch.setattr(graph_capture, "works_on", lambda device: True)
    monkeypatch.setattr(graph_capture, "capture", capture)


def install(monkeypatch):
    """Make hfaccel capture and replay graphs on the CPU, and run ahead as it does on a GPU."""
    memory, init, references = AddressSpace(), SlabPool.__init__, backend.TORCH

    def tracking_init(pool, *arguments):
        init(pool, *arguments)
        memory.add(pool)

    latent_attention = references.decode_latent_attention
    kernels = references._replace(
        follows_addresses=True,
        rope_and_write_kv=memory.following_addresses(references.rope_and_write_kv),
        prefill_attention=memory.following_addresses(references.prefill_attention, True),
        verify_attention=memory.following_addresses(references.verify_attention),
        decode_attention=memory.following_addresses(references.decode_attention),
        prefill_latent_attention=memory.following_addresses(latent_attention, True),
        decode_latent_attention=memory.following_addresses(latent_attention),
        prefill_delta_rule=memory.following_states(references.prefill_delta_rule, False),
        decode_delta_rule=memory.following_states(references.decode_delta_rule, True),
        reorder_kv=memory.following_table(references.reorder_kv),
    )
    monkeypatch.setattr(SlabPool, "__init__", tracking_init)
    monkeypatch.setattr(backend, "TORCH", kernels)
    experts = as_one_launch(layer_ops.apply_experts_reference)
    monkeypatch.setattr(layer_ops, "apply_experts_reference", experts)
    install_capture(monkeypatch)
    if runtime.triton is not None:
        _record_triton_launches(monkeypatch)


def _record_triton_launches(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def run_or_record(*args, **kwargs):
        if graph := _current_graph():
            return graph.add(run, args, kwargs)
        return run(*args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", run_or_record)
