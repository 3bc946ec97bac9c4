"""The gated delta rule for packed sequences, a chunk of tokens at a time.

After `prepare_chunks`, a program scans one sequence's chunks for some channels of one value head.
It keeps their state transposed in its registers, [channels, key_dim], so that each product takes
its left operand from the one before, and its right operand straight from memory.
"""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.delta_rule import tiles
from hfaccel.kernels.delta_rule.chunks import prepare_chunks
from hfaccel.kernels.delta_rule.gated_norm import gated_rms_norm, gated_rms_norm_in_place
from hfaccel.kernels.delta_rule.operands import DeltaRuleInputs, DeltaRuleParams
from hfaccel.kernels.delta_rule.state import StateMetadata, layer_pointer
from hfaccel.kernels.runtime import ceil_div, jit, tl


def prefill_delta_rule(
    inputs: DeltaRuleInputs, params: DeltaRuleParams, metadata: StateMetadata
) -> Tensor:
    """Run packed sequences of any lengths; return [tokens, value heads * value_dim]."""
    layout = metadata.layout
    num_tokens = len(inputs.query)
    key_dim_padded = tiles.padded(layout.key_dim)
    value_dim_padded = tiles.padded(layout.value_dim)
    itemsize = runtime.gpu_properties(layout.device).dot_itemsize(inputs.query.itemsize)
    tile = tiles.prefill_tile(key_dim_padded, value_dim_padded, itemsize)
    chunks = prepare_chunks(inputs, params, metadata, tile)
    num_splits = ceil_div(layout.value_dim, tile.values)
    _scan_chunks[(len(metadata.sources) * layout.num_value_heads, num_splits)](
        *chunks,
        inputs.z,
        params.norm_weight,
        metadata.sources,
        metadata.targets,
        metadata.cu_seqlens_q,
        num_tokens,
        params.layer,
        params.eps,
        Z_STRIDES=inputs.z.stride(),
        NUM_KEY_HEADS=layout.num_key_heads,
        GROUP_SIZE=layout.num_value_heads // layout.num_key_heads,
        VALUE_DIM=layout.value_dim,
        KEY_DIM=layout.key_dim,
        KEY_DIM_PADDED=key_dim_padded,
        RECURRENT_OFFSET=layout.recurrent_offset,
        LAYER_SIZE=layout.block_shape()[1],
        CHUNK=tile.chunk,
        TILE_V=tile.values,
        num_warps=tile.scan_warps,
        num_stages=tile.scan_stages,
        maxnreg=255,  # Without a figure, ptxas keeps only 32 for the largest heads in fp32.
        enable_fp_fusion=True,
    )
    if num_splits > 1:
        gated_rms_norm_in_place(chunks.value, inputs.z, params)
    return chunks.value


