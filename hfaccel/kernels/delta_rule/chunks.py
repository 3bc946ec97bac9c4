"""The part of a prefill that needs no recurrent state, and so runs on all chunks at once.

Within a chunk, let decay[i, j] be the product of the decays of tokens j + 1 to i, and S the state
before the chunk. A token's delta depends on the earlier ones, which makes a triangular system:

    (I + beta * tril(k k' * decay, -1)) delta = beta * (v - from_start * (k S))

Here ' transposes, and from_start[i] is the product of the decays up to token i.
`Chunks.transform` solves the system, so the scan over the chunks is left with matrix products.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.delta_rule.activations import gates, l2_normalize, silu
from hfaccel.kernels.delta_rule.operands import L2_NORM_EPS, DeltaRuleInputs, DeltaRuleParams
from hfaccel.kernels.delta_rule.state import StateMetadata, first_channels, layer_pointer
from hfaccel.kernels.delta_rule.tiles import PrefillTile, padded
from hfaccel.kernels.runtime import jit, next_power_of_two, tl


class Chunks(NamedTuple):
    """What the scan reads. A token has its own row of its chunk's matrices.

    The operands of dots are at most 1, so a bf16 model's are kept in fp16, which is 8 times finer.
    """

    query_key: Tensor  # [tokens, key heads, 2, key_dim] Convolved, and of unit length.
    value: Tensor  # [tokens, value heads * value_dim] Convolved.
    scores: Tensor  # [tokens, value heads, chunk] tril(q k' * decay)
    transform: Tensor  # [tokens, value heads, chunk] The system's inverse, times beta.
    decays: Tensor  # [2, value heads, tokens] fp32: from the chunk's start, and to its end.
    peaks: Tensor  # [value heads, tokens] fp32: the largest magnitude in `value`.


def prepare_chunks(
    inputs: DeltaRuleInputs, params: DeltaRuleParams, metadata: StateMetadata, tile: PrefillTile
) -> Chunks:
    """Compute each chunk's operands, and write the targets' conv state."""
    layout = metadata.layout
    num_tokens = len(inputs.query)
    num_seqs = len(metadata.sources)
    num_key_heads = layout.num_key_heads
    num_heads = layout.num_value_heads
    empty = inputs.query.new_empty
    dtype = inputs.query.dtype
    dot_dtype = torch.float32 if dtype == torch.float32 else torch.float16
    chunks = Chunks(
        empty(num_tokens, num_key_heads, 2, layout.key_dim, dtype=dot_dtype),
        empty(num_tokens, num_heads * layout.value_dim),
        empty(num_tokens, num_heads, tile.chunk, dtype=dot_dtype),
        empty(num_tokens, num_heads, tile.chunk, dtype=dot_dtype),
        empty(2, num_heads, num_tokens, dtype=torch.float32),
        empty(num_heads, num_tokens, dtype=torch.float32),
    )
    _prepare_chunks[((num_tokens // tile.chunk + num_seqs) * num_key_heads,)](
        inputs.query,
        inputs.key,
        inputs.value,
        inputs.b,
        inputs.a,
        params.conv_weight,
        params.a_log,
        params.dt_bias,
        *chunks,
        metadata.sources,
        metadata.targets,
        metadata.cu_seqlens_q,
        num_seqs,
        num_tokens,
        params.layer,
        QUERY_STRIDES=inputs.query.stride(),
        KEY_STRIDES=inputs.key.stride(),
        VALUE_STRIDES=inputs.value.stride(),
        B_STRIDES=inputs.b.stride(),
        A_STRIDES=inputs.a.stride(),
        NUM_KEY_HEADS=num_key_heads,
        GROUP_SIZE=num_heads // num_key_heads,
        KEY_DIM=layout.key_dim,
        KEY_DIM_PADDED=padded(layout.key_dim),
        VALUE_DIM=layout.value_dim,
        VALUE_DIM_PADDED=padded(layout.value_dim),
        CONV_SIZE=layout.conv_size,
        CONV_SIZE_PADDED=next_power_of_two(layout.conv_size),
        NUM_CHANNELS=layout.num_channels,
        LAYER_SIZE=layout.block_shape()[1],
        L2_NORM_EPS=L2_NORM_EPS,
        CHUNK=tile.chunk,
        LOG2_CHUNK=tile.chunk.bit_length() - 1,
        num_warps=tile.prepare_warps,
        num_stages=1,
        maxnreg=tile.prepare_registers,
        enable_fp_fusion=True,
    )
    return chunks


@jit("num_seqs", "num_tokens", "layer")
def _prepare_chunks(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    query_key: tl.tensor,
    convolved_value: tl.tensor,
    scores: tl.tensor,
    transform: tl.tensor,
    decays: tl.tensor,
    peaks: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    cu_seqlens_q: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    layer: tl.tensor,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    B_STRIDES: tl.constexpr,
    A_STRIDES: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CONV_SIZE_PADDED: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    LAYER_SIZE: tl.constexpr,
    L2_NORM_EPS: tl.constexpr,
    CHUNK: tl.constexpr,
    LOG2_CHUNK: tl.constexpr,
) -> None:
    chunk, key_head = tl.program_id(0) // NUM_KEY_HEADS, tl.program_id(0) % NUM_KEY_HEADS
    # Sequence s has chunks from cu_seqlens_q[s] // CHUNK + s on; some are left over.
    seq, beyond = num_seqs * 0, num_seqs
    while beyond - seq > 1:
        middle = (seq + beyond) // 2
        reached = tl.load(cu_seqlens_q + middle) // CHUNK + middle <= chunk
        seq, beyond = tl.where(reached, middle, seq), tl.where(reached, beyond, middle)
    seq_start = tl.load(cu_seqlens_q + seq)
    num_before = (chunk - seq_start // CHUNK - seq).to(tl.int32) * CHUNK
    first = seq_start + num_before
    num_left = (tl.load(cu_seqlens_q + seq + 1) - first).to(tl.int32)
    source_address, target_address = tl.load(sources + seq), tl.load(targets + seq)
    if (num_left <= 0) | (target_address == 0):
        return

    DTYPE: tl.constexpr = query_key.dtype.element_ty
    NUM_HEADS: tl.constexpr = NUM_KEY_HEADS * GROUP_SIZE
    source = layer_pointer(source_address, layer, LAYER_SIZE)
    target = layer_pointer(target_address, layer, LAYER_SIZE)
    conv = (conv_weight, source, source_address != 0, target, num_before, num_left)
    token = tl.arange(0, CHUNK)
    row, column, is_token = token[:, None], token[None, :], token < num_left
    key_dim = tl.arange(0, KEY_DIM_PADDED)[None, :]
    value_dim = tl.arange(0, VALUE_DIM_PADDED)[None, :]
    key_mask, value_mask = key_dim < KEY_DIM, value_dim < VALUE_DIM
    q_channel, k_channel, v_channel = first_channels(
        key_head, key_head * GROUP_SIZE, NUM_KEY_HEADS, KEY_DIM, VALUE_DIM
    )

    value += first * VALUE_STRIDES[0] + key_head * VALUE_STRIDES[1]
    convolved_value += (first * NUM_HEADS + key_head * GROUP_SIZE) * VALUE_DIM
    for member in range(GROUP_SIZE):
        v = _convolve(
            conv,
            value + member * VALUE_STRIDES[2] + value_dim,
            v_channel + member * VALUE_DIM + value_dim,
            value_mask,
            VALUE_STRIDES[0],
            CONV_SIZE,
            CONV_SIZE_PADDED,
            NUM_CHANNELS,
            CHUNK,
        )
        offsets = (row * NUM_HEADS + member) * VALUE_DIM + value_dim
        tl.store(convolved_value + offsets, v, (row < num_left) & value_mask)
        head_peaks = peaks + (key_head * GROUP_SIZE + member) * num_tokens + first
        tl.store(head_peaks + token, tl.max(tl.abs(v), 1), is_token)

    query += first * QUERY_STRIDES[0] + key_head * QUERY_STRIDES[1]
    key += first * KEY_STRIDES[0] + key_head * KEY_STRIDES[1]
    query_key += (first * NUM_KEY_HEADS + key_head) * (2 * KEY_DIM)
    query_key += row * (NUM_KEY_HEADS * 2 * KEY_DIM) + key_dim
    q = _convolve(
        conv,
        query + key_dim,
        q_channel + key_dim,
        key_mask,
        QUERY_STRIDES[0],
        CONV_SIZE,
        CONV_SIZE_PADDED,
        NUM_CHANNELS,
        CHUNK,
    )
    q = l2_normalize(q, L2_NORM_EPS).to(DTYPE)
    tl.store(query_key, q, (row < num_left) & key_mask)
    k = _convolve(
        conv,
        key + key_dim,
        k_channel + key_dim,
        key_mask,
        KEY_STRIDES[0],
        CONV_SIZE,
        CONV_SIZE_PADDED,
        NUM_CHANNELS,
        CHUNK,
    )
    k = l2_normalize(k, L2_NORM_EPS).to(DTYPE)
    tl.store(query_key + KEY_DIM, k, (row < num_left) & key_mask)
    query_dots = tl.dot(q, k.T, input_precision="ieee")
    key_dots = tl.dot(k, k.T, input_precision="ieee")

    b += (first + token) * B_STRIDES[0] + key_head * B_STRIDES[1]
    a += (first + token) * A_STRIDES[0] + key_head * A_STRIDES[1]
    for member in range(GROUP_SIZE):
        head = key_head * GROUP_SIZE + member
        beta, g = gates(
            tl.load(b + member * B_STRIDES[2], is_token, 0.0),
            tl.load(a + member * A_STRIDES[2], is_token, 0.0),
            tl.load(a_log + head),
            tl.load(dt_bias + head),
        )
        cumulative_g = tl.cumsum(tl.where(is_token, g, 0.0), 0)
        total_g = tl.sum(tl.where(token == CHUNK - 1, cumulative_g, 0.0))
        from_start = decays + head * num_tokens + first + token
        tl.store(from_start, tl.exp(cumulative_g), is_token)
        tl.store(from_start + NUM_HEADS * num_tokens, tl.exp(total_g - cumulative_g), is_token)
        log_decay = cumulative_g[:, None] - cumulative_g[None, :]
        decay = tl.exp(tl.where(row >= column, log_decay, -float("inf")))
        inverse = _invert_unit_lower(beta[:, None] * key_dots * decay, DTYPE, LOG2_CHUNK)
        first_row, offsets = (first * NUM_HEADS + head) * CHUNK, row * (NUM_HEADS * CHUNK) + column
        tl.store(scores + first_row + offsets, query_dots * decay, row < num_left)
        tl.store(transform + first_row + offsets, inverse * beta[None, :], row < num_left)


@jit()
def _convolve(
    conv: tl.tuple,
    x: tl.tensor,
    channel: tl.tensor,
    channel_mask: tl.tensor,
    STRIDE: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CONV_SIZE_PADDED: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Return a head's activations, [CHUNK, channels]. A last chunk also stores the conv state.

    `x` points at the channels of the chunk's first token. The sequence has `num_before` tokens in
    this pass before that one, and `num_left` from it on.
    """
    conv_weight, source, has_source, target, num_before, num_left = conv
    row = tl.arange(0, CHUNK)[:, None]
    mask = (row < num_left) & channel_mask
    acc = tl.zeros((CHUNK, channel.shape[1]), tl.float32)
    # Weights are loaded before their inputs, or Triton would move the inputs to their layout.
    if has_source & (num_before < CONV_SIZE - 1):
        for tap in range(CONV_SIZE - 1):
            weight = tl.load(conv_weight + channel * CONV_SIZE + tap, channel_mask, 0.0)
            slot = num_before + row + tap + 1
            old = tl.load(source + slot * NUM_CHANNELS + channel, mask & (slot < CONV_SIZE), 0.0)
            acc += old * weight.to(tl.float32)
    for tap in tl.static_range(CONV_SIZE):
        weight = tl.load(conv_weight + channel * CONV_SIZE + tap, channel_mask, 0.0)
        token = row + (tap + 1 - CONV_SIZE)
        new = tl.load(x + token * STRIDE, mask & (token >= -num_before), 0.0)
        acc += new.to(tl.float32) * weight.to(tl.float32)

    if num_left <= CHUNK:
        new_slot = tl.arange(0, CONV_SIZE_PADDED)[:, None]
        slot_mask = (new_slot < CONV_SIZE) & channel_mask
        last_tokens, old_slot = num_left - CONV_SIZE + new_slot, num_before + num_left + new_slot
        is_old = old_slot < CONV_SIZE
        kept = tl.load(
            source + old_slot * NUM_CHANNELS + channel, slot_mask & is_old & has_source, 0.0
        )
        added = tl.load(x + last_tokens * STRIDE, slot_mask & ~is_old, 0.0)
        tl.store(target + new_slot * NUM_CHANNELS + channel, kept + added, slot_mask)
    return silu(acc)


@jit()
def _invert_unit_lower(
    matrix: tl.tensor, DTYPE: tl.constexpr, LOG2_SIZE: tl.constexpr
) -> tl.tensor:
    """Invert I + tril(matrix, -1), doubling the inverted blocks on the diagonal at each step.

    If X inverts A and Y inverts B, then [[X, 0], [-Y C X, Y]] inverts [[A, 0], [C, B]]. Unlike
    the powers of a Neumann series, no term grows when keys repeat.
    """
    row, column = tl.arange(0, 1 << LOG2_SIZE)[:, None], tl.arange(0, 1 << LOG2_SIZE)[None, :]
    # Its highest bit is the size of the blocks that an entry below the diagonal joins.
    distance = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(distance == 1, -matrix, 0.0))
    for level in range(1, LOG2_SIZE):
        corners = tl.where(distance >> level == 1, matrix, 0.0).to(DTYPE)
        blocks = inverse.to(DTYPE)
        joined = tl.dot(blocks, corners, input_precision="ieee").to(DTYPE)
        inverse -= tl.dot(joined, blocks, input_precision="ieee")
    return inverse
