"""The loop of a plain beam search, in place of stock's `_beam_search`.

Stock's launches dozens of tiny operations per step, and the card waits for them. Here the device
only chooses the running beams. The host keeps the finished ones, while the next pass runs.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput

from hfaccel.engine.beam_steps import BeamSteps, can_reorder_in_place
from hfaccel.engine.sequence import Request
from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.fused.context import FusedCall
from hfaccel.patches.call.fused.stock_steps import StockSteps
from hfaccel.patches.call.stopping import whole_length
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.modes.beam_search.beams import Beams
from hfaccel.patches.modes.beam_search.candidates import RunningBeams


def beam_loop(context: FusedCall, call: Call) -> Any:
    model = call.model
    input_ids = call.input_ids
    config = call.config
    device = input_ids.device
    cache = context.cache
    passes = context.passes
    steps = StockSteps(model, call.model_kwargs)
    is_stale = False
    is_fresh = not cache.get_seq_length()
    prompts = input_ids[:: config.num_beams]
    prompt_columns = input_ids.shape[1]
    keeps_ids = bool(call.processors or passes.watch)
    running = RunningBeams(model, input_ids, call.criteria, config, keeps_ids)
    max_steps = whole_length(config.max_length) - prompt_columns
    beams = Beams(len(prompts), max_steps, config, device)
    returned = config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None

    _, logits = context.prefill(call)
    ahead = _steps_that_run_ahead(context, call, max_steps) if is_fresh else None
    may_replay = all_scores is None and all_logits is None
    while True:
        choice = running.replay(logits, context.state.graphs) if ahead and may_replay else None
        if choice is None:
            logits = logits.to(device, torch.float32, copy=True)
            scores = call.processors(running.input_ids, logits.log_softmax(-1))  # [rows, vocab]
            if all_scores is not None:
                all_scores += (scores.clone(),)
            if all_logits is not None:
                all_logits += (logits,)
            choice = running.extend(scores, all_scores)
        num_columns = running.num_columns
        if ahead:
            ahead.reorder(choice.parents)
            if num_columns < running.stopping.max_length:
                logits = ahead.launch(choice.tokens)

        tokens, rows = beams.advance(choice.read_candidates())
        # The model's own call follows what a hook on the embedding changes within a pass.
        is_observed = passes.executor.embedding_is_observed
        if passes.watch and not is_stale and (is_observed or passes.is_stale(True)):
            is_stale = True
            passes.leave_own_loop()
            steps.catch_up(num_columns - prompt_columns)
        if not ahead:
            cache.reorder_cache(torch.from_numpy(rows))
        if not beams.goes_on:
            break
        if ahead:
            ahead.commit(rows)
            passes.forward.count_columns()
        elif is_stale:
            logits = steps.next_logits(running.input_ids)
        else:
            logits = passes.forward.extend(tokens)

    count = config.num_return_sequences
    answers, beam_indices, final = (
        upload(x, device) for x in beams.best(count, _pad_token_id(config))
    )
    sequences = torch.cat([prompts.repeat_interleave(count, 0), answers], 1)
    if not config.return_dict_in_generate:
        return sequences
    return GenerateBeamDecoderOnlyOutput(
        sequences=sequences,
        sequences_scores=final if config.output_scores else None,
        scores=all_scores,
        logits=all_logits,
        beam_indices=beam_indices,
        **{CACHE_KEYWORD: cache},
    )


def _steps_that_run_ahead(context: FusedCall, call: Call, max_steps: int) -> BeamSteps | None:
    runner = context.runner
    num_beams = int(call.config.num_beams)
    if context.passes.watch or context.options.kv_memory or call.input_ids.device != runner.device:
        return None
    if not can_reorder_in_place(runner, num_beams, len(call.input_ids) * max_steps):
        return None
    sequences = context.passes.forward.batch.sequences
    request = Request(context.usage, max_new_tokens=max_steps)
    for sequence in sequences:
        sequence.request = request
    return BeamSteps(runner, sequences, num_beams)


def _pad_token_id(config: Any) -> int:
    """Return what follows a finished sequence. Stock takes a pad id of 0 for none."""
    if config._eos_token_tensor is None:
        return -1
    return int(config._pad_token_tensor or config._eos_token_tensor[0])
