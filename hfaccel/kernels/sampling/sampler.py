"""From logits to the next token: penalty, temperature, filters, the draw, padding and EOS.

`torch.multinomial` returns argmax(probability / noise) for exponential noise, which is
argmax(score - log(noise)). Given torch's noise, this module therefore draws torch's token.
As in softmax, the highest score is subtracted first. At a low temperature the scores are so large
that the noise, which decides between equal ones, would be rounded away.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, tl
from hfaccel.kernels.sampling.filters import GROUP_SIZE, best_filtered_token, load_scores


class SamplingParams(NamedTuple):
    """The logits processors that the sampler applies itself, in this order."""

    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class SamplerState(NamedTuple):
    """The sampler's state for each row of the batch."""

    logit_rows: Tensor  # [batch] Each row's place in the logits; arbitrary once it is padded.
    unfinished: Tensor  # [batch] 1 or 0.
    seen_tokens: Tensor | None  # [batch, vocab] The tokens to penalise; the new one is added.
    eos_token_ids: Tensor | None
    pad_token_id: int | None  # What finished rows get; None lets them go on.


def next_tokens_reference(
    logits: Tensor, noise: Tensor | None, params: SamplingParams, state: SamplerState
) -> Tensor:
    scores = logits[state.logit_rows].float()
    if state.seen_tokens is not None:
        penalised = torch.where(scores < 0, scores * params.penalty, scores / params.penalty)
        scores = torch.where(state.seen_tokens, penalised, scores)
    scores = scores / params.temperature
    is_invalid = torch.zeros_like(state.unfinished)
    if noise is None:
        tokens = scores.argmax(-1)
    else:
        probabilities = filtered_scores(scores, params).softmax(-1)
        tokens = (probabilities / noise).argmax(-1)
        is_invalid = probabilities.isnan().any(-1).long()

    unfinished = state.unfinished
    if state.pad_token_id is not None:
        tokens = torch.where(unfinished == 1, tokens, state.pad_token_id)
        is_invalid = is_invalid * unfinished
    if state.seen_tokens is not None:
        state.seen_tokens.scatter_(1, tokens[:, None].clamp(0, scores.shape[1] - 1), True)
    if state.eos_token_ids is not None:
        unfinished = unfinished * (tokens[:, None] != state.eos_token_ids).all(1)
    return torch.stack([tokens, unfinished, is_invalid])


