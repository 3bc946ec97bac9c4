"""One of the experts' two products for every pair, with the activation or weighting after it."""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import activate_and_mul
from hfaccel.kernels.gemm.tiles import GemmTile
from hfaccel.kernels.gemm.weights import storage_of
from hfaccel.kernels.moe.main_loop import columns_main_loop, rows_main_loop
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.moe.routing import Routing
from hfaccel.kernels.moe.row_tiles import RowTiles
from hfaccel.kernels.runtime import ceil_div, jit, pdl_wait, prefetch, tl

GROUP_M = 16  # Row tiles that go through an expert's weights together, sharing them in L2.


def grouped_gemm(
    source: Tensor,
    target: Tensor,
    experts: Experts,
    routing: Routing,
    row_tiles: RowTiles | None,
    tile: GemmTile,
    is_gate_up: bool,
) -> None:
    """Compute gate, up and the activation, or else down and the routing weight.

    The first takes [tokens, hidden] to [pairs, intermediate], and the second takes that to
    [top_k, tokens, hidden]. The second must follow the first, which it relies on to have waited
    for the routing. Without `row_tiles`, each pair is a tile of its own.
    """
    num_tokens, top_k = routing.topk_ids.shape
    out_features = target.shape[-1]
    weight = experts.matrices[0 if is_gate_up else 2][0]
    sample_weight, scales, bits, group_size = storage_of(weight)
    tile_experts, tile_sizes, tile_pairs = row_tiles or (routing.topk_ids, None, None)
    num_row_tiles = tile_experts.numel()
    as_columns = isinstance(weight, Tensor) and tile.m > 1
    group_m = 1 if row_tiles is None else GROUP_M
    num_programs = ceil_div(num_row_tiles, group_m) * group_m * ceil_div(out_features, tile.n)
    use_pdl = runtime.gpu_properties(source.device).supports_pdl
    _grouped_gemm[(num_programs,)](
        source,
        experts.addresses,
        sample_weight,
        experts.biases[0 if is_gate_up else 1] if experts.biases else None,
        tuple(map(float, experts.clamped)) if experts.clamped else None,
        routing.topk_weights,
        tile_experts,
        tile_sizes,
        tile_pairs,
        target,
        num_tokens,
        num_row_tiles,
        NUM_EXPERTS=experts.addresses.shape[1],
        TOP_K=top_k,
        K=source.shape[-1],
        N=out_features,
        IS_GATE_UP=is_gate_up,
        ACTIVATION=experts.activation,
        AS_COLUMNS=as_columns,
        TRANSPOSED=experts.clamped is not None,
        ALIGNMENT=16 if experts.aligned else sample_weight.itemsize,
        SCALED=scales is not None,
        BITS=bits,
        GROUP_SIZE=group_size,
        GROUP_M=group_m,
        HALF_TILES=as_columns and tile.m >= 64 and source.itemsize == 2,
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile.k,
        USE_PDL=use_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=use_pdl,
        enable_fp_fusion=tile.m == 1,
    )


