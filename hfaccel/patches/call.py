"""One generate() call, from the choice of a path to the cache that it leaves behind."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from hfaccel.cache.paged_cache import PagedCache
from hfaccel.patches.decode_loop import decode_loop, pads_finished_rows
from hfaccel.patches.families import family_of
from hfaccel.patches.graphs import Graphs
from hfaccel.patches.outcome import Report, Unsupported
from hfaccel.patches.outer_call import OuterCall, read_outer_call
from hfaccel.patches.qualify import (
    autocast_on,
    check_call,
    check_forward,
    decoder_for,
    ends_in_tokens,
)
from hfaccel.patches.runner import Runner
from hfaccel.patches.versions import CACHE_KEYWORD


@dataclass
class Attachment:
    """What a patched model keeps between calls. It refers to neither model nor weights."""

    user_class: type
    strict: bool
    graphs: Graphs = field(default_factory=Graphs)
    latest: threading.local = field(default_factory=threading.local)
    warned: set[str] = field(default_factory=set)

    def decline(self, reason: str) -> Report:
        self.latest.report = report = Report(False, reason)
        if self.strict:
            raise Unsupported(f"hfaccel cannot accelerate this call: {reason}")
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"hfaccel is leaving this to stock transformers: {reason}", stacklevel=2)
        return report


ATTACHMENTS: weakref.WeakKeyDictionary[Any, Attachment] = weakref.WeakKeyDictionary()


def run_decoding(
    attachment: Attachment,
    stock_method: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Stand in for `_sample`, `_beam_search` or `_assisted_decoding`."""
    arguments, mode = (model, input_ids, processors, criteria, config), stock_method.__name__
    reason = None
    try:
        outer = read_outer_call(model, family_of(model)[1], attachment.user_class)
        decoder = decoder_for(model, outer)
        assisted = mode == "_assisted_decoding"
        columns = check_call(model, decoder.weights, input_ids, config, kwargs, assisted)
    except Unsupported as unsupported:
        reason = str(unsupported)
    if reason is not None:
        report = attachment.decline(reason)
        try:
            return stock_method(*arguments, **kwargs)
        finally:
            attachment.latest.report = report  # The model may have been its own assistant.

    given: Any = kwargs.get(CACHE_KEYWORD)
    supplied = getattr(given, "_is_user_defined", False)
    kept = given is not None and (supplied or bool(config.return_dict_in_generate))
    # The caller's own object, or a static cache, has to be filled when the call ends.
    filled = kept and type(given) is not PagedCache and (supplied or given.is_compileable)
    if type(given) is PagedCache:
        cache = given
    elif kept or type(given) is DynamicCache:
        cache = PagedCache(given)
    else:  # A config may name a window that the model ignores, and its cache would slide.
        cache = PagedCache(DynamicCache(config=model.config if decoder.weights.window else None))
    runner = cache.runner = Runner(model, decoder, attachment.graphs, columns, outer)
    guidance = _page_guidance(processors, runner, outer)
    kwargs = kwargs | {CACHE_KEYWORD: cache, "use_cache": True}
    if mode == "_beam_search" and outer.skipped:
        # Stock's loop extends these at every step, and only the host reads them.
        for name in ("attention_mask", "position_ids"):
            kwargs[name] = None if kwargs.get(name) is None else kwargs[name].cpu()
    try:
        if mode == "_sample" and outer.skipped and _suits_own_loop(criteria, config, kwargs):
            kwargs.pop("synced_gpus", None)
            output = decode_loop(*arguments, cache_is_kept=kept, **kwargs)
        else:
            output = stock_method(*arguments, **kwargs)
    finally:
        attachment.latest.report = runner.report()
        for used in (cache, *guidance):
            used.runner = None
        if filled:
            cache.unpage()
        elif not kept:
            cache.sequences = None
    if runner.gave_way:
        attachment.decline(runner.gave_way)
    if isinstance(output, Tensor):
        return output
    returned = given if filled else cache if kept else None
    return type(output)(**{**output, CACHE_KEYWORD: returned})


def forward_beneath_wrappers(runner: Runner, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The base model's hidden states, or None if stock has to take the cache over."""
    cache, model = kwargs[CACHE_KEYWORD], runner.model
    try:
        if (autocast_on(runner.device) or runner.dtype) != runner.decoder.weights.block.dtype:
            runner.use(decoder_for(model, OuterCall(skipped=False)))
        check_forward(model, runner.decoder.weights, args, kwargs)
    except Unsupported as unsupported:
        runner.gave_way, cache.runner = str(unsupported), None
        return None
    inputs: dict[str, Any] = kwargs | {"logits_to_keep": sys.maxsize}
    return runner.forward(inputs.pop(CACHE_KEYWORD), **inputs)


def _suits_own_loop(criteria: list[Any], config: Any, kwargs: dict[str, Any]) -> bool:
    """If not, stock's loop runs on hfaccel's forward."""
    lacks_pad = pads_finished_rows(criteria) and config._pad_token_tensor is None
    return not kwargs.get("synced_gpus") and not lacks_pad


def _page_guidance(processors: list[Any], runner: Runner, outer: OuterCall) -> list[PagedCache]:
    """Give `guidance_scale`'s unconditional pass a paged cache and a runner of its own."""
    caches, model = [], runner.model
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
            cache.runner = Runner(model, runner.decoder, runner.graphs, columns, outer)
            caches.append(cache)
    return caches
