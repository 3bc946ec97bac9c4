"""The per-token functions that decode and prefill share. All stay in fp32, where stock rounds."""

from __future__ import annotations

from hfaccel.kernels.runtime import jit, tl


@jit()
def silu(x: tl.tensor) -> tl.tensor:
    # `exp2` and `rsqrt` are one instruction each; `exp` and a division are several.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@jit()
def l2_normalize(x: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + EPS)


@jit()
def gates(
    b: tl.tensor, a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return beta and g."""
    beta = 1.0 / (1.0 + tl.exp(-b.to(tl.float32)))
    time_step = _softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    return beta, -tl.exp(a_log.to(tl.float32)) * time_step


@jit()
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small), corrected for what the sum rounds off: a long memory has a tiny time step.
    rounded = 1.0 + small
    return tl.maximum(x, 0.0) + (tl.log(rounded) + (small - (rounded - 1.0)) / rounded)
