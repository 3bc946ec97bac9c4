"""The replacement forwards: model, layer, attention and feed-forward, on packed tokens."""

from typing import NamedTuple

from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.flash_attention import Varlen, flash_attention
from hfaccel.kernels.operands import Stream
from hfaccel.kernels.projection import Projections
from hfaccel.models.solar import Skips
from hfaccel.patches.weights import Attention, FeedForward, Layer, Weights


class Decoder(NamedTuple):
    weights: Weights
    backend: Backend
    varlen: Varlen | None  # FlashAttention, if prefill should use it.

    def forward(self, embedded: Tensor, batch: BatchInfo, wanted: Tensor | None = None) -> Tensor:
        """The final hidden states of the `wanted` tokens, or of all. Overwrites `embedded`."""
        layers, stream = self.weights.layers, Stream(embedded)
        prefill = batch.phase is Phase.PREFILL
        ops = self.backend.prefill_projections if prefill else self.backend.step_projections
        saved: dict[int, Tensor] = {}
        for layer in layers:
            if layer.skips:
                self.skip(layer.skips, stream, saved)
            # The last layer needs the other tokens only for their keys and values.
            stream = self.layer(layer, stream, batch, ops, wanted if layer is layers[-1] else None)
        return ops.norm(stream, self.weights.norm, self.weights.block.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.weights.head is not None
        return self.scaled(self.backend.step_projections.linear(hidden, self.weights.head))

    def scaled(self, logits: Tensor) -> Tensor:
        return logits if self.weights.logit_scale == 1 else logits * self.weights.logit_scale

    def layer(
        self,
        layer: Layer,
        stream: Stream,
        batch: BatchInfo,
        ops: Projections,
        wanted: Tensor | None,
    ) -> Stream:
        dense, mixture, dtype = layer.feed_forward, layer.mixture, self.weights.block.dtype
        routed = ops.norm(stream, mixture.norm, dtype) if dense and mixture else None
        self.attention(layer.attention, stream, batch, ops)
        if wanted is not None:
            stream, routed = stream.select(wanted), None if routed is None else routed[wanted]
        if dense:
            self.feed_forward(dense, stream, ops)
        if mixture:
            routed = ops.norm(stream, mixture.norm, dtype) if routed is None else routed
            ops.add_experts(stream, routed, mixture.experts, batch.pages.lengths)
        return stream

    def skip(self, skips: Skips, stream: Stream, saved: dict[int, Tensor]) -> None:
        if skips.saved:
            saved |= dict.fromkeys(skips.saved, stream.settle().clone())
        for slot in skips.blended:
            stream.settle().lerp_(saved[slot], skips.share)

    def attention(
        self, part: Attention, stream: Stream, batch: BatchInfo, ops: Projections
    ) -> None:
        backend, heads, pages = self.backend, part.heads, batch.pages
        query, key, value = ops.norm_linears(stream, part.norm, part.qkv)
        if batch.phase is Phase.DECODE:
            mixed = backend.decode_attention(query, key, value, batch.angles, heads, pages)
        else:
            query, key = backend.rope_and_store(query, key, value, batch.angles, heads, pages)
            if batch.phase is Phase.VERIFY:
                mixed = backend.verify_attention(query, heads, pages)
            elif self.varlen and batch.whole_spans:
                value = value.view_as(key)
                mixed = flash_attention(self.varlen, query, key, value, heads, batch.whole_spans)
            else:
                mixed = backend.prefill_attention(query, heads, pages)
        ops.add_linear(stream, mixed, part.output)

    def feed_forward(self, part: FeedForward, stream: Stream, ops: Projections) -> None:
        ops.add_linear(stream, ops.norm_swiglu(stream, part.norm, part.gate, part.up), part.down)
