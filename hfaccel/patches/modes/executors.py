"""Offers some work to the fused executor, and then to the generic one."""

from collections.abc import Callable
from typing import Any, TypeVar

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.families import has_family
from hfaccel.patches.model.state import Options

Fused = TypeVar("Fused")
Generic = TypeVar("Generic")


def on_fastest_executor(
    model: Any, options: Options, fused: Callable[[], Fused], generic: Callable[[], Generic]
) -> tuple[Fused | Generic, str | None]:
    """Return the result of the first that does not raise Unsupported, with any note on that."""
    if options.executor == "generic":
        return generic(), None
    if not has_family(model):
        return generic(), f"not fused: there is no fused decoder for {type(model).__name__}"
    try:
        return fused(), None
    except Unsupported as unsupported:
        if options.executor == "fused":
            raise
        cause = str(unsupported)
    try:
        return generic(), f"not fused: {cause}"
    except Unsupported:
        raise Unsupported(cause) from None
