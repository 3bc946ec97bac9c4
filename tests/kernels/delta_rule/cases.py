"""Operands for the gated delta rule's tests."""

import itertools
import math

import torch

from hfaccel.kernels.delta_rule.operands import DeltaRuleInputs, DeltaRuleParams
from hfaccel.kernels.delta_rule.state import StateMetadata


def random_params(layout, dtype):
    """Parameters for the second layer. As in Qwen3.5's checkpoints, two of them stay in fp32."""
    conv_weight = torch.randn(layout.num_channels, 1, layout.conv_size).to(dtype) / 2
    a_log = torch.empty(layout.num_value_heads).uniform_(-5, 0)
    dt_bias = torch.randn(layout.num_value_heads).to(dtype)
    weights = conv_weight, a_log, dt_bias, 1 + torch.randn(layout.value_dim) / 5
    return DeltaRuleParams(1, *(weight.to(layout.device) for weight in weights), 1e-4)


def random_projections(layout, num_tokens, dtype):
    width = layout.num_key_heads * sum(map(math.prod, widths(layout)))
    return torch.randn(num_tokens, width, device=layout.device).to(dtype)


def widths(layout):
    """Each input's shape for one token and key head."""
    group = layout.num_value_heads // layout.num_key_heads
    keys, values = (layout.key_dim,), (group, layout.value_dim)
    return keys, keys, values, values, (group,), (group,)


def side_by_side(projected, layout):
    """View Qwen3.5's outputs: q, k, v, z, b and a, each with all of its heads."""
    shapes = [(layout.num_key_heads, *shape) for shape in widths(layout)]
    parts = projected.split([math.prod(shape) for shape in shapes], 1)
    return DeltaRuleInputs(*(x.unflatten(1, s) for x, s in zip(parts, shapes, strict=True)))


def by_key_head(projected, layout):
    """View Qwen3-Next's outputs: q, k, v and z for each key head, then b and a for each."""
    shapes = widths(layout)
    sizes, num_gates = [math.prod(shape) for shape in shapes], 2 * layout.num_value_heads
    qkvz, ba = (
        x.unflatten(1, (layout.num_key_heads, -1)) for x in projected.tensor_split([-num_gates], 1)
    )
    parts = qkvz.split(sizes[:4], 2) + ba.split(sizes[4:], 2)
    return DeltaRuleInputs(*(x.unflatten(2, s) for x, s in zip(parts, shapes, strict=True)))


def empty_storage(layout, num_blocks):
    """Blocks that are full of what must never be read."""
    return torch.full((num_blocks, *layout.block_shape()), math.nan, device=layout.device)


def metadata_for(layout, storage, sources, targets, lengths):
    """`sources` and `targets` are indices into `storage`, or None."""

    def addresses(blocks):
        return [0 if block is None else storage[block].data_ptr() for block in blocks]

    lists = addresses(sources), addresses(targets), [0, *itertools.accumulate(lengths)]
    return StateMetadata(layout, *(torch.tensor(x, device=layout.device) for x in lists), storage)
