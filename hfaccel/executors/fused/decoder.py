"""The fused decoder, on packed tokens. A layer is a token mixer and a feed-forward."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase
from hfaccel.executors.fused.layers import (
    MLP,
    Attention,
    DeltaRule,
    LatentAttention,
    Layer,
    LayerInputGate,
    Mixer,
    MoE,
)
from hfaccel.executors.fused.skips import apply_skips
from hfaccel.executors.fused.spec import ModelSpec, Stage
from hfaccel.kernels.attention.flash import flash_attention, flash_can_serve
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.gemm.weights import rounds_input
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.kernels.operands import RMSNorm
from hfaccel.kernels.residual import Residual


def run_stage(
    spec: ModelSpec,
    index: int,
    x: Tensor,
    batch_info: BatchInfo,
    output_tokens: Tensor | None,
    is_warm_up: bool,
    shows_layers: bool,
) -> Tensor:
    """Run a stage's layers, and after the model's last the final norm. See `Executor.run_stage`."""
    stage = spec.stages[index]
    ops = _ops(stage.backend, batch_info)
    norm = spec.norm if index == len(spec.stages) - 1 else None
    # The last layer needs the other tokens only for their keys and values.
    selects_early = bool(norm and stage.layers and spec.tokens_are_independent) and not shows_layers
    if index == 0 and spec.has_first_layer:
        hidden_states, saved, layer_inputs = _from_embeds(spec, ops, x)
    else:
        hidden_states, saved, layer_inputs = _from_handover(spec, x)
    residual = Residual(hidden_states)

    decoder = StageDecoder(spec, stage, ops, batch_info, layer_inputs, is_warm_up)
    deep_features = _deep_features(spec, index, batch_info)
    shown = [hidden_states.clone()] if shows_layers else []
    for layer in stage.layers:
        if layer.skips:
            apply_skips(layer.skips, ops.settle(residual), saved)
        wanted = output_tokens if selects_early and layer is stage.layers[-1] else None
        residual = decoder.layer(layer, residual, wanted)
        if shows_layers:
            shown.append(ops.settle(residual).clone())
        if deep_features:
            features = deep_features.pop(0).to(stage.device)
            ops.settle(residual).add_(features if wanted is None else features[wanted])

    if norm is None:
        return _handover(spec, _Carried(ops.settle(residual), saved, layer_inputs))
    if output_tokens is not None and not selects_early:
        residual = residual.select(output_tokens)
        shown = [x[output_tokens] for x in shown]
    final = ops.norm(residual, norm, spec.compute_dtype)
    return torch.cat([*shown, final], 1) if shows_layers else final


class _Carried(NamedTuple):
    """All that later layers need of earlier ones. Between stages it is one tensor, side by side."""

    hidden_states: Tensor
    saved: dict[int, Tensor]  # See `apply_skips`.
    layer_inputs: Tensor | None


def _from_embeds(spec: ModelSpec, ops: LayerOps, embeds: Tensor) -> _Carried:
    if spec.layer_inputs is None:
        return _Carried(
            embeds if spec.input_scale == 1 else embeds.mul_(spec.input_scale), {}, None
        )
    first = embeds[:, : spec.hidden_size].contiguous()
    return _Carried(first, {}, spec.layer_inputs.compute(ops, first, embeds[:, spec.hidden_size :]))


def _deep_features(spec: ModelSpec, index: int, batch_info: BatchInfo) -> list[Tensor]:
    """List those for a stage's layers, from its first on."""
    if batch_info.deep_features is None:
        return []
    first = sum(len(stage.layers) for stage in spec.stages[:index])
    return list(batch_info.deep_features.unbind(1)[first:])


def _handover(spec: ModelSpec, carried: _Carried) -> Tensor:
    """Return [tokens, spec.handover_size]."""
    hidden_states, saved, layer_inputs = carried
    others = [saved.get(slot, hidden_states) for slot in range(spec.num_skip_slots)]
    if layer_inputs is not None:
        others.append(layer_inputs)
    return torch.cat([hidden_states, *others], 1) if others else hidden_states


def _from_handover(spec: ModelSpec, handover: Tensor) -> _Carried:
    end = (1 + spec.num_skip_slots) * spec.hidden_size
    hidden_states, *saved = handover[:, :end].split(spec.hidden_size, 1)
    layer_inputs = handover[:, end:].to(spec.compute_dtype) if spec.layer_inputs else None
    return _Carried(hidden_states.contiguous(), dict(enumerate(saved)), layer_inputs)


