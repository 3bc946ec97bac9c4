"""Makes a model's KV cache FP8, with given scales or with ones that its weights suggest."""

import functools
import math

import torch
from torch import Tensor

from hfaccel.executors.fused.spec import Attention, ModelSpec
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.eight_bit import FP8_MAX
from hfaccel.kernels.runtime import launching_on
from hfaccel.quantization.kv_scales import KVScales, LayerScales

NUM_PROBES = 16


def with_fp8_kv(spec: ModelSpec, given: KVScales | None) -> ModelSpec:
    listed = given.for_rank(*spec.ranks.tensor_place) if given else None
    groups = []
    for index, group in enumerate(spec.cache_groups):
        scales = tuple(listed[x] for x in group.layers) if listed else _safe_scales(spec, index)
        groups.append(group._replace(scales=scales))
    # FlashAttention would read keys from before their rounding, unlike a later call.
    return spec._replace(cache_groups=tuple(groups), varlen_functions=(None,) * len(groups))


def _safe_scales(spec: ModelSpec, group: int) -> LayerScales:
    """Choose scales that fit about the largest keys and values that any input could give.

    FP8 is a float, so spare range costs nothing until values near its subnormals. The scales
    are powers of two, and so do not alter the rounding of any other value.
    """
    device = spec.cache_groups[group].spec.device
    probes = _probes(spec.hidden_size).to(device)
    members = [x.attention for x in spec.layers if x.attention.cache_group == group]
    with launching_on(device):
        limits = torch.stack([_limits(x, spec.compute_dtype, probes) for x in members])
    scales = (limits / FP8_MAX).nan_to_num(1, 1).clamp(min=2**-40).log2().ceil().exp2()
    return tuple(map(tuple, scales.tolist()))


def _limits(attention: Attention, dtype: torch.dtype, probes: Tensor) -> Tensor:
    """Estimate the largest key and value. A normed input's length is always sqrt(hidden_size)."""
    x, ops = (probes * attention.norm.weight).to(dtype), backend_for(probes.device).prefill_ops
    results = torch.stack([ops.linear(x, linear) for linear in attention.qkv[1:]]).float()
    biases = results[:, :1]
    row_lengths = (results - biases).norm(dim=1) / math.sqrt(NUM_PROBES)
    limits = row_lengths.amax(1) * math.sqrt(probes.shape[1]) + 2 * biases.abs().amax((1, 2))
    if norm := attention.params.key_norm:
        limits[0] = norm.weight.abs().max() * math.sqrt(len(norm.weight))
    return limits


@functools.cache
def _probes(hidden_size: int) -> Tensor:
    """Return a row of zeros, then rows of random signs."""
    generator, shape = torch.Generator().manual_seed(0), (1 + NUM_PROBES, hidden_size)
    signs = torch.randint(2, shape, generator=generator, device="cpu") * 2.0 - 1
    signs[0] = 0
    return signs
