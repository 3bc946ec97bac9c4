"""The two sets of operations that the decoder can run on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import checksum, runtime
from hfaccel.kernels.attention import decode, prefill, reorder, rope
from hfaccel.kernels.attention.paged_kv import AttentionMetadata
from hfaccel.kernels.attention.prefill_reference import prefill_attention_reference
from hfaccel.kernels.delta_rule.decode import decode_delta_rule
from hfaccel.kernels.delta_rule.prefill import prefill_delta_rule
from hfaccel.kernels.delta_rule.reference import delta_rule_reference
from hfaccel.kernels.drafts import accept, table, trees
from hfaccel.kernels.latent_attention.decode import decode_latent_attention
from hfaccel.kernels.latent_attention.prefill import prefill_latent_attention
from hfaccel.kernels.latent_attention.reference import latent_attention_reference
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.sampling import sampler


class Backend(NamedTuple):
    name: str
    follows_addresses: bool  # Always. The references do so only in a graph, with padded keys.
    prefill_ops: LayerOps
    decode_ops: LayerOps
    rope_and_write_kv: Callable[..., tuple[Tensor, Tensor | None]]
    prefill_attention: Callable[[Tensor, AttentionParams, AttentionMetadata], Tensor]
    verify_attention: Callable[[Tensor, AttentionParams, AttentionMetadata], Tensor]
    decode_attention: Callable[..., Tensor]
    prefill_latent_attention: Callable[..., Tensor]
    decode_latent_attention: Callable[..., Tensor]  # It verifies too.
    prefill_delta_rule: Callable[..., Tensor]
    decode_delta_rule: Callable[..., Tensor]
    reorder_kv: Callable[..., None]
    next_tokens: Callable[..., Tensor]
    checksums: Callable[[Sequence[Tensor]], Tensor]
    draft_trees: Callable[..., None]
    learn_candidates: Callable[..., None]
    accept_paths: Callable[..., Tensor]
    move_kv: Callable[..., None]


TORCH = Backend(
    "torch",
    False,
    LayerOps(triton=False, skinny=False),
    LayerOps(triton=False, skinny=False),
    rope.rope_and_write_kv_reference,
    prefill_attention_reference,
    decode.verify_attention_reference,
    decode.decode_attention_reference,
    latent_attention_reference,
    latent_attention_reference,
    delta_rule_reference,
    delta_rule_reference,
    reorder.reorder_kv_reference,
    sampler.next_tokens_reference,
    checksum.checksums_without_triton,
    trees.draft_trees_reference,
    table.learn_candidates_reference,
    accept.accept_paths_reference,
    accept.move_kv_reference,
)
TRITON = Backend(
    "triton",
    True,
    LayerOps(triton=True, skinny=False),
    LayerOps(triton=True, skinny=True),
    rope.rope_and_write_kv,
    prefill.prefill_attention,
    decode.verify_attention,
    decode.decode_attention,
    prefill_latent_attention,
    decode_latent_attention,
    prefill_delta_rule,
    decode_delta_rule,
    reorder.reorder_kv,
    sampler.next_tokens,
    checksum.checksums,
    trees.draft_trees,
    table.learn_candidates,
    accept.accept_paths,
    accept.move_kv,
)


def backend_for(device: torch.device) -> Backend:
    return TRITON if runtime.triton_runs_on(device) else TORCH
