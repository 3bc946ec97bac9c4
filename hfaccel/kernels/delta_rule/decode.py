"""The gated delta rule for a decode step, from the convolution to the gated norm, in one launch.

A program serves one value head of one sequence, and holds that head's state in its registers. Heads
that are too large for that are split by value channel, and then the norm is a second launch.

A draft's program begins at its row's state, and first takes in the tokens on the path to its own.
"""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.delta_rule import tiles
from hfaccel.kernels.delta_rule.activations import gates, l2_normalize, silu
from hfaccel.kernels.delta_rule.gated_norm import gated_rms_norm, gated_rms_norm_in_place
from hfaccel.kernels.delta_rule.operands import L2_NORM_EPS, DeltaRuleInputs, DeltaRuleParams
from hfaccel.kernels.delta_rule.state import StateMetadata, first_channels, layer_pointer
from hfaccel.kernels.drafts.nodes import DEPTH, WIDTH
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, pdl_wait, tl


def decode_delta_rule(
    inputs: DeltaRuleInputs, params: DeltaRuleParams, metadata: StateMetadata
) -> Tensor:
    """Advance each sequence by one token; return [tokens, value heads * value_dim]."""
    layout = metadata.layout
    num_tokens = len(inputs.query)
    use_pdl = runtime.gpu_properties(layout.device).supports_pdl
    key_dim_padded, value_dim_padded = map(next_power_of_two, (layout.key_dim, layout.value_dim))
    tile = tiles.decode_tile(key_dim_padded, value_dim_padded)
    num_splits = ceil_div(layout.value_dim, tile.values)
    result = inputs.query.new_empty(num_tokens, layout.num_value_heads * layout.value_dim)
    _decode_delta_rule[(num_tokens * layout.num_value_heads, num_splits)](
        *inputs,
        params.conv_weight,
        params.a_log,
        params.dt_bias,
        params.norm_weight,
        result,
        metadata.sources,
        metadata.targets,
        metadata.trees and metadata.trees.records,
        params.layer,
        params.eps,
        QUERY_STRIDES=inputs.query.stride(),
        KEY_STRIDES=inputs.key.stride(),
        VALUE_STRIDES=inputs.value.stride(),
        Z_STRIDES=inputs.z.stride(),
        B_STRIDES=inputs.b.stride(),
        A_STRIDES=inputs.a.stride(),
        NUM_KEY_HEADS=layout.num_key_heads,
        GROUP_SIZE=layout.num_value_heads // layout.num_key_heads,
        KEY_DIM=layout.key_dim,
        KEY_DIM_PADDED=key_dim_padded,
        VALUE_DIM=layout.value_dim,
        TILE_V=tile.values,
        CONV_SIZE=layout.conv_size,
        NUM_CHANNELS=layout.num_channels,
        RECURRENT_OFFSET=layout.recurrent_offset,
        LAYER_SIZE=layout.block_shape()[1],
        L2_NORM_EPS=L2_NORM_EPS,
        USE_PDL=use_pdl,
        num_warps=tile.num_warps,
        launch_pdl=use_pdl,
        enable_fp_fusion=False,
    )
    if num_splits > 1:
        gated_rms_norm_in_place(result, inputs.z, params)
    return result