@jit("num_tokens", "num_row_tiles")
def _grouped_gemm(
    source: tl.tensor,
    addresses: tl.tensor,
    sample_weight: tl.tensor,
    biases: tl.tensor,
    clamped: tl.tuple,
    topk_weights: tl.tensor,
    tile_experts: tl.tensor,
    tile_sizes: tl.tensor,
    tile_pairs: tl.tensor,
    target: tl.tensor,
    num_tokens: tl.tensor,
    num_row_tiles: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    IS_GATE_UP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    AS_COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    SCALED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_M: tl.constexpr,
    HALF_TILES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    output_tiles: tl.constexpr = (N + TILE_N - 1) // TILE_N
    program = tl.program_id(0)
    row_tile = program // (GROUP_M * output_tiles) * GROUP_M + program % GROUP_M
    n_start = program // GROUP_M % output_tiles * TILE_N
    n_offsets = n_start + tl.arange(0, TILE_N)
    n_mask = n_offsets < N

    # Down starts only after gate and up have waited, so its routing is already written. It finds
    # its weights while they run, bypassing L1, and waits just before it reads their results.
    # Quantized weights are slower that way.
    waits_late: tl.constexpr = USE_PDL and not (IS_GATE_UP or SCALED or BITS > 0)
    cache: tl.constexpr = ".cg" if waits_late else ""
    if USE_PDL and IS_GATE_UP:
        _prefetch_table(addresses, 3 * NUM_EXPERTS)
    if not waits_late:
        pdl_wait(USE_PDL, is_eager=False)
    if GROUP_M > 1 and row_tile >= num_row_tiles:
        return
    expert = tl.load(tile_experts + row_tile, cache_modifier=cache)
    size = 1 if tile_sizes is None else tl.load(tile_sizes + row_tile, cache_modifier=cache)
    if expert < 0:
        return

    addresses += expert if IS_GATE_UP else 2 * NUM_EXPERTS + expert
    matrix = _matrix_at(addresses, sample_weight, ALIGNMENT)
    up_matrix = matrix
    if IS_GATE_UP and not TRANSPOSED:
        up_matrix = _matrix_at(addresses + NUM_EXPERTS, sample_weight, ALIGNMENT)
    if biases is not None:
        biases += expert * (2 * N if IS_GATE_UP else N)

    # With HALF_TILES what follows is compiled twice, and a tile that is at most half full takes
    # the version of half the height. In a short prefill, all do.
    for halved in tl.static_range(1 + HALF_TILES):
        if not HALF_TILES or (size <= TILE_M // 2) == halved:
            m_offsets = tl.arange(0, TILE_M >> halved)
            m_mask = m_offsets < size
            if tile_pairs is None:
                pair = row_tile + m_offsets
            else:
                slots = tile_pairs + row_tile * TILE_M + m_offsets
                pair = tl.load(slots, m_mask, 0, cache_modifier=cache)
            rows = source + (pair // TOP_K if IS_GATE_UP else pair).to(tl.int64)[:, None] * K
            if waits_late:  # Held in registers, which the quantized loops cannot spare.
                routing_weights = tl.load(topk_weights + pair, m_mask, 0.0, cache_modifier=cache)

            if AS_COLUMNS:
                pdl_wait(waits_late, is_eager=False)
                acc, up_acc = columns_main_loop(
                    rows,
                    m_mask,
                    matrix,
                    up_matrix,
                    biases,
                    n_start,
                    K,
                    N,
                    IS_GATE_UP,
                    TRANSPOSED,
                    TILE_N,
                    TILE_K,
                )
            else:
                acc, up_acc = rows_main_loop(
                    rows,
                    m_mask,
                    matrix,
                    up_matrix,
                    n_offsets,
                    K,
                    N,
                    IS_GATE_UP,
                    TILE_K,
                    BITS,
                    GROUP_SIZE,
                    waits_late,
                )
            if SCALED:
                acc *= _scales_of(addresses + 3 * NUM_EXPERTS, n_offsets, n_mask)
                if IS_GATE_UP:
                    up_acc *= _scales_of(addresses + 4 * NUM_EXPERTS, n_offsets, n_mask)

            if IS_GATE_UP:
                acc, target_row = gating(acc, up_acc, clamped, ACTIVATION), pair
            else:
                if not waits_late:
                    routing_weights = tl.load(topk_weights + pair, m_mask, 0.0)
                acc *= routing_weights[None, :]
                target_row = pair % TOP_K * num_tokens + pair // TOP_K
            pointers = target + target_row.to(tl.int64)[None, :] * N + n_offsets[:, None]
            tl.store(pointers, acc.to(target.dtype.element_ty), n_mask[:, None] & m_mask[None, :])


@jit()
def _prefetch_table(addresses: tl.tensor, COUNT: tl.constexpr) -> None:
    """Have the first programs bring the addresses into L2, 32 lines of 16 each."""
    first = tl.program_id(0).to(tl.int64) * 512
    if first < COUNT:
        prefetch(addresses + tl.minimum(first + tl.arange(0, 32) * 16, COUNT - 1))


@jit()
def _matrix_at(address: tl.tensor, sample_weight: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(sample_weight.dtype), ALIGNMENT)


@jit()
def _scales_of(address: tl.tensor, n_offsets: tl.tensor, n_mask: tl.tensor) -> tl.tensor:
    scales = tl.load(address).to(tl.pointer_type(tl.float32))
    return tl.load(scales + n_offsets, n_mask, 0.0)[:, None]


@jit()
def gating(
    gate: tl.tensor, up: tl.tensor, clamped: tl.tuple, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if clamped is None:
        result = activate_and_mul(gate, up, ACTIVATION)
    else:
        alpha, limit = clamped
        gate = tl.where(gate > limit, limit, gate)  # Unlike `tl.minimum`, this keeps NaN.
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        result = gate / (1.0 + tl.exp(-alpha * gate)) * (up + 1.0)
    return result
