"""The replacement forwards: model, layer, attention and feed-forward, on packed tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase
from hfaccel.executors.fused.spec import Attention, FeedForward, Layer, ModelSpec, Stage
from hfaccel.kernels.attention.flash import flash_attention
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.runtime import launching_on
from hfaccel.models.solar.modeling import Skips


def forward(
    weights: ModelSpec,
    embedded: Tensor,
    batches: Sequence[BatchInfo],
    wanted: Tensor | None = None,
    is_warm_up: bool = False,
) -> Tensor:
    """The final hidden states of the `wanted` tokens, or of all. Overwrites `embedded`.

    `batches` has one entry per stage. `is_warm_up` leaves out the sums across ranks.
    """
    pipeline, last = weights.pipeline, weights.stages[-1].layers[-1]
    # The last layer needs the other tokens only for their keys and values.
    early = wanted if weights.norm and weights.tokens_are_independent else None
    residual = pipeline.receive(embedded) if pipeline else Residual(embedded)
    for stage, batch in zip(weights.stages, batches, strict=True):
        decoder, residual = StageDecoder(stage, batch, is_warm_up), residual.to(stage.block.device)
        with launching_on(stage.block.device):
            for layer in stage.layers:
                residual = decoder.layer(layer, residual, early if layer is last else None)
    if pipeline:
        pipeline.send(residual)
    if wanted is not None and early is None:
        residual = residual.select(wanted)
    if weights.norm is None:  # Only the shape matters: the logits come from the last rank.
        return residual.hidden_states.to(weights.compute_dtype)
    with launching_on(residual.hidden_states.device):
        return decoder.ops.norm(residual, weights.norm, weights.compute_dtype)


def logits(weights: ModelSpec, hidden: Tensor) -> Tensor:
    assert weights.head is not None
    with launching_on(hidden.device):
        ops = weights.stages[-1].backend.decode_ops
        return scaled(weights, ops.linear(hidden, weights.head))


def scaled(weights: ModelSpec, logits: Tensor) -> Tensor:
    return logits if weights.logit_scale == 1 else logits * weights.logit_scale


class StageDecoder(NamedTuple):
    stage: Stage
    batch: BatchInfo
    is_warm_up: bool

    @property
    def ops(self) -> LayerOps:
        backend, prefill = self.stage.backend, self.batch.phase is Phase.PREFILL
        return backend.prefill_ops if prefill else backend.decode_ops

    def layer(self, layer: Layer, residual: Residual, wanted: Tensor | None) -> Residual:
        dense, mixture, dtype = layer.feed_forward, layer.mixture, self.stage.block.dtype
        if layer.skips:
            self.skip(layer.skips, residual)
        # Beside a dense feed-forward, the experts read the stream from before attention.
        routed = self.ops.norm(residual, mixture.norm, dtype) if dense and mixture else None
        self.attention(layer.attention, residual)
        residual.reduce(self.is_warm_up)
        if wanted is not None:
            residual, routed = residual.select(wanted), None if routed is None else routed[wanted]
        if dense:
            self.feed_forward(dense, residual)
        if mixture:
            routed = self.ops.norm(residual, mixture.norm, dtype) if routed is None else routed
            self.ops.add_experts(residual, routed, mixture.experts, self.batch.pages.seq_lens)
        residual.reduce(self.is_warm_up)
        return residual

    def skip(self, skips: Skips, residual: Residual) -> None:
        if skips.saved:
            residual.saved |= dict.fromkeys(skips.saved, residual.materialize().clone())
        for slot in skips.blended:
            residual.materialize().lerp_(residual.saved[slot], skips.saved_weight)

    def attention(self, part: Attention, residual: Residual) -> None:
        backend, varlen, batch = self.stage.backend, self.stage.varlen, self.batch
        heads, metadata = part.heads, batch.pages
        query, key, value = self.ops.norm_linears(residual, part.norm, part.qkv)
        if batch.phase is Phase.DECODE:
            mixed = backend.decode_attention(query, key, value, batch.cos_sin, heads, metadata)
        else:
            query, key = backend.rope_and_write_kv(
                query, key, value, batch.cos_sin, heads, metadata
            )
            if batch.phase is Phase.VERIFY:
                mixed = backend.verify_attention(query, heads, metadata)
            elif varlen and batch.varlen_metadata:
                value = value.view_as(key)
                mixed = flash_attention(varlen, query, key, value, heads, batch.varlen_metadata)
            else:
                mixed = backend.prefill_attention(query, heads, metadata)
        self.ops.add_linear(residual, mixed, part.output)

    def feed_forward(self, part: FeedForward, residual: Residual) -> None:
        inner = self.ops.norm_swiglu(residual, part.norm, part.gate, part.up)
        self.ops.add_linear(residual, inner, part.down)
