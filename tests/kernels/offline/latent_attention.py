"""Launches latent attention's kernels."""

import dataclasses

import torch

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.kernels.latent_attention.decode import decode_latent_attention
from hfaccel.kernels.latent_attention.operands import LatentDims, LatentParams
from hfaccel.kernels.latent_attention.prefill import prefill_latent_attention
from hfaccel.kernels.latent_attention.tiles import LARGEST_DIMS
from hfaccel.kernels.operands import RMSNorm
from tests.helpers.attention import metadata_for

LITE = LatentDims(num_heads=16, latent=512, rope=64, nope=128, value=128)

KERNELS = {
    "_absorb_queries",
    "_attend_to_entries",
    "_attend_to_expanded",
    "_gather_entries",
    "_project_and_merge",
    "rope_and_write_entry",
}


def launch(attend, dims, dtype, num_tokens, weight_dtype=None, has_norm=True):
    entry_dim, weight_dtype = dims.latent + dims.rope, weight_dtype or dtype
    spec = CacheSpec(1, entry_dim, dtype, torch.device("cpu"), latent_dim=dims.latent)
    metadata = metadata_for([BlockTable(BlockPool(CacheGroup(spec, (0,))))], [0], [num_tokens])
    norm = RMSNorm(torch.empty(dims.latent, dtype=weight_dtype), 1e-6) if has_norm else None
    weight = torch.zeros(dims.num_heads * (dims.nope + dims.value), dims.latent, dtype=weight_dtype)
    attend(
        torch.empty(num_tokens, dims.num_heads * (dims.nope + dims.rope), dtype=dtype),
        torch.empty(num_tokens, entry_dim, dtype=dtype),
        torch.empty(num_tokens, 2, dims.rope // 2),
        LatentParams(0, 0.1, norm, weight, dims.nope, dims.value, True, False),
        dataclasses.replace(metadata, num_kv_tokens=num_tokens),
    )


def launch_each_kernel():
    launch(decode_latent_attention, LITE, torch.bfloat16, 32)
    launch(prefill_latent_attention, LatentDims(2, 16, 16, 16, 16), torch.bfloat16, 1)


def launch_every_variant():
    launch(prefill_latent_attention, LITE, torch.bfloat16, 1)
    for num_tokens in (1, 8, 256):
        launch(decode_latent_attention, LITE, torch.bfloat16, num_tokens)
    launch(decode_latent_attention, LITE, torch.bfloat16, 32, weight_dtype=torch.float32)
    launch(decode_latent_attention, LITE, torch.bfloat16, 1, has_norm=False)
    for dims in (LARGEST_DIMS, LatentDims(3, 41, 6, 10, 12)):
        for dtype in (torch.float16, torch.float32):
            launch(decode_latent_attention, dims, dtype, 1)
            launch(decode_latent_attention, dims, dtype, 64)
            launch(prefill_latent_attention, dims, dtype, 1)
    launch(decode_latent_attention, LITE, torch.float32, 1)
    launch(prefill_latent_attention, LITE, torch.float32, 1)
