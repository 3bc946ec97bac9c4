"""Index arithmetic for generated kernels: which element of a view is which of its buffer's."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from hfaccel.executors.generic.operations import View


class Unfusable(Exception):
    """A value has to be stored before this operation can read it."""


class Axis(enum.Enum):
    PROGRAM = enum.auto()  # One value in each program.
    LANE = enum.auto()  # Along the program's block of results.
    REDUCED = enum.auto()


class Variable(NamedTuple):
    """An integer of the kernel, which lies in range(extent) wherever its masks hold."""

    text: str
    extent: int
    axis: Axis
    masks: tuple[str, ...] = ()


class Index(NamedTuple):
    """A constant plus variables, each times a positive coefficient."""

    constant: int = 0
    terms: tuple[tuple[Variable, int], ...] = ()

    @staticmethod
    def of(variable: Variable) -> "Index":
        return Index(0, ((variable, 1),)) if variable.extent > 1 else Index()

    @property
    def maximum(self) -> int:
        return self.constant + sum((x.extent - 1) * coefficient for x, coefficient in self.terms)

    @property
    def text(self) -> str:
        terms = [x.text if factor == 1 else f"{x.text} * {factor}" for x, factor in self.terms]
        return " + ".join([*terms, str(self.constant)])

    @property
    def mask(self) -> str:
        return " & ".join(sorted({mask for variable, _ in self.terms for mask in variable.masks}))


Coordinates = tuple[Index, ...]


def axes_of(coordinates: Coordinates) -> set[Axis]:
    return {variable.axis for index in coordinates for variable, _ in index.terms}


def address(view: View, coordinates: Sequence[Index]) -> Index:
    """Return an element's place in the buffer. The view is broadcast to the coordinates."""
    constant = view.offset
    terms = []
    for size, stride, index in zip(
        view.shape[::-1], view.stride[::-1], coordinates[::-1], strict=False
    ):
        if size > 1 and stride:
            constant += index.constant * stride
            terms += [(variable, coefficient * stride) for variable, coefficient in index.terms]
    return Index(constant, tuple(terms))


def coordinates_in(dense: View, place: Index) -> Coordinates:
    """Invert `address`, for a view that covers its whole buffer."""
    dims = [dim for dim, size in enumerate(dense.shape) if size > 1]
    dims.sort(key=lambda dim: -dense.stride[dim])
    constants = [0] * len(dense.shape)
    rest = place.constant - dense.offset
    for dim in dims:
        constants[dim], rest = divmod(rest, dense.stride[dim])
    terms: list[list[tuple[Variable, int]]] = [[] for _ in dense.shape]
    waiting = list(place.terms)
    while waiting:
        variable, coefficient = waiting.pop()
        dim = next((dim for dim in dims if dense.stride[dim] <= coefficient), -1)
        if dim < 0 or coefficient % dense.stride[dim]:
            raise Unfusable
        step = coefficient // dense.stride[dim]
        size = dense.shape[dim]
        if step * variable.extent > size > step and size % step == 0:  # It spans two dimensions.
            variable, high = _split(variable, size // step)
            waiting.append((high, coefficient * variable.extent))
        terms[dim].append((variable, step))
    found = tuple(Index(x, tuple(y)) for x, y in zip(constants, terms, strict=True))
    if rest or any(index.maximum >= size for index, size in zip(found, dense.shape, strict=True)):
        raise Unfusable
    return found


def _split(variable: Variable, size: int) -> tuple[Variable, Variable]:
    low = variable._replace(text=f"({variable.text} % {size})", extent=size)
    return low, variable._replace(
        text=f"({variable.text} // {size})", extent=-(-variable.extent // size)
    )
