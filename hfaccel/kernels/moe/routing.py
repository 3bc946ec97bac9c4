"""Softmax and top-k over a router's logits, and the grouping of the choices by expert."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.moe.operands import RoutingRule
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl


class Routing(NamedTuple):
    """Each token's experts. A *pair* is a token and one of its experts, numbered in this layout."""

    topk_ids: Tensor  # [tokens, top_k] int32; -1 for padding rows, which read no expert.
    topk_weights: Tensor  # [tokens, top_k] fp32


def route_reference(logits: Tensor, rule: RoutingRule) -> Routing:
    scores = logits.float().sigmoid() if rule.sigmoid else logits.softmax(-1, dtype=torch.float32)
    choice = scores if rule.choice_bias is None else scores + rule.choice_bias
    if rule.top_groups < rule.num_groups:
        excluded = _outside_top_groups(choice, rule)
        choice = choice.masked_fill(excluded, -torch.inf)
        if not rule.sigmoid:  # As in DeepSeek V2, where the groups hold fewer than `top_k`.
            scores = scores.masked_fill(excluded, 0.0)
    topk_weights, topk_ids = choice.topk(rule.top_k)
    if choice is not scores:
        topk_weights = scores.gather(1, topk_ids)
    if rule.renormalize:
        total = topk_weights.sum(-1, keepdim=True)
        topk_weights /= total + 1e-20 if rule.sigmoid else total
    return Routing(topk_ids.int(), topk_weights if rule.scale == 1 else topk_weights * rule.scale)


def _outside_top_groups(choice: Tensor, rule: RoutingRule) -> Tensor:
    groups = choice.unflatten(1, (rule.num_groups, -1))
    group_scores = groups.topk(2).values.sum(-1) if rule.sigmoid else groups.amax(-1)
    excluded = torch.ones_like(group_scores, dtype=torch.bool)
    excluded.scatter_(1, group_scores.topk(rule.top_groups, sorted=False).indices, False)
    return excluded[..., None].expand_as(groups).flatten(1)


def route(logits: Tensor, rule: RoutingRule, seq_lens: Tensor | None = None) -> Routing:
    """Choose each token's experts. `seq_lens` [tokens] is 0 for padding rows."""
    (num_tokens, num_experts), (top_k, renormalize) = logits.shape, rule[:2]
    routing = Routing(
        *(logits.new_empty(num_tokens, top_k, dtype=t) for t in (torch.int32, torch.float))
    )
    use_pdl = runtime.gpu_properties(logits.device).supports_pdl
    _route[(num_tokens,)](
        logits,
        seq_lens,
        *routing,
        NUM_EXPERTS=num_experts,
        NUM_EXPERTS_PADDED=next_power_of_two(num_experts),
        TOP_K=top_k,
        TOP_K_PADDED=next_power_of_two(top_k),
        RENORMALIZE=renormalize,
        USE_PDL=use_pdl,
        num_warps=1,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return routing


def group_by_expert(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Return the pairs sorted by expert, and how many each expert has."""
    sorted_pairs = topk_ids.new_empty(topk_ids.numel())
    pairs_per_expert = topk_ids.new_empty(num_experts)
    use_pdl = runtime.gpu_properties(topk_ids.device).supports_pdl
    _group_by_expert[(num_experts,)](
        topk_ids,
        sorted_pairs,
        pairs_per_expert,
        len(sorted_pairs),
        TILE=1024,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return sorted_pairs, pairs_per_expert


@jit()
def _route(
    logits: tl.tensor,
    seq_lens: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_EXPERTS_PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert, rank = tl.arange(0, NUM_EXPERTS_PADDED), tl.arange(0, TOP_K_PADDED)
    pdl_wait(USE_PDL, EAGER=False)
    scores = tl.load(logits + token * NUM_EXPERTS + expert, expert < NUM_EXPERTS, float("-inf"))
    weights = tl.exp(scores.to(tl.float32) - tl.max(scores.to(tl.float32)))
    denominator = tl.sum(weights)
    # NaN still has to choose experts that exist; it lives on in `denominator`.
    remaining = tl.where(expert < NUM_EXPERTS, tl.where(weights == weights, weights, 0.0), -1.0)
    chosen_ids = tl.zeros((TOP_K_PADDED,), tl.int32)
    chosen_weights = tl.zeros((TOP_K_PADDED,), tl.float32)
    for index in tl.static_range(TOP_K):
        best_weight = tl.max(remaining)
        best = tl.min(tl.where(remaining == best_weight, expert, NUM_EXPERTS))
        chosen_ids = tl.where(rank == index, best, chosen_ids)
        chosen_weights = tl.where(rank == index, best_weight / denominator, chosen_weights)
        remaining = tl.where(expert == best, -1.0, remaining)
    if RENORMALIZE:
        chosen_weights /= tl.sum(chosen_weights)
    if seq_lens is not None:
        chosen_ids = tl.where(tl.load(seq_lens + token) > 0, chosen_ids, -1)
    tl.store(topk_ids + token * TOP_K + rank, chosen_ids, rank < TOP_K)
    tl.store(topk_weights + token * TOP_K + rank, chosen_weights, rank < TOP_K)


@jit("num_pairs")
def _group_by_expert(
    topk_ids: tl.tensor,
    sorted_pairs: tl.tensor,
    pairs_per_expert: tl.tensor,
    num_pairs: tl.tensor,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    expert, offsets = tl.program_id(0), tl.arange(0, TILE)
    pdl_wait(USE_PDL, EAGER=False)
    earlier = tl.zeros((TILE,), tl.int32)
    for start in range(0, num_pairs, TILE):
        choice = tl.load(topk_ids + start + offsets, start + offsets < num_pairs, -1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
    begin = tl.sum(earlier)
    end = begin
    for start in range(0, num_pairs, TILE):
        choice = tl.load(topk_ids + start + offsets, start + offsets < num_pairs, -1)
        mine = (choice == expert).to(tl.int32)
        tl.store(sorted_pairs + end + tl.cumsum(mine) - 1, start + offsets, mine == 1)
        end += tl.sum(mine)
    tl.store(pairs_per_expert + expert, end - begin)
