"""Turns a trace into the program that a graph captures, with the checks that keep it valid."""

from typing import NamedTuple

import torch

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.cross_kv import SPREAD
from hfaccel.executors.generic.decompositions import decomposed
from hfaccel.executors.generic.fusion import fuse
from hfaccel.executors.generic.operations import Operation, Program, View, needed_for
from hfaccel.executors.generic.recorder import Branch
from hfaccel.executors.generic.rewrites import ATTENTION, Rewriter, without_repeats

MAX_CONDITION_OPERATIONS = 32
COUNTERS = -1  # The buffer of the cache's lengths, which is the first that a trace meets.


class SourceBuffers(NamedTuple):
    """The encoder's side of a step. See `SourceInputs`."""

    constants: frozenset[int]  # They stay the same from step to step.
    blank: int  # It stands for the encoder's output.
    is_padded: bool


class Trace(NamedTuple):
    """All that a plan depends on. It names no address, so equal steps share a plan."""

    operations: tuple[Operation, ...]
    branches: tuple[Branch, ...]
    outputs: tuple[View, ...]
    kv_buffers: frozenset[int]
    host_buffers: frozenset[int]  # Scalars on the CPU, which kernels take by value.
    device: torch.device
    uses_triton: bool
    hides_spare_columns: bool  # The model's class says so, or a replay will have to show it.
    source: SourceBuffers | None = None


class Condition(NamedTuple):
    """Computes a branch's truth value ahead of the step."""

    program: Program
    value: bool
    runs_on_host: bool  # It reads only the cache's lengths.
    is_constant: bool  # It reads only the encoder's side.


class Plan(NamedTuple):
    program: Program
    conditions: list[Condition]


def make_plan(trace: Trace) -> Plan:
    written = {buffer for operation in trace.operations for buffer in operation.writes}
    conditions = {_describe(trace, branch, written): branch.value for branch in trace.branches}
    returned = {view.buffer for view in trace.outputs}
    operations = without_repeats(trace.operations, trace.outputs)
    is_padded = bool(trace.source and trace.source.is_padded)
    operations = Rewriter(operations, trace.uses_triton, is_padded).rewrite()
    operations = needed_for(operations, returned, effects=True)
    if not trace.hides_spare_columns:
        _check_kv_is_masked(operations, trace.kv_buffers)
    if trace.source:
        _check_source([*operations, *(x for own, _ in conditions for x in own)], trace.source)
    if trace.uses_triton:
        operations = decomposed(operations, trace.outputs)
        operations = fuse(operations, trace.outputs, trace.device, trace.host_buffers)
    return Plan(
        Program(operations, trace.outputs),
        [_condition(trace, *key, value) for key, value in conditions.items()],
    )


def _describe(
    trace: Trace, branch: Branch, written: set[int]
) -> tuple[tuple[Operation, ...], View]:
    """Find the operations behind a branch, which have to be few and to change nothing."""
    before = trace.operations[: branch.num_operations]
    buffer = branch.condition.buffer
    operations = needed_for(before, {buffer}, effects=False)
    reads = {buffer}.union(*(operation.reads for operation in operations))
    if len(operations) > MAX_CONDITION_OPERATIONS or any(x < 0 for x in reads & written):
        raise Uncapturable("a decode step branches on values that it has computed")
    return tuple(operations), branch.condition


def _condition(
    trace: Trace, operations: tuple[Operation, ...], view: View, value: bool
) -> Condition:
    externals = {x for operation in operations for x in operation.reads if x < 0}
    names_a_device = any("device" in dict(operation.kwargs) for operation in operations)
    runs_on_host = externals == {COUNTERS} and not names_a_device
    is_constant = bool(externals and trace.source and externals <= trace.source.constants)
    return Condition(Program(operations, [view]), value, runs_on_host, is_constant)


def _check_source(operations: list[Operation], source: SourceBuffers) -> None:
    for operation in operations:
        if source.blank in operation.reads or source.constants & {*operation.writes}:
            raise Uncapturable("a decode step reads the encoder's output again")
        if source.is_padded and operation.function is SPREAD:
            raise Uncapturable("the model's own attention would read the source's spare columns")


def _check_kv_is_masked(operations: list[Operation], kv_buffers: frozenset[int]) -> None:
    """Spare columns change nothing if only masked attention reads them."""
    for operation in operations:
        if operation.function not in ATTENTION and operation.reads & kv_buffers - {
            *operation.writes
        }:
            raise Uncapturable("the model's own attention does not support a cache of fixed size")
