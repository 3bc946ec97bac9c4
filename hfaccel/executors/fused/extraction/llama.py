"""Extracts models whose modules have Llama's names."""

from typing import Any

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.attention import extract_attention
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.delta_rule import extract_delta_rule
from hfaccel.executors.fused.extraction.latent_attention import extract_latent_attention
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.moe import extract_gemma_moe, extract_moe
from hfaccel.executors.fused.extraction.parts import (
    check_no_dropout,
    extract_activation,
    extract_mlp,
    extract_norm,
    optional_norm,
)
from hfaccel.executors.fused.extraction.tensors import extract_small_tensor
from hfaccel.executors.fused.families import decoder_of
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
from hfaccel.executors.fused.spec import TopModules


def top_modules(context: Context, model: Any) -> TopModules:
    base = context.children(decoder_of(model), "Model")
    # From this layer on, stock's prefill keeps only the last tokens.
    first = getattr(decoder_of(model), "first_kv_shared_layer_idx", None)
    sharing = [] if first is None else list(base["layers"])[first:]
    if not all(getattr(getattr(x, "self_attn", x), "is_kv_shared_layer", True) for x in sharing):
        raise Unsupported("`first_kv_shared_layer_idx` does not fit the layers")
    return TopModules(
        base["embed_tokens"], base["layers"], base["norm"], model.lm_head, base["rotary_emb"]
    )


def extract_layer(context: Context, module: Any, layer_idx: int) -> Layer:
    parts = context.children(module, "DecoderLayer")
    family = context.family
    for name in family.dropouts:
        check_no_dropout(context, parts[name])
    mlp, moe = _extract_feed_forward(context, parts)
    mixer = _extract_mixer(context, module, parts, layer_idx)
    scale = family.residual_scale(module)
    skips = family.skips(module)
    context.graph_key += (scale, skips)
    if mlp and scale != 1:
        mixer = mixer._replace(output=mixer.output._replace(scale=scale))
        mlp = mlp._replace(down=mlp.down._replace(scale=scale))
    layer = Layer(mixer, mlp, moe, skips=skips)
    if mlp and family.experts_beside_mlp(module):
        layer = layer._replace(
            mlp=mlp._replace(
                post_norm=extract_norm(context, parts["post_feedforward_layernorm_1"])
            ),
            moe=extract_gemma_moe(context, parts),
            joint_norm=mlp.post_norm,
        )
    if family.layer_inputs:
        layer = layer._replace(input_gate=_extract_input_gate(context, module, parts, layer_idx))
    if family.layer_scalar:
        multiplier = extract_small_tensor(context, module.layer_scalar)
        check_fit(multiplier.numel() == 1)
        layer = layer._replace(multiplier=multiplier)
    return layer


def _extract_mixer(context: Context, layer: Any, parts: dict[str, Any], layer_idx: int) -> Mixer:
    core: Attention | LatentAttention | DeltaRule
    family = context.family
    if family.delta_rule_inputs and _layer_type(context, layer, layer_idx) == "linear_attention":
        module = parts["linear_attn"]
        core = extract_delta_rule(context, module, layer_idx)
        output = module.out_proj
    else:
        module = parts["self_attn"]
        extract = extract_latent_attention if family.latent_attention else extract_attention
        core = extract(context, module, layer_idx)
        output = module.o_proj
    norm, post_norm = (optional_norm(context, parts, name) for name in family.norms[:2])
    return Mixer(norm, core, extract_linear(context, output), post_norm)


def _layer_type(context: Context, layer: Any, layer_idx: int) -> str:
    kind = context.config.layer_types[layer_idx]
    if layer.block_type != kind or kind not in ("linear_attention", "full_attention"):
        raise Unsupported(f"a layer is not of its type in the config, {kind!r}")
    return kind


def _extract_feed_forward(context: Context, parts: dict[str, Any]) -> tuple[MLP | None, MoE | None]:
    family = context.family
    norm, post_norm = (optional_norm(context, parts, name) for name in family.norms[2:])
    block = parts[family.feed_forward]
    if family.defines(type(block), "SparseMoeBlock"):
        moe = extract_moe(context, block, norm)
        if "residual_mlp" not in parts:
            return None, moe
        norm = extract_norm(context, parts["residual_layernorm"])
        return extract_mlp(context, parts["residual_mlp"], norm), moe
    if family.defines(type(block), "DenseBlock"):
        block = context.children(block, "DenseBlock")["mlp"]
    return extract_mlp(context, block, norm, post_norm), None


def _extract_input_gate(
    context: Context, layer: Any, parts: dict[str, Any], layer_idx: int
) -> LayerInputGate | None:
    if not layer.hidden_size_per_layer_input:
        return None
    gate = extract_linear(context, parts["per_layer_input_gate"])
    size = gate.out_features
    return LayerInputGate(
        gate,
        extract_activation(context, layer.act_fn),
        extract_linear(context, parts["per_layer_projection"]),
        extract_norm(context, parts["post_per_layer_input_norm"]),
        slice(layer_idx * size, (layer_idx + 1) * size),
    )
