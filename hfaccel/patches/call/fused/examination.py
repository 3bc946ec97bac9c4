"""Looks at a model for the fused executor: when a call starts, and after each change during it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.executor import FusedExecutor
from hfaccel.executors.fused.fp8_kv import with_fp8_kv
from hfaccel.guards import Guard
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on, read_outer_call
from hfaccel.patches.compat.stock_code import check_forward_code
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.model.kept import Look
from hfaccel.patches.model.path_to_model import finds_other_modules
from hfaccel.patches.model.snapshot import Snapshot
from hfaccel.patches.model.state import Options
from hfaccel.patches.model.watch import ModelWatch

Result = TypeVar("Result")


class Examined(NamedTuple):
    look: Look
    executor: FusedExecutor
    outer: OuterCall  # Unless it is skipped, it calls the head, and "logits" are hidden states.
    guards: tuple[Guard, ...]  # Besides the executor's.

    def watch(self, *guards: Guard) -> ModelWatch:
        executor = self.executor
        look = self.look
        if executor.stateful_modules:
            look = Look(look.model)
            look.snapshot = Snapshot(look.model, executor.stateful_modules)
        guards += (*self.guards, *executor.guards)
        return ModelWatch(look, guards, executor.device, executor.tensors, executor.read_ahead)


def new_executor(
    look: Look,
    options: Options,
    ranks: Ranks,
    autocast: torch.dtype | None,
    with_head: bool,
    shows_layers: bool = False,
) -> FusedExecutor:
    """Raises Unsupported."""
    spec = look.spec(ranks, autocast, with_head)
    if options.fp8_kv:
        spec = with_fp8_kv(spec, options.kv_scales)
    return FusedExecutor(spec, not with_head, shows_layers)


def examine(
    look: Look,
    options: Options,
    ranks: Ranks,
    dense_cache: Any,
    check_call: Callable[[Examined], tuple[Result, Hashable]],
    inputs: Callable[[], Any] = tuple,
    is_beneath_wrappers: bool = False,
    shows_layers: bool = False,
) -> tuple[Examined, Result]:
    """Make an executor, or raise Unsupported. Every rank comes to the same end.

    `check_call` may raise too. It returns a result, and what has to be equal on all ranks, as the
    `inputs` have to be.
    """
    model = look.model

    def on_this_rank() -> tuple[tuple[Examined, Result], Any]:
        check_resident(model)
        outer = OuterCall(skipped=False) if is_beneath_wrappers else read_outer_call(model)
        guard = check_forward_code(model, dense_cache)
        autocast = outer.autocast or autocast_on(device_of(model))
        executor = new_executor(look, options, ranks, autocast, outer.skipped, shows_layers)
        layers = executor.spec.modules.layers
        if not executor.tokens_are_independent and finds_other_modules(layers, model):
            raise Unsupported("a module of yours refers to others, which it may change in a pass")
        examined = Examined(look, executor, outer, (guard,))
        result, agreed = check_call(examined)
        # What decides which collectives a rank will run.
        collectives = (
            outer,
            executor.can_skip_work,
            executor.embedding_is_observed,
            options.prefix_tree is not None and executor.supports_prefix_caching,
            0 if ranks.pipeline else executor.spec.num_opaque_modules,
            agreed,
        )
        return (examined, result), collectives

    return ranks.agree(on_this_rank, inputs)
