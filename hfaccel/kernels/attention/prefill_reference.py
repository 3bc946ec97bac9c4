"""Causal attention for packed sequences in PyTorch, in memory that is linear in their length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.attention.online_softmax import aligned, attend_reference
from hfaccel.kernels.attention.paged_kv import AttentionMetadata
from hfaccel.kernels.attention.reference_kv import ReferenceKV, reference_kv
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import ceil_div

QUERY_TILE = 512  # The most rows of a sequence's mask.
FEW_QUERIES = 16  # Up to so many, a mask costs less than repeating the keys for each query head.


def prefill_attention_reference(
    query: Tensor, params: AttentionParams, metadata: AttentionMetadata
) -> Tensor:
    """Take rotated queries, [tokens, heads, head_dim]; return [tokens, heads * head_dim]."""
    kv = reference_kv(metadata)
    output = query.new_empty(query.shape)
    assert isinstance(kv, ReferenceKV)
    for batch in kv.batches:
        keys, values = kv.read_kv(params.layer, batch)
        queries = query[batch.tokens].transpose(1, 2)
        if batch.is_visible is None:
            attended = attend_causally(queries, keys, values, params, batch.window_starts)
        else:
            attended = _attend_in_tiles(queries, keys, values, params, None, batch.is_visible)
        output[batch.tokens] = attended.transpose(1, 2)
    return output.flatten(1)


def attend_causally(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    params: AttentionParams,
    window_starts: Tensor | None = None,
) -> Tensor:
    """Attend from each sequence's last tokens. Tensors are [sequences, heads, tokens, head_dim].

    Keys may have fewer heads than queries. `window_starts`, [sequences, queries], gives the first
    of `keys` that each query sees.
    """
    num_queries = queries.shape[2]
    context_len = keys.shape[2] - queries.shape[2]
    is_plain = window_starts is None and params.softcap is None and params.sinks is None
    is_long = num_queries > QUERY_TILE and queries.is_cpu
    if not (is_plain and (is_long if context_len else num_queries > FEW_QUERIES)):
        return _attend_in_tiles(queries, keys, values, params, window_starts)
    if (group_size := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = (x.repeat_interleave(group_size, 1) for x in (keys, values))
    if context_len:
        return _attend_in_two_parts(queries, keys, values, params.scale)
    queries, keys, values = map(aligned, (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=params.scale)


def _attend_in_tiles(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    params: AttentionParams,
    window_starts: Tensor | None,
    is_visible: Tensor | None = None,
) -> Tensor:
    """Attend from a few tokens at a time, each time with a mask over just the keys that they see.

    A KV head's query heads stand in for more query positions, so keys are not repeated.
    """
    num_kv_heads = keys.shape[1]
    context_len = keys.shape[2] - queries.shape[2]
    grouped = queries.unflatten(1, (num_kv_heads, -1))
    group_size = grouped.shape[2]
    begin = 0
    outputs = []
    for tile in grouped.split(ceil_div(QUERY_TILE, group_size), 3):
        size = tile.shape[3]
        end = begin + tile.shape[3]
        first = 0 if window_starts is None else int(window_starts[:, begin].min())
        seen = slice(first, context_len + end if is_visible is None else keys.shape[2])
        kv_index = torch.arange(seen.start, seen.stop, device=keys.device)
        mask = kv_index <= kv_index[-size:].repeat(group_size)[:, None]  # [rows, keys]
        if window_starts is not None:
            starts = window_starts[:, begin:end].repeat(1, group_size)
            mask = mask & (kv_index >= starts[:, None, :, None])
        if is_visible is not None:
            mask = is_visible[:, None, begin:end, seen].repeat(1, 1, group_size, 1)
        sinks = params.sinks
        if sinks is not None:
            sinks = sinks.repeat_interleave(size).view(num_kv_heads, -1, 1)
        operands = tile.flatten(2, 3), keys[:, :, seen], values[:, :, seen]
        outputs.append(attend_reference(*operands, mask, params, sinks).unflatten(2, (-1, size)))
        begin = end
    return torch.cat(outputs, 3).flatten(1, 2)


def _attend_in_two_parts(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attend to the context and to the new tokens apart, since neither then needs a mask."""
    # The operation behind `scaled_dot_product_attention`, which also gives the log-sum-exp.
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    old_keys, new_keys = keys.tensor_split([-queries.shape[2]], 2)
    old_values, new_values = values.tensor_split([-queries.shape[2]], 2)
    old, old_lse = attend(queries, old_keys, old_values, scale=scale)
    new, new_lse = attend(queries, new_keys, new_values, is_causal=True, scale=scale)
    share_of_new = (new_lse - old_lse).sigmoid_()[..., None]
    return old.float().lerp_(new.float(), share_of_new).to(queries.dtype)
