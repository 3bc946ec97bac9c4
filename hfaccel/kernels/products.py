"""The inner loops of the projection and expert kernels.

`first` points at the start of each output's row of weights, [outputs, 1]. With BOTH, so does
`second`, and the input is read once for the two.
"""

from __future__ import annotations

from hfaccel.kernels.runtime import await_inputs, jit, tl


@jit()
def _load_weights(
    starts: tl.tensor, inside: tl.tensor, channel: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """Weights are read once a step, so they should not push anything else out of L2."""
    mask = inside[:, None]
    if tl.constexpr(INPUTS) % channel.shape[1] != 0:
        mask &= channel < INPUTS
    return tl.load(starts + channel, mask, 0.0, eviction_policy="evict_first")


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
) -> tuple[tl.tensor, tl.tensor]:
    """One row times the tile's weights, by multiply-add in fp32: [outputs, 1]."""
    channel = tl.arange(0, TILE_IN)[None, :]
    weights = _load_weights(first, inside, channel, INPUTS)
    up_weights = _load_weights(second, inside, channel, INPUTS) if BOTH else weights
    await_inputs(OVERLAP)

    squares = tl.zeros((1, TILE_IN), tl.float32)
    sums = tl.zeros(weights.shape, tl.float32)
    up_sums = tl.zeros(weights.shape, tl.float32)
    for start in tl.static_range(0, INPUTS, TILE_IN):
        at = start + channel
        values = tl.load(x + at, at < INPUTS, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + at, at < INPUTS, 0.0).to(tl.float32)
        sums += weights.to(tl.float32) * values
        if BOTH:
            up_sums += up_weights.to(tl.float32) * values
        if start + TILE_IN < INPUTS:
            weights = _load_weights(first, inside, at + TILE_IN, INPUTS)
            if BOTH:
                up_weights = _load_weights(second, inside, at + TILE_IN, INPUTS)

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
) -> tuple[tl.tensor, tl.tensor]:
    """Several rows times the tile's weights, over the inputs [begin, end): [outputs, rows]."""
    sums = tl.zeros((first.shape[0], x.shape[0]), tl.float32)
    up_sums = tl.zeros_like(sums)
    for start in range(begin, tl.minimum(end, INPUTS), TILE_IN):
        at = tl.multiple_of(start, TILE_IN) + tl.arange(0, TILE_IN)[None, :]
        mask = live[:, None]
        if INPUTS % TILE_IN != 0:
            mask &= at < INPUTS
        values = tl.trans(tl.load(x + at, mask, 0.0))
        weights = _load_weights(first, inside, at, INPUTS).to(values.dtype)
        sums = tl.dot(weights, values, sums, input_precision="ieee")
        if BOTH:
            weights = _load_weights(second, inside, at, INPUTS).to(values.dtype)
            up_sums = tl.dot(weights, values, up_sums, input_precision="ieee")
    return sums, up_sums
