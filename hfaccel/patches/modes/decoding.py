"""Stands in for stock's decoding methods: chooses the executor, and runs the plan's loop."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.context import CallContext
from hfaccel.patches.call.fused.context import FusedCall
from hfaccel.patches.call.generic.context import GenericCall
from hfaccel.patches.call.plan import Loop, Saving
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.modes.assisted import as_plain_call
from hfaccel.patches.modes.beam_search.loop import beam_loop
from hfaccel.patches.modes.executors import on_fastest_executor
from hfaccel.patches.modes.text import generate_text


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
    given = (input_ids, logits_processor, stopping_criteria, generation_config, kwargs)
    call = Call(stock_method, model, *given)
    context: CallContext | None
    if with_own_drafts := as_plain_call(state, call):
        context, call = with_own_drafts
    else:
        context = state.attempt(lambda: _examine(state, call))
    if context is None:
        report = state.latest.report
        try:
            return call.run_as_stock()
        finally:
            state.latest.report = report  # The model may have been its own assistant.
    plan = context.plan
    if context.options.batch_threads and not plan.allows(Saving.SHARE):
        context.notes.append(f"batch_threads was not used: {plan.reasons[Saving.SHARE]}")
    with context:
        context.attach(call)
        if plan.loop is Loop.STOCK:
            output = call.run_as_stock()
        elif plan.loop is Loop.BEAM:
            output = beam_loop(context, call)
        else:
            output = generate_text(context, call)
    return context.returned(output)


def _examine(state: PatchState, call: Call) -> CallContext:
    options = state.options
    context, not_fused = on_fastest_executor(
        call.model,
        options,
        lambda: FusedCall(state, options, call),
        lambda: GenericCall(state, options, call),
    )
    if not_fused:
        context.notes.insert(0, not_fused)
    return context
