"""The replacement forwards: model, layer, attention and feed-forward, on packed tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase
from hfaccel.executors.fused.spec import Attention, FeedForward, Layer, Stage, Weights
from hfaccel.kernels.attention.flash import flash_attention
from hfaccel.kernels.layer_ops import Projections
from hfaccel.kernels.residual import Stream
from hfaccel.kernels.runtime import launching_on
from hfaccel.models.solar.modeling import Skips


def forward(
    weights: Weights,
    embedded: Tensor,
    batches: Sequence[BatchInfo],
    wanted: Tensor | None = None,
    alone: bool = False,
) -> Tensor:
    """The final hidden states of the `wanted` tokens, or of all. Overwrites `embedded`.

    `batches` has one entry per stage. `alone` leaves out the sums across ranks.
    """
    pipeline, last = weights.pipeline, weights.stages[-1].layers[-1]
    # The last layer needs the other tokens only for their keys and values.
    early = wanted if weights.norm and weights.rows_are_apart else None
    stream = pipeline.receive(embedded) if pipeline else Stream(embedded)
    for stage, batch in zip(weights.stages, batches, strict=True):
        decoder, stream = StageDecoder(stage, batch, alone), stream.to(stage.block.device)
        with launching_on(stage.block.device):
            for layer in stage.layers:
                stream = decoder.layer(layer, stream, early if layer is last else None)
    if pipeline:
        pipeline.send(stream)
    if wanted is not None and early is None:
        stream = stream.select(wanted)
    if weights.norm is None:  # Only the shape matters: the logits come from the last rank.
        return stream.total.to(weights.product_dtype)
    with launching_on(stream.total.device):
        return decoder.ops.norm(stream, weights.norm, weights.product_dtype)


def logits(weights: Weights, hidden: Tensor) -> Tensor:
    assert weights.head is not None
    with launching_on(hidden.device):
        ops = weights.stages[-1].backend.step_projections
        return scaled(weights, ops.linear(hidden, weights.head))


def scaled(weights: Weights, logits: Tensor) -> Tensor:
    return logits if weights.logit_scale == 1 else logits * weights.logit_scale


class StageDecoder(NamedTuple):
    stage: Stage
    batch: BatchInfo
    alone: bool

    @property
    def ops(self) -> Projections:
        backend, prefill = self.stage.backend, self.batch.phase is Phase.PREFILL
        return backend.prefill_projections if prefill else backend.step_projections

    def layer(self, layer: Layer, stream: Stream, wanted: Tensor | None) -> Stream:
        dense, mixture, dtype = layer.feed_forward, layer.mixture, self.stage.block.dtype
        if layer.skips:
            self.skip(layer.skips, stream)
        # Beside a dense feed-forward, the experts read the stream from before attention.
        routed = self.ops.norm(stream, mixture.norm, dtype) if dense and mixture else None
        self.attention(layer.attention, stream)
        stream.reduce(self.alone)
        if wanted is not None:
            stream, routed = stream.select(wanted), None if routed is None else routed[wanted]
        if dense:
            self.feed_forward(dense, stream)
        if mixture:
            routed = self.ops.norm(stream, mixture.norm, dtype) if routed is None else routed
            self.ops.add_experts(stream, routed, mixture.experts, self.batch.pages.lengths)
        stream.reduce(self.alone)
        return stream

    def skip(self, skips: Skips, stream: Stream) -> None:
        if skips.saved:
            stream.saved |= dict.fromkeys(skips.saved, stream.settle().clone())
        for slot in skips.blended:
            stream.settle().lerp_(stream.saved[slot], skips.share)

    def attention(self, part: Attention, stream: Stream) -> None:
        backend, varlen, batch = self.stage.backend, self.stage.varlen, self.batch
        heads, pages = part.heads, batch.pages
        query, key, value = self.ops.norm_linears(stream, part.norm, part.qkv)
        if batch.phase is Phase.DECODE:
            mixed = backend.decode_attention(query, key, value, batch.angles, heads, pages)
        else:
            query, key = backend.rope_and_store(query, key, value, batch.angles, heads, pages)
            if batch.phase is Phase.VERIFY:
                mixed = backend.verify_attention(query, heads, pages)
            elif varlen and batch.whole_spans:
                value = value.view_as(key)
                mixed = flash_attention(varlen, query, key, value, heads, batch.whole_spans)
            else:
                mixed = backend.prefill_attention(query, heads, pages)
        self.ops.add_linear(stream, mixed, part.output)

    def feed_forward(self, part: FeedForward, stream: Stream) -> None:
        inner = self.ops.norm_swiglu(stream, part.norm, part.gate, part.up)
        self.ops.add_linear(stream, inner, part.down)
