"""LlamaGen on the text models' decoder, cache, sampler and graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from hfaccel.cache.paged_cache import PagedCache
from hfaccel.kernels.operands import Heads
from hfaccel.models.llamagen import Sampling
from hfaccel.patches.call import Attachment
from hfaccel.patches.decode_loop import LiveRows
from hfaccel.patches.families import family_of
from hfaccel.patches.outcome import Unsupported
from hfaccel.patches.outer_call import OuterCall, check_global_hooks
from hfaccel.patches.qualify import autocast_on, decoder_on, ends_in_tokens
from hfaccel.patches.reader import Reader, Trunk
from hfaccel.patches.runner import Runner
from hfaccel.patches.sampling import Sampler
from hfaccel.patches.weights import Attention, Layer


class _ImageReader(Reader):
    def trunk(self) -> Trunk:
        model = self.model
        return Trunk(model.tok_embeddings, model.layers, model.norm, model.output, model.rotary_emb)

    def layer(self, module: Any, index: int) -> Layer:
        parts = self.part(module, "DecoderLayer")
        attention = parts["attention"]
        self.part(attention, "Attention")
        joined, size = self.linear(attention.wqkv), attention.head_dim
        if joined.adapters or joined.bias is not None:
            raise Unsupported("wqkv has an adapter or a bias")
        qkv = tuple(joined._replace(weight=rows) for rows in joined.weight.split(attention.widths))
        self.head_shapes.add((attention.widths[1] // size, size))
        heads = Heads(index, size**-0.5, adjacent_pairs=True)
        return Layer(
            None,
            Attention(self.norm(parts["attention_norm"]), qkv, heads, self.linear(attention.wo)),
            self.feed_forward(parts["ffn_norm"], parts["feed_forward"]),
            None,
        )


def sample_codes(
    attachment: Attachment,
    stock_method: Callable[..., Tensor],
    model: Any,
    condition: Tensor,
    mask: Tensor,
    sampling: Sampling,
) -> Tensor:
    """Stand in for `_sample_codes`. Every image has as many codes, so nothing stops early."""
    reason = None
    try:
        check_global_hooks()
        if not ends_in_tokens(mask):
            raise Unsupported("a caption has no tokens")
        reader = _ImageReader(model, family_of(model)[0], autocast_on(model.device))
        decoder = decoder_on(reader.weights(head=True), model.config)
    except Unsupported as unsupported:
        reason = str(unsupported)
    if reason is not None:
        attachment.decline(reason)
        return stock_method(model, condition, mask, sampling)

    cache, count = PagedCache(DynamicCache()), model.config.block_size
    runner = Runner(model, decoder, attachment.graphs, mask.shape[1], OuterCall(skipped=True))
    cache.runner = runner
    every_row = torch.arange(len(mask), device=mask.device)
    no_ids = every_row.new_empty(len(mask) // (2 if sampling.guided_codes else 1), 0)
    config = GenerationConfig(do_sample=sampling.do_sample)
    sampler = Sampler(sampling.processors, config, no_ids, None, None)
    unfinished, statuses = torch.ones_like(sampler.every_row), []
    try:
        embeds = condition.to(runner.dtype)
        logits = runner.forward(cache, inputs_embeds=embeds, attention_mask=mask)[:, -1]
        live = LiveRows(cache, every_row)
        for index in range(count):
            scores = sampling.mix(logits, index)
            statuses.append(sampler(no_ids, scores, sampler.every_row, unfinished))
            if sampling.on_code:
                sampling.on_code()
            if left := count - 1 - index:
                logits, _ = live.step(sampling.for_both_branches(statuses[-1][0]), left)
    finally:
        attachment.latest.report = runner.report()
        cache.sequences = None
    codes, _, broken = torch.stack(statuses, -1)
    sampler.check(broken)
    return codes
