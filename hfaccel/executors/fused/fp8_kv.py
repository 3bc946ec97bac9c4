"""Makes a model's KV cache FP8, with given scales or with ones that its weights suggest."""

import functools
import math

import torch
from torch import Tensor

from hfaccel.executors.fused.layers import Attention, Mixer
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.eight_bit import FP8_MAX
from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.rms_norm import rms_norm_reference
from hfaccel.kernels.runtime import launching_on
from hfaccel.quantization.kv_scales import KVScales, LayerScales

NUM_PROBES = 16
UNNORMED_RMS = 4.0  # Assumed of the residual, where attention has no norm before it.


def with_fp8_kv(spec: ModelSpec, given: KVScales | None) -> ModelSpec:
    """Latent attention's cache stays as it is, as does one with its checkpoint's own scales."""
    if any(group.spec.latent_dim or group.scales for group in spec.cache_groups):
        return spec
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
    # By index in the group. Layers that share KV come after the one that writes it.
    writers: dict[int, Tensor] = {}
    with launching_on(device):
        for mixer in (layer.mixer for layer in spec.layers):
            core = mixer.core
            if (
                isinstance(core, Attention)
                and core.cache_group == group
                and core.params.layer not in writers
            ):
                writers[core.params.layer] = _limits(mixer, core, spec.compute_dtype, probes)
    limits = torch.stack(list(writers.values()))
    scales = (limits / FP8_MAX).nan_to_num(1, 1).clamp(min=2**-40).log2().ceil().exp2()
    return tuple(map(tuple, scales.tolist()))


def _limits(mixer: Mixer, attention: Attention, dtype: torch.dtype, probes: Tensor) -> Tensor:
    """Estimate the largest key and value. A normed input's length is always sqrt(hidden_size)."""
    ops = backend_for(probes.device).prefill_ops
    params = attention.params
    x = probes * (_gains(mixer.norm, probes[0]) if mixer.norm else UNNORMED_RMS)
    _, keys, values, _ = attention.heads([ops.linear(x.to(dtype), y) for y in attention.inputs])
    assert keys is not None and values is not None
    results = torch.stack([keys, values]).flatten(2).float()
    biases = results[:, :1]
    row_lengths = (results - biases).norm(dim=1) / math.sqrt(NUM_PROBES)
    limits = row_lengths.amax(1) * math.sqrt(probes.shape[1]) + 2 * biases.abs().amax((1, 2))
    normed = keys[0].flatten() if params.norms_span_heads else keys[0, 0]
    for side, norm in enumerate((params.key_norm, params.value_norm)):
        if norm:
            limits[side] = _gains(norm, normed).abs().max() * math.sqrt(len(normed))
    return limits


def _gains(norm: RMSNorm, like: Tensor) -> Tensor:
    """Return what the norm multiplies each channel by."""
    return rms_norm_reference(torch.ones_like(like, dtype=torch.float32), norm._replace(eps=0.0))


@functools.cache
def _probes(hidden_size: int) -> Tensor:
    """Return a row of zeros, then rows of random signs."""
    generator = torch.Generator().manual_seed(0)
    shape = (1 + NUM_PROBES, hidden_size)
    signs = torch.randint(2, shape, generator=generator, device="cpu") * 2.0 - 1
    signs[0] = 0
    return signs
