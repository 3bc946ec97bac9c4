"""The fused decoder: model, layer, attention and MLP, on packed tokens."""

from typing import NamedTuple

from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase
from hfaccel.executors.fused.skips import NUM_SLOTS, apply_skips
from hfaccel.executors.fused.spec import MLP, Attention, Layer, ModelSpec
from hfaccel.kernels.attention.flash import flash_attention
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.runtime import launching_on


def forward(
    spec: ModelSpec,
    embeds: Tensor,
    batch_info: BatchInfo,
    output_tokens: Tensor | None = None,
    is_warm_up: bool = False,
) -> Tensor:
    """Run the layers and the final norm. See `Executor.forward`."""
    pipeline, last_layer = spec.pipeline, spec.stages[-1].layers[-1]
    # The last layer needs the other tokens only for their keys and values.
    selects_early = spec.norm is not None and spec.tokens_are_independent
    slots = range(NUM_SLOTS if last_layer.skips else 0)
    residual, saved = Residual(embeds), dict[int, Tensor]()
    if pipeline and not pipeline.is_first:
        hidden_states, *earlier = pipeline.receive(1 + len(slots), embeds)
        residual, saved = Residual(hidden_states), dict(enumerate(earlier))

    for stage in spec.stages:
        residual, cos_sin = residual.to(stage.device), batch_info.cos_sin.to(stage.device)
        decoder = StageDecoder(
            spec, stage.backend, batch_info._replace(cos_sin=cos_sin), is_warm_up
        )
        with launching_on(stage.device):
            for layer in stage.layers:
                if layer.skips:
                    apply_skips(layer.skips, residual, saved)
                wanted = output_tokens if selects_early and layer is last_layer else None
                residual = decoder.layer(layer, residual, wanted)

    if pipeline and not pipeline.is_last:
        hidden_states = residual.materialize()
        pipeline.send([hidden_states, *(saved.get(slot, hidden_states) for slot in slots)])
    if output_tokens is not None and not selects_early:
        residual = residual.select(output_tokens)
    if spec.norm is None:  # Only the shape matters: the logits come from the last rank.
        return residual.hidden_states.to(spec.compute_dtype)
    with launching_on(residual.hidden_states.device):
        return decoder.ops.norm(residual, spec.norm, spec.compute_dtype)


class StageDecoder(NamedTuple):
    """Runs the layers that are on one device."""

    spec: ModelSpec
    backend: Backend
    batch_info: BatchInfo
    is_warm_up: bool

    @property
    def ops(self) -> LayerOps:
        is_prefill = self.batch_info.phase is Phase.PREFILL
        return self.backend.prefill_ops if is_prefill else self.backend.decode_ops

    def layer(self, layer: Layer, residual: Residual, output_tokens: Tensor | None) -> Residual:
        mlp, moe, dtype = layer.mlp, layer.moe, self.spec.compute_dtype
        # Beside a dense MLP, the experts read the residual from before attention.
        moe_input = self.ops.norm(residual, moe.norm, dtype) if mlp and moe else None
        self.attention(layer.attention, residual)
        residual.reduce(self.is_warm_up)
        if output_tokens is not None:
            output_tokens = output_tokens.to(residual.hidden_states.device)
            residual = residual.select(output_tokens)
            moe_input = None if moe_input is None else moe_input[output_tokens]
        if mlp:
            self.mlp(mlp, residual)
        if moe:
            if moe_input is None:
                moe_input = self.ops.norm(residual, moe.norm, dtype)
            seq_lens = self.batch_info.attention[layer.attention.cache_group].seq_lens
            self.ops.add_experts(residual, moe_input, moe.experts, seq_lens)
        residual.reduce(self.is_warm_up)
        return residual

    def attention(self, attention: Attention, residual: Residual) -> None:
        backend, (phase, cos_sin, by_group) = self.backend, self.batch_info
        params, metadata = attention.params, by_group[attention.cache_group]
        query, key, value = self.ops.norm_linears(residual, attention.norm, attention.qkv)
        if phase is Phase.DECODE:
            output = backend.decode_attention(query, key, value, cos_sin, params, metadata)
        else:
            query, key = backend.rope_and_write_kv(query, key, value, cos_sin, params, metadata)
            varlen = self.spec.varlen_functions[attention.cache_group]
            if phase is Phase.VERIFY:
                output = backend.verify_attention(query, params, metadata)
            elif varlen and metadata.varlen:
                output = flash_attention(varlen, query, key, value.view_as(key), params, metadata)
            else:
                output = backend.prefill_attention(query, params, metadata)
        self.ops.add_linear(residual, output, attention.output)

    def mlp(self, mlp: MLP, residual: Residual) -> None:
        intermediate = self.ops.norm_swiglu(residual, mlp.norm, mlp.gate, mlp.up)
        self.ops.add_linear(residual, intermediate, mlp.down)