def filtered_scores(scores: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, top-p and min-p with PyTorch, as stock does."""
    if 0 < params.top_k < scores.shape[1]:
        least = scores.topk(params.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < least, -math.inf)
    if params.top_p < 1:
        ascending, order = scores.sort()  # Stable on a GPU. A CPU has its own order for ties.
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - params.top_p
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    if params.min_p > 0:
        probabilities = scores.softmax(-1)
        least = params.min_p * probabilities.amax(-1, keepdim=True)
        scores = scores.masked_fill(probabilities < least, -math.inf)
    return scores


def next_tokens(
    logits: Tensor, noise: Tensor | None, params: SamplingParams, state: SamplerState
) -> Tensor:
    """Choose from contiguous `logits`, greedily unless there is `noise` [batch, vocab].

    Returns [3, batch]: the tokens, which rows are still unfinished, and which rows had no
    distribution to draw from.
    """
    num_rows = len(state.unfinished)
    vocab_size = logits.shape[1]
    num_groups = ceil_div(vocab_size, int(GROUP_SIZE))
    top_k = params.top_k if params.top_k < vocab_size else 0
    filtered = noise is not None and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
    # Per group: the best draw, the highest score and the mass.
    # The draw and the mass are relative to that score.
    summaries = logits.new_empty((num_rows, 3, num_groups), dtype=torch.float32)
    # Per group: the best draw's token. Then the list of groups worth searching.
    indices = logits.new_empty((num_rows, 2, num_groups), dtype=torch.int32)
    status = state.unfinished.new_empty(3, num_rows)
    pad_finished = state.pad_token_id is not None
    scoring = (
        logits,
        state.logit_rows,
        state.seen_tokens,
        float(params.penalty),
        float(params.temperature),
    )
    _summarize_groups[(num_rows, ceil_div(num_groups, 16))](
        *scoring,
        state.unfinished,
        noise,
        summaries,
        indices,
        FILTERED=filtered,
        PAD_FINISHED=pad_finished,
        VOCAB_SIZE=vocab_size,
        NUM_GROUPS=num_groups,
        TILE=16,
        enable_fp_fusion=True,
    )
    _choose_token[(num_rows,)](
        *scoring,
        noise,
        summaries,
        indices,
        state.unfinished,
        state.eos_token_ids,
        status,
        0 if state.eos_token_ids is None else len(state.eos_token_ids),
        state.pad_token_id or 0,
        top_k,
        float(params.top_p),
        math.log(params.min_p) if params.min_p > 0 else -math.inf,
        FILTERED=filtered,
        PAD_FINISHED=pad_finished,
        VOCAB_SIZE=vocab_size,
        NUM_GROUPS=num_groups,
        NUM_GROUPS_PADDED=next_power_of_two(num_groups),
        TILE=min(next_power_of_two(num_groups), 64),
        num_warps=16 if filtered else 4,
        enable_fp_fusion=True,
    )
    return status


@jit("unfinished")
def _summarize_groups(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    seen_tokens: tl.tensor,
    penalty: tl.tensor,
    temperature: tl.tensor,
    unfinished: tl.tensor,
    noise: tl.tensor,
    summaries: tl.tensor,
    indices: tl.tensor,
    FILTERED: tl.constexpr,
    PAD_FINISHED: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if PAD_FINISHED:
        if tl.load(unfinished + row) == 0:
            return
    group = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    logits += tl.load(logit_rows + row) * VOCAB_SIZE
    if seen_tokens is not None:
        seen_tokens += row * VOCAB_SIZE
    score = load_scores((logits, seen_tokens, penalty, temperature), token, VOCAB_SIZE)
    summaries += row * 3 * NUM_GROUPS + group
    draw = score
    if noise is not None:
        max_score = tl.max(score, 1)
        score -= _finite(max_score)[:, None]
        draw = score - tl.log(tl.load(noise + row * VOCAB_SIZE + token, token < VOCAB_SIZE, 1.0))
        tl.store(summaries + NUM_GROUPS, max_score, group < NUM_GROUPS)
    if FILTERED:
        tl.store(summaries + 2 * NUM_GROUPS, tl.sum(tl.exp(score), 1), group < NUM_GROUPS)

    best = tl.max(draw, 1)
    best_token = tl.min(tl.where(draw == best[:, None], token, VOCAB_SIZE - 1), 1)
    tl.store(summaries, best, group < NUM_GROUPS)
    tl.store(indices + row * 2 * NUM_GROUPS + group, best_token, group < NUM_GROUPS)


@jit()
def _finite(score: tl.tensor) -> tl.tensor:
    """So that subtracting it from an infinite score gives no NaN."""
    return tl.minimum(tl.maximum(score, -3e38), 3e38)


@jit("unfinished", "eos_count", "pad_id", "top_k")
def _choose_token(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    seen_tokens: tl.tensor,
    penalty: tl.tensor,
    temperature: tl.tensor,
    noise: tl.tensor,
    summaries: tl.tensor,
    indices: tl.tensor,
    unfinished: tl.tensor,
    eos_token_ids: tl.tensor,
    status: tl.tensor,
    eos_count: tl.tensor,
    pad_token_id: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    log_min_p: tl.tensor,
    FILTERED: tl.constexpr,
    PAD_FINISHED: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_GROUPS_PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    if seen_tokens is not None:
        seen_tokens += row * VOCAB_SIZE
    is_unfinished = tl.load(unfinished + row)
    token, is_invalid = pad_token_id, is_unfinished < 0
    if (is_unfinished == 1) | (not PAD_FINISHED):
        logits += tl.load(logit_rows + row) * VOCAB_SIZE
        summaries += row * 3 * NUM_GROUPS
        indices += row * 2 * NUM_GROUPS
        group = tl.arange(0, NUM_GROUPS_PADDED)
        draws = tl.load(summaries + group, group < NUM_GROUPS, float("-inf"))
        tokens = tl.load(indices + group, group < NUM_GROUPS, VOCAB_SIZE - 1)
        if noise is not None:
            group_maxes = tl.load(summaries + NUM_GROUPS + group, group < NUM_GROUPS, float("-inf"))
            draws += _finite(group_maxes) - _finite(tl.max(group_maxes))
        best = tl.max(draws)
        token = tl.min(tl.where(draws == best, tokens, VOCAB_SIZE - 1))
        if noise is not None:
            is_invalid = tl.abs(best) == float("inf")
        if FILTERED:
            if not is_invalid:
                group_masses = tl.load(summaries + 2 * NUM_GROUPS + group, group < NUM_GROUPS, 0.0)
                token = best_filtered_token(
                    token,
                    (logits, seen_tokens, penalty, temperature),
                    noise + row * VOCAB_SIZE,
                    (draws, tokens, group_maxes, group_masses),
                    indices + NUM_GROUPS,
                    (top_k, top_p, log_min_p),
                    VOCAB_SIZE,
                    TILE,
                )
        if seen_tokens is not None:
            tl.store(seen_tokens + token, True)
    if eos_token_ids is not None:
        for first in range(0, eos_count, 512):
            index = first + tl.arange(0, 512)
            is_id = index < eos_count
            is_eos = is_id & (tl.load(eos_token_ids + index, is_id) == token)
            is_unfinished = tl.where(tl.max(is_eos.to(tl.int32)) == 1, 0, is_unfinished)
    tl.store(status + row, token)
    tl.store(status + num_rows + row, is_unfinished)
    tl.store(status + 2 * num_rows + row, is_invalid)
