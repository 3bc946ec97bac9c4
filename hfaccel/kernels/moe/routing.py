"""The choice of each token's experts, and of their weights, from a router's logits."""

from __future__ import annotations

import math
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
    if rule.expert_scales is not None:
        topk_weights = topk_weights * rule.expert_scales[topk_ids]
    return Routing(topk_ids.int(), topk_weights if rule.scale == 1 else topk_weights * rule.scale)


def _outside_top_groups(choice: Tensor, rule: RoutingRule) -> Tensor:
    groups = choice.unflatten(1, (rule.num_groups, -1))
    group_scores = groups.topk(2).values.sum(-1) if rule.sigmoid else groups.amax(-1)
    excluded = torch.ones_like(group_scores, dtype=torch.bool)
    excluded.scatter_(1, group_scores.topk(rule.top_groups, sorted=False).indices, False)
    return excluded[..., None].expand_as(groups).flatten(1)


def route(logits: Tensor, rule: RoutingRule, seq_lens: Tensor | None = None) -> Routing:
    """Choose each token's experts. `seq_lens` [tokens] is 0 for padding rows.

    `logits` is [tokens, experts], or several such addends.
    """
    *addends, num_tokens, num_experts = logits.shape
    routing = Routing(
        *(logits.new_empty(num_tokens, rule.top_k, dtype=t) for t in (torch.int32, torch.float))
    )
    num_groups = rule.num_groups if rule.top_groups < rule.num_groups else 1
    use_pdl = runtime.gpu_properties(logits.device).supports_pdl
    _route[(num_tokens,)](
        logits,
        rule.choice_bias,
        rule.expert_scales,
        seq_lens,
        *routing,
        float(rule.scale),
        NUM_ADDENDS=math.prod(addends),
        NUM_GROUPS=num_groups,
        NUM_GROUPS_PADDED=next_power_of_two(num_groups),
        GROUP_SIZE=num_experts // num_groups,
        GROUP_SIZE_PADDED=next_power_of_two(num_experts // num_groups),
        TOP_GROUPS=rule.top_groups,
        TOP_K=rule.top_k,
        SIGMOID=rule.sigmoid,
        RENORMALIZE=rule.renormalize,
        USE_PDL=use_pdl,
        num_warps=1,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return routing


@jit()
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    seq_lens: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    scale: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_GROUPS_PADDED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    num_experts: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token, slot = tl.program_id(0), tl.arange(0, NUM_GROUPS_PADDED * GROUP_SIZE_PADDED)
    group, member = slot // GROUP_SIZE_PADDED, slot % GROUP_SIZE_PADDED
    expert, exists = group * GROUP_SIZE + member, (group < NUM_GROUPS) & (member < GROUP_SIZE)
    bias = 0.0 if choice_bias is None else tl.load(choice_bias + expert, exists, 0.0).to(tl.float32)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert, exists, 0.0).to(tl.float32)
    pdl_wait(USE_PDL, is_eager=False)

    is_live = True if seq_lens is None else tl.load(seq_lens + token) > 0
    row = logits + token.to(tl.int64) * num_experts
    scores = tl.load(row + expert, exists, float("-inf")).to(tl.float32)
    for _ in tl.static_range(1, NUM_ADDENDS):
        row += tl.num_programs(0) * num_experts
        scores += tl.load(row + expert, exists, 0.0).to(tl.float32)
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    # As in torch's `topk`, NaN is the best. It lives on in `scores`.
    choice = scores + bias
    choice = tl.where(exists, tl.where(choice == choice, choice, float("inf")), float("-inf"))
    if NUM_GROUPS > 1:
        groups = tl.reshape(choice, (NUM_GROUPS_PADDED, GROUP_SIZE_PADDED))
        included = tl.reshape(_in_top_groups(groups, TOP_GROUPS, SIGMOID), slot.shape)
        choice = tl.where(included, choice, float("-inf"))
        if not SIGMOID:
            scores = tl.where(included, scores, 0.0)

    # Integers in the floats' order, because a warp finds their maximum in one instruction.
    bits, taken = choice.to(tl.int32, bitcast=True), -0x7FFFFFFF
    keys = tl.where(exists, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), taken)
    rank = tl.full(slot.shape, TOP_K, tl.int32)
    for index in tl.static_range(TOP_K):
        is_best = slot == tl.min(tl.where(keys == tl.max(keys), slot, slot.shape[0]))
        rank, keys = tl.where(is_best, index, rank), tl.where(is_best, taken, keys)

    is_chosen = rank < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(topk_ids + token * TOP_K + rank, tl.where(is_live, expert, -1), is_chosen)
    tl.store(topk_weights + token * TOP_K + rank, scores * scale, is_chosen)


@jit()
def _in_top_groups(
    groups: tl.tensor, TOP_GROUPS: tl.constexpr, BEST_TWO: tl.constexpr
) -> tl.tensor:
    """Say which of these scores, [groups, experts in each], lie in the best groups."""
    score = tl.max(groups, 1)
    if BEST_TWO:
        is_best = groups == score[:, None]
        second = tl.max(tl.where(is_best, float("-inf"), groups), 1)
        score += tl.where(tl.sum(is_best.to(tl.int32), 1) > 1, score, second)
    group = tl.arange(0, groups.shape[0])
    mine, other = score[:, None], score[None, :]
    is_beaten = (other > mine) | ((other == mine) & (group[None, :] < group[:, None]))
    return tl.broadcast_to((tl.sum(is_beaten.to(tl.int32), 1) < TOP_GROUPS)[:, None], groups.shape)
