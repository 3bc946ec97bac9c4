"""Makes the runner for a model's continuous batching, if hfaccel can serve that."""

from typing import Any

import torch
from transformers import DynamicCache

from hfaccel.distributed.ranks import Ranks, ranks_of
from hfaccel.engine import memory
from hfaccel.engine.runner import Runner
from hfaccel.errors import Unsupported
from hfaccel.patches.call.fused import examination as fused
from hfaccel.patches.call.generic import examination as generic
from hfaccel.patches.call.generic.context import joinable_runner
from hfaccel.patches.call.plan import Arguments, Saving, plan_call
from hfaccel.patches.compat.stock_code import has_own_steps
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.in_flight import in_flight
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.model.traits import ModelTraits, fused_traits
from hfaccel.patches.modes.executors import on_fastest_executor


def batching_runner(state: PatchState, model: Any, batching: Any) -> Runner:
    """Examine the model as it is now, or raise Unsupported. `batching` is the manager's config."""
    if ranks_of(model).are_several:
        raise Unsupported("continuous batching is not served on a model that is split over ranks")
    options = state.options
    look = state.keeper.look_at(model)

    def on_fused() -> tuple[Runner, int]:
        examined, _ = fused.examine(look, options, Ranks(), None, lambda _: (None, None))
        executor = examined.executor
        _check(fused_traits(executor)._replace(is_wrapped=not examined.outer.skipped))
        runner = state.paged_runner(executor, options)
        runner.memory.share_out(options.kv_memory or memory.default_budget(executor), 1 << 30)
        token_bytes = sum(group.token_bytes for group in executor.cache_groups)
        state_bytes = sum(group.state_bytes for group in executor.state_groups)
        return runner, _block_size(batching) * token_bytes + 2 * state_bytes

    def on_generic() -> tuple[Runner, int]:
        facts = generic.examine(look, DynamicCache(config=model.config))
        traits = facts.traits._replace(has_own_steps=has_own_steps(model))
        _check(traits._replace(rows_can_join=traits.has_known_layers and _takes_a_cache(model)))
        probed = facts.probe(model, CACHE_KEYWORD)
        _check(facts.traits)
        runner = joinable_runner(state, options, model, facts, CACHE_KEYWORD)
        return runner, probed.row_bytes(_block_size(batching))

    # Autocast does not reach stock's thread.
    with in_flight(model), torch.autocast(model.device.type, enabled=False):
        (runner, block_bytes), not_fused = on_fastest_executor(model, options, on_fused, on_generic)
    runner.notes += filter(None, [not_fused])
    budget = runner.memory.budget
    if batching.num_blocks:
        budget.limit = min(budget.limit, batching.num_blocks * block_bytes)
    elif batching.max_memory_percent and not options.kv_memory:
        budget.limit = int(budget.limit * batching.max_memory_percent)
    return runner


def _check(traits: ModelTraits) -> None:
    """Requests share steps as threads' calls do."""
    if reason := plan_call(traits, Arguments()).reasons.get(Saving.SHARE):
        raise Unsupported(f"continuous batching cannot be served, since {reason}")


def _takes_a_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache() and not model.config.is_encoder_decoder


def _block_size(batching: Any) -> int:
    return max(getattr(batching, "page_size", None) or batching.block_size or 0, 64)
