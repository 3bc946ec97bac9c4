"""What FlashAttention computes in a decode step, on a cache of fixed size and with no host sync."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import masking_utils, modeling_flash_attention_utils
from transformers.integrations.sdpa_attention import repeat_kv

from hfaccel.errors import Uncapturable


def mask(
    *,
    batch_size: int,
    kv_length: int,
    q_offset: Tensor,
    device: torch.device,
    kv_offset: Tensor | int = 0,
    attention_mask: Tensor | None = None,
    mask_function: Any = None,
    **unused: Any,
) -> Tensor | None:
    """Stand in for `flash_attention_mask`. Returns the keys that are tokens, [rows, kv_length]."""
    if mask_function is masking_utils.bidirectional_mask_function:  # Cross-attention.
        return attention_mask
    columns = torch.arange(kv_length, device=device) + kv_offset
    exists = (columns <= q_offset).expand(batch_size, -1)
    if attention_mask is None:
        return exists
    return exists & attention_mask.bool()[:, columns.clamp(max=attention_mask.shape[1] - 1)]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    *,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    target_dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    **others: Any,
) -> Tensor:
    """Stand in for `_flash_attention_forward`, on states [rows, tokens, heads, head_dim]."""
    is_step = query_length == 1 and others.get("cu_seq_lens_q") is None
    if attention_mask is None and others.get("is_causal") is False:  # Cross-attention.
        attention_mask = key.new_ones((), dtype=torch.bool).expand(key.shape[:2])
    if not is_step or attention_mask is None or attention_mask.shape != key.shape[:2]:
        raise Uncapturable('the model has its own use of FlashAttention; load it with "sdpa"')
    dtype = target_dtype if target_dtype and query.dtype == torch.float32 else query.dtype
    query, key, value = (x.to(dtype).transpose(1, 2) for x in (query, key, value))
    key, value = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in (key, value))

    visible = attention_mask.bool()
    reach = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    if reach and reach < key.shape[2]:  # The window counts tokens, and skips masked columns.
        places = visible.cumsum(1)
        visible = visible & (places > places[:, -1:] - reach)
    visible = visible[:, None, None]

    sinks = s_aux if s_aux is not None and _takes_sinks(attn_implementation) else None
    if sinks is None and not softcap:
        output = functional.scaled_dot_product_attention(
            query, key, value, visible, dropout, scale=softmax_scale
        )
        return output.transpose(1, 2).contiguous()
    scale = query.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = (query @ key.mT).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:  # One more score for each head, which has no value.
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(len(query), -1, 1, 1)], -1)
    weights = functional.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout, bool(dropout))
    return (weights.to(dtype) @ value).transpose(1, 2).contiguous()


def _takes_sinks(implementation: str | None) -> bool:
    """Whether transformers passes sinks on to this package. It drops them for one that has none."""
    _, process = modeling_flash_attention_utils.lazy_import_flash_attention(implementation)
    process = process[0] if isinstance(process, tuple) else process
    passed = process(query_length=1, key_length=1, is_causal=True, s_aux=True)
    return not passed.keys().isdisjoint(("s_aux", "learnable_sink"))
