"""FlashAttention's varlen functions, for prefill spans that have no history in the cache."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.operands import AttentionParams

VarlenFunction = Callable[..., Any]

PACKAGES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}


class VarlenMetadata(NamedTuple):
    """Packed sequences, each from its first token."""

    cu_seqlens: Tensor  # [spans + 1] int32
    max_seq_len: int
    window: int | None  # In tokens.


def package_varlen(implementation: str) -> VarlenFunction:
    return importlib.import_module(PACKAGES[implementation]).flash_attn_varlen_func


def bundled_is_faster(layout: BlockLayout) -> bool:
    """torch's FlashAttention-2 is built for Ampere and Ada; it has no Hopper instructions."""
    suits = layout.dtype != torch.float32 and layout.head_dim % 8 == 0 and layout.head_dim <= 128
    return suits and runtime.gpu_properties(layout.device).major == 8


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
) -> Any:
    """torch's copy. Its public wrapper's arguments differ between releases; these do not."""
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=softmax_scale,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
    )


def flash_attention(
    varlen: VarlenFunction,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    metadata: VarlenMetadata,
) -> Tensor:
    """Take [tokens, heads, head_dim]; return [tokens, heads * head_dim]."""
    window = (
        {"window_size": (metadata.window - 1, 0)} if params.windowed and metadata.window else {}
    )
    result = varlen(
        query,
        key,
        value,
        cu_seqlens_q=metadata.cu_seqlens,
        cu_seqlens_k=metadata.cu_seqlens,
        max_seqlen_q=metadata.max_seq_len,
        max_seqlen_k=metadata.max_seq_len,
        softmax_scale=params.scale,
        causal=True,
        **window,
    )
    return (result if isinstance(result, Tensor) else result[0]).flatten(1)
