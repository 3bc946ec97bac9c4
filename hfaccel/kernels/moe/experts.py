"""The routed experts' MLPs, as grouped GEMMs that read the weights in place with no host sync.

Both `apply_experts` return [addends, tokens, hidden_size], already weighted. The next norm sums the
addends as it adds them to the residual.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import silu_and_mul
from hfaccel.kernels.gemm.main_loop import gemm_main_loop, gemv_main_loop
from hfaccel.kernels.gemm.weights import storage_of
from hfaccel.kernels.moe import tiles
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.moe.routing import Routing, group_by_expert
from hfaccel.kernels.moe.sorted_pairs import SortedPairs
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, pdl_wait, tl

GROUP_M = 16  # Row tiles that go through an expert's weights together, sharing them in L2.


def apply_experts_reference(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    if experts.clamped is None:
        return mix_experts_reference(x, experts.matrices, routing)[None]
    (gate, up, down), (alpha, limit) = experts.matrices, experts.clamped
    pairs = SortedPairs(routing, len(down))
    gates, ups = pairs.multiply_gate_up(pairs.gather(x), gate, up)
    if experts.biases:
        bias = experts.biases[0].index_select(0, pairs.experts).to(x.dtype)
        gates, ups = gates + bias[:, ::2], ups + bias[:, 1::2]
    gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    rows = pairs.multiply((ups + 1) * (gates * torch.sigmoid(gates * alpha)), down)
    if experts.biases:
        rows += experts.biases[1].index_select(0, pairs.experts)
    return pairs.weighted_sum(rows).to(x.dtype)[None]


def mix_experts_reference(
    x: Tensor,
    matrices: tuple[Any, ...],
    routing: Routing,
    activation: Callable[..., Tensor] = F.silu,
) -> Tensor:
    """Return the weighted sum of each token's experts."""
    gate, up, down = matrices
    pairs = SortedPairs(routing, len(down) if isinstance(down, list) else down.shape[0])
    gates, ups = pairs.multiply_gate_up(pairs.gather(x), gate, up)
    return pairs.weighted_sum(pairs.multiply(activation(gates) * ups, down)).to(x.dtype)


def apply_experts(x: Tensor, experts: Experts, routing: Routing, skinny: bool) -> Tensor:
    """Run the experts. With `skinny` the tiles suit the token count; otherwise they are fixed."""
    num_tokens, top_k = routing.topk_ids.shape
    gate, _, down = (role[0] for role in experts.matrices)
    (intermediate_size, hidden_size), num_experts = gate.shape, experts.addresses.shape[1]
    num_pairs, gpu = num_tokens * top_k, runtime.gpu_properties(x.device)
    is_gemv = skinny and num_tokens == 1
    sorted_pairs = pairs_per_expert = None
    if not is_gemv:
        sorted_pairs, pairs_per_expert = group_by_expert(routing.topk_ids, num_experts)
    intermediate = x.new_empty(num_pairs, intermediate_size)
    result = x.new_empty(top_k, num_tokens, hidden_size)
    for source, target, is_gate_up in ((x, intermediate, True), (intermediate, result, False)):
        out_features, in_features = target.shape[-1], source.shape[-1]
        sample_weight, scales, bits, group_size = storage_of(gate if is_gate_up else down)
        if is_gemv:
            tile = tiles.expert_gemv_tile(
                out_features, in_features, sample_weight.itemsize, bits > 0, is_gate_up, gpu
            )
            row_tiles = num_pairs
        else:
            per_expert = num_pairs / num_experts if skinny else None
            itemsize = max(sample_weight.itemsize, x.itemsize)
            tile = tiles.expert_gemm_tile(
                per_expert, in_features, itemsize, bits > 0, is_gate_up, gpu
            )
            max_row_tiles = num_pairs // tile.m + min(num_experts, num_pairs)
            row_tiles = ceil_div(max_row_tiles, GROUP_M) * GROUP_M
        _grouped_gemm[(row_tiles * ceil_div(out_features, tile.n),)](
            source,
            experts.addresses,
            sample_weight,
            *routing,
            sorted_pairs,
            pairs_per_expert,
            target,
            num_tokens,
            NUM_EXPERTS=num_experts,
            NUM_EXPERTS_PADDED=next_power_of_two(num_experts),
            TOP_K=top_k,
            K=in_features,
            N=out_features,
            IS_GATE_UP=is_gate_up,
            ALIGNMENT=16 if experts.aligned else sample_weight.itemsize,
            SCALED=scales is not None,
            BITS=bits,
            GROUP_SIZE=group_size,
            GROUP_M=1 if is_gemv else GROUP_M,
            TILE_M=tile.m,
            TILE_N=tile.n,
            TILE_K=tile.k,
            USE_PDL=gpu.supports_pdl,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            launch_pdl=gpu.supports_pdl,
            enable_fp_fusion=True,
        )
    return result


