"""Gives the unconditional pass of `guidance_scale` a paged cache and a runner of its own."""

import functools
from contextlib import ExitStack
from typing import Any

from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported
from hfaccel.patches.cache.eligibility import check_cache
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.eligibility import check_mask
from hfaccel.patches.call.fused.multimodal import takes_three_positions
from hfaccel.patches.call.fused.passes import Passes
from hfaccel.patches.call.serving import serving
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.state import Options, PatchState


def page_guidance(
    processors: list[Any], main: Passes, state: PatchState, options: Options, borrowed: ExitStack
) -> None:
    model = main.model
    for processor in processors:
        if type(processor) is not UnbatchedClassifierFreeGuidanceLogitsProcessor:
            continue
        context = processor.unconditional_context
        is_fresh = processor.model is model and context["first_pass"] and context["use_cache"]
        # accelerate's wrapper also upcasts the logits, which this processor would notice.
        # Without positions, multimodal RoPE would use those that the model kept from the prompt.
        if not is_fresh or main.examined.outer.autocast or takes_three_positions(model):
            continue
        cache = PagedCache(DynamicCache(config=model.config))
        columns = 1 if context["input_ids"] is None else context["input_ids"].shape[-1]
        max_columns = columns + main.max_columns - main.forward.prompt_columns
        try:
            check_mask(context["attention_mask"], main.executor, model.config.get_text_config())
            check_cache(cache, main.executor, None, max_columns)
        except Unsupported:
            continue
        examined = main.examined._replace(executor=main.examined.executor.clone())
        passes = Passes(state, options, examined, cache, (columns, max_columns), Usage())
        passes.watch = main.watch
        context[CACHE_KEYWORD] = cache
        borrowed.push(functools.partial(_close, passes))
        borrowed.enter_context(serving(cache, passes))


def _close(passes: Passes, kind: Any, error: BaseException | None, traceback: Any) -> None:
    passes.close_prefix_cache()
    if error is not None:
        passes.cache.drop_blocks()
