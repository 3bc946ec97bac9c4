"""A linear layer with torch's GEMM."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.kernels.gemm.weights import OpaqueModule, Weight, dequantize_reference
from hfaccel.kernels.operands import Linear

_HAS_MKL = torch.backends.mkl.is_available()


def linear_reference(
    x: Tensor,
    linear: Linear,
    dequantize: Callable[[Weight, torch.dtype], Tensor] = dequantize_reference,
    packed_linear: Callable[[Tensor, PackedWeight, Tensor | None], Tensor] = packed_reference,
) -> Tensor:
    """Apply a linear layer and its LoRA adapters with torch's GEMM."""
    weight, bias, dtype, adapters, _, scale = linear
    if isinstance(weight, OpaqueModule):
        result = weight.function(x)
    elif isinstance(weight, PackedWeight):
        result = packed_linear(x.to(weight.dtype or dtype), weight, bias).to(dtype)
    else:
        bias = None if bias is None else bias.to(dtype)
        result = _torch_gemm(
            x if x.dtype == dtype else x.to(dtype), dequantize(weight, dtype), bias
        )
    for a, b, lora_scale in adapters:
        # As in PEFT, the sum is made in the adapter's precision.
        result = result + F.linear(F.linear(x.to(a.dtype), a), b) * lora_scale
    result = result.to(dtype) if adapters else result
    return result if scale == 1 else result.mul_(scale)


def _torch_gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, avoiding MKL's path for a few fp32 rows: it is up to 2.5 times slower."""
    num_rows = x.shape[0]
    out_features, in_features = weight.shape
    uses_mkl = x.is_cpu and _HAS_MKL and x.dtype == torch.float32
    if not (uses_mkl and 4 <= num_rows <= 64):
        return F.linear(x, weight, bias)
    if num_rows < 16 and out_features % 16 == 0:  # Strips of weights that stay in the cache.
        strips = weight.view(out_features // 16, 16, in_features)  # A rank's shard may be empty.
        result = torch.bmm(x.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)
    else:
        result = (weight @ x.T.contiguous()).T
    return result.contiguous() if bias is None else result.contiguous().add_(bias)
