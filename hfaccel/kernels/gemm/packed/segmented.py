"""Multiplies many rows by packed weights, with the bits that `main_loop` gives a few.

The weights are unpacked once. They and the input are laid out in the order in which that loop sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.linear import gemm
from hfaccel.kernels.gemm.packed.dequantize import (
    dequantize_in_segments,
    segmented_columns,
    segmented_size,
)
from hfaccel.kernels.gemm.tiles import GemmProblem, gemm_tile
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.runtime import ceil_div, jit, tl


class Segments(NamedTuple):
    """Stands in for the tile of a packed product with many rows."""

    count: int  # The `warps_k` of the tiles for few.
    split_k: int = 1


def segmented_gemm(
    x: Tensor,
    linears: Sequence[Any],
    segments: Segments,
    lora_hidden: Tensor | None = None,
    **fused: Any,
) -> Tensor:
    """Do as `packed_skinny_gemm` does."""
    unpacked: list[Linear] = []
    for linear in linears:
        values, scales = dequantize_in_segments(linear.weight, x.dtype, segments.count)
        weight = values if scales is None else ChannelScaledWeight(values, scales)
        unpacked.append(linear._replace(weight=weight))
    x = _in_segments(x, segments.count)
    gated = fused.get("activation") is not None
    out_features = sum(linear.out_features for linear in linears[: 1 if gated else None])
    problem = GemmProblem(
        out_features, x.shape[1], x.dtype, x.dtype, gated, False, in_segments=True
    )
    tile = gemm_tile(len(x), problem, runtime.gpu_properties(x.device))
    return gemm(x, unpacked, tile, lora_hidden, num_segments=segments.count, **fused)


def _in_segments(x: Tensor, num_segments: int) -> Tensor:
    result = x.new_empty(len(x), segmented_size(x.shape[1], num_segments))
    _order_inputs[(len(x), ceil_div(result.shape[1], 2048))](
        x,
        result,
        K=x.shape[1],
        NUM_COLUMNS=result.shape[1],
        NUM_SEGMENTS=num_segments,
        enable_fp_fusion=False,
    )
    return result


@jit()
def _order_inputs(
    x: tl.tensor,
    result: tl.tensor,
    K: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * 2048 + tl.arange(0, 2048)
    runs = tl.reshape(tl.load(x + row * K + k, k < K, 0.0), (16, 4, 16, 2))  # Turns, runs, pairs.
    values = tl.reshape(tl.permute(runs, (0, 2, 1, 3)), (2048,))
    columns = segmented_columns(k, NUM_COLUMNS, NUM_SEGMENTS)
    tl.store(result + row * NUM_COLUMNS + columns, values, k < NUM_COLUMNS)
