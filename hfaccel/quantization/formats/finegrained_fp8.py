"""transformers' fine-grained FP8: a scale for each block of 128 by 128 weights, or for them all.

A token's inputs are quantised to FP8 too, in the same groups, with scales that stay in fp32.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hfaccel.guards import home_of
from hfaccel.kernels.eight_bit import FP8
from hfaccel.kernels.gemm.packed.scaled_bytes import scaled_bytes
from hfaccel.kernels.gemm.packed.weight import ActivationScheme, PackedStack, PackedWeight

HOME = "transformers.integrations.finegrained_fp8"
BLOCK = (128, 128)
WHOLE = (0, 0)
# With any of these, experts compute something other than activation(gate) * up.
_GATING_OPTIONS = ("limit", "swiglu_alpha", "gate_softcap")


def read(module: Any) -> PackedWeight | None:
    """Read an `FP8Linear`."""
    block = tuple(module.block_size or WHOLE)
    input_scale = module.activation_scale
    if input_scale is not None and (block != WHOLE or input_scale.numel() != 1):
        return None
    weight = _weight_of(module.weight, module.weight_scale_inv, block)
    if weight and input_scale is not None and uses_static_scale(weight.device):
        return replace(weight, input_scale=input_scale)
    return weight


def is_fp8_experts(module: Any) -> bool:
    cls = type(module)
    is_own_code = home_of(cls.forward).startswith("transformers.")
    return (cls.__module__, cls.__name__) == (HOME, "FP8Experts") and is_own_code


def read_experts(module: Any) -> tuple[PackedStack, ...] | None:
    """Return the gate, up and down weights of an `FP8Experts`."""
    if tuple(module.block_size or ()) != BLOCK or module.activation_scheme != "dynamic":
        return None
    if any(getattr(module, name, None) is not None for name in _GATING_OPTIONS):
        return None
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    codes = (*module.gate_up_proj.chunk(2, 1), module.down_proj)
    scales = (*module.gate_up_proj_scale_inv.chunk(2, 1), module.down_proj_scale_inv)
    stacks = []
    for own_codes, own_scales in zip(codes, scales, strict=False):
        first = _weight_of(own_codes[0], own_scales[0], BLOCK)
        if first is None or len(own_scales) != len(own_codes) or first.shape[0] % BLOCK[0]:
            return None
        tensors = (own_codes.view(torch.uint8), own_scales)
        stacks.append(PackedStack(replace(first, tensors=tensors)))
    return tuple(stacks) if len(stacks) == len(codes) else None


@functools.cache
def uses_static_scale(device: torch.device) -> bool:
    """Ask the kernel from the Hub what it does with a calibrated scale and a weight's one scale.

    transformers documents that it is used. Some releases of the kernel scale each token instead.
    """
    from transformers.integrations.finegrained_fp8 import fp8_linear

    ones = torch.ones(BLOCK, dtype=torch.bfloat16, device=device)
    one = torch.ones((), dtype=torch.float32, device=device)
    # With so large a scale, every input rounds to zero.
    return not fp8_linear(ones[:1], ones.to(FP8), one, activation_scale=one * 2**20).any()


def _weight_of(codes: Tensor, scales: Tensor, block: tuple[int, ...]) -> PackedWeight | None:
    if codes.dtype != FP8 or block not in (BLOCK, WHOLE):
        return None
    activations = ActivationScheme("fp8", block[1], rounds=False)
    return scaled_bytes(codes, scales, (block[0], block[1]), activations)
