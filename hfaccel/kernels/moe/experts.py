"""The routed experts' MLPs, as grouped GEMMs that read the weights in place.

Both `apply_experts` return [addends, tokens, hidden_size], already weighted. The next norm sums the
addends as it adds them to the residual.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import ACTIVATIONS, Activation, act_and_mul
from hfaccel.kernels.gemm.packed.activations import rounded_input
from hfaccel.kernels.gemm.packed.dequantize import dequantize_packed
from hfaccel.kernels.gemm.packed.segmented import Segments, segmented_gemm
from hfaccel.kernels.gemm.packed.tiles import MAX_PACKED_ROWS, max_packed_rows, packed_expert_tile
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedWeight
from hfaccel.kernels.gemm.weights import ChannelScaledWeight, as_packed
from hfaccel.kernels.moe import tiles
from hfaccel.kernels.moe.grouped_gemm import grouped_gemm
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.moe.packed_gemm import packed_grouped_gemm
from hfaccel.kernels.moe.routing import Routing
from hfaccel.kernels.moe.row_tiles import group_by_expert
from hfaccel.kernels.moe.sorted_pairs import SortedPairs
from hfaccel.kernels.operands import Linear

# With so many rows for each expert, and so many products for each of its matrices, a GEMM of its
# own repays a copy of the matrix and the host's launches.
MIN_ROWS_TO_UNPACK = 256
MIN_PRODUCTS_TO_UNPACK = 1 << 33
MIN_TOKENS_TO_UNPACK = 513  # It waits for the device, and a shorter prompt may be in a graph.


def apply_experts_reference(
    x: Tensor, experts: Experts, routing: Routing, pairs_type: type[SortedPairs] = SortedPairs
) -> Tensor:
    if experts.clamped is None:
        activation = ACTIVATIONS[experts.activation]
        return mix_experts_reference(x, experts.matrices, routing, activation, pairs_type)[None]
    gate, up, down = experts.matrices
    alpha, limit = experts.clamped
    pairs = pairs_type(routing, len(down))
    gates, ups = pairs.multiply_gate_up(pairs.gather(x), gate, up)
    if experts.biases:
        bias = experts.biases[0].index_select(0, pairs.experts).to(x.dtype)
        gates = gates + bias[:, ::2]
        ups = ups + bias[:, 1::2]
    gates = gates.clamp(max=limit)
    ups = ups.clamp(-limit, limit)
    rows = pairs.multiply((ups + 1) * (gates * torch.sigmoid(gates * alpha)), down)
    if experts.biases:
        rows += experts.biases[1].index_select(0, pairs.experts)
    return pairs.weighted_sum(rows).to(x.dtype)[None]


def mix_experts_reference(
    x: Tensor,
    matrices: tuple[Any, ...],
    routing: Routing,
    activation: Callable[..., Tensor],
    pairs_type: type[SortedPairs] = SortedPairs,
) -> Tensor:
    """Return the weighted sum of each token's experts."""
    gate, up, down = matrices
    pairs = pairs_type(routing, len(down) if isinstance(down, list | tuple) else down.shape[0])
    gates, ups = pairs.multiply_gate_up(pairs.gather(x), gate, up)
    return pairs.weighted_sum(pairs.multiply(activation(gates) * ups, down)).to(x.dtype)


def apply_experts(x: Tensor, experts: Experts, routing: Routing, skinny: bool) -> Tensor:
    """Run the experts. With `skinny` the tiles suit the token count; otherwise they are fixed."""
    num_tokens, top_k = routing.topk_ids.shape
    num_experts = experts.addresses.shape[1]
    gpu = runtime.gpu_properties(x.device)
    gate, _, down = (role[0] for role in experts.matrices)
    # `as_packed` sees one expert, and another's 8-bit codes and scales may lie anywhere.
    may_pack = experts.aligned or not isinstance(gate, ChannelScaledWeight)
    packed_gate = as_packed(gate, x.dtype) if may_pack else None
    packed_down = as_packed(down, x.dtype)
    is_long = not skinny and _repays_unpacking(x, top_k / num_experts, gate.shape, gpu)
    if (
        packed_gate
        and packed_down
        and experts.clamped is None
        and (is_long or x.dtype not in HALF_DTYPES)
    ):
        return _apply_unpacked_experts(x, experts, routing)
    if packed_gate and packed_down:
        return _apply_packed_experts(x, experts, routing, skinny, (packed_gate, packed_down))
    transposed = experts.clamped is not None
    problems = (
        tiles.ExpertProblem(gate, x.dtype, transposed, gated=True),
        tiles.ExpertProblem(down, x.dtype, transposed, gated=False),
    )
    if skinny and num_tokens == 1:
        gate_up_tile, down_tile = (tiles.one_token_tile(problem, gpu) for problem in problems)
        row_tiles = None
    else:
        rows = num_tokens * top_k / num_experts if skinny else None
        gate_up_tile, down_tile = (tiles.grouped_tile(rows, problem, gpu) for problem in problems)
        tile_m = min(gate_up_tile.m, down_tile.m)  # They differ only if the two formats do.
        gate_up_tile = gate_up_tile._replace(m=tile_m)
        down_tile = down_tile._replace(m=tile_m)
        row_tiles = group_by_expert(routing.topk_ids, num_experts, tile_m, skinny)
    intermediate = x.new_empty(num_tokens * top_k, gate.shape[0])
    result = x.new_empty(top_k, *x.shape)
    grouped_gemm(x, intermediate, experts, routing, row_tiles, gate_up_tile, is_gate_up=True)
    grouped_gemm(intermediate, result, experts, routing, row_tiles, down_tile, is_gate_up=False)
    return result


