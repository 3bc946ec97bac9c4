"""The arguments of one plain call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from hfaccel.patches.compat.versions import CACHE_KEYWORD


class ForwardCall(NamedTuple):
    model: Any  # The patched one.
    module: Any  # That, or its base model.
    stock_call: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run_as_stock(self) -> Any:
        return self.stock_call(*self.args, **self.kwargs)

    def named(self) -> dict[str, Any]:
        """Return the arguments that were given, by name. One that came twice gets a star."""
        given = dict(zip(_parameters(type(self.module).forward), self.args, strict=False))
        for name, value in self.kwargs.items():
            own = CACHE_KEYWORD if name == "past_key_values" else name
            given[f"*{own}" if own in given else own] = value
        return {name: value for name, value in given.items() if value is not None}


@functools.lru_cache(maxsize=256)
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]
