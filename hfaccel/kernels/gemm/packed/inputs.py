"""Loads each thread's run of the input, from plain rows or from a copy that is arranged for it.

From plain rows, one load of a warp touches 16 cache lines. With many rows that is most of what L1
has to do. The arranged copy is [rows / 8, inputs / 128, 4 loads, 8 rows, 4 runs, 8 inputs], so a
load touches four.
"""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.ptx import load_vector
from hfaccel.kernels.runtime import ceil_div, jit, pdl_wait, tl


def arrange_inputs(x: Tensor) -> Tensor:
    num_rows, in_features = x.shape
    use_pdl = runtime.gpu_properties(x.device).supports_pdl
    arranged = x.new_empty(ceil_div(num_rows, 8), ceil_div(in_features, 128), 1024)
    _arrange_inputs[arranged.shape[:2]](
        x,
        arranged,
        num_rows,
        K=in_features,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return arranged


@jit("num_rows")
def _arrange_inputs(
    x: tl.tensor, arranged: tl.tensor, num_rows: tl.tensor, K: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    piece, element = tl.arange(0, 128)[:, None], tl.arange(0, 8)[None, :]
    row = tl.program_id(0) * 8 + piece // 4 % 8
    k = tl.program_id(1) * 128 + piece % 4 * 32 + piece // 32 * 8
    pdl_wait(USE_PDL)
    values = tl.load(x + row * K + k + element, (row < num_rows) & (k < K), 0.0)
    block = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(arranged + block * 1024 + piece * 8 + element, values)


@jit()
def row_start(
    source: tl.tensor, row: tl.tensor, K: tl.constexpr, ARRANGED: tl.constexpr
) -> tl.tensor:
    if ARRANGED:
        start = source + (row >> 3) * ((K + 127) // 128 * 1024) + (row & 7) * 32
    else:
        start = source + row.to(tl.int64) * K
    return start


@jit()
def load_input_run(start: tl.tensor, k: tl.tensor, ARRANGED: tl.constexpr) -> tl.tuple:
    """Load 16 pairs from the row at `row_start`."""
    if ARRANGED:
        first, pairs = start + (k >> 7) * 1024 + (k >> 2 & 24), ()
        for load in tl.static_range(4):
            pairs += load_vector(first + load * 256, 4)
    else:
        pairs = load_vector(start + k, 16)
    return pairs
