"""RMSNorm: its reference, and the part that kernels share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.runtime import jit, tl

# Weight, eps, and the number to add to the weight. Each is None where it does not apply.
NormArguments = tuple[Tensor | None, float | None, float | None]


def rms_norm_reference(x: Tensor, norm: RMSNorm) -> Tensor:
    weight = norm.weight
    shape = x.shape[-1:]
    if weight is not None and not norm.zero_centered and weight.dtype == x.dtype != torch.float32:
        return weight * F.rms_norm(x.float(), shape, eps=norm.eps).to(x.dtype)
    if weight is not None:
        weight = 1 + weight.float() if norm.zero_centered else weight.float()
    return F.rms_norm(x.float(), shape, weight, norm.eps).to(x.dtype)


def norm_arguments(norm: RMSNorm | None) -> NormArguments:
    """Return a norm as a kernel takes it."""
    if norm is None:
        return None, None, None
    return norm.weight, float(norm.eps), 1.0 if norm.zero_centered else None


@jit()
def load_norm_weight(norm: tl.tuple, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load what a norm multiplies by, in fp32. `norm` is from `norm_arguments`."""
    if norm[0] is None:
        weight = tl.full(channel.shape, 1.0, tl.float32)
    else:
        weight = tl.load(norm[0] + channel, mask, 0.0).to(tl.float32)
        if norm[2] is not None:
            weight += norm[2]
    return weight


@jit()
def ordered_sum(x: tl.tensor) -> tl.tensor:
    """Sum [rows, n] to [rows, 1] in pairs. The order of a longer `tl.sum` depends on the layout."""
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x
