"""Keeps a cache that the user supplied truthful while a call works on its paged copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hfaccel.patches.cache.paged_cache import PagedCache


@contextmanager
def filled_on_demand(paged: PagedCache) -> Iterator[None]:
    """Make the user's cache, `paged.dense`, catch up whenever a callback uses it."""
    supplied = paged.dense
    cls = type(paged.dense)
    # A second view of the same attributes, through which hfaccel fills it.
    paged.dense = object.__new__(cls)
    paged.dense.__dict__ = vars(supplied)
    members: dict[str, Any] = {
        "__module__": cls.__module__,
        "__reduce_ex__": lambda _, protocol: paged.__reduce_ex__(protocol),
        "get_seq_length": lambda _, layer_idx=0: paged.get_seq_length(layer_idx),
        "layers": property(
            lambda _: paged.layers, lambda _, layers: setattr(paged, "layers", layers)
        ),
    }
    try:
        supplied.__class__ = type(cls.__name__, (cls,), members)
        yield
    finally:
        supplied.__class__ = cls
        paged.dense = supplied
