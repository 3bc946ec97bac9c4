"""Tells a patched model's `__call__` who stands in for it, by the cache that it is given."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.compat.versions import CACHE_KEYWORD


class Server(Protocol):
    def forward_pass(
        self, module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """Stand in for a call of the model or of its base model, or pass it on to `stock_call`."""


class _Served(threading.local):
    def __init__(self) -> None:
        self.caches: list[tuple[Any, Server]] = []  # The innermost last.


_SERVED = _Served()


@contextmanager
def serving(cache: Any, server: Server) -> Iterator[None]:
    """Send this thread's passes on `cache` to `server`."""
    earlier = _SERVED.caches
    try:
        _SERVED.caches = [*earlier, (cache, server)]
        yield
    finally:
        _SERVED.caches = earlier


def is_serving() -> bool:
    """Whether this thread is making a pass of hfaccel's own."""
    return bool(_SERVED.caches)


def server_of(kwargs: dict[str, Any]) -> Server | None:
    # A plain forward that is being compiled must not depend on what threads are doing.
    if torch.compiler.is_compiling() and not isinstance(kwargs.get(CACHE_KEYWORD), PagedCache):
        return None
    for cache, server in reversed(_SERVED.caches):
        if any(value is cache for value in kwargs.values()):
            return server
    return None
