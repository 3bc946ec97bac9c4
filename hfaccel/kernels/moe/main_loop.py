"""The experts' main loops. Both multiply `rows` [TILE_M, 1] by the weights of TILE_N outputs.

They return [TILE_N, TILE_M] for `matrix`, and with GATED also for `up_matrix`.
"""

from __future__ import annotations

from hfaccel.kernels.gemm.main_loop import gemm_main_loop, gemv_main_loop, waited_for
from hfaccel.kernels.runtime import jit, pdl_wait, tl


@jit()
def columns_main_loop(
    rows: tl.tensor,
    m_mask: tl.tensor,
    matrix: tl.tensor,
    up_matrix: tl.tensor,
    bias: tl.tensor,
    n_start: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply by plain weights in either layout, read as columns.

    Gate's and up's columns alternate, as gpt-oss stores them, so that one wide product gives both.
    `bias`, if any, has a value for each column. A TRANSPOSED matrix holds up's columns too.
    """
    per_output: tl.constexpr = 2 if GATED else 1
    column = n_start * per_output + tl.arange(0, TILE_N * per_output)[None, :]
    column_mask = column < N * per_output
    stride_k: tl.constexpr = N * per_output if TRANSPOSED else 1
    if TRANSPOSED:
        columns = matrix + column
    else:
        columns = tl.where(column % per_output == 0, matrix, up_matrix)
        columns += (column // per_output).to(tl.int64) * K

    acc = tl.zeros((rows.shape[0], column.shape[1]), tl.float32)
    if bias is not None:
        acc += tl.load(bias + column, column_mask, 0.0).to(tl.float32)
    # Hopper's tensor cores need 64 rows in the first operand.
    weights_first: tl.constexpr = rows.shape[0] < 64
    if weights_first:
        acc = tl.trans(acc)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        x_mask, weight_mask = m_mask[:, None], column_mask
        if K % TILE_K != 0:
            x_mask, weight_mask = x_mask & (k < K)[None, :], weight_mask & (k < K)[:, None]
        x_tile = tl.load(rows + k[None, :], x_mask, 0.0)
        weights = tl.load(columns + k[:, None] * stride_k, weight_mask, 0.0).to(x_tile.dtype)
        if weights_first:
            acc = tl.dot(tl.trans(weights), tl.trans(x_tile), acc, input_precision="ieee")
            if matrix.dtype.element_ty != x_tile.dtype:
                acc = waited_for(acc)
        else:
            acc = tl.dot(x_tile, weights, acc, input_precision="ieee")
    if weights_first:
        acc = tl.trans(acc)

    up_acc = acc
    if GATED:
        acc, up_acc = tl.split(tl.reshape(acc, (rows.shape[0], TILE_N, 2)))
    return tl.trans(acc), tl.trans(up_acc)


@jit()
def rows_main_loop(
    rows: tl.tensor,
    m_mask: tl.tensor,
    matrix: tl.tensor,
    up_matrix: tl.tensor,
    n_offsets: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    TILE_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply by [N, K] weights in any format, waiting for the rows if USE_PDL."""
    weights, ups = _rows_of(matrix, n_offsets, K, BITS), _rows_of(up_matrix, n_offsets, K, BITS)
    n_mask = n_offsets < N
    if rows.shape[0] == 1:
        acc, up_acc = gemv_main_loop(
            rows,
            weights,
            ups,
            n_mask,
            (None, None, None),
            K,
            GATED,
            TILE_K,
            USE_PDL,
            BITS,
            GROUP_SIZE,
        )
    else:
        pdl_wait(USE_PDL, is_eager=False)
        acc, up_acc = gemm_main_loop(
            rows, m_mask, weights, ups, n_mask, 0, K, K, GATED, TILE_K, BITS, GROUP_SIZE
        )
    return acc, up_acc


@jit()
def _rows_of(
    matrix: tl.tensor, n_offsets: tl.tensor, K: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Point at these outputs' rows of weights, as the shared main loops take them."""
    if BITS:
        rows = (matrix, n_offsets[:, None] * K)
    else:
        rows = matrix + n_offsets.to(tl.int64)[:, None] * K
    return rows
