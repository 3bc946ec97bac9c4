"""The loop of a plain beam search, in place of stock's `_beam_search`.

Stock's launches dozens of tiny operations per step, and the card waits for them. Here the device
only chooses the running beams. The host keeps the finished ones, while the next pass runs.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput

from hfaccel.engine.beam_steps import BeamSteps, can_reorder_in_place
from hfaccel.kernels.runtime import upload
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.call.stock_steps import StockSteps
from hfaccel.patches.call.stopping import whole_length
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.modes.beam_search.beams import Beams
from hfaccel.patches.modes.beam_search.candidates import RunningBeams


def beam_loop(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    config, device = generation_config, input_ids.device
    cache: PagedCache = model_kwargs[CACHE_KEYWORD]
    forward = cache.forward
    assert forward is not None
    steps, is_stale, is_fresh = StockSteps(model, model_kwargs), False, not cache.get_seq_length()
    prompts, prompt_columns = input_ids[:: config.num_beams], input_ids.shape[1]
    keeps_ids = bool(logits_processor or forward.watch)
    running = RunningBeams(model, input_ids, stopping_criteria, config, keeps_ids)
    max_steps = whole_length(config.max_length) - prompt_columns
    beams = Beams(len(prompts), max_steps, config, device)
    returned = config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None

    logits = model._prefill(input_ids, config, model_kwargs, not config.is_assistant).logits[:, -1]
    ahead = _steps_that_run_ahead(forward, input_ids, config, max_steps) if is_fresh else None
    may_replay, graphs = all_scores is None and all_logits is None, forward.state.plans
    while True:
        choice = running.replay(logits, graphs) if ahead and may_replay else None
        if choice is None:
            logits = logits.to(device, torch.float32, copy=True)
            scores = logits_processor(running.input_ids, logits.log_softmax(-1))  # [rows, vocab]
            if all_scores is not None:
                all_scores += (scores.clone(),)
            if all_logits is not None:
                all_logits += (logits,)
            choice = running.extend(scores, all_scores)
        num_columns = running.num_columns
        if ahead:
            ahead.reorder(choice.parents)
            if (tokens_left := running.stopping.max_length - num_columns) > 0:
                logits = ahead.execute(choice.tokens, tokens_left)

        tokens, rows = beams.advance(choice.read_candidates())
        # The model's own call follows what a hook on the embedding changes within a pass.
        is_observed = forward.engine.executor.embedding_is_observed
        if forward.watch and not is_stale and (is_observed or forward.is_stale(cache, True)):
            is_stale = True
            forward.leave_own_loop(cache)
            steps.catch_up(num_columns - prompt_columns)
        if not ahead:
            cache.reorder_cache(torch.from_numpy(rows))
        if not beams.goes_on:
            break
        if ahead:
            ahead.accept(rows)
            forward.count_column()
        else:
            logits = steps.next_logits(running.input_ids) if is_stale else forward.extend(tokens)

    running.retire(graphs)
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


def _steps_that_run_ahead(
    forward: PaddedForward, input_ids: Tensor, config: Any, max_steps: int
) -> BeamSteps | None:
    engine = forward.engine
    num_beams = int(config.num_beams)
    if forward.watch or forward.state.kv_memory or input_ids.device != engine.executor.device:
        return None
    if not can_reorder_in_place(engine, num_beams, len(input_ids) * max_steps):
        return None
    return BeamSteps(engine, forward.batch.kv_cache, forward.batch.sequences, num_beams)


def _pad_token_id(config: Any) -> int:
    """Return what follows a finished sequence. Stock takes a pad id of 0 for none."""
    if config._eos_token_tensor is None:
        return -1
    return int(config._pad_token_tensor or config._eos_token_tensor[0])
