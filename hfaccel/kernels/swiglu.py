"""SwiGLU: silu(gate) * up, written over `gate`."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div, jit, tl

BLOCK = 2048


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate, inplace=True).mul_(up)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Both are contiguous, [tokens, width]."""
    tokens, width = gate.shape
    _swiglu[(tokens * ceil_div(width, BLOCK),)](gate, up, WIDTH=width, BLOCK=BLOCK, num_warps=8)
    return gate


@jit()
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1.0 + tl.exp(-gate)) * up


@jit()
def _swiglu(gate: tl.tensor, up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = channel < WIDTH
    at = (tl.program_id(0) // blocks).to(tl.int64) * WIDTH + channel
    gates = tl.load(gate + at, inside).to(tl.float32)
    tl.store(gate + at, gated(gates, tl.load(up + at, inside).to(tl.float32)), inside)
