"""Records the ATen operations of a step while it really runs, and can take their effects back."""

import functools
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.operations import Operation, View, draws_numbers

aten = torch.ops.aten
# Others' operations may wait for the device out of sight, which would break a capture.
_KNOWN_NAMESPACES = ("aten", "prims", "hfaccel", "bitsandbytes")
UNSEEN_KERNEL = "a decode step launches a kernel outside torch's dispatcher; use PyTorch's own"
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
)
_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Branch(NamedTuple):
    """A truth value that Python read. The trace holds only while it stays the same."""

    num_operations: int  # That came before it.
    condition: View
    value: bool


class _Traits(NamedTuple):
    written: tuple[tuple[int, str], ...]  # The arguments that it changes, by place and name.
    is_view: bool
    is_composite: bool
    only_allocates: bool
    obstacle: str | None


@functools.cache
def _traits(function: Any) -> _Traits:
    tags = function.tags
    name = function.overloadpacket.__name__
    obstacle = None
    if function.namespace not in _KNOWN_NAMESPACES:
        obstacle = f"a decode step calls {function.name()}, which may wait for the device"
    elif torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        if function not in _INDEXING:
            called = "item" if function is aten._local_scalar_dense.default else name
            obstacle = f"a decode step makes the CPU wait for the result of {called}()"
    elif name in ("resize_", "set_"):
        obstacle = "a decode step resizes a tensor"
    arguments = enumerate(function._schema.arguments)
    is_composite = function.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return _Traits(
        tuple((i, x.name) for i, x in arguments if x.alias_info and x.alias_info.is_write),
        obstacle is None and (function.is_view or torch.Tag.inplace_view in tags),
        is_composite,
        name in _ALLOCATING,
        obstacle,
    )


def _puts_a_host_number(target: Tensor, indices: list, value: Tensor, *options: bool) -> bool:
    """Whether it is `target[indices] = 1` on a GPU, for which torch makes a tensor on the host."""
    return value.is_cpu and not target.is_cpu and (value.ndim, value.dtype) == (0, target.dtype)


