"""What follows a product: bias, LoRA update, gated activation and residual add.

One launch serves several linears, its *parts*. Their outputs lie side by side, unless they are a
gate and an up projection that an activation combines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation, activate_and_mul
from hfaccel.kernels.gemm.main_loop import split_dot
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.runtime import ceil_div, jit, tl


class EpiloguePlan(NamedTuple):
    """What an epilogue is compiled for."""

    sizes: tuple[int, ...]  # Each part's outputs.
    ranks: tuple[int, ...]  # Of each part's adapter, or 0.
    all_ranks: int
    lora_splits: int  # The adapters' hidden values come as so many addends.
    lora_in_bf16: bool  # Their B matrices take `split_dot`.
    num_columns: int  # Of the result.
    activation: Activation | None
    adds: bool

    def output_tiles(self, tile_n: int) -> int:
        return sum(ceil_div(size, tile_n) for size in self.sizes[: 1 if self.activation else None])


def prepare_epilogue(
    x: Tensor,
    linears: Sequence[Linear],
    split_k: int,
    lora_hidden: Tensor | None,
    activation: Activation | None,
    add_to: Tensor | None,
) -> tuple[tuple[Any, ...], EpiloguePlan]:
    """Return the arguments of `finish`. The first is the result, [split_k, rows, columns]."""
    sizes = tuple(linear.out_features for linear in linears)
    num_columns = sizes[0] if activation else sum(sizes)
    if add_to is None:
        result = x.new_empty((split_k, len(x), num_columns), dtype=linears[0].dtype)
    else:
        result = add_to[None]
    adapters = [linear.adapters[0] if linear.adapters else None for linear in linears]
    ranks = tuple(len(adapter.a) if adapter else 0 for adapter in adapters)
    arguments = (
        result,
        tuple(linear.bias for linear in linears),
        lora_hidden,
        tuple(adapter.b if adapter else None for adapter in adapters),
        tuple(float(adapter.scale) if adapter else 0.0 for adapter in adapters),
        None if linears[0].scale == 1 else float(linears[0].scale),
    )
    return arguments, EpiloguePlan(
        sizes,
        ranks,
        sum(ranks),
        lora_splits=0 if lora_hidden is None else len(lora_hidden),
        lora_in_bf16=runtime.gpu_properties(x.device).sums_in_order(linears[0].dtype),
        num_columns=num_columns,
        activation=activation,
        adds=add_to is not None,
    )


@jit()
def tile_of_program(
    num_rows: tl.tensor, OUTPUT_TILES: tl.constexpr, TILE_M: tl.constexpr
) -> tl.tuple:
    """Return the program's tile of rows, and its tile of outputs."""
    GROUP: tl.constexpr = 2048 // TILE_M  # These go through the weights together, and meet in L2.
    first = tl.program_id(0) // (GROUP * OUTPUT_TILES) * GROUP
    height = tl.minimum(tl.cdiv(num_rows, TILE_M) - first, GROUP)
    program = tl.program_id(0) % (GROUP * OUTPUT_TILES)
    return first + program % height, program // height


@jit()
def find_part(tile: tl.tensor, PLAN: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    """Return a tile's part, its number in that part, and the part's size and first column."""
    part = tile * 0
    size, first_column = part + PLAN.sizes[0], part
    if PLAN.activation is None:
        for index in tl.static_range(1, len(PLAN.sizes)):
            tiles = tl.cdiv(size, TILE_N)
            if (part == index - 1) & (tile >= tiles):
                tile, part = tile - tiles, part + 1
                size, first_column = size * 0 + PLAN.sizes[index], first_column + size
    return part, tile, size, first_column


@jit()
def pick(values: tl.tuple, part: tl.tensor) -> tl.tensor:
    """Return the part's pointer, or its tuple of pointers."""
    value = values[0]
    for index in tl.static_range(1, len(values)):
        if part == index:
            value = values[index]
    return value


@jit()
def finish(
    acc: tl.tensor,
    up_acc: tl.tensor,
    epilogue: tl.tuple,
    part: tl.tensor,
    first_column: tl.tensor,
    n_offsets: tl.tensor,
    n_mask: tl.tensor,
    m_offsets: tl.tensor,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Complete and store a [TILE_N, TILE_M] product. The grid's last axis splits the inputs."""
    GATED: tl.constexpr = PLAN.activation is not None
    result, m_mask = epilogue[0], m_offsets < num_rows
    first_rank = 0
    for index in tl.static_range(len(PLAN.sizes)):
        if epilogue[1][index] is not None or epilogue[3][index] is not None:
            wanted = n_mask & (tl.program_id(2) == 0)
            if not GATED:
                wanted &= part == index
            own = up_acc if GATED and index == 1 else acc
            if epilogue[1][index] is not None:
                own += tl.load(epilogue[1][index] + n_offsets, wanted, 0.0).to(tl.float32)[:, None]
            if epilogue[3][index] is not None:
                own = _add_lora_update(
                    own, epilogue[2] + first_rank, epilogue[3][index], epilogue[4][index],
                    n_offsets, wanted, m_offsets, num_rows, tl.constexpr(PLAN.ranks[index]), PLAN,
                )  # fmt: skip
                first_rank += PLAN.ranks[index]
            if GATED and index == 1:
                up_acc = own
            else:
                acc = own

    if GATED:
        acc = activate_and_mul(acc, up_acc, tl.constexpr(PLAN.activation))
    if epilogue[5] is not None:
        acc *= epilogue[5]
    result_row = (tl.program_id(2) * num_rows + m_offsets).to(tl.int64)
    pointers = result + result_row[None, :] * PLAN.num_columns + (first_column + n_offsets)[:, None]
    mask = n_mask[:, None] & m_mask[None, :]
    if PLAN.adds:
        acc += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, acc, mask)


@jit()
def _add_lora_update(
    acc: tl.tensor,
    hidden: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    n_offsets: tl.tensor,
    wanted: tl.tensor,
    m_offsets: tl.tensor,
    num_rows: tl.tensor,
    RANK: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Add the product of LoRA's hidden values and its B matrix to [TILE_N, TILE_M]."""
    for start in tl.range(0, RANK, 16, num_stages=1):
        rank = start + tl.arange(0, 16)[None, :]
        pointers = b + n_offsets[:, None] * RANK + rank
        weights = tl.load(pointers, wanted[:, None] & (rank < RANK), 0.0).to(tl.float32)
        values = tl.zeros((m_offsets.shape[0], 16), tl.float32)
        for split in tl.static_range(tl.constexpr(PLAN.lora_splits)):
            rows = (split * num_rows + m_offsets).to(tl.int64)[:, None]
            mask = (m_offsets < num_rows)[:, None] & (rank < RANK)
            values += tl.load(hidden + rows * PLAN.all_ranks + rank, mask, 0.0)
        values = tl.trans(values * scale)
        if PLAN.lora_in_bf16:
            acc = split_dot(weights, values, acc)
        elif m_offsets.shape[0] == 1:
            acc += tl.sum(weights * tl.trans(values), 1)[:, None]
        else:
            acc = tl.dot(weights, values, acc, input_precision="ieee")
    return acc
