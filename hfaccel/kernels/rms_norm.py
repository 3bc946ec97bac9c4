"""Residual add and RMSNorm."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.operands import Norm
from hfaccel.kernels.residual import Stream
from hfaccel.kernels.runtime import await_inputs, jit, power_of_two, tl


def rms_norm_reference(x: Tensor, norm: Norm) -> Tensor:
    if x.dtype != torch.float32:
        return norm.gain * F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], norm.gain.float(), norm.eps)


def add_rms_norm_reference(stream: Stream, norm: Norm, dtype: torch.dtype) -> Tensor:
    return rms_norm_reference(stream.settle(), norm).to(dtype)


def add_rms_norm(stream: Stream, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Settle what is pending in `stream` and return its norm, as `dtype`."""
    total, pending = stream.total, stream.pending
    stream.pending = None
    tokens, width = total.shape
    normed = torch.empty_like(total, dtype=dtype)
    overlap = runtime.card_of(total.device).overlaps_launches
    block = power_of_two(width)
    _add_rms_norm[(tokens,)](
        total,
        pending,
        norm.gain,
        normed,
        norm.eps,
        TERMS=0 if pending is None else len(pending),
        WIDTH=width,
        BLOCK=block,
        OVERLAP=overlap,
        num_warps=min(max(block // 256, 1), 16),
        launch_pdl=overlap,
    )
    return normed


@jit()
def _add_rms_norm(
    total: tl.tensor,
    pending: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    channel = tl.arange(0, BLOCK)
    inside = channel < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    gains = tl.load(gain + channel, inside).to(tl.float32)
    await_inputs(OVERLAP, EAGER=False)

    x = tl.load(total + at, inside, 0.0).to(tl.float32)
    if TERMS > 0:
        for term in tl.static_range(TERMS):
            term_at = at + term * tl.num_programs(0) * WIDTH
            x += tl.load(pending + term_at, inside, 0.0).to(tl.float32)
        # The stream is rounded after every add, as stock's is.
        rounded = x.to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        x = rounded.to(tl.float32)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains, inside)