def _repays_unpacking(
    x: Tensor, share: float, shape: tuple[int, ...], gpu: runtime.GPUProperties
) -> bool:
    """Judge a prefill in which each expert, with matrices of this shape, gets a `share` of x."""
    rows = len(x) * share
    has_tensor_cores = gpu.has_fast_dot or x.dtype == torch.float16
    is_large = rows * math.prod(shape) >= MIN_PRODUCTS_TO_UNPACK or not has_tensor_cores
    return is_large and rows >= MIN_ROWS_TO_UNPACK and len(x) >= MIN_TOKENS_TO_UNPACK


def _apply_unpacked_experts(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    """Unpack one expert at a time."""
    top_k = routing.topk_ids.shape[1]
    gate, up, down = experts.matrices
    pairs = SortedPairs(routing, experts.addresses.shape[1])
    result = x.new_empty(top_k, *x.shape)

    sums_in_order = runtime.gpu_properties(x.device).sums_in_order(x.dtype)

    def multiply(rows: Tensor, matrices: list[Any], activation: Activation | None) -> Tensor:
        weights: list[Any] = [as_packed(matrix, x.dtype) for matrix in matrices]
        rows = rounded_input(rows, weights[0])
        if sums_in_order:  # Down is weighted before it is rounded.
            linears = [Linear(w, None, x.dtype if activation else torch.float32) for w in weights]
            tile = packed_expert_tile(None, weights[0], activation is not None, MAX_PACKED_ROWS)
            return segmented_gemm(rows, linears, Segments(tile.warps_k), activation=activation)[0]
        products = [F.linear(rows, dequantize_packed(weight, x.dtype)) for weight in weights]
        return act_and_mul(products[0], products[1], activation) if activation else products[0]

    for expert, own in enumerate(pairs.order.split(pairs.counts.tolist())):
        if len(own):
            tokens = own // top_k
            choices = own % top_k
            inner = multiply(x[tokens], [gate[expert], up[expert]], experts.activation)
            weights = routing.topk_weights[tokens, choices, None]
            result[choices, tokens] = (
                multiply(inner, [down[expert]], None).mul_(weights).to(x.dtype)
            )
    return result


def _apply_packed_experts(
    x: Tensor,
    experts: Experts,
    routing: Routing,
    skinny: bool,
    weights: tuple[PackedWeight, PackedWeight],
) -> Tensor:
    num_tokens, top_k = routing.topk_ids.shape
    num_experts = experts.addresses.shape[1]
    gate, down = weights
    rows = num_tokens * top_k / num_experts if skinny else None
    max_rows = max_packed_rows(x.dtype, runtime.gpu_properties(x.device))
    gate_up_tile = packed_expert_tile(rows, gate, True, max_rows)
    down_tile = packed_expert_tile(rows, down, False, max_rows)
    row_tiles = None
    if num_tokens > 1 or not skinny:
        row_tiles = group_by_expert(routing.topk_ids, num_experts, down_tile.m, skinny)
    inner = x.new_empty(num_tokens * top_k, gate.shape[0])
    result = x.new_empty(top_k, *x.shape)
    x = rounded_input(x, gate)
    packed_grouped_gemm(x, inner, experts, gate, routing, row_tiles, gate_up_tile, is_gate_up=True)
    inner = rounded_input(inner, down)
    packed_grouped_gemm(
        inner, result, experts, down, routing, row_tiles, down_tile, is_gate_up=False
    )
    return result
