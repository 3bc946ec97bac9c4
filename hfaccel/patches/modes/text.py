"""Greedy and sampled calls, on either executor: stands in for stock's `_sample`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hfaccel.engine.batch_steps import BatchSteps
from hfaccel.engine.drafts.speculation import speculation_for
from hfaccel.engine.engine import Engine
from hfaccel.engine.free_loop import FreeLoop
from hfaccel.engine.in_step import run_in_step
from hfaccel.engine.runner import Outlook
from hfaccel.engine.sequence import Request, Sequence
from hfaccel.engine.shared import SharedSteps
from hfaccel.engine.worker import Worker
from hfaccel.patches.call.arguments import Call, first_name
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.call.context import CallContext
from hfaccel.patches.call.plan import Loop, Saving
from hfaccel.patches.call.prompts import shown_prompts
from hfaccel.patches.modes.free_rows import FreeRows


def generate_text(context: CallContext, call: Call) -> Any:
    plan = context.plan
    callbacks = context.callbacks(call)
    may_share = context.options.batch_threads and plan.allows(Saving.SHARE)
    if may_share and (shared := context.shared_rows(call)):
        share = _share_freely if plan.allows(Saving.FREE_ROWS) else _share_in_step
        ids = share(context, callbacks, shared)
    elif plan.allows(Saving.WAIT) and (queued := context.queue(call, callbacks.tokens_left)):
        ids = _run_freely(context, callbacks, call, queued)
    elif plan.loop is Loop.FREE:
        ids = _run_freely(context, callbacks, call, None)
    else:
        ids = _run_in_step(context, callbacks, call)
    if name := first_name(callbacks.stopping.all_or_none):
        context.notes.append(f"{name} stops all rows or none; return a flag for each row")
    if call.streamer is not None:  # Its reader may ask as soon as the stream ends.
        context.state.latest.report = context.report()
    return callbacks.finish(ids, context.cache)


def _prefill(context: CallContext, call: Call) -> tuple[list[Sequence], Tensor]:
    shown = shown_prompts(call.input_ids.cpu().numpy())  # Now, while the device has no work.
    sequences, logits = context.prefill(call)
    for row, sequence in enumerate(sequences):
        sequence.row = row
        sequence.shown_prompt = shown[row]
    return sequences, logits


def _run_freely(
    context: CallContext, callbacks: TextCallbacks, call: Call, queued: list[Sequence] | None
) -> Tensor:
    """Rows that are `queued` wait their turn to compute their prompts."""
    speculate = _may_draft(context, callbacks) and not callbacks.processors
    _announce(context, callbacks, speculate, is_in_step=False)
    sequences, logits = (queued, None) if queued else _prefill(context, call)
    engine = Engine(context.runner, rows_may_wait=logits is None)
    loop = FreeLoop(engine, speculation_for(engine, context.assistant) if speculate else None)
    with FreeRows(context, callbacks, sequences) as rows:
        if logits is None:
            loop.scheduler.add(sequences)
        else:
            loop.start(sequences, logits)
        del logits
        while loop.step():
            rows.remind(loop.scheduler.running[:1])
        return rows.finish()


def _share_freely(
    context: CallContext, callbacks: TextCallbacks, sequences: list[Sequence]
) -> Tensor:
    with FreeRows(context, callbacks, sequences) as rows:
        rows.request.notify = rows.post
        with _joining(context, callbacks, sequences) as worker:
            try:
                rows.wait()
                if context.arguments.cache_is_kept:
                    context.fetch(worker, sequences, may_exceed=False)
            finally:
                worker.send(lambda: worker.loop.scheduler.release(sequences))
        return rows.finish()


def _run_in_step(context: CallContext, callbacks: TextCallbacks, call: Call) -> Tensor:
    plan = context.plan
    callbacks.start_in_step()
    speculate = _may_draft(context, callbacks) and len(call.input_ids) == 1
    _announce(context, callbacks, speculate, is_in_step=True)
    sequences, logits = _prefill(context, call)
    request = Request(context.usage, callbacks.sampler, max_new_tokens=callbacks.tokens_left)
    # Ranks have to run the same passes, though their callbacks may differ.
    runs_ahead, rows_leave = context.agree(plan.allows(Saving.RUN_AHEAD), plan.allows(Saving.LEAVE))
    try:
        for sequence in sequences:
            sequence.request = request
        engine = Engine(context.runner)
        speculation = speculation_for(engine) if speculate else None
        steps = BatchSteps(engine, sequences, runs_ahead, rows_leave, speculation)
        run_in_step(steps, callbacks, logits)
    finally:
        for sequence in sequences:
            sequence.end_request()
    if steps.has_finished_rows and not rows_leave:
        cause = plan.reasons.get(Saving.LEAVE, "another rank needs them")
        context.notes.append(f"finished rows kept running: {cause}")
    return callbacks.after_loop()


def _share_in_step(
    context: CallContext, callbacks: TextCallbacks, sequences: list[Sequence]
) -> Tensor:
    """Call the callbacks in this thread, on logits from the shared worker."""
    num_columns = callbacks.input_ids.shape[1]
    callbacks.start_in_step()
    request = Request(context.usage)
    for sequence in sequences:
        sequence.request = request
    rows_leave = context.arguments.pads_finished_rows and context.plan.allows(Saving.LEAVE)
    steps = SharedSteps(sequences, callbacks.sampler, rows_leave)
    with _joining(context, callbacks, sequences) as steps.worker:
        run_in_step(steps, callbacks, steps.logits())
        if callbacks.has_ended and not context.arguments.cache_is_kept:
            return callbacks.sequences()
        # Callbacks may have changed the model, so that nothing can be left for later.
        context.fetch(steps.worker, sequences, may_exceed=True)
    new_tokens = callbacks.sequences()[:, num_columns:-1]
    context.complete_cache(new_tokens.cpu().numpy(), may_wait=False)
    return callbacks.after_loop()


def _announce(
    context: CallContext, callbacks: TextCallbacks, may_draft: bool, is_in_step: bool
) -> None:
    if callbacks.tokens_left > 1:
        context.runner.outlook = Outlook(callbacks.sampler, may_draft, is_in_step)


def _may_draft(context: CallContext, callbacks: TextCallbacks) -> bool:
    is_wanted = context.options.speculate and callbacks.tokens_left > 2
    return is_wanted and context.plan.allows(Saving.DRAFT)


@contextmanager
def _joining(
    context: CallContext, callbacks: TextCallbacks, sequences: list[Sequence]
) -> Iterator[Worker]:
    """Run sequences beside those of every other thread that found the model as this one has."""
    options = context.options
    device = context.runner.device
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    model_key, new_runner = context.sharing()
    speculate = options.speculate
    key = (model_key, callbacks.sampler.device, stream, options.kv_memory, speculate)

    def new_worker() -> Worker:
        return Worker(Engine(new_runner(), rows_may_wait=True), speculate)

    with context.state.workers.join((*key, options.prefix_tree), new_worker, sequences) as worker:
        yield worker
