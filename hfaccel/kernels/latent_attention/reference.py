"""Latent attention in PyTorch, for any pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.attention.online_softmax import aligned
from hfaccel.kernels.attention.paged_kv import AttentionMetadata
from hfaccel.kernels.attention.prefill_reference import QUERY_TILE, attend_causally
from hfaccel.kernels.attention.reference_kv import ReferenceKV, reference_kv
from hfaccel.kernels.latent_attention.operands import LatentDims, LatentParams
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.rms_norm import rms_norm_reference


def latent_attention_reference(
    query: Tensor,
    compressed_kv: Tensor,
    cos_sin: Tensor,
    params: LatentParams,
    metadata: AttentionMetadata,
) -> Tensor:
    kv = reference_kv(metadata)
    dims = params.dims(metadata.layout)
    dtype = query.dtype
    query_nope, query_rope = query.unflatten(1, (dims.num_heads, -1)).tensor_split([dims.nope], 2)
    latent, key_rope = compressed_kv[:, None].tensor_split([dims.latent], 2)
    rotated = _rotate(torch.cat([query_rope, key_rope], 1), cos_sin, params)
    query_rope, key_rope = rotated.tensor_split([-1], 1)
    if params.norm:
        latent = rms_norm_reference(latent, params.norm).to(dtype)
    kv.write_kv(params.layer, torch.cat([latent, key_rope], 2))

    params = params._replace(up_projection=params.up_projection.to(dtype))

    def decode(tokens: Tensor | slice, states: Tensor, mask: Tensor | None) -> Tensor:
        queries = query_nope[tokens], query_rope[tokens]
        return _attend_absorbed(*queries, states[0], mask, params, dims)

    if kv.is_decode:
        return kv.attend_by_token(params.layer, decode)

    assert isinstance(kv, ReferenceKV)
    output = query.new_empty(len(query), dims.num_heads * dims.value)
    for batch in kv.batches:
        tokens = batch.tokens
        query_len = batch.tokens.shape[1]
        seq_len = len(batch.keys)
        entries = kv.read_kv(params.layer, batch)[0]
        may_absorb = query_len < seq_len and query_len <= QUERY_TILE  # It needs a whole mask.
        if may_absorb and _absorbing_costs_less(query_len, seq_len, dims):
            tokens = tokens.flatten()
            kv_index = torch.arange(seq_len, device=query.device)
            mask = (kv_index <= kv_index[-query_len:, None]).repeat_interleave(dims.num_heads, 0)
            queries = query_nope[tokens], query_rope[tokens]
            output[tokens] = _attend_absorbed(*queries, entries, mask, params, dims)
        else:
            joined = torch.cat([query_nope[tokens], query_rope[tokens]], 3)
            output[tokens] = _attend_expanded(joined, entries[:, 0], params, dims)
    return output


def _rotate(x: Tensor, cos_sin: Tensor, params: LatentParams) -> Tensor:
    """Rotate [tokens, heads, rope_dim] in fp32, into the order in which keys are stored."""
    first, second = (x[..., ::2], x[..., 1::2]) if params.interleaved_rope else x.chunk(2, -1)
    cos, sin = cos_sin.float().chunk(2, 1)
    pairs = [first * cos - second * sin, second * cos + first * sin]
    return torch.stack(pairs, -1 if params.stores_interleaved else -2).flatten(-2).to(x.dtype)


def _absorbing_costs_less(num_queries: int, seq_len: int, dims: LatentDims) -> bool:
    """Compare the two forms' multiplications, for one head."""
    per_head = dims.nope + dims.value
    absorbed = num_queries * dims.latent * (per_head + 2 * seq_len)
    return absorbed < seq_len * per_head * (dims.latent + num_queries)


def _attend_absorbed(
    query_nope: Tensor,
    query_rope: Tensor,
    entries: Tensor,
    mask: Tensor | None,
    params: LatentParams,
    dims: LatentDims,
) -> Tensor:
    """Attend to [sequences, 1, keys, channels]. A sequence's rows are its queries' heads."""
    by_head = params.up_projection.view(dims.num_heads, -1, dims.latent)
    key_weights, value_weights = by_head.tensor_split([dims.nope], 1)
    absorbed = torch.bmm(query_nope.transpose(0, 1), key_weights).transpose(0, 1)
    rows = torch.cat([absorbed, query_rope], 2).view(len(entries), 1, -1, entries.shape[-1])
    # Whole entries serve as values, because torch's fast attention needs equal sizes.
    entries = aligned(entries)
    output = F.scaled_dot_product_attention(rows, entries, entries, mask, scale=params.scale)
    latents = output[..., : dims.latent].reshape(-1, dims.num_heads, dims.latent)
    return torch.bmm(latents.transpose(0, 1), value_weights.mT).transpose(0, 1).flatten(1)


def _attend_expanded(
    queries: Tensor, entries: Tensor, params: LatentParams, dims: LatentDims
) -> Tensor:
    """Attend from [sequences, queries, heads, channels] to [sequences, keys, channels]."""
    latents, key_rope = entries.tensor_split([dims.latent], 2)
    expanded = F.linear(latents, params.up_projection).unflatten(2, (dims.num_heads, -1))
    key_nope, values = expanded.tensor_split([dims.nope], 3)
    keys = torch.cat([key_nope, key_rope[:, :, None].expand(-1, -1, dims.num_heads, -1)], 3)
    size = max(dims.nope + dims.rope, dims.value)  # torch's fast attention needs equal sizes.
    queries, keys, values = (
        (x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3]))).transpose(1, 2)
        for x in (queries, keys, values)
    )
    output = attend_causally(queries, keys, values, AttentionParams(params.layer, params.scale))
    return output[..., : dims.value].transpose(1, 2).flatten(2)
