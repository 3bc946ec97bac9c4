"""Residual add and RMSNorm."""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.rms_norm import load_norm_weight, norm_arguments, rms_norm_reference
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl


def add_rms_norm_reference(residual: Residual, norm: RMSNorm | None, dtype: torch.dtype) -> Tensor:
    hidden_states = residual.materialize()
    return (rms_norm_reference(hidden_states, norm) if norm else hidden_states).to(dtype)


def add_rms_norm(
    residual: Residual, norm: RMSNorm | None, dtype: torch.dtype, is_eager: bool = False
) -> Tensor:
    """Do what is pending in `residual` and return its RMSNorm, as `dtype`.

    Without a norm, the result may be the residual's own tensor. For `is_eager`, see `pdl_wait`.
    """
    hidden_states = residual.hidden_states
    pending, post_norm, multiplier = residual.take()
    if norm is None and not pending and multiplier is None:
        return hidden_states.to(dtype)
    num_tokens, hidden_size = hidden_states.shape
    is_own_result = norm is None and dtype == hidden_states.dtype
    normed = None if is_own_result else torch.empty_like(hidden_states, dtype=dtype)
    use_pdl = runtime.gpu_properties(hidden_states.device).supports_pdl
    padded_size = next_power_of_two(hidden_size)
    _add_rms_norm[(num_tokens,)](
        hidden_states,
        tuple(pending),
        norm_arguments(post_norm),
        multiplier,
        norm_arguments(norm),
        normed,
        int(is_eager),  # Triton's interpreter takes no bool.
        NUM_ADDENDS=tuple(map(len, pending)),
        HIDDEN_SIZE=hidden_size,
        HIDDEN_SIZE_PADDED=padded_size,
        USE_PDL=use_pdl,
        num_warps=min(max(padded_size // 256, 1), 16),
        launch_pdl=use_pdl,
        enable_fp_fusion=False,
    )
    return hidden_states if normed is None else normed


@jit("is_eager")
def _add_rms_norm(
    hidden_states: tl.tensor,
    pending: tl.tuple,
    post_norm: tl.tuple,
    multiplier: tl.tensor,
    norm: tl.tuple,
    normed: tl.tensor,
    is_eager: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_SIZE_PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    channel = tl.arange(0, HIDDEN_SIZE_PADDED)
    mask = channel < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + channel
    weights = load_norm_weight(norm, channel, mask)
    post_weights = load_norm_weight(post_norm, channel, mask)
    pdl_wait(USE_PDL, is_eager == 1)

    x = tl.load(hidden_states + offsets, mask, 0.0).to(tl.float32)
    if len(pending) > 0 or multiplier is not None:
        update, addend_stride = tl.zeros_like(x), tl.num_programs(0).to(tl.int64) * HIDDEN_SIZE
        for index in tl.static_range(len(pending)):
            for addend in tl.static_range(tl.constexpr(NUM_ADDENDS[index])):
                pointers = pending[index] + offsets + addend * addend_stride
                update += tl.load(pointers, mask, 0.0).to(tl.float32)
        if post_norm[1] is not None:
            update *= tl.rsqrt(tl.sum(update * update) / HIDDEN_SIZE + post_norm[1]) * post_weights
        x += update
        if multiplier is not None:
            x *= tl.load(multiplier).to(tl.float32)
        # The residual is rounded after every add, as stock's is.
        rounded = x.to(hidden_states.dtype.element_ty)
        tl.store(hidden_states + offsets, rounded, mask)
        x = rounded.to(tl.float32)
    if norm[1] is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + norm[1]) * weights
    if normed is not None:
        tl.store(normed + offsets, x, mask)
