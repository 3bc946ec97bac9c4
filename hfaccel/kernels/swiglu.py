"""SwiGLU: silu(gate) * up, written over `gate`."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div, jit, tl

TILE = 2048


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate, inplace=True).mul_(up)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Compute silu(gate) * up. Both are contiguous, [tokens, intermediate_size]."""
    num_tokens, intermediate_size = gate.shape
    _swiglu[(num_tokens * ceil_div(intermediate_size, TILE),)](
        gate, up, INTERMEDIATE_SIZE=intermediate_size, TILE=TILE, num_warps=8, enable_fp_fusion=True
    )
    return gate


@jit()
def silu_and_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1.0 + tl.exp(-gate)) * up


@jit()
def _swiglu(
    gate: tl.tensor, up: tl.tensor, INTERMEDIATE_SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    num_tiles: tl.constexpr = (INTERMEDIATE_SIZE + TILE - 1) // TILE
    channel = tl.program_id(0) % num_tiles * TILE + tl.arange(0, TILE)
    mask = channel < INTERMEDIATE_SIZE
    offsets = (tl.program_id(0) // num_tiles).to(tl.int64) * INTERMEDIATE_SIZE + channel
    gates = tl.load(gate + offsets, mask).to(tl.float32)
    tl.store(gate + offsets, silu_and_mul(gates, tl.load(up + offsets, mask).to(tl.float32)), mask)
