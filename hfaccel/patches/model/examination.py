"""Looks at a text model as it is now: at the start of a call, and after each change during it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.guards import Guard
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on, read_outer_call
from hfaccel.patches.compat.stock_code import check_forward_code
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.model.path_to_model import finds_other_modules
from hfaccel.patches.model.state import PatchState


class Examined(NamedTuple):
    executor: Executor
    outer: OuterCall
    guards: tuple[Guard, ...]  # Besides the executor's.


def examine(
    state: PatchState,
    model: Any,
    ranks: Ranks,
    dense_cache: Any,
    check_call: Callable[[Examined], Any],
    inputs: Callable[[], Any] = tuple,
    is_beneath_wrappers: bool = False,
) -> Examined:
    """Make an executor, or raise Unsupported. Every rank comes to the same end.

    `check_call` may raise too. What it returns, and the `inputs`, have to be equal on all ranks.
    """

    def on_this_rank() -> tuple[Examined, Any]:
        check_resident(model)
        outer = OuterCall(skipped=False) if is_beneath_wrappers else read_outer_call(model)
        guard = check_forward_code(model, dense_cache)
        autocast: torch.dtype | None = outer.autocast or autocast_on(device_of(model))
        executor = state.new_executor(model, ranks, autocast, with_head=outer.skipped)
        layers = executor.spec.modules.layers
        if not executor.tokens_are_independent and finds_other_modules(layers, model):
            raise Unsupported("a module of yours refers to others, which it may change in a pass")
        examined = Examined(executor, outer, (guard,))
        # What decides which collectives a rank will run.
        plan = (
            outer,
            executor.can_skip_work,
            executor.embedding_is_observed,
            state.prefix_tree is not None and executor.supports_prefix_caching,
            0 if ranks.pipeline else executor.spec.num_opaque_modules,
            check_call(examined),
        )
        return examined, plan

    return ranks.agree(on_this_rank, inputs)
