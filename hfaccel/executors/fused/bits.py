"""Says where a row's bits can depend on its batch, or on how its tokens were scheduled."""

import torch

from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.inspection import rope_depends_on_length
from hfaccel.kernels import runtime
from hfaccel.kernels.backend import TRITON


def bits_note(cause: str) -> str:
    return f"rounding may depend on the batch: {cause}"


def why_bits_vary(spec: ModelSpec, calls_head: bool) -> str | None:
    """Name the first cause. With `calls_head`, the model's own head makes the logits."""
    if not all(stage.backend is TRITON for stage in spec.stages):
        return "the products are torch's"
    if spec.compute_dtype == torch.float32:
        return "in fp32 most products are torch's"
    gpus = (runtime.gpu_properties(stage.device) for stage in spec.stages)
    if not all(gpu.sums_in_order(spec.compute_dtype) for gpu in gpus):
        return "on this card most products are torch's"
    if spec.num_opaque_modules:
        return "some layers run their own forward"
    if spec.casts_inputs:
        return "the quantised layers compute in another dtype; give them the model's"
    if calls_head:
        return "the output head runs its own forward"
    if any(spec.varlen_functions):
        return (
            'FlashAttention\'s package computes the prompts; load with attn_implementation="sdpa"'
        )
    if spec.ranks.are_several:
        return "the model is spread over several processes"
    if rope_depends_on_length(spec.modules.rotary):
        return "this RoPE follows the longest row, as on stock"
    return None


def has_two_forms(spec: ModelSpec) -> bool:
    """Whether prefill and decoding round differently.

    Latent attention and the delta rule have other formulas for each. FP8 keys reach the tensor
    cores in another order when they are converted in registers.
    """
    has_other_kv = any(group.spec.latent_dim or group.scales for group in spec.cache_groups)
    return has_other_kv or bool(spec.state_groups)
