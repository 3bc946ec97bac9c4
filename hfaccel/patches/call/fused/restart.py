"""Phi-3 drops its cache on passing its original context length, and computes every token again."""

import inspect
from collections.abc import Callable
from typing import Any

from hfaccel.executors.fused.families import family_of_class
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.serving import server_of
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.overrides import overridden, overrides


def may_restart(model: Any, num_cached: int, max_columns: int) -> bool:
    """Whether a call that begins with so many cached columns may drop its cache."""
    family = family_of_class(type(model))
    column = family.restart_column(model.config) if family and family.restart_column else None
    return column is not None and num_cached <= column < max_columns - 1


def restarts_whole(model: Any) -> bool:
    """Whether it then reads every token. Older releases go on from the last token alone."""
    prepare = inspect.unwrap(type(model).prepare_inputs_for_generation)
    return "next_sequence_length" in prepare.__code__.co_consts


def restart_members(user_class: Any) -> dict[str, Callable[..., Any]]:
    """Make such a class empty a paged cache, in place of leaving it for a new one of stock's."""
    family = family_of_class(user_class)
    if family is None or family.restart_column is None:
        return {}

    @overrides(user_class)
    def prepare_inputs_for_generation(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = overridden(user_class, "prepare_inputs_for_generation", self)(*args, **kwargs)
        cache = kwargs.get(CACHE_KEYWORD)
        if (
            isinstance(cache, PagedCache)
            and server_of(kwargs)
            and inputs.get(CACHE_KEYWORD) is None
        ):
            cache.drop_blocks()
            cache.empty_dense(self.config)
            inputs[CACHE_KEYWORD] = cache
        return inputs

    return {"prepare_inputs_for_generation": prepare_inputs_for_generation}
