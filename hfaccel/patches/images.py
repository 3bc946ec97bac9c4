"""LlamaGen on the text models' decoder, cache, sampler and graphs."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from hfaccel.cache.paged_cache import PagedCache
from hfaccel.kernels.matrices import Scaled
from hfaccel.kernels.operands import Heads
from hfaccel.models.llamagen import Sampling
from hfaccel.patches.attachment import Attachment
from hfaccel.patches.decode_loop import LiveRows
from hfaccel.patches.families import family_of
from hfaccel.patches.outcome import Unsupported
from hfaccel.patches.outer_call import OuterCall, autocast_on, check_global_hooks
from hfaccel.patches.placement import device_of
from hfaccel.patches.qualify import ends_in_tokens
from hfaccel.patches.ranks import Ranks, check_resident
from hfaccel.patches.reader import Reader
from hfaccel.patches.runner import Runner
from hfaccel.patches.sampling import Sampler
from hfaccel.patches.weights import Attention, Layer, Trunk


class _ImageReader(Reader):
    def trunk(self) -> Trunk:
        model = self.model
        return Trunk(model.tok_embeddings, model.layers, model.norm, model.output, model.rotary_emb)

    def layer(self, module: Any, first_layer: int, place: int) -> Layer:
        parts = self.part(module, "DecoderLayer")
        attention = parts["attention"]
        self.part(attention, "Attention")
        joined, size = self.linear(attention.wqkv), attention.head_dim
        weight, ends = joined.weight, [0, *itertools.accumulate(attention.widths)]
        if joined.adapters or joined.bias is not None or not isinstance(weight, Tensor | Scaled):
            raise Unsupported("wqkv has an adapter or a bias, or no kernel reads its weight")
        qkv = tuple(joined._replace(weight=weight[a:b]) for a, b in itertools.pairwise(ends))
        self.head_shapes.add((attention.widths[1] // size, size))
        heads = Heads(place, size**-0.5, adjacent_pairs=True)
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

    def qualify() -> Runner:
        check_global_hooks()
        check_resident(model)
        if not ends_in_tokens(mask):
            raise Unsupported("a caption has no tokens")
        reader = _ImageReader(model, family_of(model)[0], Ranks(), autocast_on(device_of(model)))
        weights = attachment.with_kv_format(reader.weights(with_head=True))
        return Runner(model, weights, attachment, mask.shape[1], OuterCall(skipped=True))

    if (runner := attachment.attempt(qualify)) is None:
        return stock_method(model, condition, mask, sampling)

    cache, count = PagedCache(DynamicCache()), model.config.block_size
    cache.runner = runner
    every_row = torch.arange(len(mask), device=mask.device)
    no_ids = every_row.new_empty(len(mask) // (2 if sampling.guided_codes else 1), 0)
    config = GenerationConfig(do_sample=sampling.do_sample)
    sampler = Sampler(sampling.processors, config, no_ids, None, None)
    unfinished, statuses = torch.ones_like(sampler.every_row), []
    try:
        embeds = condition.to(runner.weights.dtype)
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
        cache.drop_pages()
    codes, _, broken = torch.stack(statuses, -1)
    sampler.check(broken)
    return codes
