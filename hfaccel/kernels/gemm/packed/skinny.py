"""The skinny GEMM for packed weights. It is the GEMV too: the tensor cores have time to spare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.gemm.epilogue import find_part, finish, pick, prepare_epilogue
from hfaccel.kernels.gemm.packed.inputs import arrange_inputs
from hfaccel.kernels.gemm.packed.main_loop import own_row, packed_main_loop
from hfaccel.kernels.gemm.packed.tiles import PackedTile
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.runtime import ceil_div, jit, tl


def packed_skinny_gemm(
    x: Tensor,
    linears: Sequence[Linear],
    tile: PackedTile,
    lora_hidden: Tensor | None = None,
    *,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Do as `gemm` does, for packed weights of one kind and a half-precision `x`."""
    num_rows, in_features = x.shape
    weights: list[Any] = [linear.weight for linear in linears]
    epilogue, plan = prepare_epilogue(x, linears, 1, lora_hidden, activation, add_to)
    format = weights[0].format
    packing = weights[0].packing
    use_pdl = runtime.gpu_properties(x.device).supports_pdl
    is_arranged = tile.m > 8
    # The rows come first, so that programs which share weights run together.
    _packed_skinny_gemm[(plan.output_tiles(tile.n) * ceil_div(num_rows, tile.m),)](
        arrange_inputs(x) if is_arranged else x,
        tuple(weight.tensors for weight in weights),
        epilogue,
        num_rows,
        PLAN=plan,
        K=in_features,
        LOAD=format.load,
        UNPACK=format.unpack,
        LOAD_SCALES=None if packing.group_size else format.load_output_scales,
        PACKING=packing,
        TILE=tile,
        USE_PDL=use_pdl,
        ARRANGED=is_arranged,
        num_warps=tile.num_warps,
        num_stages=1,
        launch_pdl=use_pdl,
        enable_fp_fusion=False,
    )
    return epilogue[0]


@jit("num_rows")
def _packed_skinny_gemm(
    x: tl.tensor,
    weights: tl.tuple,
    epilogue: tl.tuple,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
    K: tl.constexpr,
    LOAD: tl.constexpr,
    UNPACK: tl.constexpr,
    LOAD_SCALES: tl.constexpr,
    PACKING: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
    ARRANGED: tl.constexpr,
) -> None:
    TILE_N: tl.constexpr = 8 * TILE.rows * TILE.warps_n
    row_tiles = 1 if TILE.m < 32 else tl.cdiv(num_rows, TILE.m)
    m_start = tl.program_id(0) % row_tiles * TILE.m
    part, tile, size, first_column = find_part(tl.program_id(0) // row_tiles, PLAN, TILE_N)
    matrices = (pick(weights, part),) if PLAN.activation is None else weights
    n_offsets = tile * TILE_N + tl.arange(0, TILE_N)
    if LOAD_SCALES is not None:
        scales = LOAD_SCALES(matrices[0], n_offsets, PACKING)[:, None]
        up_scales = LOAD_SCALES(matrices[len(matrices) - 1], n_offsets, PACKING)[:, None]

    rows = ()
    for start in tl.static_range(0, tl.constexpr(TILE.m), 8):
        rows += (tl.minimum(m_start + start + own_row(TILE), num_rows - 1),)
    sums = packed_main_loop(
        x,
        rows,
        matrices,
        tile * TILE_N,
        size,
        K,
        LOAD,
        UNPACK,
        PACKING,
        TILE,
        USE_PDL,
        ARRANGED,
    )
    acc, up_acc = sums[0], sums[len(sums) - 1]
    if LOAD_SCALES is not None:
        acc, up_acc = acc * scales, up_acc * up_scales
    m_offsets, n_mask = m_start + tl.arange(0, TILE.m), tl.full((TILE_N,), True, tl.int1)
    finish(acc, up_acc, epilogue, part, first_column, n_offsets, n_mask, m_offsets, num_rows, PLAN)
