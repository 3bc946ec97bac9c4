"""One generate() call, from the choice of a path to the cache that it leaves behind."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from hfaccel.distributed.ranks import ranks_of
from hfaccel.errors import Unsupported, explain_memory
from hfaccel.executors.fused.families import has_family
from hfaccel.inspection import has_hooks
from hfaccel.patches.cache.eligibility import check_cache
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.cache.supplied_cache import filled_on_demand
from hfaccel.patches.call.arguments import Call, Loop, choose_loop, run_loop, why_stocks_loop
from hfaccel.patches.call.fused.eligibility import check_call, check_mask, check_without_cache
from hfaccel.patches.call.fused.multimodal import needs_own_prefill, takes_three_positions
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.call.fused.restart import may_restart
from hfaccel.patches.call.generic.call import GenericCall, prepare_generic, run_generic
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.examination import Examined, examine
from hfaccel.patches.model.path_to_model import path_to_model
from hfaccel.patches.model.state import PatchState


def run_decoding(
    state: PatchState,
    stock_method: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **kwargs: Any,
) -> Any:
    """Stand in for `_sample`, `_beam_search` or `_assisted_decoding`."""
    call = Call(model, input_ids, logits_processor, stopping_criteria, generation_config)
    prepared = state.attempt(lambda: _choose_executor(state, stock_method, call, kwargs))
    if isinstance(prepared, GenericCall):
        return run_generic(prepared, stock_method, call, kwargs)
    if prepared is None:
        report = state.latest.report
        try:
            return stock_method(*call, **kwargs)
        finally:
            state.latest.report = report  # The model may have been its own assistant.

    forward, loop = prepared
    state.latest.report = forward.report()
    given: Any = kwargs.get(CACHE_KEYWORD)
    supplied = getattr(given, "_is_user_defined", False)
    kept = given is not None and (supplied or bool(call.config.return_dict_in_generate))
    # The caller's own object, or a static cache, has to be filled when the call ends.
    filled = kept and type(given) is not PagedCache and (supplied or given.is_compileable)
    cache = _paged_cache_for(given, kept, forward)
    cache.forward, guidance, failed = forward, _page_guidance(call.processors, forward), True
    try:
        with filled_on_demand(cache) if filled and supplied and forward.watch else nullcontext():
            output = run_loop(loop, stock_method, call, kwargs | {CACHE_KEYWORD: cache}, kept)
        if forward.engine.prefix_cache and cache.batch is forward.batch:
            forward.engine.prefix_cache.finish(forward.batch.sequences)
        failed = False
    except torch.OutOfMemoryError as error:
        explain_memory(error, len(input_ids), forward.why_whole_batch)
        raise
    finally:
        state.latest.report = forward.report()
        forward.engine.close()
        for used in (cache, *guidance):
            if used.forward is not None:
                used.forward.engine.close()
            used.forward = None
        for unconditional in guidance if failed else ():
            unconditional.drop_blocks()
        _leave(cache, is_wanted=kept and (supplied or not failed), filled=filled, failed=failed)
    if isinstance(output, Tensor):
        return output
    returned = given if filled else cache if kept else None
    return type(output)(**{**output, CACHE_KEYWORD: returned})


def _choose_executor(
    state: PatchState, stock_method: Callable[..., Any], call: Call, kwargs: dict[str, Any]
) -> tuple[PaddedForward, Loop] | GenericCall:
    """Prepare the call for the fastest executor that is exact, or raise Unsupported."""
    if state.executor == "generic":
        return prepare_generic(state, stock_method, call, kwargs)
    if has_family(call.model):
        try:
            return _prepare_fused(state, stock_method.__name__, call, kwargs)
        except Unsupported as unsupported:
            if state.executor == "fused":
                raise
            not_fused = str(unsupported)
        try:
            generic = prepare_generic(state, stock_method, call, kwargs)
        except Unsupported:
            raise Unsupported(not_fused) from None
    else:
        not_fused = f"there is no fused decoder for {type(call.model).__name__}"
        generic = prepare_generic(state, stock_method, call, kwargs)
    generic.forward.notes.insert(0, f"not fused: {not_fused}")
    return generic


def _prepare_fused(
    state: PatchState, mode: str, call: Call, kwargs: dict[str, Any]
) -> tuple[PaddedForward, Loop]:
    """Look at the model as it is now, and at the call. Raises Unsupported on every rank or none."""
    model, config, ranks = call.model, call.config, ranks_of(call.model)
    cache, mask = kwargs.get(CACHE_KEYWORD), kwargs.get("attention_mask")
    callbacks = call.user_callbacks(kwargs.get("streamer"))
    has_callbacks = bool(callbacks)
    max_length = call.max_length
    columns, loop, loop_guard, has_media = (0, 0), Loop.STOCK, None, False

    def check(examined: Examined) -> tuple[Any, ...]:
        nonlocal columns, loop, loop_guard, has_media
        executor, assisted = examined.executor, mode == "_assisted_decoding"
        columns = check_call(model, executor, call.input_ids, config, kwargs, assisted, max_length)
        loop, loop_guard = choose_loop(mode, call, kwargs, examined.outer)
        if may_restart(model, columns[0], columns[1]):  # In a step that only stock's loop makes.
            loop = Loop.STOCK
        has_media = needs_own_prefill(model, call.input_ids, kwargs, executor.vocab_size)
        if has_media and not config.use_cache:
            raise Unsupported("use_cache=False reads the images anew; set use_cache=True")
        if not config.use_cache:
            unwatched = loop is not Loop.DECODE and (has_callbacks or loop_guard is None)
            check_without_cache(executor, has_unwatched_code=unwatched)
        return loop, 0 if cache is None else int(cache.get_seq_length())

    def inputs() -> tuple[Any, ...]:
        tokens = [x.tolist() for x in (call.input_ids, mask) if x is not None]
        return mode, hashlib.sha256(repr(tokens).encode()).digest(), max_length

    dense = cache.dense if type(cache) is PagedCache else cache
    examined = examine(state, model, ranks, dense, check, inputs)
    forward = PaddedForward(model, state, examined, *columns)
    forward.uses_own_prefill = has_media
    if loop is Loop.DECODE:
        forward.path_to_model = path_to_model(callbacks, examined.executor.tensors)
        if forward.path_to_model and not config.use_cache:
            forward.checksum = examined.executor.kv_checksum()
    elif loop is Loop.STOCK and mode == "_sample":
        cause = why_stocks_loop(call, kwargs, examined.outer, loop_guard)
        forward.why_whole_batch = cause or "the model may drop its cache and begin again"
    runs_user_code = has_callbacks or loop_guard is None or examined.executor.runs_user_code
    # With images, the model's own forward calls modules that the executor knows nothing of.
    runs_user_code |= has_media and any(map(has_hooks, model.modules()))
    if any(ranks.gather(runs_user_code)):
        forward.start_watching(loop_guard)
    return forward, loop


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
        if cache.batch is not None and not cache.complete:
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
    caches, model, executor = [], forward.model, forward.engine.executor
    for processor in processors:
        if type(processor) is not UnbatchedClassifierFreeGuidanceLogitsProcessor:
            continue
        context = processor.unconditional_context
        ids, mask = context["input_ids"], context["attention_mask"]
        fresh = processor.model is model and context["first_pass"] and context["use_cache"]
        # accelerate's wrapper also upcasts the logits, which this processor would notice.
        # Without positions, multimodal RoPE would use those that the model kept from the prompt.
        if not fresh or forward.outer.autocast or takes_three_positions(model):
            continue
        cache = PagedCache(DynamicCache(config=model.config))
        columns = 1 if ids is None else ids.shape[-1]
        max_columns = columns + forward.max_columns - forward.prompt_columns
        try:
            check_mask(mask, executor, model.config.get_text_config())
            check_cache(cache, executor, None, max_columns)
        except Unsupported:
            continue
        context[CACHE_KEYWORD], cache.forward = (
            cache,
            forward.for_another_batch(columns, max_columns),
        )
        caches.append(cache)
    return caches
