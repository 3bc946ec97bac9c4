"""One generate() call, from the choice of a path to the cache that it leaves behind."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import ranks_of
from hfaccel.engine.model_runner import ModelRunner
from hfaccel.engine.prefix_cache import tokens_decide_kv
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.model import ModelExtractor
from hfaccel.executors.fused.families import family_of
from hfaccel.patches.compat.outer_call import autocast_on, read_outer_call
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.eligibility import check_call, check_forward, ends_in_tokens
from hfaccel.patches.loops import run_loop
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
    runner = state.attempt(lambda: _runner_for(state, model, input_ids, config, kwargs, mode))
    if runner is None:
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
    cache = _pages_for(given, kept, runner)
    cache.runner, guidance, failed = runner, _page_guidance(processors, runner), True
    try:
        output = run_loop(stock_method, runner, arguments, kwargs | {CACHE_KEYWORD: cache}, kept)
        if runner.prefixes and cache.sequences is not None:
            runner.prefixes.finish(cache.sequences)
        failed = False
    finally:
        state.latest.report = runner.report()
        if runner.prefixes:
            runner.prefixes.close()
        for used in (cache, *guidance):
            used.runner = None
        for unconditional in guidance if failed else ():
            unconditional.drop_pages()
        _leave(cache, is_wanted=kept and (supplied or not failed), filled=filled, failed=failed)
    if runner.gave_way:
        state.decline(runner.gave_way)
    if isinstance(output, Tensor):
        return output
    returned = given if filled else cache if kept else None
    return type(output)(**{**output, CACHE_KEYWORD: returned})


def forward_beneath_wrappers(
    runner: ModelRunner, args: tuple, kwargs: dict[str, Any]
) -> Tensor | None:
    """The base model's hidden states, or None if stock has to take the cache over."""
    cache, model, weights = kwargs[CACHE_KEYWORD], runner.model, runner.weights
    try:
        if (autocast := autocast_on(runner.device) or weights.dtype) != weights.compute_dtype:
            reader = ModelExtractor(model, family_of(model)[0], weights.ranks, autocast)
            runner.use(runner.state.with_kv_format(reader.weights(with_head=False)))
        check_forward(model, runner.weights, args, kwargs)
    except Unsupported as unsupported:
        runner.gave_way, cache.runner, runner.prefixes = str(unsupported), None, None
        return None
    inputs: dict[str, Any] = kwargs | {"logits_to_keep": sys.maxsize}
    return runner.forward(inputs.pop(CACHE_KEYWORD), **inputs)


def _runner_for(
    state: PatchState, model: Any, input_ids: Tensor, config: Any, kwargs: dict, mode: str
) -> ModelRunner:
    """Look at the model as it is now, and at the call. Every rank comes to the same end."""
    (family, stock_class), ranks = family_of(model), ranks_of(model)

    def examine() -> tuple[ModelRunner, Any]:
        check_resident(model)
        outer = read_outer_call(model, stock_class, state.user_class)
        reader = ModelExtractor(
            model, family, ranks, outer.autocast or autocast_on(device_of(model))
        )
        weights = state.with_kv_format(reader.weights(with_head=outer.skipped))
        assisted, cache = mode == "_assisted_decoding", kwargs.get(CACHE_KEYWORD)
        columns = check_call(model, weights, input_ids, config, kwargs, assisted)
        runner = ModelRunner(model, weights, state, columns, outer)
        # What decides which collectives a rank will run.
        plan = (
            outer,
            runner.can_skip_work,
            0 if cache is None else int(cache.get_seq_length()),
            state.prefix_tree is not None and tokens_decide_kv(weights),
            0 if weights.pipeline else reader.called_modules,
        )
        return runner, plan

    def inputs() -> tuple[Any, ...]:
        mask = kwargs.get("attention_mask")
        tokens = [x.tolist() for x in (input_ids, mask) if x is not None]
        return mode, hashlib.sha256(repr(tokens).encode()).digest(), config.max_length

    return ranks.agree(examine, inputs)


def _pages_for(given: Any, kept: bool, runner: ModelRunner) -> PagedCache:
    """`given` is the cache that generate() prepared; if `kept`, it outlives the call."""
    if type(given) is PagedCache:
        return given
    if kept or type(given) is DynamicCache:
        return PagedCache(given)
    # A config may name a window that the model ignores, and its cache would slide.
    return PagedCache(DynamicCache(config=runner.model.config if runner.weights.window else None))


def _leave(cache: PagedCache, is_wanted: bool, filled: bool, failed: bool) -> None:
    """Give back what the caller cannot use, now: a traceback would keep it all alive."""
    if is_wanted and not filled:
        if failed:
            cache.trim()
        return
    try:
        if is_wanted:
            cache.unpage()
    finally:
        cache.drop_pages()


def _page_guidance(processors: list[Any], runner: ModelRunner) -> list[PagedCache]:
    """Give `guidance_scale`'s unconditional pass a paged cache and a runner of its own."""
    caches, model, outer = [], runner.model, runner.outer
    for processor in processors:
        if type(processor) is not UnbatchedClassifierFreeGuidanceLogitsProcessor:
            continue
        context = processor.unconditional_context
        ids, mask = context["input_ids"], context["attention_mask"]
        fresh = processor.model is model and context["first_pass"] and context["use_cache"]
        # accelerate's wrapper also widens the logits, which this processor would notice.
        if fresh and ends_in_tokens(mask) and not outer.autocast:
            cache = context[CACHE_KEYWORD] = PagedCache(DynamicCache(config=model.config))
            columns = 1 if ids is None else ids.shape[-1]
            cache.runner = ModelRunner(model, runner.weights, runner.state, columns, outer)
            caches.append(cache)
    return caches
