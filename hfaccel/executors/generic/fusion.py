"""Joins runs of small operations into one launch each: norms, RoPE, activations, the KV write."""

import math
import textwrap
from collections.abc import Sequence

import torch

from hfaccel.executors.generic.codegen import REDUCTIONS, Parameters, Store
from hfaccel.executors.generic.formulas import ELEMENTWISE
from hfaccel.executors.generic.indexing import Unfusable
from hfaccel.executors.generic.operations import Operation, View, views_in
from hfaccel.executors.generic.rewrites import FLOATS
from hfaccel.kernels.generated import GeneratedKernel

aten = torch.ops.aten
MAX_FUSED_NUMEL = 1 << 25  # Beside so much work a launch costs nothing.
MAX_GROUP_SIZE = 96
# So large a value, such as a batch's recurrent state, is computed again rather than stored.
MIN_REPEATED_NUMEL = 1 << 22


def fuse(
    operations: Sequence[Operation],
    outputs: Sequence[View],
    device: torch.device,
    host_buffers: frozenset[int],
) -> list[Operation]:
    """Return equivalent operations. One that is independent of a run moves ahead of it."""
    last_use: dict[int, float] = {x: i for i, op in enumerate(operations) for x in op.reads}
    last_use |= {view.buffer: math.inf for view in outputs}
    fused: list[Operation] = []
    group = _Group()
    for index, operation in enumerate(operations):
        is_fusable = _is_fusable(operation) and host_buffers.isdisjoint(operation.reads)
        if is_fusable and group.take(operation):
            continue
        if is_fusable or group.must_precede(operation):
            needed = {x for x in group.inlined if last_use.get(x, -1) >= index}
            outliving = {x for x in needed if last_use[x] > index}
            if is_fusable and (successor := group.successor(operation, needed, outliving)):
                stored = (needed | successor.reads) - successor.inlined.keys()
                fused += group.close(stored, device)
                group = successor
                continue
            fused += group.close(needed, device)
            group = _Group()
        if not (is_fusable and group.take(operation)):
            fused.append(operation)
    return fused + group.close({view.buffer for view in outputs}, device)


def _is_fusable(operation: Operation) -> bool:
    function = operation.function
    args = operation.args
    if not (function in ELEMENTWISE or function in REDUCTIONS or function is aten.cat.default):
        return False
    views = [*views_in(args), *filter(None, operation.outputs)]
    if function is aten.index_copy_.default:  # One slot, as in the KV write.
        if args[2].shape != (1,) or args[0].dtype not in FLOATS:
            return False
        views = [args[3]]
    elif function is aten.masked_fill.Scalar:
        views.remove(args[1])
    if operation.writes and args[0].buffer in {view.buffer for view in views_in(args[1:])}:
        return False
    return all(view.dtype in FLOATS and 0 < view.numel <= MAX_FUSED_NUMEL for view in views)


def _is_large(view: View) -> bool:
    return view.numel >= MIN_REPEATED_NUMEL


class _Group:
    """Operations for one launch. Its programs run in any order, so none reads another's result."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.inlined: dict[int, Operation] = {}  # By the buffer that each creates.
        self.reads: set[int] = set()
        self._writes: set[int] = set()

    def take(self, operation: Operation, is_only_result: bool = False) -> bool:
        """Add the operation, if it can be computed from what is stored before the launch.

        If nothing else so far will be stored or read again, it may overwrite its own inputs.
        """
        if self._conflicts(operation, is_only_result) or len(self.operations) == MAX_GROUP_SIZE:
            return False
        try:
            Store(operation, self.inlined, Parameters(), "")
        except Unfusable:
            return False
        self.operations.append(operation)
        self.inlined |= dict.fromkeys(operation.creates, operation)
        self.reads |= operation.reads
        self._writes.update(operation.writes)
        return True

    def must_precede(self, operation: Operation) -> bool:
        return self._conflicts(operation) or not operation.reads.isdisjoint(self.inlined)

    def successor(
        self, operation: Operation, needed: set[int], outliving: set[int]
    ) -> "_Group | None":
        """Begin the next group with this one's large values and `operation`, if that can be done.

        `needed` buffers are read from `operation` on, and `outliving` ones after it.
        """
        repeated = self._cheaper_to_repeat(needed)
        group = _Group()
        if not (repeated and all(map(group.take, repeated))):
            return None
        return group if group.take(operation, outliving.isdisjoint(group.inlined)) else None

    def _cheaper_to_repeat(self, needed: set[int]) -> list[Operation]:
        """List the operations behind the large `needed` values, if they read one large tensor."""
        wanted = set(needed)
        large_inputs = set[int]()
        repeated = []
        for operation in reversed(self.operations):
            if operation.function not in ELEMENTWISE or wanted.isdisjoint(operation.creates):
                continue
            if _is_large(operation.output):
                repeated.append(operation)
                inputs = {x.buffer for x in views_in(operation.args) if _is_large(x)}
                large_inputs = (large_inputs - operation.creates) | inputs
                wanted |= inputs
        return repeated[::-1] if len(large_inputs) <= 1 else []

    def close(self, needed: set[int], device: torch.device) -> list[Operation]:
        """Return the launch that does the writes, and stores the `needed` buffers."""
        roots = [x for x in self.operations if x.writes or x.creates & needed]
        if len(self.operations) < 2 or not roots:
            return roots
        parameters = Parameters()
        lines = []
        begin = "0"
        outputs = tuple(root.output for root in roots if not root.writes)
        for view in outputs:
            parameters.pointer(view)
        num_programs = tile_size = 0
        for number, root in enumerate(roots):
            prefix = f"s{number}_"
            store = Store(root, self.inlined, parameters, prefix)
            num_programs = num_programs + store.num_programs
            tile_size = max(tile_size, store.tile_size)
            end = parameters.number(num_programs)
            body = "\n".join([f"{prefix}program = program - {begin}", *store.lines])
            lines += [
                f"if (program >= {begin}) & (program < {end}):",
                textwrap.indent(body, "    "),
            ]
            begin = end
        names = [
            *parameters.pointers.values(),
            *(f"number{i}" for i in range(len(parameters.numbers))),
        ]
        layouts = [(view.shape, view.stride, view.dtype) for view in outputs]
        kernel = GeneratedKernel(names, "\n".join(lines), layouts, num_programs, tile_size, device)
        inputs = tuple(parameters.pointers)[len(outputs) :]
        return [Operation(kernel, (*inputs, *parameters.numbers), (), outputs, tuple(self._writes))]

    def _conflicts(self, operation: Operation, is_only_result: bool = False) -> bool:
        reads = () if is_only_result else self.reads
        overwrites = any(x in reads or x in self.inlined for x in operation.writes)
        return overwrites or not self._writes.isdisjoint(operation.reads)
