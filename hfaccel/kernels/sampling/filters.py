"""Top-k, top-p and min-p for the sampler, by search and not by sorting.

Every filter keeps the tokens above some rank, so the draw is the best candidate that passes:
try the best of all, and if it ranks too low, try the best of those above it.
"""

from __future__ import annotations

from hfaccel.kernels.runtime import jit, tl


@jit()
def best_kept(
    token: tl.tensor,
    row: tl.tuple,
    tops: tl.tensor,
    masses: tl.tensor,
    filters: tl.tuple,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The best draw among the tokens that the filters keep; `token` is the best of all."""
    scores, noise, listed = row
    top_k, top_p, log_min_p = filters
    top = tl.max(tops)
    floor = tl.full((), -3e38, tl.float32)
    if (top_k > 0) & (tl.sum((tops > floor).to(tl.int32)) >= top_k):
        # If k groups reach a score, so do k tokens, and lower groups cannot matter.
        floor, ceiling = tl.min(tl.where(tops > floor, tops, top)), top
        for _ in range(10):
            middle = floor / 2 + ceiling / 2
            enough = tl.sum((tops >= middle).to(tl.int32)) >= top_k
            floor, ceiling = tl.where(enough, middle, floor), tl.where(enough, ceiling, middle)
    worth = (tops >= floor).to(tl.int32)
    tl.store(listed + tl.cumsum(worth) - 1, tl.arange(0, tops.shape[0]), worth == 1)
    tl.debug_barrier()
    search = (scores, listed, tl.sum(worth))

    mass = tl.sum(masses * tl.exp(tops - top))
    if top_k > 0:
        floor = _kth_score(search, top_k, floor, top, VOCAB, GROUP, TILE)
        mass = _mass_above(search, floor, -1, top, VOCAB, GROUP, TILE)
    floor, floor_token = tl.maximum(floor, top + log_min_p), token * 0 - 1

    score = tl.load(scores + token)
    settled, too_low = token < 0, score < floor
    while not settled:
        if too_low:
            token = _best_above(search, noise, floor, floor_token, VOCAB, GROUP, TILE)
            score = tl.load(scores + token)
        too_low = token < 0
        if top_p < 1:
            above = _mass_above(search, score, token, top, VOCAB, GROUP, TILE)
            too_low = (above >= top_p * mass) & (above > 0)
        settled, floor, floor_token = not too_low, score, token
    return token


@jit()
def _load_groups(
    search: tl.tuple, start: tl.tensor, VOCAB: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens and scores of the listed groups from `start` on: [TILE, GROUP]."""
    scores, listed, count = search
    place = start + tl.arange(0, TILE)
    group = tl.load(listed + place, place < count, VOCAB // GROUP + 1)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return token, tl.load(scores + token, token < VOCAB, float("-inf"))


@jit()
def _outranks(
    score: tl.tensor, token: tl.tensor, floor: tl.tensor, floor_token: tl.tensor
) -> tl.tensor:
    """The order of a stable ascending sort: among equal scores, later tokens rank higher."""
    return (score > floor) | ((score == floor) & (token > floor_token))


@jit()
def _kth_score(
    search: tl.tuple,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Bisect, moving each bound to a score that exists so that ties end the search."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        reaching = tl.zeros((TILE, GROUP), tl.int32)
        next_up, next_down = high + reaching, low + reaching
        for start in range(0, search[2], TILE):
            _, score = _load_groups(search, start, VOCAB, GROUP, TILE)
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
    floor: tl.tensor,
    floor_token: tl.tensor,
    top: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((TILE, GROUP), tl.float32)
    for start in range(0, search[2], TILE):
        token, score = _load_groups(search, start, VOCAB, GROUP, TILE)
        mass += tl.where(_outranks(score, token, floor, floor_token), tl.exp(score - top), 0.0)
    return tl.sum(mass)


@jit()
def _best_above(
    search: tl.tuple,
    noise: tl.tensor,
    floor: tl.tensor,
    floor_token: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    best = tl.full((TILE, GROUP), float("-inf"), tl.float32)
    best_token = tl.zeros((TILE, GROUP), tl.int32)
    for start in range(0, search[2], TILE):
        token, score = _load_groups(search, start, VOCAB, GROUP, TILE)
        draw = score - tl.log(tl.load(noise + token, token < VOCAB, 1.0))
        better = _outranks(score, token, floor, floor_token) & (draw > best)
        best, best_token = tl.where(better, draw, best), tl.where(better, token, best_token)
    return tl.min(tl.where(best == tl.max(best), best_token, VOCAB - 1))
