"""Top-k, top-p and min-p for the sampler, by search and not by sorting.

Every filter keeps the tokens above some rank, so the draw is the best candidate that passes:
try the best of all, and if it ranks too low, try the best of those above it.
"""

from __future__ import annotations

from hfaccel.kernels.runtime import constant, jit, tl

# Tokens summarised together, so that searches can skip most of the vocabulary.
GROUP_SIZE = constant(128)


@jit()
def load_scores(row: tl.tuple, token: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """Apply the penalty and the temperature. `row` has logits, seen tokens and those two."""
    logits, seen_tokens, penalty, temperature = row[0], row[1], row[2], row[3]
    mask = token < VOCAB_SIZE
    score = tl.load(logits + token, mask, 0.0).to(tl.float32)
    if seen_tokens is not None:
        penalised = tl.where(score < 0, score * penalty, score / penalty)
        score = tl.where(tl.load(seen_tokens + token, mask), penalised, score)
    # For torch's argmax, NaN is the largest value.
    score = tl.where(score != score, float("inf"), score / temperature)
    return tl.where(mask, score, float("-inf"))


@jit()
def best_filtered_token(
    token: tl.tensor,
    row: tl.tuple,
    noise: tl.tensor,
    groups: tl.tuple,
    listed: tl.tensor,
    params: tl.tuple,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Find the best draw among the tokens that the filters keep; `token` is the best of all.

    groups: each one's best draw and its token, its highest score, and its mass relative to that.
    listed: room for the numbers of the groups that a search reads.
    """
    draws, winners, maxes, masses = groups
    top_k, top_p, log_min_p = params
    max_score = tl.max(maxes)
    lower_bound = tl.full((), -3e38, tl.float32)
    mass = tl.sum(masses * tl.exp(maxes - max_score))
    if top_k > 0:
        lower_bound = _reached_by_k_groups(maxes, top_k, lower_bound, max_score)
        search = _list_groups(listed, maxes >= lower_bound)
        lower_bound = _kth_score(row, search, top_k, lower_bound, max_score, VOCAB_SIZE, TILE)
        mass = _mass_above(row, search, lower_bound, -1, max_score, VOCAB_SIZE, TILE)
    lower_bound, bound_token = tl.maximum(lower_bound, max_score + log_min_p), token * 0 - 1

    score = load_scores(row, token, VOCAB_SIZE)
    settled, too_low = token < 0, score < lower_bound
    while not settled:
        if too_low:
            # A group's winner that ranks high enough rules out every group with a worse one.
            scores = load_scores(row, winners, VOCAB_SIZE)
            passes = _outranks(scores, winners, lower_bound, bound_token)
            may_win = draws >= tl.max(tl.where(passes, draws, float("-inf")))
            search = _list_groups(listed, may_win & (maxes >= lower_bound))
            token = _best_above(
                row, noise, search, lower_bound, bound_token, max_score, VOCAB_SIZE, TILE
            )
            score = load_scores(row, token, VOCAB_SIZE)
        too_low = token < 0
        if top_p < 1:
            search = _list_groups(listed, maxes >= score)
            above = _mass_above(row, search, score, token, max_score, VOCAB_SIZE, TILE)
            too_low = (above >= top_p * mass) & (above > 0)
        settled, lower_bound, bound_token = not too_low, score, token
    return token


@jit()
def _reached_by_k_groups(
    maxes: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """Raise `low`. If k groups reach a score, so do k tokens, and lower groups cannot matter."""
    if tl.sum((maxes > low).to(tl.int32)) >= k:
        low = tl.min(tl.where(maxes > low, maxes, high))
        for _ in range(10):
            middle = low / 2 + high / 2
            enough = tl.sum((maxes >= middle).to(tl.int32)) >= k
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle)
    return low


@jit()
def _list_groups(listed: tl.tensor, is_wanted: tl.tensor) -> tl.tuple:
    """Begin a *search*: the list of the groups that it reads, and their count."""
    ones = is_wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones) - 1, tl.arange(0, ones.shape[0]), is_wanted)
    tl.debug_barrier()
    return listed, tl.sum(ones)


@jit()
def _load_groups(
    row: tl.tuple, search: tl.tuple, start: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load the tokens and scores of a tile of the search's groups: [tile, group_size]."""
    place = start + tl.arange(0, TILE)
    group = tl.load(search[0] + place, place < search[1], VOCAB_SIZE // GROUP_SIZE + 1)
    token = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return token, load_scores(row, token, VOCAB_SIZE)


@jit()
def _outranks(
    score: tl.tensor, token: tl.tensor, lower_bound: tl.tensor, bound_token: tl.tensor
) -> tl.tensor:
    """Compare as a stable ascending sort does: among equal scores, later tokens rank higher."""
    return (score > lower_bound) | ((score == lower_bound) & (token > bound_token))


@jit()
def _kth_score(
    row: tl.tuple,
    search: tl.tuple,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Find the k-th highest score by bisection. Bounds move to real scores, so ties end it."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        reaching = tl.zeros((TILE, GROUP_SIZE), tl.int32)
        next_up, next_down = high + reaching, low + reaching
        for start in range(0, search[1], TILE):
            _, score = _load_groups(row, search, start, VOCAB_SIZE, TILE)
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
    row: tl.tuple,
    search: tl.tuple,
    lower_bound: tl.tensor,
    bound_token: tl.tensor,
    max_score: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((TILE, GROUP_SIZE), tl.float32)
    for start in range(0, search[1], TILE):
        token, score = _load_groups(row, search, start, VOCAB_SIZE, TILE)
        mass += tl.where(
            _outranks(score, token, lower_bound, bound_token), tl.exp(score - max_score), 0.0
        )
    return tl.sum(mass)


@jit()
def _best_above(
    row: tl.tuple,
    noise: tl.tensor,
    search: tl.tuple,
    lower_bound: tl.tensor,
    bound_token: tl.tensor,
    max_score: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    best = tl.full((TILE, GROUP_SIZE), float("-inf"), tl.float32)
    best_token = tl.zeros(best.shape, tl.int32)
    for start in range(0, search[1], TILE):
        token, score = _load_groups(row, search, start, VOCAB_SIZE, TILE)
        draw = (score - max_score) - tl.log(tl.load(noise + token, token < VOCAB_SIZE, 1.0))
        better = _outranks(score, token, lower_bound, bound_token) & (draw > best)
        best, best_token = tl.where(better, draw, best), tl.where(better, token, best_token)
    return tl.min(tl.where(best == tl.max(best), best_token, VOCAB_SIZE - 1))
