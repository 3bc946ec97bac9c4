"""Joins the results of programs that each attended to a part of one context."""

from __future__ import annotations

from hfaccel.kernels.runtime import jit, tl


@jit()
def merge_splits(
    result: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    num_splits: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    NUM_WARPS: tl.constexpr,
) -> None:
    """Average the splits' outputs by their log-sum-exp. Other SMs wrote them, so skip L1."""
    REGISTERS: tl.constexpr = 4096 * min(NUM_WARPS, 2)
    AT_ONCE: tl.constexpr = min(max(REGISTERS // (GROUP_SIZE_PADDED * HEAD_DIM_PADDED), 1), 16)
    group_head = tl.arange(0, GROUP_SIZE_PADDED)[:, None]
    dim = tl.arange(0, HEAD_DIM_PADDED)
    running_max = tl.full((GROUP_SIZE_PADDED,), -1e30, tl.float32)
    running_sum = tl.zeros((GROUP_SIZE_PADDED,), tl.float32)
    acc = tl.zeros((GROUP_SIZE_PADDED, HEAD_DIM_PADDED), tl.float32)
    for start in range(0, num_splits, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[None, :]
        offsets = split * GROUP_SIZE + group_head
        split_mask = (split < num_splits) & (group_head < GROUP_SIZE)
        lse = tl.load(split_lse + offsets, split_mask, -1e30, cache_modifier=".cg")
        pointers = split_outputs + offsets[:, :, None] * HEAD_DIM_PADDED + dim[None, None, :]
        values = tl.load(pointers, split_mask[:, :, None], 0.0, cache_modifier=".cg")
        new_max = tl.maximum(running_max, tl.max(lse, 1))
        weights, rescale = tl.exp2(lse - new_max[:, None]), tl.exp2(running_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(values * weights[:, :, None], 1)
        running_max, running_sum = new_max, running_sum * rescale + tl.sum(weights, 1)
    mask = (group_head < GROUP_SIZE) & (dim[None, :] < HEAD_DIM)
    tl.store(result + group_head * HEAD_DIM + dim[None, :], acc / running_sum[:, None], mask)
