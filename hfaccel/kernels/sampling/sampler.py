"""From logits to the next token: penalty, temperature, filters, the draw, padding and EOS.

`torch.multinomial` returns argmax(probability / noise) for exponential noise, which is
argmax(score - log(noise)). Given torch's noise, this module therefore draws torch's token.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div, jit, power_of_two, tl
from hfaccel.kernels.sampling.filters import best_kept

GROUP = 128  # Tokens summarised together, so that searches can skip most of the vocabulary.


class Filters(NamedTuple):
    """Applied in this order."""

    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Rows(NamedTuple):
    """The state of the batch."""

    logit_rows: Tensor  # [batch] Each row's place in the logits; arbitrary once it is padded.
    unfinished: Tensor  # [batch] 1 or 0.
    seen: Tensor | None  # [batch, vocab] The tokens to penalise; the new one is added.
    eos_ids: Tensor | None
    pad_id: int | None  # What finished rows get; None lets them go on.


def next_tokens_reference(
    logits: Tensor, noise: Tensor | None, filters: Filters, rows: Rows
) -> Tensor:
    scores = logits[rows.logit_rows].float()
    if rows.seen is not None:
        penalised = torch.where(scores < 0, scores * filters.penalty, scores / filters.penalty)
        scores = torch.where(rows.seen, penalised, scores)
    scores = scores / filters.temperature
    broken = torch.zeros_like(rows.unfinished)
    if noise is None:
        tokens = scores.argmax(-1)
    else:
        probabilities = _filter_reference(scores, filters).softmax(-1)
        tokens = (probabilities / noise).argmax(-1)
        broken = probabilities.isnan().any(-1).long()

    unfinished = rows.unfinished
    if rows.pad_id is not None:
        tokens, broken = torch.where(unfinished == 1, tokens, rows.pad_id), broken * unfinished
    if rows.seen is not None:
        rows.seen.scatter_(1, tokens[:, None].clamp(0, scores.shape[1] - 1), True)
    if rows.eos_ids is not None:
        unfinished = unfinished * ~torch.isin(tokens, rows.eos_ids)
    return torch.stack([tokens, unfinished, broken])


def _filter_reference(scores: Tensor, filters: Filters) -> Tensor:
    if 0 < filters.top_k < scores.shape[1]:
        least = scores.topk(filters.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < least, -math.inf)
    if filters.top_p < 1:
        ascending, order = scores.sort(stable=True)
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - filters.top_p
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    if filters.min_p > 0:
        probabilities = scores.softmax(-1)
        least = filters.min_p * probabilities.amax(-1, keepdim=True)
        scores = scores.masked_fill(probabilities < least, -math.inf)
    return scores


def next_tokens(logits: Tensor, noise: Tensor | None, filters: Filters, rows: Rows) -> Tensor:
    """Choose from contiguous `logits`, greedily unless there is `noise` [batch, vocab].

    Returns [3, batch]: the tokens, which rows are still unfinished, and which rows had no
    distribution to draw from.
    """
    batch, vocab = len(rows.unfinished), logits.shape[1]
    groups = ceil_div(vocab, GROUP)
    top_k = filters.top_k if filters.top_k < vocab else 0
    filtered = noise is not None and (top_k > 0 or filters.top_p < 1 or filters.min_p > 0)
    scores = logits.new_empty((batch, vocab), dtype=torch.float32) if filtered else None
    # Per group: the best draw, the highest score and the mass relative to that score.
    summaries = logits.new_empty((batch, 3, groups), dtype=torch.float32)
    # Per group: the best draw's token. Then the list of groups worth searching.
    indices = logits.new_empty((batch, 2, groups), dtype=torch.int32)
    status = rows.unfinished.new_empty(3, batch)
    pads = rows.pad_id is not None
    _summarise[(batch, ceil_div(groups, 16))](
        logits,
        rows.logit_rows,
        rows.unfinished,
        rows.seen,
        noise,
        scores,
        summaries,
        indices,
        float(filters.penalty),
        float(filters.temperature),
        PADS=pads,
        VOCAB=vocab,
        GROUPS=groups,
        GROUP=GROUP,
        TILE=16,
    )
    _choose[(batch,)](
        scores,
        noise,
        summaries,
        indices,
        rows.unfinished,
        rows.seen,
        rows.eos_ids,
        status,
        0 if rows.eos_ids is None else len(rows.eos_ids),
        rows.pad_id or 0,
        top_k,
        float(filters.top_p),
        math.log(filters.min_p) if filters.min_p > 0 else -math.inf,
        PADS=pads,
        VOCAB=vocab,
        GROUPS=groups,
        GROUPS_BLOCK=power_of_two(groups),
        GROUP=GROUP,
        TILE=min(power_of_two(groups), 64),
        num_warps=16 if filtered else 4,
    )
    return status


@jit("unfinished")
def _summarise(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    unfinished: tl.tensor,
    seen: tl.tensor,
    noise: tl.tensor,
    scores: tl.tensor,
    summaries: tl.tensor,
    indices: tl.tensor,
    penalty: tl.tensor,
    temperature: tl.tensor,
    PADS: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if PADS:
        if tl.load(unfinished + row) == 0:
            return
    group = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside, at = token < VOCAB, row * VOCAB + token
    score = tl.load(logits + tl.load(logit_rows + row) * VOCAB + token, inside).to(tl.float32)
    if seen is not None:
        penalised = tl.where(score < 0, score * penalty, score / penalty)
        score = tl.where(tl.load(seen + at, inside), penalised, score)
    # For torch's argmax, NaN is the largest value.
    score = tl.where(score != score, float("inf"), score / temperature)
    score = tl.where(inside, score, float("-inf"))
    draw = score if noise is None else score - tl.log(tl.load(noise + at, inside, 1.0))

    summaries += row * 3 * GROUPS + group
    best = tl.max(draw, 1)
    best_token = tl.min(tl.where(draw == best[:, None], token, VOCAB - 1), 1)
    tl.store(summaries, best, group < GROUPS)
    tl.store(indices + row * 2 * GROUPS + group, best_token, group < GROUPS)
    if scores is not None:
        top = tl.max(score, 1)
        mass = tl.sum(tl.exp(score - tl.maximum(top, -3e38)[:, None]), 1)
        tl.store(scores + at, score, inside)
        tl.store(summaries + GROUPS, top, group < GROUPS)
        tl.store(summaries + 2 * GROUPS, mass, group < GROUPS)


@jit("unfinished", "eos_count", "pad_id", "top_k")
def _choose(
    scores: tl.tensor,
    noise: tl.tensor,
    summaries: tl.tensor,
    indices: tl.tensor,
    unfinished: tl.tensor,
    seen: tl.tensor,
    eos_ids: tl.tensor,
    status: tl.tensor,
    eos_count: tl.tensor,
    pad_id: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    log_min_p: tl.tensor,
    PADS: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, batch = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    going = tl.load(unfinished + row)
    token, broken = pad_id, going < 0
    if (going == 1) | (not PADS):
        summaries += row * 3 * GROUPS
        indices += row * 2 * GROUPS
        group = tl.arange(0, GROUPS_BLOCK)
        draws = tl.load(summaries + group, group < GROUPS, float("-inf"))
        tokens = tl.load(indices + group, group < GROUPS, VOCAB - 1)
        best = tl.max(draws)
        token = tl.min(tl.where(draws == best, tokens, VOCAB - 1))
        if noise is not None:
            broken = tl.abs(best) == float("inf")
        if scores is not None:
            if not broken:
                tops = tl.load(summaries + GROUPS + group, group < GROUPS, float("-inf"))
                masses = tl.load(summaries + 2 * GROUPS + group, group < GROUPS, 0.0)
                token = best_kept(
                    token,
                    (scores + row * VOCAB, noise + row * VOCAB, indices + GROUPS),
                    tops,
                    masses,
                    (top_k, top_p, log_min_p),
                    VOCAB,
                    GROUP,
                    TILE,
                )
        if seen is not None:
            tl.store(seen + row * VOCAB + token, True)
    if eos_ids is not None:
        for index in range(eos_count):
            going = tl.where(tl.load(eos_ids + index) == token, 0, going)
    tl.store(status + row, token)
    tl.store(status + batch + row, going)
    tl.store(status + 2 * batch + row, broken)
