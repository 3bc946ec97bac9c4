"""Softmax and top-k over a router's logits, and the grouping of the choices by expert."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import await_inputs, jit, power_of_two, tl


class Routes(NamedTuple):
    """A *pair* is a token and one of its choices, numbered as these are laid out."""

    experts: Tensor  # [tokens, top_k] int32; -1 for a graph's filler, which reads no expert.
    shares: Tensor  # [tokens, top_k] fp32


def route_reference(logits: Tensor, top_k: int, renormalise: bool) -> Routes:
    shares, experts = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    return Routes(experts.int(), shares / shares.sum(-1, keepdim=True) if renormalise else shares)


def route(logits: Tensor, top_k: int, renormalise: bool, live: Tensor | None = None) -> Routes:
    """`live` [tokens] is 0 for filler."""
    tokens, count = logits.shape
    routes = Routes(*(logits.new_empty(tokens, top_k, dtype=t) for t in (torch.int32, torch.float)))
    overlap = runtime.card_of(logits.device).overlaps_launches
    _route[(tokens,)](
        logits,
        live,
        *routes,
        EXPERTS=count,
        EXPERTS_BLOCK=power_of_two(count),
        TOP_K=top_k,
        TOP_BLOCK=power_of_two(top_k),
        RENORMALISE=renormalise,
        OVERLAP=overlap,
        num_warps=1,
        launch_pdl=overlap,
    )
    return routes


def group_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The pairs in order of their experts, and how many each expert has."""
    order, sizes = experts.new_empty(experts.numel()), experts.new_empty(count)
    overlap = runtime.card_of(experts.device).overlaps_launches
    _group_by_expert[(count,)](
        experts, order, sizes, len(order), BLOCK=1024, OVERLAP=overlap, launch_pdl=overlap
    )
    return order, sizes


@jit()
def _route(
    logits: tl.tensor,
    live: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
    RENORMALISE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, expert, place = tl.program_id(0), tl.arange(0, EXPERTS_BLOCK), tl.arange(0, TOP_BLOCK)
    await_inputs(OVERLAP, EAGER=False)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    weights = tl.exp(scores.to(tl.float32) - tl.max(scores.to(tl.float32)))
    total = tl.sum(weights)
    # NaN still has to choose experts that exist; it lives on in `total`.
    left = tl.where(expert < EXPERTS, tl.where(weights == weights, weights, 0.0), -1.0)
    chosen, share = tl.zeros((TOP_BLOCK,), tl.int32), tl.zeros((TOP_BLOCK,), tl.float32)
    for index in tl.static_range(TOP_K):
        top = tl.max(left)
        best = tl.min(tl.where(left == top, expert, EXPERTS))
        chosen = tl.where(place == index, best, chosen)
        share = tl.where(place == index, top / total, share)
        left = tl.where(expert == best, -1.0, left)
    if RENORMALISE:
        share /= tl.sum(share)
    if live is not None:
        chosen = tl.where(tl.load(live + token) > 0, chosen, -1)
    tl.store(experts + token * TOP_K + place, chosen, place < TOP_K)
    tl.store(shares + token * TOP_K + place, share, place < TOP_K)


@jit("pairs")
def _group_by_expert(
    experts: tl.tensor,
    order: tl.tensor,
    sizes: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert, within = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(OVERLAP, EAGER=False)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        choice = tl.load(experts + start + within, start + within < pairs, -1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
    begin = tl.sum(earlier)
    end = begin
    for start in range(0, pairs, BLOCK):
        choice = tl.load(experts + start + within, start + within < pairs, -1)
        mine = (choice == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine) - 1, start + within, mine == 1)
        end += tl.sum(mine)
    tl.store(sizes + expert, end - begin)
