"""Projections of a few rows, where reading the weights is the whole cost.

One launch reads up to three weight matrices where they lie. It can take in the norm
before them, and the bias, LoRA update, SwiGLU or residual add after them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.main_loop import matrix_products, vector_products
from hfaccel.kernels.gemm.tiles import MOST_FEW_ROWS, ProjectionTile, vector_tile
from hfaccel.kernels.gemm.weights import Called, Matrix, dense_reference, storage_of
from hfaccel.kernels.operands import Linear, Norm
from hfaccel.kernels.runtime import await_inputs, ceil_div, jit, prefetch, tl
from hfaccel.kernels.swiglu import gated

_HAS_MKL = torch.backends.mkl.is_available()


def linear_reference(
    x: Tensor, linear: Linear, dense: Callable[[Matrix, torch.dtype], Tensor] = dense_reference
) -> Tensor:
    weight, bias, dtype, adapters, _ = linear
    if isinstance(weight, Called):
        result = weight.function(x)
    else:
        result = _product(x, dense(weight, dtype), None if bias is None else bias.to(dtype))
    for down, up, scale in adapters:
        # As in PEFT, the sum is made in the adapter's precision.
        result = result + F.linear(F.linear(x.to(down.dtype), down), up) * scale
    return result.to(dtype) if adapters else result


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL's plain product is up to 2.5 times too slow for a few rows of fp32."""
    rows, (outputs, inputs) = x.shape[0], weight.shape
    if not (4 <= rows <= MOST_FEW_ROWS and x.is_cpu and _HAS_MKL and x.dtype == torch.float32):
        return F.linear(x, weight, bias)
    if rows < 16 and outputs % 16 == 0:  # Strips of weights that stay in the cache.
        strips = weight.view(outputs // 16, 16, inputs)  # A rank's shard may be empty.
        result = torch.bmm(x.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)
    else:
        result = (weight @ x.T.contiguous()).T
    return result.contiguous() if bias is None else result.contiguous().add_(bias)


def project_few_rows(
    x: Tensor,
    linears: Sequence[Linear],
    tile: ProjectionTile,
    *,
    norm: Norm | None = None,
    swiglu: bool = False,
    add_to: Tensor | None = None,
) -> Tensor:
    """Project `x` [rows, inputs] by each linear, which has at most one adapter.

    Their weights are all plain or all scaled. Returns [tile.splits, rows, outputs], to be summed
    over the first dimension. The linears' outputs lie side by side, unless `swiglu` combines
    them. `norm` needs a tile of one row; `swiglu` and `add_to` need one split.
    """
    rows, inputs = x.shape
    card = runtime.card_of(x.device)
    sizes = tuple(linear.outputs for linear in linears)
    written = sizes[:1] if swiglu else sizes
    if add_to is None:
        dtype = linears[0].dtype if tile.splits == 1 else torch.float32
        result = x.new_empty((tile.splits, rows, sum(written)), dtype=dtype)
    else:
        result = add_to[None]

    adapters = [linear.adapters[0] if linear.adapters else None for linear in linears]
    downs = [Linear(adapter.down, None, torch.float32) for adapter in adapters if adapter]
    low_rank = None
    if downs:
        ranks = sum(down.outputs for down in downs)
        low_rank = project_few_rows(x, downs, vector_tile(ranks, inputs, 4, False, card), norm=norm)

    output_tiles = sum(ceil_div(size, tile.outputs) for size in written)
    overlap, stored = card.overlaps_launches, [storage_of(linear.weight) for linear in linears]
    _project[(output_tiles, ceil_div(rows, tile.rows), tile.splits)](
        x,
        tuple(matrix.values for matrix in stored),
        tuple(matrix.scales for matrix in stored),
        tuple(linear.bias for linear in linears),
        low_rank,
        tuple(adapter.up if adapter else None for adapter in adapters),
        tuple(float(adapter.scale) if adapter else 0.0 for adapter in adapters),
        norm.gain if norm else None,
        norm.eps if norm else 0.0,
        result,
        rows,
        SIZES=sizes,
        RANKS=tuple(len(adapter.down) if adapter else 0 for adapter in adapters),
        ALL_RANKS=0 if low_rank is None else low_rank.shape[-1],
        INPUTS=inputs,
        OUTPUTS=sum(written),
        RAGGED=any(size % tile.outputs for size in sizes),
        SWIGLU=swiglu,
        ADD=add_to is not None,
        TILE_ROWS=tile.rows,
        TILE_OUT=tile.outputs,
        TILE_IN=tile.inputs,
        SPLITS=tile.splits,
        OVERLAP=overlap,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=overlap,
    )
    return result


@jit("rows")
def _project(
    x: tl.tensor,
    weights: tl.tuple,
    weight_scales: tl.tuple,
    biases: tl.tuple,
    low_rank: tl.tensor,
    ups: tl.tuple,
    scales: tl.tuple,
    gain: tl.tensor,
    eps: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    SIZES: tl.constexpr,
    RANKS: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RAGGED: tl.constexpr,
    SWIGLU: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Find the matrix (`part`) that this program's outputs belong to.
    tile, part, weight = tl.program_id(0), tl.program_id(0) * 0, weights[0]
    size, first_column, weight_scale = part + SIZES[0], part, weight_scales[0]
    if not SWIGLU:
        for index in tl.static_range(1, len(weights)):
            tiles = tl.cdiv(size, TILE_OUT)
            if (part == index - 1) & (tile >= tiles):
                tile, part, weight = tile - tiles, part + 1, weights[index]
                size, first_column = size * 0 + SIZES[index], first_column + size
                if weight_scales[0] is not None:
                    weight_scale = weight_scales[index]
    output = tile * TILE_OUT + tl.arange(0, TILE_OUT)
    inside = output < size if RAGGED else tl.full((TILE_OUT,), True, tl.int1)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = row < rows

    if weight_scales[0] is not None:  # Loaded here, while the kernel before is still running.
        factors = tl.load(weight_scale + output, inside, 0.0)[:, None]
        up_factors = tl.load(weight_scales[1] + output, inside, 0.0)[:, None] if SWIGLU else 1.0

    starts = output.to(tl.int64)[:, None] * INPUTS
    first, second = weight + starts, weights[len(weights) - 1] + starts
    if TILE_ROWS == 1:
        vector = x + tl.program_id(1) * INPUTS
        sums, up_sums = vector_products(
            vector, first, second, inside, gain, eps, INPUTS, SWIGLU, TILE_IN, OVERLAP
        )
    else:
        share: tl.constexpr = (INPUTS + TILE_IN * SPLITS - 1) // (TILE_IN * SPLITS) * TILE_IN
        begin = tl.program_id(2) * share
        if OVERLAP:
            line: tl.constexpr = 64 if weight_scales[0] is None else 128
            ahead = tl.minimum(begin + tl.arange(0, 4) * line, INPUTS - 1)[None, :]
            lines = tl.minimum(output, size - 1).to(tl.int64)[:, None] * INPUTS + ahead
            prefetch(weight + lines)
            if SWIGLU:
                prefetch(weights[1] + lines)
        await_inputs(OVERLAP, EAGER=False)
        matrix = x + row[:, None] * INPUTS
        sums, up_sums = matrix_products(
            matrix, live, first, second, inside, begin, begin + share, INPUTS, SWIGLU, TILE_IN
        )

    if weight_scales[0] is not None:
        sums, up_sums = sums * factors, up_sums * up_factors

    first_rank = 0
    for index in tl.static_range(len(weights)):
        if biases[index] is not None or ups[index] is not None:
            wanted = inside & (tl.program_id(2) == 0)
            if not SWIGLU:
                wanted &= part == index
            extra = tl.zeros_like(sums)
            if biases[index] is not None:
                extra += tl.load(biases[index] + output, wanted, 0.0).to(tl.float32)[:, None]
            if ups[index] is not None:
                low = low_rank + row * ALL_RANKS + first_rank
                update = _lora_update(low, live, ups[index], output, wanted, RANKS[index])
                extra += scales[index] * update
                first_rank += RANKS[index]
            if SWIGLU and index == 1:
                up_sums += extra
            else:
                sums += extra

    if SWIGLU:
        sums = gated(sums, up_sums)
    result_row = (tl.program_id(2) * rows + row).to(tl.int64)
    at = result + result_row[None, :] * OUTPUTS + (first_column + output)[:, None]
    stored = inside[:, None] & live[None, :]
    if ADD:
        sums += tl.load(at, stored).to(tl.float32)
    tl.store(at, sums, stored)


@jit()
def _lora_update(
    low: tl.tensor,
    live: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    wanted: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """The adapter's second product: [outputs, rows]."""
    update = tl.zeros((output.shape[0], low.shape[0]), tl.float32)
    for start in range(0, RANK, 16):
        rank = start + tl.arange(0, 16)
        inside = (rank < RANK)[None, :]
        at = up + output[:, None] * RANK + rank[None, :]
        weights = tl.load(at, wanted[:, None] & inside, 0.0).to(tl.float32)
        values = tl.load(low[:, None] + rank[None, :], live[:, None] & inside, 0.0)
        if low.shape[0] == 1:
            update += tl.sum(weights * values, 1)[:, None]
        else:
            update = tl.dot(weights, tl.trans(values), update, input_precision="ieee")
    return update
