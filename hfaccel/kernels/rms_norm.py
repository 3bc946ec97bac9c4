"""Residual add and RMSNorm."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl


def rms_norm_reference(x: Tensor, norm: RMSNorm) -> Tensor:
    if x.dtype != torch.float32:
        return norm.weight * F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.eps)


def add_rms_norm_reference(residual: Residual, norm: RMSNorm, dtype: torch.dtype) -> Tensor:
    return rms_norm_reference(residual.materialize(), norm).to(dtype)


def add_rms_norm(residual: Residual, norm: RMSNorm, dtype: torch.dtype) -> Tensor:
    """Add what is pending in `residual` and return its RMSNorm, as `dtype`."""
    hidden_states, pending = residual.hidden_states, residual.pending
    residual.pending = None
    num_tokens, hidden_size = hidden_states.shape
    normed = torch.empty_like(hidden_states, dtype=dtype)
    use_pdl = runtime.gpu_properties(hidden_states.device).supports_pdl
    padded_size = next_power_of_two(hidden_size)
    _add_rms_norm[(num_tokens,)](
        hidden_states,
        pending,
        norm.weight,
        normed,
        norm.eps,
        NUM_ADDENDS=0 if pending is None else len(pending),
        HIDDEN_SIZE=hidden_size,
        HIDDEN_SIZE_PADDED=padded_size,
        USE_PDL=use_pdl,
        num_warps=min(max(padded_size // 256, 1), 16),
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return normed


@jit()
def _add_rms_norm(
    hidden_states: tl.tensor,
    pending: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_SIZE_PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    channel = tl.arange(0, HIDDEN_SIZE_PADDED)
    mask = channel < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + channel
    weights = tl.load(weight + channel, mask).to(tl.float32)
    pdl_wait(USE_PDL, EAGER=False)

    x = tl.load(hidden_states + offsets, mask, 0.0).to(tl.float32)
    if NUM_ADDENDS > 0:
        for addend in tl.static_range(NUM_ADDENDS):
            addend_offsets = offsets + addend * tl.num_programs(0) * HIDDEN_SIZE
            x += tl.load(pending + addend_offsets, mask, 0.0).to(tl.float32)
        # The residual is rounded after every add, as stock's is.
        rounded = x.to(hidden_states.dtype.element_ty)
        tl.store(hidden_states + offsets, rounded, mask)
        x = rounded.to(tl.float32)
    tl.store(normed + offsets, x * tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps) * weights, mask)