@jit("num_tokens")
def _grouped_gemm(
    source: tl.tensor,
    addresses: tl.tensor,
    sample_weight: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    sorted_pairs: tl.tensor,
    pairs_per_expert: tl.tensor,
    target: tl.tensor,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_EXPERTS_PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    IS_GATE_UP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SCALED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_M: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute gate, up and SwiGLU for each pair, or else down and the routing weight."""
    output_tiles: tl.constexpr = (N + TILE_N - 1) // TILE_N
    program = tl.program_id(0)
    row_tile = program // (GROUP_M * output_tiles) * GROUP_M + program % GROUP_M
    n_offsets = program // GROUP_M % output_tiles * TILE_N + tl.arange(0, TILE_N)
    n_mask = n_offsets < N
    pdl_wait(USE_PDL, EAGER=False)

    m_offsets = tl.arange(0, TILE_M)
    if sorted_pairs is None:  # A row tile is one pair.
        expert, pair, m_mask = tl.load(topk_ids + row_tile), row_tile + m_offsets, m_offsets == 0
    else:
        every = tl.arange(0, NUM_EXPERTS_PADDED)
        size = tl.load(pairs_per_expert + every, every < NUM_EXPERTS, 0)
        tile_counts = tl.cdiv(size, TILE_M)
        before = tl.cumsum(tile_counts) <= row_tile
        expert = tl.sum(before.to(tl.int32))
        rank = (row_tile - tl.sum(tl.where(before, tile_counts, 0))) * TILE_M + m_offsets
        m_mask = rank < tl.sum(tl.where(every == expert, size, 0))
        pair = tl.load(sorted_pairs + tl.sum(tl.where(before, size, 0)) + rank, m_mask, 0)
    if (expert < 0) | (expert >= NUM_EXPERTS):
        return

    addresses += expert if IS_GATE_UP else 2 * NUM_EXPERTS + expert
    weight_rows = _rows_of(addresses, sample_weight, n_offsets, K, ALIGNMENT, BITS)
    up_rows = weight_rows
    if IS_GATE_UP:
        up_rows = _rows_of(addresses + NUM_EXPERTS, sample_weight, n_offsets, K, ALIGNMENT, BITS)
    rows = source + (pair // TOP_K if IS_GATE_UP else pair).to(tl.int64)[:, None] * K
    if sorted_pairs is None:
        acc, up_acc = gemv_main_loop(
            rows,
            weight_rows,
            up_rows,
            n_mask,
            None,
            K,
            IS_GATE_UP,
            TILE_K,
            False,
            BITS,
            GROUP_SIZE,
        )
    else:
        acc, up_acc = gemm_main_loop(
            rows,
            m_mask,
            weight_rows,
            up_rows,
            n_mask,
            0,
            K,
            K,
            IS_GATE_UP,
            TILE_K,
            BITS,
            GROUP_SIZE,
        )
    if SCALED:
        acc *= _scales_of(addresses + 3 * NUM_EXPERTS, n_offsets, n_mask)
        if IS_GATE_UP:
            up_acc *= _scales_of(addresses + 4 * NUM_EXPERTS, n_offsets, n_mask)

    if IS_GATE_UP:
        acc, target_row = silu_and_mul(acc, up_acc), pair
    else:
        acc *= tl.load(topk_weights + pair, m_mask, 0.0)[None, :]
        target_row = pair % TOP_K * num_tokens + pair // TOP_K
    pointers = target + target_row.to(tl.int64)[None, :] * N + n_offsets[:, None]
    tl.store(pointers, acc.to(target.dtype.element_ty), n_mask[:, None] & m_mask[None, :])


@jit()
def _rows_of(
    address: tl.tensor,
    sample_weight: tl.tensor,
    n_offsets: tl.tensor,
    K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Point at these outputs' rows of weights, as the main loops take them."""
    matrix = tl.multiple_of(tl.load(address).to(sample_weight.dtype), ALIGNMENT)
    if BITS:
        rows = (matrix, n_offsets[:, None] * K)
    else:
        rows = matrix + n_offsets.to(tl.int64)[:, None] * K
    return rows


@jit()
def _scales_of(address: tl.tensor, n_offsets: tl.tensor, n_mask: tl.tensor) -> tl.tensor:
    scales = tl.load(address).to(tl.pointer_type(tl.float32))
    return tl.load(scales + n_offsets, n_mask, 0.0)[:, None]
