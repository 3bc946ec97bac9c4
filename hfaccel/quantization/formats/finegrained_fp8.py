"""transformers' fine-grained FP8: a scale for each block of 128 by 128 weights.

Each 128 inputs of a token are quantised to FP8 with a scale of their own, which stays in fp32.
"""

from typing import Any

import torch

from hfaccel.kernels.eight_bit import FP8
from hfaccel.kernels.gemm.packed.scaled_bytes import scaled_bytes
from hfaccel.kernels.gemm.packed.weight import ActivationScheme, PackedWeight

BLOCK = (128, 128)


def read(module: Any) -> PackedWeight | None:
    codes, scales = module.weight, module.weight_scale_inv
    if tuple(module.block_size or ()) != BLOCK or module.activation_scale is not None:
        return None
    if (codes.dtype, scales.dtype) != (FP8, torch.float32) or scales.ndim != 2:
        return None
    return scaled_bytes(codes, scales, BLOCK, ActivationScheme("fp8", BLOCK[1], rounds=False))
