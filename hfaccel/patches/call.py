"""One generate() call, from the choice of a path to the cache that it leaves behind."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import ranks_of
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.families import family_of
from hfaccel.patches.compat.outer_call import autocast_on, read_outer_call
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.eligibility import check_call, check_forward, ends_in_tokens
from hfaccel.patches.loops import run_loop
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.state import PatchState


def run_decoding(
    state: PatchState,
    stock_method: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    **kwargs: Any,
) -> Any:
    """Stand in for `_sample`, `_beam_search` or `_assisted_decoding`."""
    processors, criteria, config = logits_processor, stopping_criteria, generation_config
    arguments, mode = (model, input_ids, processors, criteria, config), stock_method.__name__
    forward = state.attempt(lambda: _forward_for(state, model, input_ids, config, kwargs, mode))
    if forward is None:
        report = state.latest.report
        try:
            return stock_method(*arguments, **kwargs)
        finally:
            state.latest.report = report  # The model may have been its own assistant.

    given: Any = kwargs.get(CACHE_KEYWORD)
    supplied = getattr(given, "_is_user_defined", False)
    kept = given is not None and (supplied or bool(config.return_dict_in_generate))
    # The caller's own object, or a static cache, has to be filled when the call ends.
    filled = kept and type(given) is not PagedCache and (supplied or given.is_compileable)
    cache = _paged_cache_for(given, kept, forward)
    cache.forward, guidance, failed = forward, _page_guidance(processors, forward), True
    try:
        output = run_loop(stock_method, forward, arguments, kwargs | {CACHE_KEYWORD: cache}, kept)
        if forward.engine.prefix_cache and cache.batch is not None:
            forward.engine.prefix_cache.finish(cache.batch.sequences)
        failed = False
    finally:
        state.latest.report = forward.report()
        for used in (cache, *guidance):
            if used.forward is not None:
                used.forward.engine.close()
            used.forward = None
        for unconditional in guidance if failed else ():
            unconditional.drop_blocks()
        _leave(cache, is_wanted=kept and (supplied or not failed), filled=filled, failed=failed)
    if forward.fallback_reason:
        state.decline(forward.fallback_reason)
    if isinstance(output, Tensor):
        return output
    returned = given if filled else cache if kept else None
    return type(output)(**{**output, CACHE_KEYWORD: returned})


def forward_beneath_wrappers(
    forward: PaddedForward, args: tuple, kwargs: dict[str, Any]
) -> Tensor | None:
    """Return the base model's hidden states, or None if stock has to take the cache over."""
    cache, model, executor = kwargs[CACHE_KEYWORD], forward.model, forward.engine.executor
    try:
        if (autocast := autocast_on(executor.device) or executor.dtype) != executor.compute_dtype:
            executor = forward.state.new_executor(model, executor.ranks, autocast, with_head=False)
            forward.use(executor)
        check_forward(model, executor, args, kwargs)
    except Unsupported as unsupported:
        forward.engine.close()
        forward.fallback_reason, cache.forward = str(unsupported), None
        return None
    inputs: dict[str, Any] = kwargs | {"logits_to_keep": sys.maxsize}
    return forward(inputs.pop(CACHE_KEYWORD), **inputs)


def _forward_for(
    state: PatchState, model: Any, input_ids: Tensor, config: Any, kwargs: dict, mode: str
) -> PaddedForward:
    """Look at the model as it is now, and at the call. Every rank comes to the same end."""
    (_, stock_class), ranks = family_of(model), ranks_of(model)

    def examine() -> tuple[PaddedForward, Any]:
        check_resident(model)
        outer = read_outer_call(model, stock_class, state.user_class)
        autocast = outer.autocast or autocast_on(device_of(model))
        executor = state.new_executor(model, ranks, autocast, with_head=outer.skipped)
        assisted, cache = mode == "_assisted_decoding", kwargs.get(CACHE_KEYWORD)
        columns = check_call(model, executor, input_ids, config, kwargs, assisted)
        # What decides which collectives a rank will run.
        plan = (
            outer,
            executor.can_skip_work,
            0 if cache is None else int(cache.get_seq_length()),
            state.prefix_tree is not None and executor.supports_prefix_caching,
            0 if ranks.pipeline else executor.spec.num_opaque_modules,
        )
        return PaddedForward(model, state, executor, columns, outer), plan

    def inputs() -> tuple[Any, ...]:
        mask = kwargs.get("attention_mask")
        tokens = [x.tolist() for x in (input_ids, mask) if x is not None]
        return mode, hashlib.sha256(repr(tokens).encode()).digest(), config.max_length

    return ranks.agree(examine, inputs)


def _paged_cache_for(given: Any, kept: bool, forward: PaddedForward) -> PagedCache:
    """Wrap the cache that generate() prepared. If `kept`, it outlives the call."""
    if type(given) is PagedCache:
        return given
    if kept or type(given) is DynamicCache:
        return PagedCache(given)
    # A config may name a window that the model ignores, and its cache would slide.
    slides = forward.engine.executor.has_sliding_window
    return PagedCache(DynamicCache(config=forward.model.config if slides else None))


def _leave(cache: PagedCache, is_wanted: bool, filled: bool, failed: bool) -> None:
    """Give back what the caller cannot use, now: a traceback would keep it all alive."""
    if is_wanted and not filled:
        if cache.batch is not None:
            cache.batch.roll_back()
            if failed:
                cache.batch.kv_cache.shrink()
        return
    try:
        if is_wanted:
            cache.unpage()
    finally:
        cache.drop_blocks()


def _page_guidance(processors: list[Any], forward: PaddedForward) -> list[PagedCache]:
    """Give `guidance_scale`'s unconditional pass a paged cache and an engine of its own."""
    caches, model, outer = [], forward.model, forward.outer
    for processor in processors:
        if type(processor) is not UnbatchedClassifierFreeGuidanceLogitsProcessor:
            continue
        context = processor.unconditional_context
        ids, mask = context["input_ids"], context["attention_mask"]
        fresh = processor.model is model and context["first_pass"] and context["use_cache"]
        # accelerate's wrapper also upcasts the logits, which this processor would notice.
        if fresh and ends_in_tokens(mask) and not outer.autocast:
            cache = context[CACHE_KEYWORD] = PagedCache(DynamicCache(config=model.config))
            executor, columns = forward.engine.executor.clone(), 1 if ids is None else ids.shape[-1]
            cache.forward = PaddedForward(model, forward.state, executor, columns, outer)
            caches.append(cache)
    return caches
