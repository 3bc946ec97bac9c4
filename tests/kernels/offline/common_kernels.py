"""Launches the kernels that most models use."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.executors.generic.fusion import fuse
from hfaccel.executors.generic.operations import Program
from hfaccel.executors.generic.recorder import Recorder
from hfaccel.kernels.attention.dense_beams import reorder_beams
from hfaccel.kernels.attention.masked import masked_attention
from hfaccel.kernels.attention.paged_kv import SharedPrefixes
from hfaccel.kernels.backend import TRITON
from hfaccel.kernels.drafts.accept import Accepted
from hfaccel.kernels.drafts.nodes import Rows, Trees
from hfaccel.kernels.drafts.table import CandidateTable
from hfaccel.kernels.drafts.trees import Drafting, DraftNoise
from hfaccel.kernels.gemm.grouped import grouped_gemm
from hfaccel.kernels.gemm.weights import ChannelScaledWeight, DeepSpeedFPWeight, dequantize
from hfaccel.kernels.moe.operands import Experts, RoutingRule
from hfaccel.kernels.operands import AttentionParams, Linear, Lora, RMSNorm
from hfaccel.kernels.residual import Branch, Residual
from hfaccel.kernels.sampling.noise import draw_layout, philox_noise
from hfaccel.kernels.sampling.sampler import SamplerState, SamplingParams
from tests.helpers.attention import metadata_for
from tests.helpers.cards import has_fast_dot

KERNELS = {
    "_accept_paths",
    "_act_and_mul",
    "_add_rms_norm",
    "_attend_to_shared",
    "_attend_to_split",
    "_checksums",
    "_choose_token",
    "_decode_attention",
    "_dequantize",
    "_draft_trees",
    "_gemm",
    "_generated",
    "_group_by_expert",
    "_grouped_gemm",
    "_learn_candidates",
    "_merge_masked_splits",
    "_move_kv",
    "_multiply_by_expert",
    "_philox_noise",
    "_prefill_attention",
    "_reorder_beams",
    "_reorder_kv",
    "_rope_and_write_kv",
    "_route",
    "_summarize_groups",
}


def stored(form, outputs, inputs):
    """`form` is a dtype, or DeepSpeed's bits."""
    if isinstance(form, int):
        groups = torch.empty(outputs * inputs // 512, 64 * form + 4, dtype=torch.uint8)
        return DeepSpeedFPWeight(groups, form, inputs)
    weight = torch.empty(outputs, inputs, dtype=form)
    return (
        weight if form.is_floating_point else ChannelScaledWeight(weight, torch.empty(outputs, 1))
    )


def launch_projections(dtype, rows, rank, form=None):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def linear(outputs, inputs):
        lora = Lora(empty(rank, inputs, dtype=torch.float32), torch.empty(outputs, rank), 2.0)
        bias, adapters = (empty(outputs), (lora,)) if rank else (None, ())
        return Linear(stored(form or dtype, outputs, inputs), bias, dtype, adapters)

    ops, residual, norm = TRITON.decode_ops, Residual(empty(rows, 4096)), RMSNorm(empty(4096), 1e-5)
    ops.norm_linears(residual, norm, [linear(size, 4096) for size in (4096, 1024, 1024)])
    inner = ops.norm_glu(residual, norm, [linear(14336, 4096)] * 2, "silu")
    ops.add_linear(residual, inner, linear(4096, 14336))
    if not rank and rows <= 64:  # With more, the CPU would really multiply by the whole head.
        ops.linear(ops.norm(residual, norm, dtype), linear(128_256, 4096))
        ops.act_and_mul(inner, inner, "gelu_tanh")


def launch_experts(dtype, tokens, ops, form=None):
    matrix, router = stored(form or dtype, 1536, 4096), stored(dtype, 128, 4096)
    table, live = torch.zeros(3, 128, dtype=torch.long), torch.zeros(tokens, dtype=torch.long)
    experts = Experts(
        Linear(router, None, dtype), ([matrix],) * 3, table, True, RoutingRule(8, True)
    )
    x = torch.empty(tokens, 4096, dtype=dtype)
    ops.add_experts(Residual(x), x, experts, ops.router_logits(x, experts), live)


def launch_shared_expert(dtype, rows):
    """With the norms that Gemma 4 has around it."""
    x, norm = torch.empty(rows, 2816, dtype=dtype), RMSNorm(torch.empty(2816, dtype=dtype), 1e-6)
    residual = Residual(x, post_norm=norm, branches=[Branch(x[None], norm)] * 2)
    ops = TRITON.decode_ops.beside_experts(x)
    ops.norms(residual, [(norm, 1), (norm, 0.5)], dtype)
    ops.norm_glu(Residual(x), None, [Linear(stored(dtype, 2112, 2816), None, dtype)] * 2, "silu")


def launch_attention(dtype, size, windowed, scales=None, rows=1):
    spec = CacheSpec(8, size, dtype, torch.device("cpu"), 64 if windowed else None)
    metadata = metadata_for([BlockTable(BlockPool(CacheGroup(spec, (0,), scales)))], [0], [rows])
    norms = [RMSNorm(torch.empty(size, dtype=dtype), 1e-6)] * (2 * windowed)
    heads = AttentionParams(0, 0.1, *norms, interleaved_rope=size == 100)
    if size in (64, 512):  # Every other option.
        norm, sinks = RMSNorm(torch.empty(32 * size, dtype=dtype), 1e-6, True), torch.empty(32)
        heads = AttentionParams(0, 0.1, norm, norm, RMSNorm(None, 1e-6), True, False, 50.0, sinks)
    query, key, value = (torch.empty(rows, count, size, dtype=dtype) for count in (32, 8, 8))
    operands = (query, key, value, torch.empty(rows, 2, size // 2, dtype=dtype), heads, metadata)
    TRITON.decode_attention(*operands)
    if not windowed:
        shared = SharedPrefixes(*[metadata.seq_lens] * 3)
        TRITON.decode_attention(*operands[:-1], dataclasses.replace(metadata, shared=shared))
        TRITON.reorder_kv(
            torch.zeros(4, 8, dtype=torch.long), metadata.seq_lens, 4, metadata.layout, 64, None
        )
        places = torch.zeros(5, dtype=torch.long)
        reorder_beams([torch.zeros(5, 2, 8, 64, dtype=query.dtype)], places, places, 5, 3)
    query, _ = TRITON.rope_and_write_kv(*operands)
    TRITON.prefill_attention(query, heads, metadata)
    if windowed:
        two_way = dataclasses.replace(metadata, lookaheads=metadata.seq_lens)
        TRITON.prefill_attention(query, heads, two_way)
    with_trees = dataclasses.replace(metadata, trees=Trees.empty(rows, query.device))
    TRITON.rope_and_write_kv(*operands[:-1], with_trees)
    TRITON.verify_attention(query, heads, with_trees)
    index = metadata.seq_lens
    TRITON.move_kv(Accepted(index, index, index, index), index, metadata.layout, 64)


def launch_drafter():
    device, index = torch.device("cpu"), torch.zeros(3, 4, dtype=torch.long)
    trees, table = Trees.empty(16, device), CandidateTable.empty(100, device)
    logits, rows = torch.empty(2, 128_256, dtype=torch.bfloat16), Rows(index.int(), index)
    for noise, given in ((None, index), (logits[None].float(), None)):
        drafting = Drafting(index, index, index, 100, True, DraftNoise(noise, 2, 0.7), given)
        TRITON.draft_trees(trees, rows, table, drafting)
    TRITON.learn_candidates(table, trees, logits)
    TRITON.accept_paths(trees, rows, index, index)


def launch_sampler():
    zero = np.zeros(1, np.int64)
    for resolves_small in (False, True):
        layout = draw_layout(4, 128_256, 1 << 18, resolves_small)
        philox_noise(layout, 5, zero, zero, torch.device("cpu"))
    logits, index = torch.empty(1, 128_256, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.long)
    TRITON.next_tokens(logits, None, SamplingParams(), SamplerState(index, index, None, None, None))
    rows = SamplerState(index, index, logits.bool(), index, 0)
    TRITON.next_tokens(logits, logits.float(), SamplingParams(1.1, 0.7, 50, 0.9, 0.1), rows)


def launch_masked_attention(dtype, key_dim, value_dim, heads, tail_dim=0):
    query = torch.empty(1, heads, 1, key_dim + tail_dim, dtype=dtype)
    key, value = (torch.empty(1, 1, 256, dim, dtype=dtype) for dim in (key_dim, value_dim))
    mask, start = torch.empty(1, 1, 1, 128, dtype=dtype), torch.tensor(0)
    strides = (heads * value_dim, value_dim, value_dim, 1)
    tail = torch.empty(1, 1, 256, tail_dim, dtype=dtype) if tail_dim else None
    masked_attention(query, key, value, mask, start, 128, 0.1, strides, tail)


def launch_grouped_gemm(dtype, rows):
    x, weights = torch.empty(rows, 2880, dtype=dtype), torch.empty(4, 2880, 2880, dtype=dtype)
    grouped_gemm(x, weights, torch.zeros(4, dtype=torch.int32), None, 2880)
    grouped_gemm(x, weights.mT, None, torch.zeros(rows, dtype=torch.long), 2880)


def launch_generated():
    x, state = torch.ones(2, 4096, dtype=torch.bfloat16), torch.ones(32, 128, 128)
    with Recorder(x.device, ()) as recorder:
        normed = x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype)
        turned = torch.cat([-normed[:, 2048:], normed[:, :2048]], -1)
        gates = F.silu(turned) / 3 + F.gelu(x) + F.softplus(x).tanh().clamp(-1, 1)
        outputs = tuple(map(recorder.view_of, (gates, (state * 2).sum(-2).sqrt(), state + 1)))
    Program(fuse(recorder.operations, outputs, x.device, frozenset()), outputs).run(
        recorder.externals
    )


def launch_each_kernel():
    for rows in (1, 64):
        launch_projections(torch.bfloat16, rows, rank=0)
    dequantize(stored(torch.uint8, 64, 512), torch.bfloat16)
    launch_attention(torch.bfloat16, 128, windowed=False)
    launch_experts(torch.bfloat16, 8, TRITON.prefill_ops)
    launch_experts(torch.float32, 8, TRITON.prefill_ops, torch.int8)
    TRITON.checksums([torch.empty(64)])
    launch_sampler()
    launch_drafter()
    launch_masked_attention(torch.bfloat16, 256, 256, 2)
    launch_grouped_gemm(torch.bfloat16, 128)
    launch_generated()


def launch_every_variant():
    launch_masked_attention(torch.float16, 256, 256, 64)
    launch_masked_attention(torch.float32, 128, 128, 64)
    launch_masked_attention(torch.bfloat16, 192, 128, 1)
    launch_masked_attention(torch.bfloat16, 128, 128, 1, tail_dim=64)
    launch_masked_attention(torch.float16, 128, 256, 64, tail_dim=128)
    launch_grouped_gemm(torch.float32, 128)
    launch_shared_expert(torch.bfloat16, 1)
    for rows in (16, 32, 128, 256, 2048 if has_fast_dot() else 2):
        launch_projections(torch.bfloat16, rows, rank=0)
    launch_projections(torch.float16, 1, rank=16)
    launch_projections(torch.float16, 2048 if has_fast_dot() else 2, rank=16)
    launch_projections(torch.float32, 16, rank=0)
    launch_attention(torch.bfloat16, 64, windowed=False)
    launch_attention(torch.bfloat16, 128, windowed=False)
    launch_attention(torch.bfloat16, 100, windowed=False)
    for size, rows in ((64, 32), (128, 8), (128, 32), (256, 12)):
        launch_attention(torch.bfloat16, size, windowed=False, rows=rows)
    launch_attention(torch.float16, 256, windowed=True)
    launch_attention(torch.bfloat16, 256, windowed=False)
    launch_attention(torch.float32, 128, windowed=False)
    launch_attention(torch.float32, 256, windowed=False)
    launch_attention(torch.bfloat16, 512, windowed=False)
    launch_attention(torch.bfloat16, 512, windowed=False, scales=((1.0, 1.0),))
    launch_attention(torch.float32, 512, windowed=False)
    for tokens in (1, 8, 128, 512):
        launch_experts(torch.bfloat16, tokens, TRITON.decode_ops)
    for dtype in (torch.bfloat16, torch.float32):
        launch_experts(dtype, 8, TRITON.prefill_ops)
    for form, rows in ((torch.uint8, 1), (torch.int8, 8)):
        launch_projections(torch.bfloat16, rows, rank=0, form=form)
    launch_projections(torch.float32, 16, rank=0, form=torch.uint8)
    launch_projections(torch.bfloat16, 128 if has_fast_dot() else 2, rank=0, form=torch.float32)
    odd = Linear(stored(torch.uint8, 100, 4104), None, torch.bfloat16)
    TRITON.decode_ops.linear(torch.empty(70, 4104, dtype=torch.bfloat16), odd)
    for form in (torch.uint8, 8, 6):
        launch_experts(torch.bfloat16, 1, TRITON.decode_ops, form)
        launch_experts(torch.bfloat16, 128, TRITON.decode_ops, form)
        launch_experts(torch.bfloat16, 8, TRITON.prefill_ops, form)
    launch_experts(torch.float32, 128, TRITON.decode_ops, 8)
    launch_attention(torch.bfloat16, 128, windowed=False, scales=((1.0, 1.0),))
    launch_attention(torch.float16, 256, windowed=True, scales=((1.0, 1.0),))
