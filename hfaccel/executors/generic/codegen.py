"""Writes the Triton source that computes one stored result, with all that it reads inlined.

Values are fp32, and are rounded wherever torch would have stored them in half precision.
"""

import math
import string
from typing import Any

import torch

from hfaccel.executors.generic.formulas import template_of
from hfaccel.executors.generic.indexing import (
    Axis,
    Coordinates,
    Index,
    Unfusable,
    Variable,
    address,
    axes_of,
    coordinates_in,
)
from hfaccel.executors.generic.operations import Operation, View
from hfaccel.kernels.runtime import ceil_div, next_power_of_two

aten = torch.ops.aten
REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim)
MAX_TILE = 8192  # The most values that a program holds at once.
MAX_LINES = 256
# With more programs than this, starting them takes longer than their work. So each takes more.
MAX_SMALL_PROGRAMS, LARGE_TILE = 2048, 2048
_ROUNDINGS = {torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16"}


class Parameters:
    """A kernel's arguments. What varies with the batch or the cache's size is not in its source."""

    def __init__(self) -> None:
        self.pointers: dict[View, str] = {}
        self.numbers: list[int] = []

    def pointer(self, view: View) -> str:
        base = View(view.buffer, view.dtype, (), (), 0)
        return self.pointers.setdefault(base, f"pointer{len(self.pointers)}")

    def number(self, value: int) -> str:
        self.numbers.append(value)
        return f"number{len(self.numbers) - 1}"


class Store:
    """The source for one operation's result. `inlined` has the operations that are not stored."""

    def __init__(
        self, root: Operation, inlined: dict[int, Operation], parameters: Parameters, prefix: str
    ) -> None:
        self._inlined = inlined
        self._parameters = parameters
        self._prefix = prefix
        self._names: dict[str, str] = {}  # By expression.
        self._values: dict[tuple[int, Coordinates], str] = {}
        self._tall = self._wide = 1  # The longest reductions, across the lanes and for all of them.
        self._has_reduction = False
        target = root.args[0] if root.writes else root.output
        self.shape = (
            root.args[3].shape if root.function is aten.index_copy_.default else target.shape
        )

        dims = [dim for dim, size in enumerate(self.shape) if size > 1]
        lane_dim = max(dims[::-1], key=lambda dim: min(self.shape[dim], 16), default=None)
        self._width = 1 if lane_dim is None else self.shape[lane_dim]
        outer = {
            dim: Variable(f"{prefix}dim{dim}", self.shape[dim], Axis.PROGRAM)
            for dim in dims
            if dim != lane_dim
        }
        lane = Variable(f"{prefix}lane", self._width, Axis.LANE, (f"{prefix}in_range",))
        coordinates = tuple(
            Index.of(outer.get(dim, lane)) if dim in dims else Index()
            for dim in range(len(self.shape))
        )
        self._own_element = (target.buffer, target.dtype, address(target, coordinates))
        value = self._compute(root, coordinates)
        pointer = self._target(root, target, coordinates)

        block = min(next_power_of_two(self._width), 1024, max(MAX_TILE // 2 // self._tall, 1))
        tiles = ceil_div(self._width, block)
        variables = list(outer.values())
        rows = 1
        num_tiles = tiles * math.prod(x.extent for x in variables)
        if num_tiles > MAX_SMALL_PROGRAMS and len(variables) > 1 and not self._has_reduction:
            rows = math.gcd(variables[-1].extent, LARGE_TILE // block)
        self.tile_size = max(rows * block * self._tall, self._wide)
        self.num_programs = num_tiles // rows
        self.lines = self._header(lane, block, tiles, variables, rows)
        self.lines += [f"{name} = {expression}" for expression, name in self._names.items()]
        if lane_dim is None:
            pointer += f" + {lane.text}"
        self.lines.append(f"tl.store({pointer}, {value}, {lane.masks[0]})")

    def _header(
        self, lane: Variable, block: int, tiles: int, outer: list[Variable], rows: int
    ) -> list[str]:
        """Turn `{prefix}program` into the variables. It takes `rows` values of the innermost."""
        program = f"{self._prefix}program"
        lines = [
            f"{lane.text} = {program} % {tiles} * {block} + tl.arange(0, {block})",
            f"{lane.masks[0]} = {lane.text} < {lane.extent}",
        ]
        for variable in outer[::-1]:
            count = variable.extent // rows
            wrap = "" if variable is outer[0] else f" % {count}"
            own = f" * {rows} + tl.arange(0, {rows})[:, None]" if rows > 1 else ""
            lines.append(f"{variable.text} = ({program} // {tiles}{wrap}).to(tl.int64){own}")
            tiles = tiles * count
            rows = 1
        return lines

    def _target(self, root: Operation, target: View, coordinates: Coordinates) -> str:
        pointer = self._parameters.pointer(target)
        place = address(target, coordinates)
        if root.function is not aten.index_copy_.default:
            return f"{pointer} + ({place.text})"
        _, dim, slot, _ = root.args
        terms = [
            f"tl.load({self._parameters.pointer(slot)} + {slot.offset}) * {target.stride[dim]}"
        ]
        for variable, stride in place.terms:
            factor = self._parameters.number(stride) if variable.axis is Axis.PROGRAM else stride
            terms.append(f"{variable.text} * {factor}")
        return f"{pointer} + {place.constant} + " + " + ".join(terms)

    def _emit(self, expression: str) -> str:
        if len(self._names) > MAX_LINES:
            raise Unfusable
        return self._names.setdefault(expression, f"{self._prefix}{len(self._names)}")

    def _read(self, view: View, coordinates: Coordinates) -> str:
        place = address(view, coordinates)
        producer = self._inlined.get(view.buffer)
        if producer is None:
            element = (view.buffer, view.dtype, place)
            if view.buffer == self._own_element[0] and element != self._own_element:
                raise Unfusable  # Another program may have overwritten it.
            mask = f", {place.mask}, 0.0" if place.mask else ""
            pointer = self._parameters.pointer(view)
            return self._emit(f"tl.load({pointer} + ({place.text}){mask}).to(tl.float32)")
        if view.dtype != producer.output.dtype:
            raise Unfusable
        key = (view.buffer, coordinates_in(producer.output, place))
        if key not in self._values:
            self._values[key] = self._rounded(self._compute(producer, key[1]), view.dtype)
        return self._values[key]

    def _rounded(self, value: str, dtype: torch.dtype) -> str:
        if dtype not in _ROUNDINGS:
            return value
        return self._emit(f"{value}.to({_ROUNDINGS[dtype]}).to(tl.float32)")

    def _compute(self, operation: Operation, coordinates: Coordinates) -> str:
        named = operation.named_arguments()
        if operation.function is aten.cat.default:
            return self._concatenate(named["tensors"], named["dim"], coordinates)
        if operation.function in REDUCTIONS:
            return self._reduce(operation, named, coordinates)
        template = template_of(operation.function, named)
        if template is None:
            raise Unfusable
        dtype = (operation.args[0] if operation.writes else operation.output).dtype
        operands = {}
        for _, name, _, _ in string.Formatter().parse(template):
            if name and type(operand := named[name]) is View:
                value = self._read(operand, coordinates)
                operands[name] = value if operand.dtype == dtype else self._rounded(value, dtype)
            elif name:
                operands[name] = f"({float(operand)!r})"
        return self._emit(template.format_map(operands))

    def _concatenate(self, parts: tuple[View, ...], dim: int, coordinates: Coordinates) -> str:
        dim %= len(coordinates)
        index = coordinates[dim]
        end = 0
        result = None
        for part in (part for part in parts if part.numel):
            start = end
            end = end + part.shape[dim]
            if index.maximum < start or index.constant >= end:
                continue
            if start <= index.constant and index.maximum < end:
                own = index._replace(constant=index.constant - start)
                return self._read(part, (*coordinates[:dim], own, *coordinates[dim + 1 :]))
            if len(index.terms) != 1:
                raise Unfusable
            variable = index.terms[0][0]
            shifted = self._emit(f"{index.text} - {start}")
            is_inside = self._emit(f"({shifted} >= 0) & ({shifted} < {end - start})")
            masks = (*variable.masks, is_inside)
            own = Index.of(Variable(shifted, end - start, variable.axis, masks))
            value = self._read(part, (*coordinates[:dim], own, *coordinates[dim + 1 :]))
            result = self._emit(f"tl.where({is_inside}, {value}, {result})") if result else value
        assert result is not None
        return result

    def _reduce(self, operation: Operation, named: dict[str, Any], coordinates: Coordinates) -> str:
        source = named["self"]
        axes = axes_of(coordinates)
        if len(named["dim"] or ()) != 1 or named["dtype"] or not source.shape:
            raise Unfusable
        dim = named["dim"][0] % len(source.shape)
        size = source.shape[dim]
        padded = next_power_of_two(source.shape[dim])
        # Every program that needs a sum computes it anew, which must not be most of the work.
        is_repeated = math.prod(self.shape) > operation.output.numel
        is_costly = is_repeated and (Axis.LANE in axes or size > 8 * self._width)
        if Axis.REDUCED in axes or is_costly or padded > MAX_TILE:
            raise Unfusable
        if Axis.LANE in axes:
            self._tall = max(self._tall, padded)
        self._wide = max(self._wide, padded)
        self._has_reduction = True

        places = self._emit(f"tl.arange(0, {padded})" + "[:, None]" * (Axis.LANE in axes))
        in_range = self._emit(f"{places} < {size}")
        own = Index.of(Variable(places, size, Axis.REDUCED, (in_range,)))
        value = self._read(
            source, (*coordinates[:dim], own, *coordinates[dim + named["keepdim"] :])
        )
        total = self._emit(f"tl.sum(tl.where({in_range}, {value}, 0.0), 0)")
        return (
            self._emit(f"{total} * {1 / size!r}") if operation.function is aten.mean.dim else total
        )
