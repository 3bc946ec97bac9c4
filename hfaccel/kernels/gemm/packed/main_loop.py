"""Multiplies a few rows by packed weights, which go from memory to the tensor cores in registers.

A warp takes 8 * ROWS outputs and 128 inputs at a time: lane 4 g + c has the g-th ROWS outputs and
the c-th run of inputs. A sum may take its terms in any order, so each lane's own run serves as its
share of the `mma` instructions' inputs. A program has WARPS_N warps side by side, and WARPS_K of
those sets take turns along the inputs. A set's inputs are a *segment*, and the segments' sums are
added in order. `segmented` repeats that order for many rows.
"""

from __future__ import annotations

from hfaccel.kernels.gemm.packed.inputs import load_input_run, row_start
from hfaccel.kernels.gemm.packed.ptx import mma
from hfaccel.kernels.runtime import jit, pdl_wait, tl


@jit()
def own_row(TILE: tl.constexpr) -> tl.tensor:
    """Return which of each eight rows of the input this thread loads."""
    return tl.arange(0, 32 * TILE.warps_n * TILE.warps_k) % 32 // 4


@jit()
def packed_main_loop(
    source: tl.tensor,
    rows: tl.tuple,
    matrices: tl.tuple,
    n_start: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    LOAD: tl.constexpr,
    UNPACK: tl.constexpr,
    PACKING: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
    ARRANGED: tl.constexpr = False,
) -> tl.tuple:
    """Return [TILE.n, 8 * len(rows)] for each matrix.

    `rows` has each thread's `own_row` in `source`, for each eight rows. A matrix is its format's
    tensors.
    """
    DTYPE: tl.constexpr = source.dtype.element_ty
    ROWS: tl.constexpr = TILE.rows
    DEPTH: tl.constexpr = TILE.depth
    STEP: tl.constexpr = 128 * TILE.warps_k
    IS_RAGGED: tl.constexpr = K % (STEP * DEPTH) != 0
    thread = tl.arange(0, 32 * TILE.warps_n * TILE.warps_k)
    n = n_start + thread % (32 * TILE.warps_n) // 4 * ROWS
    k = thread // (32 * TILE.warps_n) * 128 + thread % 4 * 32
    starts = ()
    for index in tl.static_range(len(rows)):
        starts += (row_start(source, rows[index], K, ARRANGED),)

    # Each thread loads `depth` runs ahead. Past the end it loads the last run again.
    loaded = ()
    for turn in tl.static_range(DEPTH):
        ahead = tl.minimum(k + turn * STEP, K - 32)
        loaded += (_load(matrices, n, ahead, N, K, ROWS, LOAD, PACKING),)
    pdl_wait(USE_PDL, is_eager=False)
    x = _load_inputs(starts, tl.minimum(k, K - 32), ARRANGED)

    zero, acc = tl.zeros(thread.shape, tl.float32), ()
    for _ in tl.static_range(len(matrices) * ROWS // 2 * len(rows)):
        acc += ((zero, zero, zero, zero),)
    # Triton may recompute the code of a `for` loop in another layout, in which `mma` would mix the
    # wrong threads. It leaves a `while` loop alone.
    done = tl.zeros((), tl.int32)
    while done < K:
        done, reloaded = done + STEP * DEPTH, ()
        for turn in tl.static_range(DEPTH):
            inputs = _zero_unless(k < K, x) if IS_RAGGED else x
            acc = _multiply(loaded[turn], inputs, acc, matrices, n, N, ROWS, UNPACK, PACKING, DTYPE)
            x = _load_inputs(starts, tl.minimum(k + STEP, K - 32), ARRANGED)
            ahead = tl.minimum(k + DEPTH * STEP, K - 32)
            reloaded += (_load(matrices, n, ahead, N, K, ROWS, LOAD, PACKING),)
            k += STEP
        loaded = reloaded

    results = ()
    for index in tl.static_range(len(matrices)):
        results += (_gather_sums(acc, index, len(rows), ROWS, TILE.warps_n, TILE.warps_k),)
    return results


@jit()
def _load(
    matrices: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    LOAD: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    loaded = ()
    for index in tl.static_range(len(matrices)):
        loaded += (LOAD(matrices[index], n, k, N, K, ROWS, PACKING),)
    return loaded


@jit()
def _load_inputs(rows: tl.tuple, k: tl.tensor, ARRANGED: tl.constexpr) -> tl.tuple:
    """Load a run's 16 pairs for each eight rows."""
    x = ()
    for index in tl.static_range(len(rows)):
        x += (load_input_run(rows[index], k, ARRANGED),)
    return x


@jit()
def _zero_unless(is_inside: tl.tensor, x: tl.tuple) -> tl.tuple:
    masked = ()
    for row in tl.static_range(len(x)):
        pairs = ()
        for index in tl.static_range(16):
            pairs += (tl.where(is_inside, x[row][index], 0),)
        masked += (pairs,)
    return masked


@jit()
def _multiply(
    loaded: tl.tuple,
    x: tl.tuple,
    acc: tl.tuple,
    matrices: tl.tuple,
    n: tl.tensor,
    N: tl.tensor,
    ROWS: tl.constexpr,
    UNPACK: tl.constexpr,
    PACKING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Add one run's products to `acc`, which is ordered by matrix, two outputs and eight rows."""
    for part in tl.static_range(4):
        updated = ()
        for index in tl.static_range(len(matrices)):
            for row in tl.static_range(0, ROWS, 2):
                a = UNPACK(loaded[index], matrices[index], n, N, row, part, PACKING, DTYPE)
                b = UNPACK(loaded[index], matrices[index], n, N, row + 1, part, PACKING, DTYPE)
                for tile in tl.static_range(len(x)):
                    sums = acc[len(updated)]
                    for half in tl.static_range(0, 4, 2):
                        inputs = (x[tile][4 * part + half], x[tile][4 * part + half + 1])
                        weights = (a[half], b[half], a[half + 1], b[half + 1])
                        sums = mma(weights, inputs, sums, DTYPE)
                    updated += (sums,)
        acc = updated
    return acc


@jit()
def _gather_sums(
    acc: tl.tuple,
    MATRIX: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS_N: tl.constexpr,
    WARPS_K: tl.constexpr,
) -> tl.tensor:
    """Add up the warps' sums for one matrix, as an ordinary [outputs, rows] tensor."""
    COUNT: tl.constexpr = ROWS // 2 * TILES
    registers = ()
    for index in tl.static_range(COUNT):
        registers += acc[MATRIX * COUNT + index]
    shape: tl.constexpr = (ROWS // 2, TILES, 2, 2, WARPS_K, 8 * WARPS_N, 4)
    sums = tl.permute(tl.reshape(stack(registers), shape), (1, 6, 3, 5, 0, 2, 4))
    # `tl.sum` across warps has bank conflicts that take longer than a small product does.
    segments = (sums,)
    for _ in tl.static_range(4):
        if len(segments) < WARPS_K:
            evens, odds = (), ()
            for index in tl.static_range(len(segments)):
                even, odd = tl.split(tl.reshape(segments[index], (segments[index].numel // 2, 2)))
                evens += (even,)
                odds += (odd,)
            segments = evens + odds
    total = segments[0]
    for index in tl.static_range(1, WARPS_K):
        total += segments[index]
    return tl.trans(tl.reshape(total, (8 * TILES, 8 * WARPS_N * ROWS)))


@jit()
def stack(registers: tl.tuple) -> tl.tensor:
    """Concatenate a power of two of registers. No value leaves its thread."""
    for _ in tl.static_range(8):
        if len(registers) > 1:
            joined = ()
            for index in tl.static_range(0, len(registers), 2):
                both = tl.trans(tl.join(registers[index], registers[index + 1]))
                joined += (tl.reshape(both, (both.numel,)),)
            registers = joined
    return registers[0]