def _fills_by_mask(target: Tensor, indices: list, value: Tensor, accumulate: bool = False) -> bool:
    """Whether it is `target[mask] = value`, with the same at each place, so none is counted."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.device != target.device:
        return False
    is_alike = (value.device, value.dtype) == (target.device, target.dtype)
    is_one_value = is_alike and value.ndim <= target.ndim - mask.ndim
    return is_one_value and not accumulate and mask.shape == target.shape[: mask.ndim]


class Recorder(TorchDispatchMode):
    """Raises Uncapturable, before running it, at an operation that a graph could not replay."""

    def __init__(
        self, device: torch.device, scratch: Collection[Tensor], states: Collection[Tensor] = ()
    ) -> None:
        """Writes to `scratch` tensors need not be undone.

        The recurrent `states` are always put back, since a kernel may write to them unseen.
        """
        super().__init__()
        self.device = device
        self.operations: list[Operation] = []
        self.branches: list[Branch] = []
        self.externals: list[torch.UntypedStorage] = []  # What existed before the step.
        self.tensors: list[Tensor] = []  # A tensor in each of those.
        self.overwritten = [(x, x.clone()) for x in states]  # With their earlier values.
        self.constants: set[torch.UntypedStorage] = set()  # Externals that the step has made.
        self.refusal: str | None = None  # Kept, since the model might catch the exception.
        self._scratch = {tensor.untyped_storage() for tensor in (*scratch, *states)}
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._num_created = 0
        self._unwritten: set[int] = set()

    def view_of(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage)
        if buffer is None:
            buffer = self._buffers[storage] = ~len(self.externals)
            self.externals.append(storage)
            self.tensors.append(tensor)
        return View(
            buffer, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        )

    def undo(self) -> None:
        """Put back what the step overwrote. This can be repeated."""
        for tensor, earlier in reversed(self.overwritten):
            tensor.copy_(earlier)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits = _traits(function)
        kwargs = kwargs or {}
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # A quantised tensor first turns it into plain operations.
        if traits.is_composite and torch.is_inference_mode_enabled():  # Only then is it whole.
            with self:
                return function._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if function is aten.index_put_.default and _puts_a_host_number(*args):
            target, indices, value, *others = args
            with self:  # A graph cannot copy it from the host.
                value = target.new_full((), value.item())
                return function(target, indices, value, *others, **kwargs)
        if function is aten.index_put_.default and _fills_by_mask(*args, **kwargs):
            target, (mask,), value = args[:3]
            with self:
                mask = mask[(..., *[None] * (target.ndim - mask.ndim))]
                return target.copy_(torch.where(mask, value, target))
        if function is aten.lift_fresh.default:  # A constant, which the step may go on to change.
            function = aten.clone.default
            self.constants.add(args[0].untyped_storage())
        elif traits.is_view:
            return function(*args, **kwargs)
        try:
            return self._record(function, traits, args, kwargs)
        except Uncapturable as refusal:
            self.refusal = self.refusal or str(refusal)
            raise

    def _record(self, function: Any, traits: _Traits, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        described = self._describe(args, inputs)
        described_kwargs = self._describe(tuple(kwargs.items()), inputs) if kwargs else ()
        operation = Operation(function, described, described_kwargs)
        if draws_numbers(operation):
            raise Uncapturable("a decode step draws random numbers; switch dropout off")
        device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        is_local = device.type == self.device.type and all(x.device == self.device for x in inputs)
        if not (is_local or self._is_device_work(function, inputs, traits)):
            return function(*args, **kwargs)
        if function is aten._local_scalar_dense.default and inputs[0].dtype == torch.bool:
            value = function(*args)
            self.branches.append(Branch(len(self.operations), described[0], value))
            return value
        if traits.obstacle:
            raise Uncapturable(traits.obstacle)
        if function in _BATCH_NORMS and args[5] and args[3] is not None:  # No schema says so.
            raise Uncapturable("a decode step updates running statistics; call model.eval()")
        if function in _INDEXING and any(x is not None and x.itemsize == 1 for x in args[1]):
            raise Uncapturable("a decode step waits to index with a mask")

        writes = self._note_writes(traits, args, kwargs) if traits.written else ()
        if self._unwritten and not traits.only_allocates:
            self._unwritten.difference_update(writes)
            if not self._unwritten.isdisjoint(operation.reads):
                raise Uncapturable(UNSEEN_KERNEL)
        result = function(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else (result,)
        outputs = tuple([self._created(item) for item in results])
        if writes or any(outputs):
            self.operations.append(
                Operation(function, described, described_kwargs, outputs, writes)
            )
        if traits.only_allocates and outputs[0] and outputs[0].numel:
            self._unwritten.add(outputs[0].buffer)
        return result

    def _is_device_work(self, function: Any, inputs: list[Tensor], traits: _Traits) -> bool:
        """Sort out an operation that involves the host. What the host computes is a constant."""
        elsewhere = [tensor for tensor in inputs if tensor.device != self.device]
        if not traits.written and all(x.is_cpu and x.device != self.device for x in inputs):
            return False
        takes_scalars = all(tensor.is_cpu and tensor.ndim == 0 for tensor in elsewhere)
        writes_scalar = traits.written and inputs[0].is_cpu
        is_copy = function is aten.copy_.default or function in _INDEXING
        if is_copy or writes_scalar or not (elsewhere and takes_scalars):
            raise Uncapturable("a decode step moves tensors between devices")
        return True

    def _describe(self, values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
        described = []
        for value in values:
            if isinstance(value, Tensor):
                if value.layout != torch.strided or value.is_conj() or value.is_neg():
                    raise Uncapturable("a decode step uses a sparse or a conjugated tensor")
                tensors.append(value)
                value = self.view_of(value)
            elif isinstance(value, list | tuple):
                value = self._describe(value, tensors)
            described.append(value)
        return tuple(described)

    def _note_writes(self, traits: _Traits, args: tuple, kwargs: dict[str, Any]) -> tuple[int, ...]:
        targets: list[Tensor] = []
        self._describe(
            [args[i] if i < len(args) else kwargs.get(x) for i, x in traits.written], targets
        )
        buffers = tuple(self.view_of(tensor).buffer for tensor in targets)
        for tensor, buffer in zip(targets, buffers, strict=True):
            if buffer < 0 and tensor.untyped_storage() not in self._scratch:
                self.overwritten.append((tensor, tensor.clone()))
        return buffers

    def _created(self, result: Any) -> View | None:
        if not isinstance(result, Tensor) or (storage := result.untyped_storage()) in self._buffers:
            return None
        self._buffers[storage], self._num_created = self._num_created, self._num_created + 1
        return self.view_of(result)
