"""Latent attention in PyTorch, for any pass."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.attention.paged_kv import AttentionMetadata
from hfaccel.kernels.latent_attention.operands import LatentDims, LatentParams
from hfaccel.kernels.rms_norm import rms_norm_reference


def latent_attention_reference(
    query: Tensor,
    compressed_kv: Tensor,
    cos_sin: Tensor,
    params: LatentParams,
    metadata: AttentionMetadata,
) -> Tensor:
    kv, dims, dtype = metadata.reference, params.dims(metadata.layout), query.dtype
    query_nope, query_rope = query.unflatten(1, (dims.num_heads, -1)).tensor_split([dims.nope], 2)
    latent, key_rope = compressed_kv[:, None].tensor_split([dims.latent], 2)
    rotated = _rotate(torch.cat([query_rope, key_rope], 1), cos_sin, params)
    query_rope, key_rope = rotated.tensor_split([-1], 1)
    latent = rms_norm_reference(latent, params.norm).to(dtype)
    new_entries = torch.cat([latent, key_rope], 2)
    kv.write_kv(params.layer, new_entries)

    params = params._replace(up_projection=params.up_projection.to(dtype))
    if len(kv.queries) == len(query):
        entries = kv.read_kv(params.layer)[0, :, :, : max(kv.final_seq_lens)]
        return _attend_absorbed(query_nope, query_rope, entries, kv.decode_mask, params, dims)

    outputs = []
    if sum(kv.final_seq_lens) == len(query):  # No context, so one product expands every sequence.
        queries = torch.cat([query_nope, query_rope], 2)
        keys, values = _expand(new_entries, params, dims)
        for own in kv.queries:
            outputs.append(_attend_expanded(queries[own], keys[own], values[own], None, params))
        return torch.cat(outputs)

    for seq, (own, seq_len) in enumerate(zip(kv.queries, kv.final_seq_lens, strict=True)):
        entries = kv.read_kv(params.layer, seq)[0, :, :, :seq_len]
        mask = torch.arange(seq_len, device=query.device) < metadata.seq_lens[own, None]
        if _absorbing_costs_less(len(mask), seq_len, dims):
            mask = mask.repeat_interleave(dims.num_heads, 0)
            output = _attend_absorbed(query_nope[own], query_rope[own], entries, mask, params, dims)
        else:
            queries = torch.cat([query_nope[own], query_rope[own]], 2)
            keys, values = _expand(entries[0, 0, :, None], params, dims)
            output = _attend_expanded(queries, keys, values, mask, params)
        outputs.append(output)
    return torch.cat(outputs)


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
    attend = partial(F.scaled_dot_product_attention, rows, attn_mask=mask, scale=params.scale)
    output = attend(entries, entries)
    # Masking does not stop NaN, and a masked entry may be another sequence's.
    if mask is not None and len(entries) > 1 and output.isnan().any():
        entries = entries.masked_fill(~mask.mT, 0)
        output = attend(entries, entries)
    latents = output[..., : dims.latent].reshape(-1, dims.num_heads, dims.latent)
    return torch.bmm(latents.transpose(0, 1), value_weights.mT).transpose(0, 1).flatten(1)


def _expand(entries: Tensor, params: LatentParams, dims: LatentDims) -> tuple[Tensor, Tensor]:
    """Turn [tokens, 1, channels] into keys and values, [tokens, heads, channels]."""
    latents, key_rope = entries.tensor_split([dims.latent], 2)
    expanded = F.linear(latents[:, 0], params.up_projection).unflatten(1, (dims.num_heads, -1))
    key_nope, values = expanded.tensor_split([dims.nope], 2)
    keys = torch.cat([key_nope, key_rope.expand(-1, dims.num_heads, -1)], 2)
    # torch's fast attention needs values of the keys' size.
    return keys, F.pad(values, (0, max(dims.nope + dims.rope - dims.value, 0)))


def _attend_expanded(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, params: LatentParams
) -> Tensor:
    """Attend within one sequence, causally if there is no mask."""
    queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    output = F.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=params.scale
    )
    return output[0, :, :, : params.value_dim].transpose(0, 1).flatten(1)
