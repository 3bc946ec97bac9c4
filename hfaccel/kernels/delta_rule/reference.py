"""The gated delta rule in PyTorch, rounding where stock does.

Each value head has a state S, [key_dim, value_dim]. For each token:

    q, k, v = silu(conv(query, key, value)), with q and k scaled to unit length
    S = exp(g) S
    delta = beta (v - k S)
    S = S + outer(k, delta)
    output = rms_norm(q S / sqrt(key_dim)) * silu(z)
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.delta_rule.operands import L2_NORM_EPS, DeltaRuleInputs, DeltaRuleParams
from hfaccel.kernels.delta_rule.packing import Packing
from hfaccel.kernels.delta_rule.state import StateLayout, StateMetadata
from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.rms_norm import rms_norm_reference

# A decay of exp(-60) is lost in any fp32 sum. Smaller ones lead to denormals, which stall a CPU.
MIN_LOG_DECAY = -60.0


def delta_rule_reference(
    inputs: DeltaRuleInputs, params: DeltaRuleParams, metadata: StateMetadata
) -> Tensor:
    """Run packed sequences of any lengths; return [tokens, value heads * value_dim]."""
    layout = metadata.layout
    dtype = inputs.query.dtype
    conv_state, state = metadata.reference.read(params.layer)
    state = state.unflatten(1, (layout.num_key_heads, -1))
    x = torch.cat([part.flatten(1) for part in inputs[:3]], 1).float()
    taps = params.conv_weight[:, 0].T.float().contiguous()
    beta = inputs.b.sigmoid().float()
    time_step = F.softplus(inputs.a.float().flatten(1) + params.dt_bias)
    g = (-params.a_log.float().exp() * time_step).view(beta.shape)

    if metadata.trees:
        paths = metadata.trees.paths
        depths = metadata.trees.depths
        output = x.new_empty(*state.shape[:3], layout.value_dim)
        for depth in range(int(depths.max()) + 1):
            own = (depths >= depth).nonzero()[:, 0]
            nodes = paths[own, depth]
            conv_state[own] = torch.cat([conv_state[own, 1:], x[nodes, None]], 1)
            query_key, value = _activate((conv_state[own] * taps).sum(1).to(dtype), layout)
            moved = state[own]
            output[own] = _step(query_key, value, beta[nodes], g[nodes], moved)
            state[own] = moved
    elif len(x) == len(state):
        conv_state = torch.cat([conv_state[:, 1:], x[:, None]], 1)
        query_key, value = _activate((conv_state * taps).sum(1).to(dtype), layout)
        output = _step(query_key, value, beta, g, state)
    else:
        packing = metadata.packing
        convolved, conv_state = _convolve(x, conv_state, taps, packing)
        query_key, value = _activate(convolved.to(dtype), layout)
        state = state[packing.order]
        output = _scan_chunks(query_key, value, beta, g, state, packing)
        state = state[packing.inverse_order]

    metadata.reference.write(params.layer, conv_state, state.flatten(1, 2))
    output = output.mul_(layout.key_dim**-0.5).to(dtype)
    normed = rms_norm_reference(output, RMSNorm(params.norm_weight, params.eps))
    return (normed * F.silu(inputs.z.float())).to(dtype).flatten(1)


def _convolve(
    x: Tensor, conv_state: Tensor, taps: Tensor, packing: Packing
) -> tuple[Tensor, Tensor]:
    """Return the causal convolution of `x`, [tokens, channels], and the new conv state."""
    rows = x.new_empty(len(x) + packing.old_state_rows.numel(), x.shape[1])
    rows.index_copy_(0, packing.old_state_rows.flatten(), conv_state.flatten(0, 1))
    rows.index_copy_(0, packing.token_rows, x)
    convolved = rows * taps[-1]
    for lag in range(1, len(taps)):
        convolved[lag:].addcmul_(rows[:-lag], taps[-1 - lag])
    return convolved.index_select(0, packing.token_rows), rows[packing.new_state_rows]


def _activate(convolved: Tensor, layout: StateLayout) -> tuple[Tensor, Tensor]:
    """Return unit queries and keys, [tokens, key heads, 2, key_dim], and the values, in fp32."""
    x = F.silu(convolved, inplace=True).float()
    num_heads = layout.num_key_heads
    boundary = 2 * num_heads * layout.key_dim
    query_key = x[:, :boundary].view(len(x), 2, num_heads, -1)
    query_key = query_key * query_key.square().sum(-1, keepdim=True).add_(L2_NORM_EPS).rsqrt_()
    return query_key.transpose(1, 2), x[:, boundary:].view(len(x), num_heads, -1, layout.value_dim)


def _step(query_key: Tensor, value: Tensor, beta: Tensor, g: Tensor, state: Tensor) -> Tensor:
    """Advance `state`, [sequences, key heads, group, key_dim, value_dim], by one token each."""
    query, key = query_key[:, :, None, :, None].unbind(3)  # [sequences, key heads, 1, 1, key_dim]
    state.mul_(g.exp()[..., None, None])
    delta = (value[..., None, :] - key @ state).mul_(beta[..., None, None])
    return (query @ state.addcmul_(key.mT, delta)).squeeze(-2)


def _scan_chunks(
    query_key: Tensor, value: Tensor, beta: Tensor, g: Tensor, state: Tensor, packing: Packing
) -> Tensor:
    """Advance `state`, whose sequences are in the packing's order, a chunk at a time.

    A token's delta depends on the earlier deltas of its chunk, so together they solve a triangular
    system.
    """

    def in_chunks(x: Tensor) -> Tensor:
        """[tokens, key heads, n, width] -> [chunks, key heads, n, chunk_size, width]"""
        return x[packing.chunk_tokens].permute(0, 2, 3, 1, 4).contiguous()

    def decay(log_decay: Tensor) -> Tensor:
        return log_decay.clamp(MIN_LOG_DECAY, 0).exp_()

    is_padding = packing.is_padding[:, None, None, :, None]
    beta, g = (in_chunks(x[..., None]).masked_fill_(is_padding, 0) for x in (beta, g))
    query_key, value, cumulative_g = in_chunks(query_key), in_chunks(value), g.cumsum(-2)
    key = query_key[:, :, 1:]
    from_start, to_end = decay(cumulative_g), decay(cumulative_g[..., -1:, :] - cumulative_g)
    between = decay(cumulative_g - cumulative_g.mT).tril_()
    query_dots, key_dots = (query_key @ key.mT).split(1, 2)
    scores = query_dots * between
    system = (key_dots * between).mul_(beta)

    output = torch.empty_like(value)
    start = 0
    for size in packing.step_sizes:
        now = slice(start, start + size)
        current = state[:size]
        recalled = (query_key[now].flatten(2, 3)[:, :, None] @ current).chunk(2, -2)
        by_query, by_key = (x * from_start[now] for x in recalled)
        delta = torch.linalg.solve_triangular(
            system[now], (value[now] - by_key).mul_(beta[now]), upper=False, unitriangular=True
        )
        torch.add(by_query, scores[now] @ delta, out=output[now])
        current.mul_(from_start[now, ..., -1:, :]).add_(key[now].mT @ (delta * to_end[now]))
        start += size
    return output.permute(0, 3, 1, 2, 4)[packing.token_slots]
