"""The inner loops of the projection and expert kernels.

`first` points at the start of each output's row of weights, [outputs, 1]. With BOTH, so does
`second`, and the input is read once for the two. One-byte weights are widened in registers,
and their scales are left to the caller. In DeepSpeed's layout, with BITS and GROUP set,
each is a pair instead: the matrix, and its rows' flat indices.
"""

from __future__ import annotations

from hfaccel.kernels.eight_bit import widen
from hfaccel.kernels.gemm.deepspeed_fp import load_grouped
from hfaccel.kernels.runtime import await_inputs, jit, tl


@jit()
def _load_weights(
    starts: tl.tensor,
    inside: tl.tensor,
    first_channel: tl.tensor,
    channel: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Weights are read once a step, so they should not push anything else out of L2."""
    mask = inside[:, None]
    if BITS == 0:
        if tl.constexpr(INPUTS) % channel.shape[1] != 0:
            mask &= channel < INPUTS
        weights = tl.load(starts + channel, mask, 0, eviction_policy="evict_first")
    else:
        quads = first_channel + 4 * tl.arange(0, channel.shape[1] // 4)[None, :]
        weights = load_grouped(starts[0], starts[1] + quads, mask & (quads < INPUTS), BITS, GROUP)
    return weights


@jit()
def _multiply(weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For one-byte weights, each thread's eight products are summed at once, to save registers."""
    products = widen(weights, tl.float32) * values
    if weights.dtype.is_int() and weights.shape[1] >= 8:
        products = tl.sum(tl.reshape(products, (weights.shape[0], weights.shape[1] // 8, 8)), 2)
    return products


@jit()
def vector_products(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    inside: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    BOTH: tl.constexpr,
    TILE_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
    BITS: tl.constexpr = 0,
    GROUP: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """One row times the tile's weights, by multiply-add in fp32: [outputs, 1]."""
    # A thread gets as many inputs as weights, or they would be reshuffled to match.
    channel = tl.max_contiguous(tl.arange(0, TILE_IN), min(TILE_IN, 4 if BITS else 8))[None, :]
    weights = _load_weights(first, inside, 0, channel, INPUTS, BITS, GROUP)
    up_weights = _load_weights(second, inside, 0, channel, INPUTS, BITS, GROUP) if BOTH else weights
    await_inputs(OVERLAP)

    squares = tl.zeros((1, TILE_IN), tl.float32)
    sums = tl.zeros_like(_multiply(weights, squares))
    up_sums = sums
    for start in tl.static_range(0, INPUTS, TILE_IN):
        at = start + channel
        values = tl.load(x + at, at < INPUTS, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + at, at < INPUTS, 0.0).to(tl.float32)
        sums += _multiply(weights, values)
        if BOTH:
            up_sums += _multiply(up_weights, values)
        if start + TILE_IN < INPUTS:
            ahead = start + TILE_IN
            weights = _load_weights(first, inside, ahead, at + TILE_IN, INPUTS, BITS, GROUP)
            if BOTH:
                up_weights = _load_weights(second, inside, ahead, at + TILE_IN, INPUTS, BITS, GROUP)

    # The norm's divisor is one number, so it can be applied after the product.
    scale = 1.0 if gain is None else tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    return tl.sum(sums, 1)[:, None] * scale, tl.sum(up_sums, 1)[:, None] * scale


@jit()
def matrix_products(
    x: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    inside: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    BOTH: tl.constexpr,
    TILE_IN: tl.constexpr,
    BITS: tl.constexpr = 0,
    GROUP: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """Several rows times the tile's weights, over the inputs [begin, end): [outputs, rows]."""
    sums = tl.zeros((inside.shape[0], x.shape[0]), tl.float32)
    up_sums = tl.zeros_like(sums)
    for start in range(begin, tl.minimum(end, INPUTS), TILE_IN):
        at = tl.multiple_of(start, TILE_IN) + tl.arange(0, TILE_IN)[None, :]
        mask = live[:, None]
        if INPUTS % TILE_IN != 0:
            mask &= at < INPUTS
        values = tl.trans(tl.load(x + at, mask, 0.0))
        weights = _load_weights(first, inside, start, at, INPUTS, BITS, GROUP)
        sums = tl.dot(widen(weights, values.dtype), values, sums, input_precision="ieee")
        if BOTH:
            weights = _load_weights(second, inside, start, at, INPUTS, BITS, GROUP)
            up_sums = tl.dot(widen(weights, values.dtype), values, up_sums, input_precision="ieee")
    return sums, up_sums
