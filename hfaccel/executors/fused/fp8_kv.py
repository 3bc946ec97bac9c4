"""Makes a model's pages FP8, with given scales or with ones that its weights suggest."""

import functools
import math

import torch
from torch import Tensor

from hfaccel.executors.fused.spec import Attention, ModelSpec, Stage
from hfaccel.kernels.eight_bit import FP8_MAX
from hfaccel.kernels.runtime import launching_on
from hfaccel.quantization.kv_scales import KVScales, LayerScales

PROBES = 16


def with_fp8_kv(weights: ModelSpec, given: KVScales | None) -> ModelSpec:
    listed = given.for_rank(*weights.ranks.tensor_place) if given else None
    stages = []
    for stage in weights.stages:
        own = stage.block.model_layers
        scales = listed[own.start : own.stop] if listed else _safe_scales(stage, weights.width)
        # FlashAttention would read keys from before their rounding, unlike a later call.
        stages.append(stage._replace(block=stage.block._replace(scales=scales), varlen=None))
    fingerprint = (*weights.fingerprint, *(stage.block.scales for stage in stages))
    return weights._replace(stages=tuple(stages), fingerprint=fingerprint)


def _safe_scales(stage: Stage, width: int) -> LayerScales:
    """Scales that fit about the largest keys and values that any input could give.

    FP8 is a float, so spare range costs nothing until values near its subnormals. The scales
    are powers of two, and so do not alter the rounding of any other value.
    """
    probes = _probes(width).to(stage.block.device)
    with launching_on(stage.block.device):
        limits = torch.stack([_limits(layer.attention, stage, probes) for layer in stage.layers])
    scales = (limits / FP8_MAX).nan_to_num(1, 1).clamp(min=2**-40).log2().ceil().exp2()
    return tuple(map(tuple, scales.tolist()))


def _limits(part: Attention, stage: Stage, probes: Tensor) -> Tensor:
    """For keys and values. A normed input's length is sqrt(width), whatever its direction."""
    x, ops = (probes * part.norm.weight).to(stage.block.dtype), stage.backend.prefill_ops
    results = torch.stack([ops.linear(x, linear) for linear in part.qkv[1:]]).float()
    biases = results[:, :1]
    row_lengths = (results - biases).norm(dim=1) / math.sqrt(PROBES)
    limits = row_lengths.amax(1) * math.sqrt(probes.shape[1]) + 2 * biases.abs().amax((1, 2))
    if norm := part.heads.key_norm:
        limits[0] = norm.weight.abs().max() * math.sqrt(len(norm.weight))
    return limits


@functools.cache
def _probes(width: int) -> Tensor:
    """A row of zeros, then random signs."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (1 + PROBES, width), generator=generator, device="cpu") * 2.0 - 1
    signs[0] = 0
    return signs
