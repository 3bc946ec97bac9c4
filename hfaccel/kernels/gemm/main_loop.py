"""The main loops of the GEMV, GEMM and expert kernels.

`weight_rows` [TILE_N, 1] points at the start of each output's row of weights. With GATED, so does
`up_rows`, and the input is read once for both. 8-bit weights are dequantized in registers, and the
caller applies their scales. For DeepSpeed's formats, BITS and GROUP_SIZE are set and each of the
two is a pair: the matrix, and its rows' flat indices. With IS_DESCRIBED, they and the input are
each a tensor descriptor and the tile's first row.
"""

from __future__ import annotations

from hfaccel.kernels.eight_bit import dequantize_8bit
from hfaccel.kernels.gemm.deepspeed_fp import load_deepspeed_fp
from hfaccel.kernels.rms_norm import load_norm_weight
from hfaccel.kernels.runtime import gdc_launch_dependents, jit, pdl_wait, tl


@jit()
def _load_weights(
    starts: tl.tensor,
    n_mask: tl.tensor,
    k_start: tl.tensor,
    k_offsets: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Load a tile of weights. They are read once a step, so they should leave L2 first."""
    mask = n_mask[:, None]
    if BITS == 0:
        if tl.constexpr(K) % k_offsets.shape[1] != 0:
            mask &= k_offsets < K
        weights = tl.load(starts + k_offsets, mask, 0, eviction_policy="evict_first")
    else:
        quads = k_start + 4 * tl.arange(0, k_offsets.shape[1] // 4)[None, :]
        weights = load_deepspeed_fp(
            starts[0], starts[1] + quads, mask & (quads < K), BITS, GROUP_SIZE
        )
    return weights


@jit()
def _multiply(weights: tl.tensor, x_tile: tl.tensor) -> tl.tensor:
    """Multiply elementwise. 8-bit weights' products are summed in eights, to save registers."""
    products = dequantize_8bit(weights, tl.float32) * x_tile
    if weights.dtype.is_int() and weights.shape[1] >= 8:
        products = tl.sum(tl.reshape(products, (weights.shape[0], weights.shape[1] // 8, 8)), 2)
    return products


@jit()
def gemv_main_loop(
    x: tl.tensor,
    weight_rows: tl.tensor,
    up_rows: tl.tensor,
    n_mask: tl.tensor,
    norm: tl.tuple,
    K: tl.constexpr,
    GATED: tl.constexpr,
    TILE_K: tl.constexpr,
    USE_PDL: tl.constexpr,
    BITS: tl.constexpr = 0,
    GROUP_SIZE: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply one row by the tile's weights, by multiply-add in fp32. Returns [TILE_N, 1].

    `norm` is the `norm_arguments` of the RMSNorm that comes first, if any.
    """
    # A thread gets as many inputs as weights, or they would be reshuffled to match.
    k_offsets = tl.max_contiguous(tl.arange(0, TILE_K), min(TILE_K, 4 if BITS else 8))[None, :]
    weights = _load_weights(weight_rows, n_mask, 0, k_offsets, K, BITS, GROUP_SIZE)
    up_weights = (
        _load_weights(up_rows, n_mask, 0, k_offsets, K, BITS, GROUP_SIZE) if GATED else weights
    )
    pdl_wait(USE_PDL)

    squares = tl.zeros((1, TILE_K), tl.float32)
    acc = tl.zeros_like(_multiply(weights, squares))
    up_acc = acc
    for start in tl.static_range(0, K, TILE_K):
        k_indices = start + k_offsets
        x_tile = tl.load(x + k_indices, k_indices < K, 0.0).to(tl.float32)
        if norm[1] is not None:
            squares += x_tile * x_tile
            x_tile *= load_norm_weight(norm, k_indices, k_indices < K)
        acc += _multiply(weights, x_tile)
        if GATED:
            up_acc += _multiply(up_weights, x_tile)
        if start + TILE_K < K:
            next_start = start + TILE_K
            weights = _load_weights(
                weight_rows, n_mask, next_start, k_indices + TILE_K, K, BITS, GROUP_SIZE
            )
            if GATED:
                up_weights = _load_weights(
                    up_rows, n_mask, next_start, k_indices + TILE_K, K, BITS, GROUP_SIZE
                )

    # The norm's divisor is one number, so it can be applied after the product.
    scale = 1.0 if norm[1] is None else tl.rsqrt(tl.sum(squares) / K + norm[1])
    return tl.sum(acc, 1)[:, None] * scale, tl.sum(up_acc, 1)[:, None] * scale


@jit()
def split_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Multiply on tensor cores, with each operand as two bf16 numbers that have 16 bits in all."""
    high_a = a.to(tl.bfloat16)
    high_b = b.to(tl.bfloat16)
    acc = tl.dot((a.to(tl.float32) - high_a.to(tl.float32)).to(tl.bfloat16), high_b, acc)
    if b.dtype != tl.bfloat16:
        acc = tl.dot(high_a, (b.to(tl.float32) - high_b.to(tl.float32)).to(tl.bfloat16), acc)
    return tl.dot(high_a, high_b, acc)


@jit()
def waited_for(acc: tl.tensor) -> tl.tensor:
    """Make Hopper finish a dot whose first operand was computed, before the loop goes on.

    Triton 3.6 leaves it running while the next tile overwrites its registers (triton#9433).
    """
    if tl.target_info.cuda_capability_geq(9, 0):
        acc += 0.0
    return acc


@jit()
def _dot(weights: tl.tensor, x: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "bf16x2":
        acc = split_dot(weights, x, acc)
    else:
        x = x.to(tl.float32) if PRECISION == "fp32" else x
        acc = tl.dot(dequantize_8bit(weights, x.dtype), x, acc, input_precision="ieee")
    return acc


@jit()
def gemm_main_loop(
    x: tl.tensor,
    m_mask: tl.tensor,
    weight_rows: tl.tensor,
    up_rows: tl.tensor,
    n_mask: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    GATED: tl.constexpr,
    TILE_K: tl.constexpr,
    BITS: tl.constexpr = 0,
    GROUP_SIZE: tl.constexpr = 0,
    IS_DESCRIBED: tl.constexpr = False,
    PRECISION: tl.constexpr = None,
    NUM_SEGMENTS: tl.constexpr = 1,
    handover: tl.tensor = None,
    X_SKIPS_L1: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply rows by the tile's weights, over k in [begin, end). Returns [TILE_N, TILE_M].

    PRECISION is None for the input's dtype, "fp32", or "bf16x2" for `split_dot`.
    At k = `handover` the next kernel may start. NUM_SEGMENTS is as in `gemm`, and not for GATED.
    """
    X_CACHE: tl.constexpr = ".cg" if X_SKIPS_L1 else ""
    zeros = tl.zeros((n_mask.shape[0], m_mask.shape[0]), tl.float32)
    acc = zeros
    up_acc = zeros
    total = zeros
    for start in range(begin, tl.minimum(end, K), TILE_K):
        if handover is not None:
            if start == handover:
                gdc_launch_dependents()
        if IS_DESCRIBED:
            x_tile = x[0].load([x[1], start])
            weights = weight_rows[0].load([weight_rows[1], start])
            if GATED:
                ups = up_rows[0].load([up_rows[1], start])
        else:
            k_indices = tl.multiple_of(start, TILE_K) + tl.arange(0, TILE_K)[None, :]
            mask = m_mask[:, None]
            if K % TILE_K != 0:
                mask &= k_indices < K
            x_tile = tl.load(x + k_indices, mask, 0.0, cache_modifier=X_CACHE)
            weights = _load_weights(weight_rows, n_mask, start, k_indices, K, BITS, GROUP_SIZE)
            if GATED:
                ups = _load_weights(up_rows, n_mask, start, k_indices, K, BITS, GROUP_SIZE)
        acc = _dot(weights, tl.trans(x_tile), acc, PRECISION)
        if GATED:
            up_acc = _dot(ups, tl.trans(x_tile), up_acc, PRECISION)
        if BITS != 0 or weights.dtype != x_tile.dtype:
            acc = waited_for(acc)
            up_acc = waited_for(up_acc) if GATED else up_acc
        if NUM_SEGMENTS > 1:
            if (start + TILE_K) % (K // NUM_SEGMENTS) == 0:
                total += acc
                acc = zeros
    return total if NUM_SEGMENTS > 1 else acc, up_acc
