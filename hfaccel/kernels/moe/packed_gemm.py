"""`grouped_gemm` for packed weights."""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.main_loop import own_row, packed_main_loop
from hfaccel.kernels.gemm.packed.tiles import PackedTile
from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.kernels.moe.grouped_gemm import GROUP_M, gating
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.moe.routing import Routing
from hfaccel.kernels.moe.row_tiles import RowTiles
from hfaccel.kernels.runtime import ceil_div, jit, pdl_wait, tl


def packed_grouped_gemm(
    source: Tensor,
    target: Tensor,
    experts: Experts,
    weight: PackedWeight,
    routing: Routing,
    row_tiles: RowTiles | None,
    tile: PackedTile,
    is_gate_up: bool,
) -> None:
    """Do as `grouped_gemm` does. `weight` is any expert's gate or down."""
    num_tokens, top_k = routing.topk_ids.shape
    out_features = target.shape[-1]
    tile_experts, tile_sizes, tile_pairs = row_tiles or (routing.topk_ids, None, None)
    num_row_tiles = tile_experts.numel()
    group_m = 1 if row_tiles is None else GROUP_M
    use_pdl = runtime.gpu_properties(source.device).supports_pdl
    _packed_grouped_gemm[(ceil_div(num_row_tiles, group_m) * group_m * out_features // tile.n,)](
        source,
        experts.addresses,
        weight.tensors,
        experts.biases[0 if is_gate_up else 1] if experts.biases else None,
        tuple(map(float, experts.clamped)) if experts.clamped else None,
        routing.topk_weights,
        (tile_experts, tile_sizes, tile_pairs),
        target,
        num_tokens,
        num_row_tiles,
        NUM_EXPERTS=experts.addresses.shape[1],
        TOP_K=top_k,
        K=source.shape[-1],
        N=out_features,
        IS_GATE_UP=is_gate_up,
        ACTIVATION=experts.activation,
        GROUP_M=group_m,
        LOAD=weight.format.load,
        UNPACK=weight.format.unpack,
        LOAD_SCALES=None if weight.packing.group_size else weight.format.load_output_scales,
        OUTPUT_AT=weight.format.output_at,
        PACKING=weight.packing,
        TILE=tile,
        USE_PDL=use_pdl,
        num_warps=tile.num_warps,
        num_stages=1,
        launch_pdl=use_pdl,
        enable_fp_fusion=False,
    )


@jit("num_tokens", "num_row_tiles")
def _packed_grouped_gemm(
    source: tl.tensor,
    addresses: tl.tensor,
    samples: tl.tuple,
    biases: tl.tensor,
    clamped: tl.tuple,
    topk_weights: tl.tensor,
    row_tiles: tl.tuple,
    target: tl.tensor,
    num_tokens: tl.tensor,
    num_row_tiles: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    IS_GATE_UP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP_M: tl.constexpr,
    LOAD: tl.constexpr,
    UNPACK: tl.constexpr,
    LOAD_SCALES: tl.constexpr,
    OUTPUT_AT: tl.constexpr,
    PACKING: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILE_M: tl.constexpr = TILE.m
    TILE_N: tl.constexpr = 8 * TILE.rows * TILE.warps_n
    program = tl.program_id(0)
    row_tile = program // (GROUP_M * N // TILE_N) * GROUP_M + program % GROUP_M
    n_start = program // GROUP_M % (N // TILE_N) * TILE_N
    # Down finds its routing written, as in `grouped_gemm`, and waits in the main loop.
    pdl_wait(USE_PDL and IS_GATE_UP, is_eager=False)
    if row_tile >= num_row_tiles:
        return
    expert = tl.load(row_tiles[0] + row_tile, cache_modifier=".cg")
    size = 1 if row_tiles[1] is None else tl.load(row_tiles[1] + row_tile, cache_modifier=".cg")
    if expert < 0:
        return

    matrices, rows = (), ()
    for role in tl.static_range(0 if IS_GATE_UP else 2, 2 if IS_GATE_UP else 3):
        tensors = ()
        for index in tl.static_range(len(samples)):
            address = tl.load(addresses + (3 * index + role) * NUM_EXPERTS + expert)
            tensors += (address.to(samples[index].dtype),)
        matrices += (tensors,)
    for start in tl.static_range(0, TILE_M, 8):
        own = _pairs(row_tiles[2], row_tile, tl.minimum(start + own_row(TILE), size - 1), TILE_M)
        rows += (own // TOP_K if IS_GATE_UP else own,)
    sums = packed_main_loop(
        source,
        rows,
        matrices,
        n_start,
        N,
        K,
        LOAD,
        UNPACK,
        PACKING,
        TILE,
        USE_PDL and not IS_GATE_UP,
    )

    n, m = n_start + tl.arange(0, TILE_N)[:, None], tl.arange(0, TILE_M)[None, :]
    if OUTPUT_AT is not None:
        n = OUTPUT_AT(n, PACKING)
    acc, pair = sums[0], _pairs(row_tiles[2], row_tile, tl.minimum(m, size - 1), TILE_M)
    if LOAD_SCALES is not None:
        acc *= LOAD_SCALES(matrices[0], n, PACKING)
    if IS_GATE_UP:
        up_acc = sums[1]
        if LOAD_SCALES is not None:
            up_acc *= LOAD_SCALES(matrices[1], n, PACKING)
        if biases is not None:
            acc += tl.load(biases + 2 * (expert * N + n)).to(tl.float32)
            up_acc += tl.load(biases + 2 * (expert * N + n) + 1).to(tl.float32)
        acc, target_row = gating(acc, up_acc, clamped, ACTIVATION), pair
    else:
        if biases is not None:
            acc += tl.load(biases + expert * N + n).to(tl.float32)
        acc *= tl.load(topk_weights + pair)
        target_row = pair % TOP_K * num_tokens + pair // TOP_K
    tl.store(target + target_row.to(tl.int64) * N + n, acc, m < size)


@jit()
def _pairs(
    tile_pairs: tl.tensor, row_tile: tl.tensor, slots: tl.tensor, TILE_M: tl.constexpr
) -> tl.tensor:
    if tile_pairs is None:
        pairs = row_tile + slots
    else:
        pairs = tl.load(tile_pairs + row_tile * TILE_M + slots, cache_modifier=".cg")
    return pairs
