"""The chosen experts' feed-forwards, read in place and with no wait for the host.

Both `apply_experts` return [terms, tokens, width], already weighted. The next norm sums the terms
as it adds them to the stream.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.main_loop import matrix_products, vector_products
from hfaccel.kernels.gemm.weights import dense_reference, storage_of
from hfaccel.kernels.moe import tiles
from hfaccel.kernels.moe.routing import Routes, group_by_expert
from hfaccel.kernels.operands import Experts
from hfaccel.kernels.runtime import await_inputs, ceil_div, jit, power_of_two, tl
from hfaccel.kernels.swiglu import gated

BAND = 16  # Row tiles that go through an expert's weights together, sharing them in L2.


def apply_experts_reference(x: Tensor, experts: Experts, routes: Routes) -> Tensor:
    return mix_experts_reference(x, experts.matrices, routes)[None]


def mix_experts_reference(
    x: Tensor, matrices: tuple[Any, ...], routes: Routes, activation: Callable[..., Tensor] = F.silu
) -> Tensor:
    """[tokens, width]. Only the chosen experts are dequantised."""
    mixed = torch.zeros_like(x)
    for expert in routes.experts.unique().tolist():
        token, place = (routes.experts == expert).nonzero(as_tuple=True)
        gate, up, down = (dense_reference(role[expert], x.dtype) for role in matrices)
        rows = x[token]
        result = F.linear(activation(F.linear(rows, gate)) * F.linear(rows, up), down)
        mixed.index_add_(0, token, (result * routes.shares[token, place, None]).to(x.dtype))
    return mixed


def apply_experts(x: Tensor, experts: Experts, routes: Routes, few_rows: bool) -> Tensor:
    """With `few_rows` the tiles suit the token count; otherwise they never change."""
    (tokens, top_k), (gate, _, down) = routes.experts.shape, (role[0] for role in experts.matrices)
    (inner_width, width), count = gate.shape, experts.addresses.shape[1]
    pairs, card = tokens * top_k, runtime.card_of(x.device)
    alone = few_rows and tokens == 1
    order, sizes = (None, None) if alone else group_by_expert(routes.experts, count)
    inner, result = x.new_empty(pairs, inner_width), x.new_empty(top_k, tokens, width)
    for source, target, first_half in ((x, inner, True), (inner, result, False)):
        outputs, inputs = target.shape[-1], source.shape[-1]
        like, scales, bits, group = storage_of(gate if first_half else down)
        if alone:
            tile = tiles.lone_expert_tile(
                outputs, inputs, like.itemsize, bits > 0, first_half, card
            )
            row_tiles = pairs
        else:
            per_expert = pairs / count if few_rows else None
            itemsize = max(like.itemsize, x.itemsize)
            tile = tiles.expert_tile(per_expert, inputs, itemsize, bits > 0, first_half, card)
            row_tiles = ceil_div(pairs // tile.rows + min(count, pairs), BAND) * BAND
        _expert_products[(row_tiles * ceil_div(outputs, tile.outputs),)](
            source,
            experts.addresses,
            like,
            *routes,
            order,
            sizes,
            target,
            tokens,
            EXPERTS=count,
            EXPERTS_BLOCK=power_of_two(count),
            TOP_K=top_k,
            INPUTS=inputs,
            OUTPUTS=outputs,
            FIRST_HALF=first_half,
            ALIGNMENT=16 if experts.aligned else like.itemsize,
            SCALED=scales is not None,
            BITS=bits,
            GROUP=group,
            BAND=1 if alone else BAND,
            TILE_ROWS=tile.rows,
            TILE_OUT=tile.outputs,
            TILE_IN=tile.inputs,
            OVERLAP=card.overlaps_launches,
            num_warps=tile.warps,
            num_stages=tile.stages,
            launch_pdl=card.overlaps_launches,
        )
    return result


@jit("tokens")
def _expert_products(
    source: tl.tensor,
    addresses: tl.tensor,
    like: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    order: tl.tensor,
    sizes: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FIRST_HALF: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SCALED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BAND: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first half is gate, up and SwiGLU for each pair; the second is down and the share."""
    output_tiles: tl.constexpr = (OUTPUTS + TILE_OUT - 1) // TILE_OUT
    program = tl.program_id(0)
    row_tile = program // (BAND * output_tiles) * BAND + program % BAND
    output = program // BAND % output_tiles * TILE_OUT + tl.arange(0, TILE_OUT)
    inside = output < OUTPUTS
    await_inputs(OVERLAP, EAGER=False)

    within = tl.arange(0, TILE_ROWS)
    if order is None:  # A row tile is one pair.
        expert, pair, live = tl.load(experts + row_tile), row_tile + within, within == 0
    else:
        every = tl.arange(0, EXPERTS_BLOCK)
        size = tl.load(sizes + every, every < EXPERTS, 0)
        tile_counts = tl.cdiv(size, TILE_ROWS)
        before = tl.cumsum(tile_counts) <= row_tile
        expert = tl.sum(before.to(tl.int32))
        rank = (row_tile - tl.sum(tl.where(before, tile_counts, 0))) * TILE_ROWS + within
        live = rank < tl.sum(tl.where(every == expert, size, 0))
        pair = tl.load(order + tl.sum(tl.where(before, size, 0)) + rank, live, 0)
    if (expert < 0) | (expert >= EXPERTS):
        return

    addresses += expert if FIRST_HALF else 2 * EXPERTS + expert
    first = _rows_of(addresses, like, output, INPUTS, ALIGNMENT, BITS)
    second = first
    if FIRST_HALF:
        second = _rows_of(addresses + EXPERTS, like, output, INPUTS, ALIGNMENT, BITS)
    rows = source + (pair // TOP_K if FIRST_HALF else pair).to(tl.int64)[:, None] * INPUTS
    if order is None:
        sums, up_sums = vector_products(
            rows, first, second, inside, None, 0.0, INPUTS, FIRST_HALF, TILE_IN, False, BITS, GROUP
        )
    else:
        sums, up_sums = matrix_products(
            rows, live, first, second, inside, 0, INPUTS, INPUTS, FIRST_HALF, TILE_IN, BITS, GROUP
        )
    if SCALED:
        sums *= _scales_of(addresses + 3 * EXPERTS, output, inside)
        if FIRST_HALF:
            up_sums *= _scales_of(addresses + 4 * EXPERTS, output, inside)

    if FIRST_HALF:
        sums, target_row = gated(sums, up_sums), pair
    else:
        sums *= tl.load(shares + pair, live, 0.0)[None, :]
        target_row = pair % TOP_K * tokens + pair // TOP_K
    at = target + target_row.to(tl.int64)[None, :] * OUTPUTS + output[:, None]
    tl.store(at, sums.to(target.dtype.element_ty), inside[:, None] & live[None, :])


@jit()
def _rows_of(
    address: tl.tensor,
    like: tl.tensor,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """These outputs' weights, as `products` takes them."""
    matrix = tl.multiple_of(tl.load(address).to(like.dtype), ALIGNMENT)
    if BITS:
        rows = (matrix, output[:, None] * INPUTS)
    else:
        rows = matrix + output.to(tl.int64)[:, None] * INPUTS
    return rows


@jit()
def _scales_of(address: tl.tensor, output: tl.tensor, inside: tl.tensor) -> tl.tensor:
    scales = tl.load(address).to(tl.pointer_type(tl.float32))
    return tl.load(scales + output, inside, 0.0)[:, None]
