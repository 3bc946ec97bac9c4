"""The loop of a plain beam search, in place of stock's `_beam_search`.

Stock's launches dozens of tiny operations per step, and the card waits for them. Here the device
only finds the best candidates, and the host does the rest.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput

from hfaccel.kernels.runtime import upload
from hfaccel.patches.beam_search.beams import Beams
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.stock_steps import StockSteps
from hfaccel.patches.stopping import Stopping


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
    stopping = Stopping(stopping_criteria, config, torch.device("cpu"))
    steps, is_stale = StockSteps(model, model_kwargs), False
    prompts, length = input_ids[:: config.num_beams], input_ids.shape[1]
    beams = Beams(len(prompts), config.max_length - length, config, device)
    # Enough that all beams can go on, even if each one's best tokens end it.
    eos_count = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
    candidates = config.num_beams * (1 + max(1, eos_count))
    all_scores, all_logits, eos_token_ids = [], [], None

    logits = model._prefill(input_ids, config, model_kwargs, not config.is_assistant).logits[:, -1]
    while True:
        logits = logits.to(device, torch.float32, copy=True)
        scores = logits_processor(input_ids, logits.log_softmax(-1))  # [rows, vocab]
        if config.return_dict_in_generate and config.output_scores:
            all_scores.append(scores.clone())
        if config.return_dict_in_generate and config.output_logits:
            all_logits.append(logits)
        totals = scores + upload(beams.scores.reshape(-1, 1), device)
        top = totals.reshape(len(prompts), -1).topk(candidates)
        queued = top.values.to("cpu", non_blocking=top.values.is_cuda)
        places, best = top.indices.cpu().numpy(), queued.numpy()  # One wait, for both copies.

        length += 1
        extended, tokens = np.divmod(places, scores.shape[1])
        if eos_token_ids is None or forward.watch:
            ids = stopping.eos_token_ids()
            eos_token_ids = np.zeros(0) if ids is None else ids.numpy()
        stops = (tokens[..., None] == eos_token_ids).any(-1) | stopping.reached(length)
        tokens, rows = beams.advance(best, extended, tokens, stops)
        if forward.watch and not is_stale and (is_stale := forward.is_stale(cache, True)):
            forward.leave_own_loop(cache)
            steps.catch_up(length - prompts.shape[1])
        cache.reorder_cache(torch.from_numpy(rows))
        if not beams.goes_on:
            break
        if not is_stale:
            logits = forward.extend(tokens)
        if logits_processor or forward.watch:
            row, token = upload(np.stack([rows, tokens]), device)
            input_ids = torch.cat([input_ids[row], token[:, None]], 1)
        if is_stale:
            logits = steps.next_logits(input_ids)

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
        scores=tuple(all_scores) or None,
        logits=tuple(all_logits) or None,
        beam_indices=beam_indices,
        **{CACHE_KEYWORD: cache},
    )


def _pad_token_id(config: Any) -> int:
    """Return what follows a finished sequence. Stock takes a pad id of 0 for none."""
    if config._eos_token_tensor is None:
        return -1
    return int(config._pad_token_tensor or config._eos_token_tensor[0])
