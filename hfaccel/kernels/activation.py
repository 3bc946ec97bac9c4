"""Gated activations: activation(gate) * up, as in SwiGLU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, pdl_wait, tl

Activation = Literal["silu", "gelu_tanh", "sigmoid"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
MAX_TILE = 2048


def act_and_mul_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return (ACTIVATIONS[activation](gate) * up).flatten(1)


def act_and_mul(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Compute activation(gate) * up, over `up` if that is contiguous. Returns [tokens, size].

    Both are [tokens, size] or [tokens, heads, size], and may be slices of wider tensors. `gate`
    may instead have one number for all of `size`.
    """
    result = up if up.is_contiguous() else up.new_empty(up.shape)
    size = up.shape[-1]
    num_heads = 1 if up.ndim == 2 else up.shape[1]
    tile = min(next_power_of_two(size), MAX_TILE)
    use_pdl = runtime.gpu_properties(up.device).supports_pdl
    _act_and_mul[(len(up) * num_heads * ceil_div(size, tile),)](
        gate,
        up,
        result,
        GATE_STRIDES=(gate.stride(0), gate.stride(-2), int(gate.shape[-1] > 1)),
        UP_STRIDES=(up.stride(0), up.stride(-2)),
        NUM_HEADS=num_heads,
        SIZE=size,
        ACTIVATION=activation,
        TILE=tile,
        USE_PDL=use_pdl,
        num_warps=max(tile // 256, 1),
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return result.flatten(1)


@jit()
def activate_and_mul(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        result = gate / (1.0 + tl.exp(-gate)) * up
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 x).
        doubled = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
        result = gate / (1.0 + tl.exp(-doubled)) * up
    else:
        result = up / (1.0 + tl.exp(-gate))
    return result


@jit()
def _act_and_mul(
    gate: tl.tensor,
    up: tl.tensor,
    result: tl.tensor,
    GATE_STRIDES: tl.constexpr,
    UP_STRIDES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    num_tiles: tl.constexpr = (SIZE + TILE - 1) // TILE
    channel = tl.program_id(0) % num_tiles * TILE + tl.arange(0, TILE)
    row = (tl.program_id(0) // num_tiles).to(tl.int64)
    token, head, mask = row // NUM_HEADS, row % NUM_HEADS, channel < SIZE
    gate += token * GATE_STRIDES[0] + head * GATE_STRIDES[1] + channel * GATE_STRIDES[2]
    up += token * UP_STRIDES[0] + head * UP_STRIDES[1] + channel
    pdl_wait(USE_PDL, is_eager=False)
    gates, ups = tl.load(gate, mask).to(tl.float32), tl.load(up, mask).to(tl.float32)
    tl.store(result + row * SIZE + channel, activate_and_mul(gates, ups, ACTIVATION), mask)
