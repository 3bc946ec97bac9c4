"""LlamaGen on the text models' decoder, cache, sampler and graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.engine.decode_loop import LiveRows
from hfaccel.engine.model_runner import ModelRunner
from hfaccel.engine.sampler import Sampler
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.llamagen import LlamaGenExtractor
from hfaccel.executors.fused.families import family_of
from hfaccel.models.llamagen.modeling import Sampling
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on, check_global_hooks
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.eligibility import ends_in_tokens
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.state import PatchState


def sample_codes(
    state: PatchState,
    stock_method: Callable[..., Tensor],
    model: Any,
    condition: Tensor,
    mask: Tensor,
    sampling: Sampling,
) -> Tensor:
    """Stand in for `_sample_codes`. Every image has as many codes, so nothing stops early."""

    def qualify() -> ModelRunner:
        check_global_hooks()
        check_resident(model)
        if not ends_in_tokens(mask):
            raise Unsupported("a caption has no tokens")
        reader = LlamaGenExtractor(
            model, family_of(model)[0], Ranks(), autocast_on(device_of(model))
        )
        weights = state.with_kv_format(reader.weights(with_head=True))
        return ModelRunner(model, weights, state, mask.shape[1], OuterCall(skipped=True))

    if (runner := state.attempt(qualify)) is None:
        return stock_method(model, condition, mask, sampling)

    cache, count = PagedCache(DynamicCache()), model.config.block_size
    cache.runner = runner
    every_row = torch.arange(len(mask), device=mask.device)
    no_ids = every_row.new_empty(len(mask) // (2 if sampling.guided_codes else 1), 0)
    config = GenerationConfig(do_sample=sampling.do_sample)
    sampler = Sampler(sampling.processors, config, no_ids, None, None)
    unfinished, statuses = torch.ones_like(sampler.every_row), []
    try:
        embeds = condition.to(runner.weights.dtype)
        logits = runner.forward(cache, inputs_embeds=embeds, attention_mask=mask)[:, -1]
        live = LiveRows(cache, every_row)
        for index in range(count):
            scores = sampling.mix(logits, index)
            statuses.append(sampler(no_ids, scores, sampler.every_row, unfinished))
            if sampling.on_code:
                sampling.on_code()
            if left := count - 1 - index:
                logits, _ = live.step(sampling.for_both_branches(statuses[-1][0]), left)
    finally:
        state.latest.report = runner.report()
        cache.drop_pages()
    codes, _, broken = torch.stack(statuses, -1)
    sampler.check(broken)
    return codes
