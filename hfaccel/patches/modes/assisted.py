"""Turns greedy assisted decoding and prompt lookup into a plain call with drafts.

Whatever is drafted, such a call gives the tokens of plain greedy decoding. But stock's loop shows
callbacks and caches several tokens at a time, so a call that has any stays in that loop.
"""

import math
from dataclasses import replace
from typing import Any

from hfaccel.distributed.ranks import ranks_of
from hfaccel.engine.drafts.assistant import Assistant
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.families import has_family
from hfaccel.guards import instance_override, is_foreign
from hfaccel.inspection import unpatched
from hfaccel.kernels.drafts.nodes import MAX_NODES
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.fused.context import FusedCall
from hfaccel.patches.call.fused.eligibility import check_call
from hfaccel.patches.call.fused.examination import examine
from hfaccel.patches.call.plan import Loop, Saving
from hfaccel.patches.call.stopping import Stopping, whole_length
from hfaccel.patches.compat.stock_code import assists_as_stock
from hfaccel.patches.model.report import report_of
from hfaccel.patches.model.state import PATCH_STATES, PatchState

_OWN_ARGUMENTS = ("assistant_model", "inputs_tensor", "tokenizer")
_OTHER_KINDS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")


def as_plain_call(state: PatchState, call: Call) -> tuple[FusedCall, Call] | None:
    """Return None unless the call is assisted, and hfaccel's own loop can take it."""
    if call.mode != "_assisted_decoding" or state.options.executor == "generic":
        return None
    if not (has_family(call.model) and _is_only_greedy(call) and assists_as_stock(call.model)):
        return None
    kwargs = {name: x for name, x in call.kwargs.items() if name not in _OWN_ARGUMENTS}
    stock_class: Any = unpatched(type(call.model))
    plain = replace(call, stock_method=stock_class._sample, kwargs=kwargs)
    options = replace(state.options, speculate=True, batch_threads=False)
    try:
        context = FusedCall(state, options, plain)
        arguments = context.arguments
        has_criteria = arguments.has_criteria or not _stops_as_configured(call)
        is_seen = has_criteria or arguments.has_streamer or arguments.cache_is_kept
        is_free = context.plan.loop is Loop.FREE and context.plan.allows(Saving.DRAFT)
        if is_seen or not is_free or arguments.has_media:
            return None
        check_call(call, context.passes.executor)  # Stock's loop refuses more than its plain one.
        if call.config.prompt_lookup_num_tokens is None:
            _add_assistant(context, call)
    except Unsupported:
        return None
    return context, plain


def _is_only_greedy(call: Call) -> bool:
    config = call.config
    has_other_kind = any(getattr(config, x, None) is not None for x in _OTHER_KINDS)
    has_other_kind |= bool(getattr(config, "use_mtp", False))
    has_translation = call.kwargs.get("assistant_tokenizer") is not None
    sizes = (config.prompt_lookup_num_tokens, config.max_matching_ngram_size, config.max_length)
    is_valid = config.use_cache and len(call.input_ids) == 1 and all(map(_is_size, sizes))
    is_alone = not ranks_of(call.model).are_several
    return is_valid and is_alone and not (config.do_sample or has_other_kind or has_translation)


def _stops_as_configured(call: Call) -> bool:
    """Whether stock's drafts end where the call does. They know only the config's limits."""
    config = call.config
    stopping = Stopping(call.criteria, config, call.input_ids.device)
    both = (stopping.eos_token_ids(), config._eos_token_tensor)
    own, configured = (set() if x is None else set(x.tolist()) for x in both)
    return stopping.max_length == whole_length(config.max_length) and own == configured


def _is_size(setting: Any) -> bool:
    return setting is None or (type(setting) is int and setting > 0)


def _add_assistant(context: FusedCall, call: Call) -> None:
    """Raises Unsupported unless the assistant can run unseen, on the fused executor."""
    model = call.kwargs["assistant_model"]
    stock_class: Any = unpatched(type(model))
    if not has_family(model) or is_foreign(stock_class.generate):
        raise Unsupported("the assistant has code of its own")
    settings = model.generation_config
    max_drafts = settings.num_assistant_tokens
    if settings.num_assistant_tokens_schedule == "heuristic" or not _is_size(max_drafts):
        raise Unsupported("stock has to write the number of drafts back")
    state = PATCH_STATES.get(model) or context.state.assistants.setdefault(model, PatchState())
    options = replace(state.options, prefix_tree=None)
    if options.executor == "generic" or instance_override(model, ("generate",)):
        raise Unsupported("the assistant is not to be fused")
    look = state.keeper.look_at(model)
    examined, _ = examine(look, options, ranks_of(model), None, lambda _: (None, None))
    executor = examined.executor
    is_plain = examined.outer.skipped and executor.can_skip_work and not executor.state_groups
    if not is_plain or executor.vocab_size < context.runner.vocab_size:
        raise Unsupported("the assistant cannot take a draft back")
    runner = state.paged_runner(executor, options)
    runner.memory.share_out(options.kv_memory or math.inf, call.max_length)
    context.assistant = assistant = Assistant(runner, max_drafts or MAX_NODES)

    def close() -> None:
        runner.memory.close()
        if model is not call.model:
            state.latest.report = report_of(runner, assistant.usage)

    context.borrowed.callback(close)
