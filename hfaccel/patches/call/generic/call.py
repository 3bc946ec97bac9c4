"""One generate() call on the generic executor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin

from hfaccel.errors import Unsupported, explain_memory
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.generic.drafts import can_verify
from hfaccel.patches.call.generic.eligibility import (
    cache_to_run_on,
    check_model,
    check_without_cache,
    fill_static,
)
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.call.generic.own_loop import generate_generic
from hfaccel.patches.call.generic.waves import (
    generate_in_waves,
    may_exceed,
    rows_per_wave,
    why_not_in_waves,
)
from hfaccel.patches.compat.stock_code import has_own_steps, loop_guard
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.report import Report
from hfaccel.patches.model.state import PatchState


class GenericCall(NamedTuple):
    forward: GenericForward
    uses_own_loop: bool
    is_plain_sample: bool  # hfaccel's own loop could run it.


def prepare_generic(
    state: PatchState, stock_method: Callable[..., Any], call: Call, kwargs: dict[str, Any]
) -> GenericCall:
    """Raises Unsupported, and only before anything is computed."""
    model, config, mode = call.model, call.config, stock_method.__name__
    check_model(model)
    keywords = [x for x in (CACHE_KEYWORD, "cache_params") if isinstance(kwargs.get(x), Cache)]
    if bool(keywords) != bool(config.use_cache) or not model._supports_default_dynamic_cache():
        raise Unsupported("the model does not use one of transformers' caches in this call")
    keyword = keywords[0] if keywords else CACHE_KEYWORD
    cache = cache_to_run_on(model, kwargs.get(keyword), bool(config.return_dict_in_generate))

    has_callbacks = call.has_user_callbacks(kwargs.get("streamer"))
    has_own_loop = has_own_steps(model) or not loop_guard(model, mode == "_beam_search")
    has_callbacks |= has_own_loop
    mask, num_ids = kwargs.get("attention_mask"), call.input_ids.shape[-1]
    embeds = kwargs.get("inputs_embeds")
    columns = max([num_ids, *(x.shape[1] for x in (mask, embeds) if isinstance(x, Tensor))])
    max_columns = call.max_length + columns - num_ids
    forward = GenericForward(model, state, cache, keyword, columns, max_columns, has_callbacks)
    runner = forward.runner
    shows_layers = config.output_attentions or config.output_hidden_states
    if not config.use_cache:
        is_plain = mode != "_assisted_decoding" and not (has_callbacks or config.prefill_chunk_size)
        check_without_cache(runner.executor, kwargs, is_plain and not shows_layers)

    if config.output_attentions:
        runner.give_up_graphs("`output_attentions` has another shape at every step; leave it out")
    elif mode == "_assisted_decoding" or config.is_assistant:
        runner.give_up_graphs("drafts differ in length; leave assisted decoding out")
    elif runner.wants_graphs and (obstacle := runner.executor.graph_obstacle()):
        runner.give_up_graphs(obstacle)
    options = {"prefix_cache": state.prefix_tree, 'kv_cache="fp8"': state.fp8_kv}
    for name, is_on in (options | {"batch_threads": state.batch_threads}).items():
        if is_on:
            forward.notes.append(f"{name} was not used: only the fused executor has it")

    needs_stock = has_own_loop or shows_layers or call.lacks_pad_token or kwargs.get("synced_gpus")
    is_sample = stock_method is GenerationMixin._sample and call.input_ids.ndim == 2
    is_plain_sample = is_sample and not needs_stock
    is_one_row = is_plain_sample and len(call.input_ids) == 1 and not config.is_assistant
    forward.may_draft = state.speculate and is_one_row and can_verify(forward)
    uses_own_loop = is_plain_sample and (runner.wants_graphs or forward.may_draft)
    return GenericCall(forward, uses_own_loop, is_plain_sample)


def run_generic(
    prepared: GenericCall, stock_method: Callable[..., Any], call: Call, kwargs: dict[str, Any]
) -> Any:
    forward, uses_own_loop, is_plain_sample = prepared
    keyword, num_rows = forward.cache_keyword, len(call.input_ids)
    why_whole_batch: str | None = None
    state, given = forward.state, kwargs.get(keyword)
    is_supplied = getattr(given, "_is_user_defined", False)
    is_kept = given is not None and (is_supplied or bool(call.config.return_dict_in_generate))
    kwargs = kwargs | {keyword: forward.cache, "use_cache": True}
    thread = state.latest.thread
    outer, thread.generic = getattr(thread, "generic", None), forward
    state.latest.report = Report(True, executor="generic")
    try:
        with _without_checkpointing(call.model) if given is None else nullcontext():
            wave_size = num_rows
            if num_rows > 1 and may_exceed(forward, num_rows):
                why_whole_batch = "this kind of call runs in stock's own loop"
                if is_plain_sample and not (
                    why_whole_batch := why_not_in_waves(forward, call, kwargs)
                ):
                    wave_size = rows_per_wave(forward, call)
            if wave_size < num_rows:
                output = generate_in_waves(forward, call, kwargs, wave_size)
            elif uses_own_loop:
                output = generate_generic(forward, call, kwargs, is_kept)
            else:
                output = stock_method(*call, **kwargs)
    except BaseException as error:
        is_kept = is_supplied
        if isinstance(error, torch.OutOfMemoryError):
            explain_memory(error, num_rows, why_whole_batch)
        raise
    finally:
        thread.generic, state.latest.report = outer, (report := forward.report())
        forward.close(is_kept)
    if reason := report.reason:
        state.decline(reason)
    if isinstance(output, Tensor) or given is forward.cache:
        return output
    if given is not None:
        fill_static(given, forward.cache)
    return type(output)(**{**output, CACHE_KEYWORD: given})


@contextmanager
def _without_checkpointing(model: nn.Module) -> Iterator[None]:
    """Layers that checkpoint drop the cache, and without gradients they do nothing else."""
    modules = [x for x in model.modules() if vars(x).get("gradient_checkpointing") and x.training]
    for module in modules:
        vars(module)["gradient_checkpointing"] = False
    try:
        yield
    finally:
        for module in modules:
            vars(module)["gradient_checkpointing"] = True
