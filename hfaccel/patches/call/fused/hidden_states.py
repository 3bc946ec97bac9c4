"""The layers' hidden states, and Gemma 4's shared KV, as stock's forward returns them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.executor import FusedExecutor
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.compat.versions import SELECTS_HIDDEN_STATES

LAYER_ARGUMENTS = ("output_hidden_states", "tie_last_hidden_states", "return_shared_kv_states")


@dataclass
class OutputWithSharedKV(CausalLMOutputWithPast):
    shared_kv_states: dict[str, tuple[Tensor, Tensor]] | None = None


def is_asked(setting: Any) -> bool:
    """Read `output_hidden_states`. Raises Unsupported for a selection that it cannot make."""
    if not (SELECTS_HIDDEN_STATES or isinstance(setting, bool | None)):
        raise Unsupported("`output_hidden_states` selects layers")
    return bool(setting)


def wants_layers(call: Call) -> bool:
    """Whether the caller, or a drafter of stock's, asks each pass for its hidden states."""
    config = call.config
    assistant = type(call.kwargs.get("assistant_model")).__name__
    selects = getattr(config, "use_mtp", None) or getattr(config, "speculation_type", None)
    settings: tuple[Any, ...] = (
        config.output_hidden_states,
        call.kwargs.get("output_hidden_states"),
        [-1] if selects else None,
        assistant.startswith("Gemma4") and "Assistant" in assistant,
    )
    return any([*map(is_asked, settings)])


def split_outputs(
    outputs: Tensor, executor: FusedExecutor, config: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, tuple[Tensor | None, ...] | None]:
    """Return the final hidden states, and those that the arguments ask for."""
    if not executor.shows_layers:
        return outputs, None
    *states, final = outputs.split(executor.hidden_size, -1)
    final = final.contiguous()
    asked = kwargs.get("output_hidden_states", config.output_hidden_states)
    if not is_asked(asked):
        return final, None
    ties = (kwargs.get("tie_last_hidden_states"), getattr(config, "tie_last_hidden_states", None))
    if next((x for x in ties if x is not None), True):
        states[-1] = final
    count = len(states)
    chosen = range(count) if asked is True else [asked] if isinstance(asked, int) else asked
    indices = {x % count for x in chosen if -count <= x < count}
    return final, tuple(x.contiguous() if i in indices else None for i, x in enumerate(states))


def shared_kv(batch: PaddedBatch, num_new: int, config: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Read what the last layer of each type has just attended to. The batch has no padding."""
    end = batch.num_columns
    found = {}
    for group, pool in enumerate(batch.kv_cache.pools):
        window = batch.kv_cache.eviction_windows.get(group)  # Not every cache slides.
        tokens = np.arange(max(end - num_new + 1 - window, 0) if window else 0, end)
        blocks = np.array([x.block_tables[group].blocks for x in batch.sequences])
        blocks = blocks[:, tokens // BLOCK_SIZE]
        slots = pool.locate(blocks, np.broadcast_to(tokens % BLOCK_SIZE, blocks.shape))
        keys, values = pool.read(len(pool.group.layers) - 1, slots).transpose(2, 3)
        found[config.layer_types[pool.group.layers[-1]]] = (keys, values)
    return found
