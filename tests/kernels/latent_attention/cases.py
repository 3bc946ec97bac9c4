"""Operands for latent attention, from random numbers or from stock's modules."""

import dataclasses

import numpy as np
import torch
import transformers

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable, allocate_slots
from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.latent_attention.operands import LatentDims, LatentParams
from hfaccel.kernels.latent_attention.reference import latent_attention_reference
from hfaccel.kernels.operands import RMSNorm
from tests.helpers.attention import metadata_for
from tests.helpers.kernels import random
from tests.helpers.pairs import DEVICE

REAL = LatentDims(num_heads=16, latent=512, rope=64, nope=128, value=128)
# interleaved_rope and splits_pairs.
ROPE_STYLES = {"v2": (True, False), "v3": (True, True), "v3-halves": (False, False)}


class Sequences:
    """Feeds tokens, [sequences, length, ...], to an attention function a pass at a time."""

    def __init__(self, attend, tokens, params, lengths):
        self.attend, self.tokens, self.params = attend, tokens, params
        compressed_kv, is_reference = tokens[1], attend is latent_attention_reference
        spec = CacheSpec(
            num_kv_heads=1,
            head_dim=compressed_kv.shape[-1],
            dtype=compressed_kv.dtype,
            device=compressed_kv.device,
            single_slab=is_reference,
            latent_dim=params.up_projection.shape[1],
        )
        self.pool = BlockPool(CacheGroup(spec, (0, 1)))
        self.pool.fit(max(lengths))
        num_blocks = sum(length // BLOCK_SIZE + 1 for length in lengths)
        for count in (num_blocks,) if is_reference else (1, 2, num_blocks + 2):
            self.pool.free(self.pool.allocate(count))
            self.pool.slabs[-1].fill_(torch.nan)
        self.tables, self.lengths = [BlockTable(self.pool) for _ in lengths], [0] * len(lengths)

    def operands(self, ends):
        """Describe the pass that extends the sequences to these lengths."""
        begins, self.lengths = self.lengths, ends
        rows = np.repeat(np.arange(len(ends)), np.subtract(ends, begins))
        columns = np.concatenate([*map(np.arange, begins, ends)])
        query, compressed_kv, cos_sin = (x[rows, columns % x.shape[1]] for x in self.tokens)
        # Views of wider tensors, as the decoder's are.
        query, compressed_kv = torch.cat([query, compressed_kv], 1).split(
            [query.shape[1], compressed_kv.shape[1]], 1
        )
        cos_sin = cos_sin.repeat(1, 1, 2)[..., : cos_sin.shape[2]]
        num_kv_tokens = sum(end for begin, end in zip(begins, ends, strict=True) if begin < end)
        metadata = metadata_for(self.tables, begins, ends)
        metadata = dataclasses.replace(metadata, num_kv_tokens=num_kv_tokens)
        return query, compressed_kv, cos_sin, self.params, metadata

    def extend(self, ends):
        return self.attend(*self.operands(ends))

    def fill(self, lengths, entries):
        """Begin the sequences with these entries, given sequence after sequence."""
        allocate_slots(self.tables, self.lengths, lengths)
        self.lengths, blocks = lengths, self._blocks(lengths)
        for block, part in zip(blocks, entries.split([*map(len, blocks)]), strict=True):
            block.copy_(part)

    def entries(self):
        return torch.cat(self._blocks(self.lengths))

    def _blocks(self, lengths):
        layer = self.params.layer
        return [
            self.pool.view(block, min(length - index * BLOCK_SIZE, BLOCK_SIZE))[layer, 0, 0]
            for table, length in zip(self.tables, lengths, strict=True)
            for index, block in enumerate(table.blocks)
        ]


def random_operands(dims, style, lengths, dtype):
    """Return tokens for `Sequences`, and their layer."""

    def tokens(size):  # `Sequences` repeats them, so long sequences take little memory.
        return random(len(lengths), min(max(lengths), 1024 // len(lengths)), size, dtype=dtype)

    angles = 3 * tokens(dims.rope // 2).float()
    cos_sin = torch.stack([angles.cos(), angles.sin()], 2)
    num_outputs = dims.num_heads * (dims.nope + dims.value)
    params = LatentParams(
        1,
        (dims.nope + dims.rope) ** -0.5,
        RMSNorm(1 + random(dims.latent, dtype=dtype, scale=0.2), 0.01),
        random(num_outputs, dims.latent, dtype=dtype, scale=dims.latent**-0.5),
        dims.nope,
        dims.value,
        *ROPE_STYLES[style],
    )
    query = tokens(dims.num_heads * (dims.nope + dims.rope))
    compressed_kv = tokens(dims.latent + dims.rope)
    return (query, compressed_kv, cos_sin if style == "v2" else cos_sin.to(dtype)), params


def stock_model(dims, style):
    """Build one layer whose attention is far from uniform."""
    family = "DeepseekV2" if style == "v2" else "DeepseekV3"
    config = getattr(transformers, family + "Config")(
        vocab_size=8,
        hidden_size=16 * dims.num_heads,
        intermediate_size=8,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        num_attention_heads=dims.num_heads,
        num_key_value_heads=dims.num_heads,
        q_lora_rank=None,
        kv_lora_rank=dims.latent,
        qk_rope_head_dim=dims.rope,
        qk_nope_head_dim=dims.nope,
        v_head_dim=dims.value,
        **({"rope_interleave": False} if style == "v3-halves" else {}),
    )
    model = getattr(transformers, family + "Model")(config).to(DEVICE).eval().requires_grad_(False)
    for weight in model.layers[0].self_attn.parameters():
        noise = random(*weight.shape, dtype=torch.float32)
        # Exact in bf16, so that every precision has the same weights.
        weight.copy_(
            (1 + noise / 5 if weight.ndim == 1 else noise / len(weight.T) ** 0.5).bfloat16()
        )
    return model


def run_stock(model, embeds, style):
    """Return the operands of stock's attention, its output before `o_proj`, and its cache."""
    attention, seen = model.layers[0].self_attn, {}
    modules = (attention.q_proj, attention.kv_a_proj_with_mqa, model.rotary_emb, attention.o_proj)
    hooks = [
        module.register_forward_hook(lambda module, *values: seen.update({module: values}))
        for module in modules
    ]
    cache = model(inputs_embeds=embeds, use_cache=True).past_key_values.layers[0]
    for hook in hooks:
        hook.remove()
    (_, query), (_, compressed_kv), (_, angles), ((output,), _) = map(seen.get, modules)
    cos_sin = (angles.real, angles.imag) if style == "v2" else [x.chunk(2, -1)[0] for x in angles]
    cos_sin = torch.stack(cos_sin, 2).expand(len(embeds), -1, -1, -1)
    params = LatentParams(
        1,
        attention.scaling,
        RMSNorm(attention.kv_a_layernorm.weight, attention.kv_a_layernorm.variance_epsilon),
        attention.kv_b_proj.weight,
        attention.qk_nope_head_dim,
        attention.v_head_dim,
        *ROPE_STYLES[style],
    )
    entries = torch.cat([cache.keys, cache.values], 3)[:, 0]
    return (query, compressed_kv, cos_sin), params, output, entries
