"""A plain call of a base model, on the fused executor: scoring, or one step of the user's loop."""

import functools
import inspect
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from hfaccel.distributed.ranks import Ranks, ranks_of
from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.executors.fused.executor import FusedExecutor
from hfaccel.inspection import unpatched
from hfaccel.patches.cache.eligibility import check_cache
from hfaccel.patches.cache.paged_cache import PagedCache, page_in_place
from hfaccel.patches.call.fused.eligibility import (
    check_forward,
    check_mask,
    check_mask_values,
    check_not_packed,
)
from hfaccel.patches.call.fused.examination import Examined, examine
from hfaccel.patches.call.fused.hidden_states import is_asked, split_outputs
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.compat.outer_call import check_global_hooks
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.report import report_of
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.modes.forward.arguments import ForwardCall

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
# A model passes these on.
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels", "ignore_index", "labels")
_COLLECTED = ("output_attentions", "output_router_logits")
_SETTINGS = ("use_cache", "return_dict", "output_hidden_states")


def run_fused(state: PatchState, call: ForwardCall, is_for_head: bool) -> Any:
    """If it `is_for_head`, the caller is the model's own forward."""
    config = call.model.config
    given = {name: x for name, x in call.named().items() if name not in _FOR_THE_LOSS}
    if is_for_head:  # Gemma 4 passes it on, and slices any states that come back whole.
        given.pop("logits_to_keep", None)
    if (examined := state.attempt(lambda: _examine(state, call.model, given))) is None:
        return call.run_as_stock()
    executor, cache = examined
    supplied = given.get(CACHE_KEYWORD)
    is_kept = supplied is not None or given.get("use_cache", config.get_text_config().use_cache)
    if supplied is not None:
        cache = page_in_place(supplied)
    inputs = {name: given.get(name) for name in _INPUTS}
    query_len = _tokens_of(given).shape[1]
    past = cache.get_seq_length()
    # The host need not read a step's token, and the report counts it as no prompt.
    prompt_columns = past if past and query_len == 1 else past + query_len

    runner = state.paged_runner(executor, state.options)
    usage = Usage()
    forward = PaddedForward(
        runner, cache, usage, None, prompt_columns, is_scoring=True, keeps_kv=is_kept
    )
    has_failed = True
    try:
        outputs = forward(**inputs, logits_to_keep=sys.maxsize)
        usage.count_kv(forward.batch.kv_cache.budget.peak)
        has_failed = False
    finally:
        runner.memory.close_prefix_cache()
        cache.leave(supplied is not None or (is_kept and not has_failed), False, has_failed)
    state.latest.report = report_of(runner, usage)
    if is_kept and executor.state_groups and not forward.batch.mask[:, -1].all():
        cache.complete = _refuse_state

    cls = _output_class(unpatched(type(call.module)))
    final, layers = split_outputs(outputs, executor, config, given)
    kept = {CACHE_KEYWORD: cache if is_kept else None}
    output = cls(last_hidden_state=final, hidden_states=layers, **kept)
    return output if given.get("return_dict", config.return_dict) else output.to_tuple()


def _examine(
    state: PatchState, model: Any, given: dict[str, Any]
) -> tuple[FusedExecutor, PagedCache]:
    """Raises Unsupported. The cache is a new one, in front of any dense one that was given."""
    check_global_hooks()
    if ranks_of(model).are_several:
        raise Unsupported("the model is split over ranks")
    for name in _COLLECTED:
        if given.get(name, getattr(model.config, name, False)):
            raise Unsupported(f"`{name}` was given")
    if unknown := given.keys() - {*_INPUTS, *_COLLECTED, *_SETTINGS, CACHE_KEYWORD}:
        raise Unsupported(f"`{min(unknown)}` was given")
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise Unsupported("the call needs either `input_ids` or `inputs_embeds`")
    if not all(isinstance(given[name], Tensor) for name in given.keys() & _INPUTS):
        raise Unsupported("an input is not a tensor")
    cache = given.get(CACHE_KEYWORD)
    if cache is None:
        cache = DynamicCache(config=model.config)
    if type(cache) not in (DynamicCache, PagedCache):
        raise Unsupported(f"the cache is a {type(cache).__name__}")
    paged = cache if type(cache) is PagedCache else PagedCache(cache)

    def check(examined: Examined) -> tuple[None, None]:
        _check_call(model, examined.executor, given, paged)
        return None, None

    shows_layers = is_asked(given.get("output_hidden_states", model.config.output_hidden_states))
    look = state.keeper.look_at(model)
    examined, _ = examine(
        look,
        state.options,
        Ranks(),
        paged.dense,
        check,
        is_beneath_wrappers=True,
        shows_layers=shows_layers,
    )
    return examined.executor, paged


def _check_call(model: Any, executor: Executor, given: dict[str, Any], cache: PagedCache) -> None:
    mask = given.get("attention_mask")
    if mask is not None and mask.ndim != 2:
        raise Unsupported(f"the attention mask has {mask.ndim} dimensions")
    if executor.embedding_is_observed:
        raise Unsupported("the embedding has a hook, or is a module of yours")
    inputs = _tokens_of(given)
    if inputs.device != executor.device:
        raise Unsupported("the inputs are on another device than the model")
    check_forward(model, executor, (), given | {CACHE_KEYWORD: cache}, is_beneath_wrappers=False)
    num_rows, query_len = inputs.shape[:2]
    past = check_cache(cache, executor, num_rows, cache.get_seq_length() + query_len + 1)
    if (positions := given.get("position_ids")) is not None and query_len > 1:
        check_not_packed(positions, mask)
    if mask is None:
        return
    check_mask_values(mask := mask.cpu(), executor)
    is_token = mask.bool().numpy()
    is_before_end = np.logical_or.accumulate(is_token[:, ::-1], 1)[:, ::-1]
    check_mask(torch.from_numpy(is_token | ~is_before_end), executor, model.config, past)
    wants_cache = CACHE_KEYWORD in given or given.get("use_cache")
    if executor.state_groups and wants_cache and not is_before_end.all():
        raise Unsupported("recurrent layers would keep a state from after right padding")


@functools.lru_cache(maxsize=256)
def _output_class(model_class: Any) -> Any:
    """Find the one that a family's own forward makes."""
    forward = inspect.unwrap(model_class.forward)
    names = (x for x in forward.__code__.co_names if x.endswith("OutputWithPast"))
    return forward.__globals__[next(names)]


def _tokens_of(given: dict[str, Any]) -> Tensor:
    return given["inputs_embeds" if "inputs_embeds" in given else "input_ids"]


def _refuse_state() -> None:
    raise RuntimeError(
        "this cache is of a batch that was padded on the right, and its recurrent layers did not"
        " read the padding; pass use_cache=True to get stock's"
    )
