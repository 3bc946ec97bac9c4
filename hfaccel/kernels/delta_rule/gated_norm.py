"""The gated RMSNorm of each value head's output.

A program that has a whole head applies it as it stores. Split heads need a launch of their own.
"""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels.delta_rule.activations import silu
from hfaccel.kernels.delta_rule.operands import DeltaRuleParams
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, tl

TILE = 16  # Tokens.


def gated_rms_norm_in_place(output: Tensor, z: Tensor, params: DeltaRuleParams) -> None:
    """Normalize and gate `output`, [tokens, value heads * value_dim]."""
    num_tokens, num_key_heads, group_size, value_dim = z.shape
    _gated_rms_norm[(ceil_div(num_tokens, TILE), num_key_heads * group_size)](
        output,
        z,
        params.norm_weight,
        num_tokens,
        params.eps,
        Z_STRIDES=z.stride(),
        NUM_KEY_HEADS=num_key_heads,
        GROUP_SIZE=group_size,
        VALUE_DIM=value_dim,
        VALUE_DIM_PADDED=next_power_of_two(value_dim),
        TILE=TILE,
        enable_fp_fusion=True,
    )


@jit()
def gated_rms_norm(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Normalize the last axis, which is zero beyond DIM, and gate it with `z`."""
    inverse_rms = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + eps)
    return x * inverse_rms * (weight.to(tl.float32) * silu(z.to(tl.float32)))


@jit("num_tokens")
def _gated_rms_norm(
    output: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    Z_STRIDES: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    head, dim = tl.program_id(1), tl.arange(0, VALUE_DIM_PADDED)
    mask = (token < num_tokens) & (dim < VALUE_DIM)
    output += (token * (NUM_KEY_HEADS * GROUP_SIZE) + head) * VALUE_DIM + dim
    z += token * Z_STRIDES[0] + head // GROUP_SIZE * Z_STRIDES[1] + head % GROUP_SIZE * Z_STRIDES[2]
    x, gate = tl.load(output, mask, 0.0).to(tl.float32), tl.load(z + dim, mask, 0.0)
    weight = tl.load(norm_weight + dim, dim < VALUE_DIM, 0.0)
    tl.store(output, gated_rms_norm(x, gate, weight, eps, VALUE_DIM), mask)
