"""A traced step as plain data: operations on views of numbered buffers, and how to run them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class View(NamedTuple):
    """A tensor, as a part of a buffer. Negative buffers existed before the step; see `Memory`."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_external(self) -> bool:
        return self.buffer < 0

    @property
    def is_contiguous(self) -> bool:
        return all(
            size == 1 or stride == math.prod(self.shape[dim + 1 :])
            for dim, (size, stride) in enumerate(zip(self.shape, self.stride, strict=True))
        )

    def transposed(self) -> "View":
        """Swap the last two dimensions."""
        shape, stride = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)


class Operation(NamedTuple):
    function: Callable[..., Any]  # An ATen overload, or the launcher of one of our kernels.
    args: tuple[Any, ...]  # With views for tensors, and tuples for lists.
    kwargs: tuple[tuple[str, Any], ...] = ()
    outputs: tuple[View | None, ...] = ()  # Each in a new buffer. None stands for any other result.
    writes: tuple[int, ...] = ()  # Buffers that it changes in place.

    @property
    def reads(self) -> set[int]:
        """Return the buffers of all its arguments, those that it writes included."""
        return {view.buffer for view in views_in((self.args, self.kwargs))}

    @property
    def creates(self) -> set[int]:
        return {view.buffer for view in self.outputs if view is not None}

    @property
    def output(self) -> View:
        assert self.outputs[0] is not None
        return self.outputs[0]

    def named_arguments(self) -> dict[str, Any]:
        """Name an ATen operation's arguments, with defaults for those that were left out."""
        parameters = self.function._schema.arguments  # type: ignore[attr-defined]
        named = {x.name: x.default_value for x in parameters} | dict(self.kwargs)
        return named | {x.name: value for x, value in zip(parameters, self.args, strict=False)}


def draws_numbers(operation: Operation) -> bool:
    """Whether an ATen operation uses a generator. Attention and dropout do so only at some rate."""
    if torch.Tag.nondeterministic_seeded not in operation.function.tags:  # type: ignore[attr-defined]
        return False
    named = operation.named_arguments()
    return bool(named.get("dropout_p", 1)) and named.get("train") is not False


def views_in(value: Any) -> Iterator[View]:
    if type(value) is View:
        yield value
    elif type(value) is tuple:
        for item in value:
            if isinstance(item, tuple):
                yield from views_in(item)


def map_views(function: Callable[[View], Any], value: Any) -> Any:
    if type(value) is View:
        return function(value)
    if type(value) is tuple:
        return tuple([map_views(function, x) if isinstance(x, tuple) else x for x in value])
    return value


def needed_for(
    operations: Sequence[Operation], buffers: set[int], effects: bool
) -> list[Operation]:
    """Keep the operations that `buffers` depend on; with `effects`, writes to the outside too."""
    needed = set(buffers)
    kept = []
    for operation in reversed(operations):
        has_effect = effects and any(buffer < 0 for buffer in operation.writes)
        if has_effect or not needed.isdisjoint((*operation.writes, *operation.creates)):
            needed |= operation.reads
            kept.append(operation)
    return kept[::-1]


class Memory:
    """Gives views their tensors. External buffer -1 is the first storage, -2 the second."""

    def __init__(self, externals: Sequence[torch.UntypedStorage]) -> None:
        self._externals = externals
        # With the bytes by which a buffer is shifted: a kernel may put several in one allocation.
        self._created: dict[int, tuple[torch.UntypedStorage, int]] = {}

    def tensor(self, view: View) -> Tensor:
        buffer, dtype, shape, stride, offset = view
        storage, shift = (self._externals[~buffer], 0) if buffer < 0 else self._created[buffer]
        empty = torch.empty(0, dtype=dtype, device=storage.device)
        return empty.set_(storage, offset + shift // dtype.itemsize, shape, stride)

    def add(self, view: View, tensor: Tensor) -> None:
        shift = (int(tensor.storage_offset()) - view.offset) * view.dtype.itemsize
        self._created[view.buffer] = (tensor.untyped_storage(), shift)

    def free(self, buffers: list[int]) -> None:
        for buffer in buffers:
            del self._created[buffer]


class Program:
    """Runs operations in order, and frees each buffer after its last use."""

    def __init__(self, operations: Sequence[Operation], outputs: Sequence[View]) -> None:
        self.operations = operations
        self.outputs = outputs
        last_use = {x: i for i, op in enumerate(operations) for x in op.reads | op.creates}
        self._freed: list[list[int]] = [[] for _ in operations]
        for buffer in last_use.keys() - {view.buffer for view in outputs}:
            if buffer >= 0:
                self._freed[last_use[buffer]].append(buffer)

    def run(self, externals: Sequence[torch.UntypedStorage]) -> list[Tensor]:
        memory = Memory(externals)
        for operation, freed in zip(self.operations, self._freed, strict=True):
            args, kwargs = map_views(memory.tensor, (operation.args, operation.kwargs))
            results = operation.function(*args, **dict(kwargs))
            results = results if isinstance(results, tuple | list) else (results,)
            for view, result in zip(operation.outputs, results, strict=False):
                if view is not None:
                    memory.add(view, result)
            memory.free(freed)
        return [memory.tensor(view) for view in self.outputs]
