"""Top-k, top-p and min-p for the sampler, by search and not by sorting.

Every filter keeps the tokens above some rank, so the draw is the best candidate that passes:
try the best of all, and if it ranks too low, try the best of those above it.
"""

from __future__ import annotations

from hfaccel.kernels.runtime import jit, tl


@jit()
def best_filtered_token(
    token: tl.tensor,
    row: tl.tuple,
    group_maxes: tl.tensor,
    group_masses: tl.tensor,
    params: tl.tuple,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Find the best draw among the tokens that the filters keep; `token` is the best of all."""
    scores, noise, candidate_groups = row
    top_k, top_p, log_min_p = params
    max_score = tl.max(group_maxes)
    lower_bound = tl.full((), -3e38, tl.float32)
    if (top_k > 0) & (tl.sum((group_maxes > lower_bound).to(tl.int32)) >= top_k):
        # If k groups reach a score, so do k tokens, and lower groups cannot matter.
        lower_bound = tl.min(tl.where(group_maxes > lower_bound, group_maxes, max_score))
        upper_bound = max_score
        for _ in range(10):
            middle = lower_bound / 2 + upper_bound / 2
            enough = tl.sum((group_maxes >= middle).to(tl.int32)) >= top_k
            lower_bound = tl.where(enough, middle, lower_bound)
            upper_bound = tl.where(enough, upper_bound, middle)
    is_candidate = (group_maxes >= lower_bound).to(tl.int32)
    groups = tl.arange(0, group_maxes.shape[0])
    tl.store(candidate_groups + tl.cumsum(is_candidate) - 1, groups, is_candidate == 1)
    tl.debug_barrier()
    search = (scores, candidate_groups, tl.sum(is_candidate))

    mass = tl.sum(group_masses * tl.exp(group_maxes - max_score))
    if top_k > 0:
        lower_bound = _kth_score(
            search, top_k, lower_bound, max_score, VOCAB_SIZE, GROUP_SIZE, TILE
        )
        mass = _mass_above(search, lower_bound, -1, max_score, VOCAB_SIZE, GROUP_SIZE, TILE)
    lower_bound, bound_token = tl.maximum(lower_bound, max_score + log_min_p), token * 0 - 1

    score = tl.load(scores + token)
    settled, too_low = token < 0, score < lower_bound
    while not settled:
        if too_low:
            token = _best_above(
                search, noise, lower_bound, bound_token, VOCAB_SIZE, GROUP_SIZE, TILE
            )
            score = tl.load(scores + token)
        too_low = token < 0
        if top_p < 1:
            above = _mass_above(search, score, token, max_score, VOCAB_SIZE, GROUP_SIZE, TILE)
            too_low = (above >= top_p * mass) & (above > 0)
        settled, lower_bound, bound_token = not too_low, score, token
    return token


@jit()
def _load_groups(
    search: tl.tuple,
    start: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the tokens and scores of the candidate groups from `start` on: [TILE, GROUP_SIZE]."""
    scores, candidate_groups, count = search
    place = start + tl.arange(0, TILE)
    group = tl.load(candidate_groups + place, place < count, VOCAB_SIZE // GROUP_SIZE + 1)
    token = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return token, tl.load(scores + token, token < VOCAB_SIZE, float("-inf"))


@jit()
def _outranks(
    score: tl.tensor, token: tl.tensor, lower_bound: tl.tensor, bound_token: tl.tensor
) -> tl.tensor:
    """Compare as a stable ascending sort does: among equal scores, later tokens rank higher."""
    return (score > lower_bound) | ((score == lower_bound) & (token > bound_token))


@jit()
def _kth_score(
    search: tl.tuple,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Find the k-th highest score by bisection. Bounds move to real scores, so ties end it."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        reaching = tl.zeros((TILE, GROUP_SIZE), tl.int32)
        next_up, next_down = high + reaching, low + reaching
        for start in range(0, search[2], TILE):
            _, score = _load_groups(search, start, VOCAB_SIZE, GROUP_SIZE, TILE)
            reaches = score >= middle
            reaching += reaches.to(tl.int32)
            next_up = tl.where(reaches, tl.minimum(next_up, score), next_up)
            next_down = tl.where(reaches, next_down, tl.maximum(next_down, score))
        if tl.sum(reaching) >= k:
            low = tl.min(next_up)
        else:
            high = tl.max(next_down)
    return low


@jit()
def _mass_above(
    search: tl.tuple,
    lower_bound: tl.tensor,
    bound_token: tl.tensor,
    max_score: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((TILE, GROUP_SIZE), tl.float32)
    for start in range(0, search[2], TILE):
        token, score = _load_groups(search, start, VOCAB_SIZE, GROUP_SIZE, TILE)
        mass += tl.where(
            _outranks(score, token, lower_bound, bound_token), tl.exp(score - max_score), 0.0
        )
    return tl.sum(mass)


@jit()
def _best_above(
    search: tl.tuple,
    noise: tl.tensor,
    lower_bound: tl.tensor,
    bound_token: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    best = tl.full((TILE, GROUP_SIZE), float("-inf"), tl.float32)
    best_token = tl.zeros((TILE, GROUP_SIZE), tl.int32)
    for start in range(0, search[2], TILE):
        token, score = _load_groups(search, start, VOCAB_SIZE, GROUP_SIZE, TILE)
        draw = score - tl.log(tl.load(noise + token, token < VOCAB_SIZE, 1.0))
        better = _outranks(score, token, lower_bound, bound_token) & (draw > best)
        best, best_token = tl.where(better, draw, best), tl.where(better, token, best_token)
    return tl.min(tl.where(best == tl.max(best), best_token, VOCAB_SIZE - 1))
