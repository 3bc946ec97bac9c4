"""A forward pass that comes through a call of the model, or of its base model.

An embedding that the user can observe is called first, by itself. Whatever its hooks change then
holds for the layers of that same pass, as on stock.
"""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeModelOutputWithPast

from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.module_copies import call_after_embedding


def run_pass(forward: PaddedForward, module: Any, kwargs: dict[str, Any]) -> Any:
    """Stand in for `module(**kwargs)`, which `forward` has accepted."""
    executor = forward.engine.executor
    if not executor.embedding_is_observed or kwargs.get("inputs_embeds") is not None:
        return _run_layers(forward, module, kwargs)
    embeds = executor.embed(kwargs["input_ids"].to(executor.device))
    return finish_pass(forward, module, embeds, **kwargs)


def finish_pass(forward: PaddedForward, module: Any, embeds: Tensor, /, **kwargs: Any) -> Any:
    """Go on with `module(**kwargs)` from its embedding's output, on the model as it is now."""
    executor = forward.engine.executor
    is_base = module is not forward.model
    autocast = forward.outer.autocast
    inputs = kwargs | {"input_ids": None, "inputs_embeds": embeds}
    if forward.accepts((), inputs, is_base) and (is_base or forward.outer.skipped):
        return _run_layers(forward, module, inputs)
    if kwargs[CACHE_KEYWORD].batch is None:  # In the prompt, there may have been none as yet.
        forward.batch = PaddedBatch(executor.cache_groups, executor.state_groups, len(embeds))
    with torch.autocast(executor.device.type, autocast) if autocast else nullcontext():
        return call_after_embedding(module, embeds, kwargs)


def _run_layers(forward: PaddedForward, module: Any, kwargs: dict[str, Any]) -> Any:
    inputs = dict(kwargs)
    cache = inputs.pop(CACHE_KEYWORD)
    if module is forward.model:
        return CausalLMOutputWithPast(logits=forward(cache, **inputs), **{CACHE_KEYWORD: cache})
    inputs["logits_to_keep"] = sys.maxsize
    # It has every field that any family's outer forward reads.
    return MoeModelOutputWithPast(
        last_hidden_state=forward(cache, **inputs), **{CACHE_KEYWORD: cache}
    )
