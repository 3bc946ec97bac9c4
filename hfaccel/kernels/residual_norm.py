"""Residual add and RMSNorm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.rms_norm import load_norm_weight, norm_arguments, rms_norm_reference
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl

# A norm, and the number that its result is multiplied by.
ScaledNorm = tuple[RMSNorm | None, float]


def add_rms_norms_reference(
    residual: Residual, norms: Sequence[ScaledNorm], dtype: torch.dtype
) -> list[Tensor]:
    x = residual.materialize()
    results = []
    for norm, scale in norms:
        normed = (rms_norm_reference(x, norm) if norm else x).to(dtype)
        results.append(normed if scale == 1 else normed * scale)
    return results


def add_rms_norms(
    residual: Residual, norms: Sequence[ScaledNorm], dtype: torch.dtype, is_eager: bool = False
) -> list[Tensor]:
    """Do what is pending in `residual`, and return each of these norms of it, as `dtype`.

    For no norm, the result may be the residual's own tensor. For `is_eager`, see `pdl_wait`.
    """
    hidden_states = residual.hidden_states
    is_unchanged = len(norms) == 1 and norms[0][0] is None and norms[0][1] == 1
    taken = residual.take()
    if is_unchanged and taken.is_current:
        return [hidden_states.to(dtype)]
    if is_unchanged and dtype == hidden_states.dtype:
        norms = ()
    num_tokens, hidden_size = hidden_states.shape
    results = [torch.empty_like(hidden_states, dtype=dtype) for _ in norms]
    sums = (*taken.pending, *(branch.addends for branch in taken.branches))
    use_pdl = runtime.gpu_properties(hidden_states.device).supports_pdl
    padded_size = next_power_of_two(hidden_size)
    _add_rms_norm[(num_tokens,)](
        hidden_states,
        sums,
        tuple(norm_arguments(branch.norm) for branch in taken.branches),
        norm_arguments(taken.post_norm),
        taken.multiplier,
        tuple(norm_arguments(norm) for norm, _ in norms),
        tuple(None if scale == 1 else float(scale) for _, scale in norms),
        tuple(results),
        int(is_eager),  # Triton's interpreter takes no bool.
        NUM_ADDENDS=tuple(map(len, sums)),
        NUM_BRANCHES=len(taken.branches),
        HIDDEN_SIZE=hidden_size,
        HIDDEN_SIZE_PADDED=padded_size,
        USE_PDL=use_pdl,
        num_warps=min(max(padded_size // 256, 1), 16),
        launch_pdl=use_pdl,
        enable_fp_fusion=False,
    )
    return results or [hidden_states]


@jit("is_eager")
def _add_rms_norm(
    hidden_states: tl.tensor,
    sums: tl.tuple,
    branch_norms: tl.tuple,
    post_norm: tl.tuple,
    multiplier: tl.tensor,
    norms: tl.tuple,
    scales: tl.tuple,
    results: tl.tuple,
    is_eager: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    NUM_BRANCHES: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_SIZE_PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The last of `sums` are the branches'. Triton takes no `len` of a tuple that holds None."""
    NUM_PLAIN: tl.constexpr = len(sums) - NUM_BRANCHES
    channel = tl.arange(0, HIDDEN_SIZE_PADDED)
    mask = channel < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + channel
    weights = _load_weights(norms, len(results), channel, mask)
    branch_weights = _load_weights(branch_norms, NUM_BRANCHES, channel, mask)
    post_weights = load_norm_weight(post_norm, channel, mask)
    pdl_wait(USE_PDL, is_eager == 1)

    x = tl.load(hidden_states + offsets, mask, 0.0).to(tl.float32)
    if len(sums) > 0 or multiplier is not None:
        update = tl.zeros_like(x)
        for index in tl.static_range(NUM_PLAIN):
            update = _add(update, sums[index] + offsets, mask, NUM_ADDENDS[index], HIDDEN_SIZE)
        for index in tl.static_range(NUM_BRANCHES):
            branch = _add(
                tl.zeros_like(x), sums[NUM_PLAIN + index] + offsets, mask,
                NUM_ADDENDS[NUM_PLAIN + index], HIDDEN_SIZE,
            )  # fmt: skip
            inverse_rms = _inverse_rms(branch, branch_norms[index], HIDDEN_SIZE)
            update += branch * inverse_rms * branch_weights[index]
        if post_norm[1] is not None:
            update *= _inverse_rms(update, post_norm, HIDDEN_SIZE) * post_weights
        x += update
        if multiplier is not None:
            x *= tl.load(multiplier).to(tl.float32)
        # The residual is rounded after every add, as stock's is.
        rounded = x.to(hidden_states.dtype.element_ty)
        tl.store(hidden_states + offsets, rounded, mask)
        x = rounded.to(tl.float32)
    for index in tl.static_range(len(results)):
        result = x
        if norms[index][1] is not None:
            result = x * _inverse_rms(x, norms[index], HIDDEN_SIZE) * weights[index]
        if scales[index] is not None:
            result *= scales[index]
        tl.store(results[index] + offsets, result, mask)


@jit()
def _load_weights(
    norms: tl.tuple, COUNT: tl.constexpr, channel: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    weights = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(COUNT):
        weights += (load_norm_weight(norms[index], channel, mask),)
    return weights


@jit()
def _add(
    total: tl.tensor,
    first_addend: tl.tensor,
    mask: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
) -> tl.tensor:
    stride = tl.num_programs(0).to(tl.int64) * HIDDEN_SIZE
    for addend in tl.static_range(tl.constexpr(NUM_ADDENDS)):
        total += tl.load(first_addend + addend * stride, mask, 0.0).to(tl.float32)
    return total


@jit()
def _inverse_rms(x: tl.tensor, norm: tl.tuple, HIDDEN_SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + norm[1])
