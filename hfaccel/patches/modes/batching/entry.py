"""Stands in for `init_continuous_batching`, through which `generate_batch()` goes too."""

from collections.abc import Callable
from typing import Any

import transformers

from hfaccel.patches.model.state import PatchState
from hfaccel.patches.modes.batching.manager import BatchingManager
from hfaccel.patches.modes.batching.settings import ManagerArguments


def drop_idle_manager(model: Any) -> None:
    """Forget hfaccel's persistent manager, unless it runs. It holds the weights that it saw."""
    manager = getattr(model, "_cached_continuous_batching_manager", None)
    if isinstance(manager, BatchingManager) and not manager.is_running():
        del model._cached_continuous_batching_manager


def init_manager(
    state: PatchState,
    stock_method: Callable[..., Any],
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    """Return hfaccel's manager, or else stock's, with a warning."""
    arguments = (model, generation_config, continuous_batching_config, workload_hints)
    manager = getattr(model, "_cached_continuous_batching_manager", None)
    if manager is not None and not isinstance(manager, BatchingManager):
        state.decline(
            "a stock manager is cached; call model.destroy_cached_continuous_batching_manager()"
        )
        return stock_method(*arguments)
    if manager is not None:
        manager.look_at_model()
        return manager
    config = model.generation_config if generation_config is None else generation_config
    batching = continuous_batching_config or getattr(config, "continuous_batching_config", None)
    if not isinstance(batching, transformers.ContinuousBatchingConfig):
        batching = transformers.ContinuousBatchingConfig()
    if config.eos_token_id is None:
        config.eos_token_id = -1  # These two are stock's side effects.
    model.eval()
    given = ManagerArguments(model, config, batching, workload_hints)
    manager = state.attempt(lambda: BatchingManager(state, given))
    return manager or stock_method(*arguments)