def _ops(backend: Backend, batch_info: BatchInfo) -> LayerOps:
    if batch_info.phase is Phase.PREFILL:
        return backend.prefill_ops
    return backend.decode_ops._replace(captured=batch_info.attention[0].max_keys > 0)


class StageDecoder(NamedTuple):
    """Runs the layers that are on one device."""

    spec: ModelSpec
    stage: Stage
    ops: LayerOps
    batch_info: BatchInfo
    layer_inputs: Tensor | None
    is_warm_up: bool

    @property
    def backend(self) -> Backend:
        return self.stage.backend

    @property
    def liveness(self) -> Tensor | None:
        return self.batch_info.liveness(self.stage.device)

    def layer(self, layer: Layer, residual: Residual, output_tokens: Tensor | None) -> Residual:
        mlp = layer.mlp
        moe = layer.moe
        dtype = self.spec.compute_dtype
        moe_input = None
        if mlp and moe and not layer.joint_norm:
            moe_input = self.ops.norm(residual, moe.norm, dtype)
        self.mixer(layer.mixer, residual)
        residual.reduce(self.is_warm_up)
        if output_tokens is not None:
            residual = residual.select(output_tokens)
            moe_input = None if moe_input is None else moe_input[output_tokens]
        if mlp and moe and layer.joint_norm:
            self.mlp_beside_moe(mlp, moe, layer.joint_norm, residual)
        elif moe:
            if mlp:
                self.mlp(mlp, residual)
            if moe_input is None:
                moe_input = self.ops.norm(residual, moe.norm, dtype)
            self.moe(moe, moe_input, residual)
        elif mlp:
            self.mlp(mlp, residual)
        residual.reduce(self.is_warm_up)
        if layer.input_gate:
            self.add_layer_input(layer.input_gate, residual, output_tokens)
        residual.multiplier = layer.multiplier
        return residual

    # Token mixers

    def mixer(self, mixer: Mixer, residual: Residual) -> None:
        core = mixer.core
        if isinstance(core, Attention):
            mixed = self.attention(core, mixer.norm, residual)
        elif isinstance(core, LatentAttention):
            mixed = self.latent_attention(core, mixer.norm, residual)
        else:
            mixed = self.delta_rule(core, mixer.norm, residual)
        self.ops.add_linear(residual, mixed, mixer.output, mixer.post_norm)

    def attention(self, attention: Attention, norm: RMSNorm | None, residual: Residual) -> Tensor:
        backend = self.backend
        params = attention.params

        def attend(info: BatchInfo, projected: Sequence[Tensor]) -> Tensor:
            metadata = info.attention[attention.cache_group]
            cos_sin = None if attention.rope is None else info.cos_sin[:, :, attention.rope]
            query, key, value, gate = attention.heads(projected)
            if attention.query_grows:
                query = query * info.cos_sin[:, :1, -1:].to(query.dtype)
            operands = (query, key, value, cos_sin, params, metadata)
            if info.phase is Phase.DECODE:
                output = backend.decode_attention(*operands)
            else:
                query, key = backend.rope_and_write_kv(*operands)
                varlen = metadata.varlen and self.spec.varlen_functions[attention.cache_group]
                if info.phase is Phase.VERIFY:
                    output = backend.verify_attention(query, params, metadata)
                elif varlen and key is not None and value is not None and flash_can_serve(params):
                    output = flash_attention(varlen, query, key, value, params, metadata)
                else:
                    output = backend.prefill_attention(query, params, metadata)
            if gate is None:
                return output
            return self.ops.act_and_mul(gate, output.view_as(gate), "sigmoid")

        return self.by_phase(attend, self.ops.norm_linears(residual, norm, attention.inputs))

    def latent_attention(
        self, attention: LatentAttention, norm: RMSNorm | None, residual: Residual
    ) -> Tensor:
        ops = self.ops
        backend = self.backend
        # Made first, because the attention kernels may fetch it before the projections have ended.
        params = attention.params._replace(up_projection=ops.merged_weight(attention.kv_expansion))
        query, compressed_kv = ops.norm_linears(residual, norm, attention.inputs)
        if attention.query_expansion:
            query_norm, linear = attention.query_expansion
            (query,) = ops.norm_linears(Residual(query.contiguous()), query_norm, [linear])

        if rounds_input(expansion := attention.kv_expansion.weight):
            # The expansion is folded into the queries, so the cache holds what it would multiply.
            latent, key_rope = compressed_kv.tensor_split([expansion.shape[1]], 1)
            latent = ops.norm(Residual(latent.contiguous()), params.norm, latent.dtype)
            compressed_kv = torch.cat([ops.rounded_input(latent, expansion), key_rope], 1)
            params = params._replace(norm=None)

        def attend(info: BatchInfo, projected: Sequence[Tensor]) -> Tensor:
            cos_sin = info.cos_sin[:, :, attention.rope]
            operands = (*projected, cos_sin, params, info.attention[attention.cache_group])
            if info.phase is Phase.PREFILL:
                return backend.prefill_latent_attention(*operands)
            return backend.decode_latent_attention(*operands)

        return self.by_phase(attend, (query, compressed_kv))

    def delta_rule(self, rule: DeltaRule, norm: RMSNorm | None, residual: Residual) -> Tensor:
        def apply(info: BatchInfo, projected: Sequence[Tensor]) -> Tensor:
            operands = (rule.split(projected), rule.params, info.states[rule.state_group])
            if info.phase is Phase.PREFILL:
                return self.backend.prefill_delta_rule(*operands)
            return self.backend.decode_delta_rule(*operands)

        return self.by_phase(apply, self.ops.norm_linears(residual, norm, rule.inputs))

    def by_phase(
        self, mix: Callable[[BatchInfo, Sequence[Tensor]], Tensor], projected: Sequence[Tensor]
    ) -> Tensor:
        """Mix the tokens. Where decoding shares a prefill's pass, each gets its own kernels."""
        if (decodes := self.batch_info.decodes) is None:
            return mix(self.batch_info, projected)
        count = len(decodes.cos_sin)
        first = [x[:count] for x in projected]
        rest = [x[count:] for x in projected]
        return torch.cat([mix(decodes, first), mix(self.batch_info, rest)])

    # Feed-forwards

    def mlp(self, mlp: MLP, residual: Residual) -> None:
        intermediate = self.ops.norm_glu(residual, mlp.norm, mlp.gate_up, mlp.activation)
        self.ops.add_linear(residual, intermediate, mlp.down, mlp.post_norm)

    def mlp_beside_moe(self, mlp: MLP, moe: MoE, joint_norm: RMSNorm, residual: Residual) -> None:
        """Each result is summed, over experts and ranks, and normalised before the two meet."""
        ops = self.ops
        norms = [(moe.norm, 1), (moe.router_norm, moe.router_scale), (mlp.norm, 1)]
        x, router_input, mlp_input = ops.norms(residual, norms, self.spec.compute_dtype)
        dense = Residual(residual.hidden_states)
        sparse = Residual(residual.hidden_states, post_norm=moe.post_norm)
        logits = ops.router_logits(router_input, moe.experts)
        intermediate = self.glu_beside_router(mlp, mlp_input, moe)
        ops.add_experts(sparse, x, moe.experts, logits, self.liveness)
        ops.beside_experts(intermediate).add_linear(dense, intermediate, mlp.down, mlp.post_norm)
        for branch in (dense, sparse):
            branch.reduce(self.is_warm_up)
            residual.add_branch(branch)
        residual.post_norm = joint_norm

    def moe(self, moe: MoE, x: Tensor, residual: Residual) -> None:
        """A shared expert's products are too small to fill the card, so they run beside others."""
        ops = self.ops
        logits = ops.router_logits(x, moe.experts)
        if (shared := moe.shared) is None:
            return ops.add_experts(residual, x, moe.experts, logits, self.liveness)
        intermediate = self.glu_beside_router(shared, x, moe)
        ops.add_experts(residual, x, moe.experts, logits, self.liveness)
        if moe.shared_gate is None:
            return ops.beside_experts(intermediate).add_linear(residual, intermediate, shared.down)
        gate = ops.beside_experts(x).linear(x, moe.shared_gate)
        output = ops.beside_experts(intermediate).linear(intermediate, shared.down)
        residual.add(ops.act_and_mul(gate, output, "sigmoid")[None], shared.down.all_reduce)

    def glu_beside_router(self, mlp: MLP, x: Tensor, moe: MoE) -> Tensor:
        ops = self.ops.beside_router(x, moe.experts)
        return ops.norm_glu(Residual(x), None, mlp.gate_up, mlp.activation)

    def add_layer_input(
        self, part: LayerInputGate, residual: Residual, output_tokens: Tensor | None
    ) -> None:
        assert self.layer_inputs is not None
        own = self.layer_inputs[:, part.channels]
        own = own if output_tokens is None else own[output_tokens]
        (gate,) = self.ops.norm_linears(residual, None, [part.gate])
        gated = self.ops.act_and_mul(gate, own, part.activation)
        self.ops.add_linear(residual, gated, part.output, part.post_norm)
        residual.reduce(self.is_warm_up)
