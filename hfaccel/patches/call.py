"""One generate() call, from the choice of a path to the cache that it leaves behind."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from hfaccel.cache.paged_cache import PagedCache
from hfaccel.patches.decode_loop import decode_loop, pads_finished_rows
from hfaccel.patches.graphs import Graphs
from hfaccel.patches.outcome import Report, Unsupported
from hfaccel.patches.qualify import check_call, decoder_for, ends_in_tokens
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
        decoder = decoder_for(model, attachment.user_class)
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

    given = kwargs.get(CACHE_KEYWORD)
    supplied = getattr(given, "_is_user_defined", False)
    kept = given is not None and (supplied or bool(config.return_dict_in_generate))
    # The caller's own object, or a static cache, has to be filled when the call ends.
    filled = kept and type(given) is not PagedCache and (supplied or given.is_compileable)
    if type(given) is PagedCache:
        cache = given
    else:
        usable = kept or type(given) is DynamicCache
        cache = PagedCache(given if usable else DynamicCache(config=model.config))
    runner = cache.runner = Runner(model, decoder, attachment.graphs, columns)
    guidance = _page_guidance(processors, runner)
    kwargs = kwargs | {CACHE_KEYWORD: cache, "use_cache": True}
    if mode == "_beam_search":
        # Stock's loop extends these at every step, and only the host reads them.
        for name in ("attention_mask", "position_ids"):
            kwargs[name] = None if kwargs.get(name) is None else kwargs[name].cpu()
    try:
        if mode == "_sample" and _suits_own_loop(criteria, config, kwargs):
            kwargs.pop("synced_gpus", None)
            output = decode_loop(*arguments, cache_is_kept=kept, **kwargs)
        else:
            output = stock_method(*arguments, **kwargs)
    finally:
        attachment.latest.report = Report(
            True, None, decoder.backend.name, runner.replayed, runner.prefill_tokens
        )
        for used in (cache, *guidance):
            used.runner = None
        if filled:
            cache.unpage()
        elif not kept:
            cache.sequences = None
    if isinstance(output, Tensor):
        return output
    returned = given if filled else cache if kept else None
    return type(output)(**{**output, CACHE_KEYWORD: returned})


def _suits_own_loop(criteria: list[Any], config: Any, kwargs: dict[str, Any]) -> bool:
    """If not, stock's loop runs on hfaccel's forward."""
    lacks_pad = pads_finished_rows(criteria) and config._pad_token_tensor is None
    return not kwargs.get("synced_gpus") and not lacks_pad


def _page_guidance(processors: list[Any], runner: Runner) -> list[PagedCache]:
    """Give `guidance_scale`'s unconditional pass a paged cache and a runner of its own."""
    caches, model = [], runner.model
    for processor in processors:
        if type(processor) is not UnbatchedClassifierFreeGuidanceLogitsProcessor:
            continue
        context = processor.unconditional_context
        ids, mask = context["input_ids"], context["attention_mask"]
        fresh = processor.model is model and context["first_pass"] and context["use_cache"]
        if fresh and ends_in_tokens(mask):
            cache = context[CACHE_KEYWORD] = PagedCache(DynamicCache(config=model.config))
            columns = 1 if ids is None else ids.shape[-1]
            cache.runner = Runner(model, runner.decoder, runner.graphs, columns)
            caches.append(cache)
    return caches