@jit("layer")
def _decode_delta_rule(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    result: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    trees: tl.tensor,
    layer: tl.tensor,
    eps: tl.tensor,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    Z_STRIDES: tl.constexpr,
    B_STRIDES: tl.constexpr,
    A_STRIDES: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_V: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    RECURRENT_OFFSET: tl.constexpr,
    LAYER_SIZE: tl.constexpr,
    L2_NORM_EPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // (NUM_KEY_HEADS * GROUP_SIZE)).to(tl.int64)
    head = tl.program_id(0) % (NUM_KEY_HEADS * GROUP_SIZE)
    key_head, member = head // GROUP_SIZE, head % GROUP_SIZE
    split = 0 if TILE_V >= VALUE_DIM else tl.program_id(1)
    source_address, target_address = tl.load(sources + token), tl.load(targets + token)
    has_source = (source_address != 0) & (target_address != 0)
    source = layer_pointer(source_address, layer, LAYER_SIZE)
    target = layer_pointer(target_address, layer, LAYER_SIZE)

    # No kernel of the step writes the source or the parameters, so they are read before the wait.
    key_dim, value_dim = tl.arange(0, KEY_DIM_PADDED), split * TILE_V + tl.arange(0, TILE_V)
    key_mask, value_mask = key_dim < KEY_DIM, value_dim < VALUE_DIM
    state_offsets = RECURRENT_OFFSET + (head * KEY_DIM + key_dim[:, None]) * VALUE_DIM + value_dim
    state_mask = key_mask[:, None] & value_mask
    state = tl.load(source + state_offsets, state_mask & has_source, 0.0)
    q_channel, k_channel, v_channel = first_channels(
        key_head, head, NUM_KEY_HEADS, KEY_DIM, VALUE_DIM
    )
    conv = (conv_weight, source, has_source)
    q_window = _load_window(conv, q_channel + key_dim, key_mask, CONV_SIZE, NUM_CHANNELS)
    k_window = _load_window(conv, k_channel + key_dim, key_mask, CONV_SIZE, NUM_CHANNELS)
    v_window = _load_window(conv, v_channel + value_dim, value_mask, CONV_SIZE, NUM_CHANNELS)
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
    weight = tl.load(norm_weight + value_dim, value_mask, 0.0)
    pdl_wait(USE_PDL, is_eager=False)

    # A padding row is masked rather than left early, or the loads above would sink below the wait.
    is_live = target_address != 0
    inputs = (
        query + key_head * QUERY_STRIDES[1] + key_dim,
        key + key_head * KEY_STRIDES[1] + key_dim,
        value + key_head * VALUE_STRIDES[1] + member * VALUE_STRIDES[2] + value_dim,
        b + key_head * B_STRIDES[1] + member * B_STRIDES[2],
        a + key_head * A_STRIDES[1] + member * A_STRIDES[2],
    )
    STRIDES: tl.constexpr = (
        QUERY_STRIDES[0], KEY_STRIDES[0], VALUE_STRIDES[0], B_STRIDES[0], A_STRIDES[0]
    )  # fmt: skip
    z += token * Z_STRIDES[0] + key_head * Z_STRIDES[1] + member * Z_STRIDES[2]
    output_gate = tl.load(z + value_dim, value_mask, 0.0)
    weights = (q_window[0], k_window[0], v_window[0], head_a_log, head_dt_bias)
    windows = (q_window[1], k_window[1], v_window[1])
    masks = (key_mask, value_mask)
    if trees is not None:
        path = trees + token * WIDTH
        for depth in range(tl.load(path + DEPTH).to(tl.int32)):
            _, state, whole = _advance(
                state, windows, weights, inputs, tl.load(path + depth), masks, STRIDES, L2_NORM_EPS
            )
            windows = (whole[0][1:], whole[1][1:], whole[2][1:])
    q, state, whole = _advance(state, windows, weights, inputs, token, masks, STRIDES, L2_NORM_EPS)

    keys_to_store = key_mask & is_live & (member + split == 0)
    for tap in tl.static_range(CONV_SIZE):
        channels = target + tap * NUM_CHANNELS
        tl.store(channels + q_channel + key_dim, whole[0][tap], keys_to_store)
        tl.store(channels + k_channel + key_dim, whole[1][tap], keys_to_store)
        tl.store(channels + v_channel + value_dim, whole[2][tap], value_mask & is_live)
    tl.store(target + state_offsets, state, state_mask & is_live)
    output = tl.sum(q * state, 0) * KEY_DIM**-0.5
    if TILE_V >= VALUE_DIM:
        output = gated_rms_norm(output, output_gate, weight, eps, VALUE_DIM)
    tl.store(result + tl.program_id(0).to(tl.int64) * VALUE_DIM + value_dim, output, value_mask)


@jit()
def _load_window(
    conv: tl.tuple,
    channel: tl.tensor,
    mask: tl.tensor,
    CONV_SIZE: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...]]:
    """Return the weights of each tap, and the earlier inputs that are still in reach."""
    conv_weight, source, has_source = conv
    weights = ()  # type: tuple[tl.tensor, ...]
    inputs = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(CONV_SIZE):
        weights += (tl.load(conv_weight + channel * CONV_SIZE + tap, mask, 0.0),)
        if tap > 0:
            inputs += (tl.load(source + tap * NUM_CHANNELS + channel, mask & has_source, 0.0),)
    return weights, inputs


@jit()
def _advance(
    state: tl.tensor,
    windows: tl.tuple,
    weights: tl.tuple,
    inputs: tl.tuple,
    token: tl.tensor,
    masks: tl.tuple,
    STRIDES: tl.constexpr,
    L2_NORM_EPS: tl.constexpr,
) -> tl.tuple:
    """Take in one token. Returns its query, the new state, and the new conv state of q, k and v."""
    q = tl.load(inputs[0] + token * STRIDES[0], masks[0], 0.0).to(tl.float32)
    k = tl.load(inputs[1] + token * STRIDES[1], masks[0], 0.0).to(tl.float32)
    v = tl.load(inputs[2] + token * STRIDES[2], masks[1], 0.0).to(tl.float32)
    b = tl.load(inputs[3] + token * STRIDES[3])
    a = tl.load(inputs[4] + token * STRIDES[4])
    beta, g = gates(b, a, weights[3], weights[4])
    whole = (windows[0] + (q,), windows[1] + (k,), windows[2] + (v,))  # noqa: RUF005
    q = l2_normalize(_convolve(weights[0], whole[0]), L2_NORM_EPS)[:, None]
    k = l2_normalize(_convolve(weights[1], whole[1]), L2_NORM_EPS)[:, None]
    v = _convolve(weights[2], whole[2])
    state *= tl.exp(g)
    delta = beta * (v - tl.sum(k * state, 0))
    return q, tl.fma(k, delta[None, :], state), whole


@jit()
def _convolve(weights: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    acc = tl.zeros_like(inputs[0])
    for tap in tl.static_range(len(weights)):
        acc = tl.fma(weights[tap].to(tl.float32), inputs[tap], acc)
    return silu(acc)