@jit("num_tokens", "layer")
def _scan_chunks(
    query_key: tl.tensor,
    value: tl.tensor,
    scores: tl.tensor,
    transform: tl.tensor,
    decays: tl.tensor,
    peaks: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    cu_seqlens_q: tl.tensor,
    num_tokens: tl.tensor,
    layer: tl.tensor,
    eps: tl.tensor,
    Z_STRIDES: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    RECURRENT_OFFSET: tl.constexpr,
    LAYER_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_V: tl.constexpr,
) -> None:
    """Write the outputs over `value`, and the recurrent state to the target."""
    DTYPE: tl.constexpr = query_key.dtype.element_ty
    IS_FP16: tl.constexpr = value.dtype.element_ty == tl.float16
    NUM_HEADS: tl.constexpr = NUM_KEY_HEADS * GROUP_SIZE
    seq, head = tl.program_id(0) // NUM_HEADS, tl.program_id(0) % NUM_HEADS
    source_address, target_address = tl.load(sources + seq), tl.load(targets + seq)
    if target_address == 0:
        return

    token, key_dim = tl.arange(0, CHUNK), tl.arange(0, KEY_DIM_PADDED)
    value_dim = tl.program_id(1) * TILE_V + tl.arange(0, TILE_V)
    key_mask, value_mask = key_dim < KEY_DIM, value_dim < VALUE_DIM
    state_offsets = RECURRENT_OFFSET + (head * KEY_DIM + key_dim) * VALUE_DIM + value_dim[:, None]
    state_mask = value_mask[:, None] & key_mask
    source = layer_pointer(source_address, layer, LAYER_SIZE)
    state = tl.load(source + state_offsets, state_mask & (source_address != 0), 0.0)
    weight = tl.load(norm_weight + value_dim, value_mask, 0.0)
    seq_start, seq_end = tl.load(cu_seqlens_q + seq), tl.load(cu_seqlens_q + seq + 1)

    row, key_head, member = token[:, None], head // GROUP_SIZE, head % GROUP_SIZE
    query_key += key_head * (2 * KEY_DIM)
    value += head * VALUE_DIM
    z += key_head * Z_STRIDES[1] + member * Z_STRIDES[2]
    decays += head * num_tokens
    peaks += head * num_tokens
    key_offsets = row * (NUM_KEY_HEADS * 2 * KEY_DIM) + key_dim
    value_offsets = row * (NUM_HEADS * VALUE_DIM) + value_dim
    matrix_offsets = row * (NUM_HEADS * CHUNK) + token
    z_offsets = row * Z_STRIDES[0] + value_dim
    length = (seq_end - seq_start).to(tl.int32)
    for position in range(0, length, CHUNK):
        first, count = seq_start + position, tl.minimum(length - position, CHUNK)
        is_token = row < count
        queries = query_key + first * (NUM_KEY_HEADS * 2 * KEY_DIM)
        values = value + first * (NUM_HEADS * VALUE_DIM)
        first_row = (first * NUM_HEADS + head) * CHUNK
        q = tl.load(queries + key_offsets, is_token & key_mask, 0.0)
        k = tl.load(queries + KEY_DIM + key_offsets, is_token & key_mask, 0.0)
        v = tl.load(values + value_offsets, is_token & value_mask, 0.0)
        chunk_transform = tl.load(transform + first_row + matrix_offsets, is_token, 0.0)
        chunk_scores = tl.load(scores + first_row + matrix_offsets, is_token, 0.0)
        from_start = tl.load(decays + first + token, token < count, 0.0)
        to_end = tl.load(decays + NUM_HEADS * num_tokens + first + token, token < count, 0.0)
        chunk_decay = tl.load(decays + first + count - 1)
        if TILE_V >= VALUE_DIM:
            gate = tl.load(z + first * Z_STRIDES[0] + z_offsets, is_token & value_mask, 0.0)

        scale = _scale_for_fp16(state, tl.load(peaks + first + token, token < count, 0.0), KEY_DIM)
        inverse_scale = 1.0 / scale

        # From here on, tokens are columns.
        state *= scale
        rounded_state = state.to(DTYPE)
        recalled = tl.dot(rounded_state, k.T, input_precision="ieee") * from_start
        error = v.T.to(tl.float32) * scale - recalled
        output = tl.dot(rounded_state, q.T, input_precision="ieee") * from_start
        delta = _fine_dot(error, chunk_transform.T, None, IS_FP16)
        output = tl.dot(delta.to(DTYPE), chunk_scores.T, output, input_precision="ieee")
        state = _fine_dot(delta * to_end, k, state * chunk_decay, IS_FP16) * inverse_scale

        output = (output * (KEY_DIM**-0.5 * inverse_scale)).T
        if TILE_V >= VALUE_DIM:
            output = gated_rms_norm(output, gate, weight, eps, VALUE_DIM)
        tl.store(values + value_offsets, output, is_token & value_mask)
    target = layer_pointer(target_address, layer, LAYER_SIZE)
    tl.store(target + state_offsets, state, state_mask)


@jit()
def _fine_dot(x: tl.tensor, y: tl.tensor, acc: tl.tensor, IS_FP16: tl.constexpr) -> tl.tensor:
    """Multiply an fp32 `x`. An fp16 model's operands are no finer than stock's, so add x's rest."""
    rounded = x.to(y.dtype)
    if IS_FP16:
        acc = tl.dot((x - rounded.to(tl.float32)).to(y.dtype), y, acc)
    return tl.dot(rounded, y, acc, input_precision="ieee")


@jit()
def _scale_for_fp16(state: tl.tensor, peaks: tl.tensor, KEY_DIM: tl.constexpr) -> tl.tensor:
    """Choose a factor for each channel's state and values that keeps a chunk in fp16's range.

    The recurrence is linear in them, and a token lengthens a channel's state by at most its value.
    Nothing is carried from chunk to chunk but the state, so a pass may end after any of them.
    """
    bound = tl.max(tl.abs(state), 1) * KEY_DIM**0.5 + tl.max(peaks) * peaks.shape[0]
    return 16384.0 / tl.maximum(bound, 1e-20)[:, None]
