"""Which loop drives an accelerated call: one of hfaccel's, or stock's on hfaccel's forward."""

import enum
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.guards import Guard
from hfaccel.inspection import package_of
from hfaccel.patches.call.stopping import UNREACHABLE_LENGTH, pads_finished_rows, whole_length
from hfaccel.patches.compat.outer_call import OuterCall
from hfaccel.patches.compat.stock_code import loop_guard, runs_user_code
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.modes.beam_search.loop import beam_loop
from hfaccel.patches.modes.text import generate_text


class Call(NamedTuple):
    """The positional arguments of stock's decoding methods."""

    model: Any
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any

    @property
    def max_length(self) -> int:
        limits = (self.config.max_length, self.criteria.max_length)
        return max(whole_length(limit) for limit in limits if limit is not None)

    @property
    def lacks_pad_token(self) -> bool:
        """Whether finished rows are to be padded, and there is not exactly one id to pad with."""
        pad = self.config._pad_token_tensor
        return pads_finished_rows(self.criteria) and (pad is None or pad.numel() != 1)

    def has_user_callbacks(self, streamer: Any) -> bool:
        return bool(self.user_callbacks(streamer))

    def user_callbacks(self, streamer: Any) -> list[Any]:
        callbacks = [*self.processors, *self.criteria, streamer]
        return [x for x in callbacks if x is not None and runs_user_code(x, self.model)]


class Loop(enum.Enum):
    DECODE = enum.auto()
    BEAM = enum.auto()
    STOCK = enum.auto()


def choose_loop(
    mode: str, call: Call, kwargs: dict[str, Any], outer: OuterCall
) -> tuple[Loop, Guard | None]:
    """Choose the loop. Also returns the guard of stock's, or None if its code has been replaced."""
    guard = loop_guard(call.model, mode == "_beam_search")
    if not why_stocks_loop(call, kwargs, outer, guard):
        if mode == "_sample":
            return Loop.DECODE, guard
        if mode == "_beam_search" and _is_plain_search(call):
            return Loop.BEAM, guard
    return Loop.STOCK, guard


def why_stocks_loop(
    call: Call, kwargs: dict[str, Any], outer: OuterCall, guard: Guard | None
) -> str | None:
    """Name what leaves a call of any mode to stock's loop, with its remedy."""
    if guard is None:
        return "transformers' sampling, stopping or beam code has been replaced"
    if not outer.skipped:
        return "a hook or a wrapper on the model is shown every row at every step; remove it"
    if kwargs.get("synced_gpus"):
        return "`synced_gpus` keeps the rows of every rank in step"
    return "`pad_token_id` is not one id; set it" if call.lacks_pad_token else None


def run_loop(
    loop: Loop, stock_method: Callable[..., Any], call: Call, kwargs: dict, kept: bool
) -> Any:
    kwargs["use_cache"] = True
    if loop is not Loop.STOCK:
        kwargs.pop("synced_gpus", None)
        if loop is Loop.DECODE:
            return generate_text(*call, cache_is_kept=kept, **kwargs)
        return beam_loop(*call, **kwargs)
    forward = kwargs[CACHE_KEYWORD].forward
    if stock_method.__name__ == "_beam_search" and forward.outer.skipped and not forward.watch:
        # Stock's loop extends these at every step, and only the host reads them.
        for name in ("attention_mask", "position_ids"):
            kwargs[name] = None if kwargs.get(name) is None else kwargs[name].cpu()
    return stock_method(*call, **kwargs)


def _is_plain_search(call: Call) -> bool:
    config = call.config
    # Stock's penalties have the default dtype.
    if config.low_memory or torch.get_default_dtype() != torch.float32:
        return False
    if hasattr(call.model, "_reorder_cache"):
        return False
    # Users' callbacks are handed stock's own buffers, and may write to them.
    if any(package_of(type(x)) != "transformers" for x in (*call.processors, *call.criteria)):
        return False
    # With other types, stock's buffers raise an error, or its arithmetic rounds differently.
    sizes = (config.max_length, config.num_beams, config.num_return_sequences)
    if not all(isinstance(size, Integral) for size in sizes):
        return False
    if not isinstance(config.length_penalty, int | float):
        return False
    limit = call.criteria.max_length  # Beyond the config's, stock overruns its buffers.
    return limit is not None and whole_length(limit) <= config.max_length < UNREACHABLE_LENGTH
