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
from hfaccel.kernels.runtime import ceil_div
from hfaccel.quantization.dtensor import is_dtensor
from hfaccel.quantization.formats.stored import FLOATS, Stored, attribute

HOME = "transformers.integrations.finegrained_fp8"
BLOCK = (128, 128)
WHOLE = (0, 0)
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
# With any of these, experts compute something other than activation(gate) * up.
_GATING_OPTIONS = ("limit", "swiglu_alpha", "gate_softcap")


def stored(module: Any) -> list[Stored]:
    if module.weight.dtype in FLOATS:  # It then multiplies as a plain linear does.
        return []
    tensors = _stored_matrix(module, "weight", (module.out_features, module.in_features))
    if module.activation_scale is not None:
        tensors.append(attribute(module, "activation_scale", 1, *FLOATS))
    return tensors


def stored_by_experts(module: Any) -> list[Stored]:
    is_plain_fp8 = module.has_gate and module.down_proj.dtype not in (torch.int8, *FLOATS)
    # Under tensor parallelism, the sizes may be one rank's or all ranks'.
    if not is_plain_fp8 or not module.block_size or is_dtensor(module.down_proj):
        return []
    count = module.num_experts
    hidden = module.hidden_dim
    inner = module.intermediate_dim
    if inner % module.block_size[0]:  # Checkpoints differ in where up's scales then begin.
        return []
    gate_up = _stored_matrix(module, "gate_up_proj", (count, 2 * inner, hidden))
    return gate_up + _stored_matrix(module, "down_proj", (count, hidden, inner))


def _stored_matrix(module: Any, name: str, shape: tuple[int, ...]) -> list[Stored]:
    blocks = (*shape[:-2], *map(ceil_div, shape[-2:], module.block_size or shape[-2:]))
    scales = attribute(module, f"{name}_scale_inv", blocks, *FLOATS, *_EXPONENT_DTYPES)
    return [attribute(module, name, shape, FP8), scales]


def read(module: Any) -> PackedWeight | None:
    """Read an `FP8Linear`."""
    block = tuple(module.block_size or WHOLE)
    input_scale = module.activation_scale
    if input_scale is not None and block != WHOLE:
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
