"""FlashAttention's varlen functions, for prefill of sequences that have no context in the cache."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.paged_kv import AttentionMetadata, BlockLayout
from hfaccel.kernels.operands import AttentionParams

VarlenFunction = Callable[..., Any]

PACKAGES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}


def package_varlen(implementation: str) -> VarlenFunction:
    return importlib.import_module(PACKAGES[implementation]).flash_attn_varlen_func


def casting_to(dtype: torch.dtype, varlen: VarlenFunction) -> VarlenFunction:
    """Wrap a varlen function, so that it computes in `dtype`."""

    def cast(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        result = varlen(query.to(dtype), key.to(dtype), value.to(dtype), **options)
        return _output_of(result).to(query.dtype)

    return cast


def bundled_is_faster(layout: BlockLayout) -> bool:
    """Whether torch's attention has tensor cores where our kernel has none: on Turing, in fp16."""
    suits = layout.dtype == torch.float16 and layout.head_dim % 8 == 0 and layout.head_dim <= 256
    return suits and not runtime.gpu_properties(layout.device).has_fast_dot


def flash_can_serve(params: AttentionParams) -> bool:
    """Whether every varlen function would compute this layer's attention from its own KV."""
    return params.softcap is None and params.sinks is None and params.value_norm is None


def bundled_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    """Call torch's memory-efficient attention, which has no public wrapper for packed prompts."""
    group_size = query.shape[1] // key.shape[1]
    output, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        key.repeat_interleave(group_size, 1)[None],
        value.repeat_interleave(group_size, 1)[None],
        None,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        custom_mask_type=int(causal),
        scale=softmax_scale,
        window_size=window_size[0] + 1,  # It counts the query's own token, and 0 is none.
    )
    return output[0]


def flash_attention(
    varlen: VarlenFunction,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> Tensor:
    """Take [tokens, heads, head_dim]; return [tokens, heads * head_dim]."""
    assert metadata.varlen is not None
    max_seq_len, sliding_window = metadata.varlen
    window = {"window_size": (sliding_window - 1, 0)} if sliding_window else {}
    result = varlen(
        query,
        key,
        value,
        cu_seqlens_q=metadata.cu_seqlens_int32,
        cu_seqlens_k=metadata.cu_seqlens_int32,
        max_seqlen_q=max_seq_len,
        max_seqlen_k=max_seq_len,
        softmax_scale=params.scale,
        causal=True,
        **window,
    )
    return _output_of(result).flatten(1)


def _output_of(result: Any) -> Tensor:
    """Return the attention output, which some varlen functions give first among other things."""
    return result if isinstance(result, Tensor) else result[0]
