"""Extracts a whole model."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.cache.spec import CacheGroup, StateGroup
from hfaccel.distributed.device_map import device_of, resident_device
from hfaccel.distributed.pipeline import Pipeline, is_on_another_rank
from hfaccel.distributed.ranks import Ranks
from hfaccel.distributed.tensor_parallel import is_deepspeed
from hfaccel.equivalents import is_flash_attention
from hfaccel.errors import BadSplit, Unsupported
from hfaccel.executors.fused.extraction import llama, llamagen
from hfaccel.executors.fused.extraction.attention import cache_groups
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.embedding import (
    count_tokens,
    extract_embedding,
    extract_layer_inputs,
)
from hfaccel.executors.fused.extraction.linears import extract_linear, opaque_linear
from hfaccel.executors.fused.extraction.packed import compressed_linears
from hfaccel.executors.fused.extraction.parts import extract_norm
from hfaccel.executors.fused.extraction.tensors import DTYPES
from hfaccel.executors.fused.families import decoder_of, family_of, wrapper_of
from hfaccel.executors.fused.family import Wrapper
from hfaccel.executors.fused.layers import Layer
from hfaccel.executors.fused.rotary import RotarySpec
from hfaccel.executors.fused.spec import ModelSpec, Stage
from hfaccel.guards import Guard, guard_for, is_foreign
from hfaccel.inspection import MODULE_METHODS, call_alteration, instance_forward
from hfaccel.kernels.attention import flash
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.reference import linear_reference
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import Linear
from hfaccel.quantization.formats.compressed import is_compressed

_ATTENTIONS = ("eager", "sdpa", "flex_attention", *flash.PACKAGES)


def extract_model(
    model: Any, ranks: Ranks, autocast: torch.dtype | None, with_head: bool
) -> ModelSpec:
    """Describe the model for the decoder. Raises Unsupported for what that would not reproduce."""
    family, _ = family_of(model)
    wrapper = wrapper_of(model)
    decoder = decoder_of(model)
    context = Context(decoder, family, ranks, autocast)
    if part := family.uncovered(decoder):
        raise Unsupported(f"there is no fused decoder for {part}")
    _check_config(context)
    compressed = compressed_linears(model)
    if wrapper:
        _check_wrapper(context, model, wrapper)
    naming = llamagen if family.task == "ForImageGeneration" else llama
    modules = naming.top_modules(context, model)
    config = context.config
    context.children(modules.rotary, "RotaryEmbedding")
    context.rotary = modules.rotary
    count = None if family.runs_every_layer else config.num_hidden_layers
    stages = extract_stages(context, list(modules.layers)[:count], naming.extract_layer)
    layers = [layer for stage in stages for layer in stage.layers]
    context.device = resident_device(modules.norm, stages[-1].device)
    if context.device != stages[-1].device:
        stages += (Stage((), context.device, backend_for(context.device)),)
    norm = None if is_on_another_rank(modules.norm) else extract_norm(context, modules.norm)
    shape = (count_tokens(context, modules.embedding), layers[0].mixer.output.out_features)

    context.device = stages[0].device
    placeholders = wrapper.placeholders(model.config) if wrapper else ()
    with context.outside_graphs():
        embedding = extract_embedding(context, modules.embedding, shape)
    layer_inputs = extract_layer_inputs(context, decoder, embedding, layers)
    with context.outside_graphs():
        # The head has no say in keys and values.
        knows_kv = context.weights_are_known and embedding is not None
        kv_weights = tuple(context.weights) if knows_kv else None
        context.device = resident_device(modules.head, stages[-1].device)
        head = _extract_head(context, modules.head, shape) if with_head else None
    pipeline = Pipeline(model._pp_stage) if getattr(model, "_pp_stage", None) else None
    if pipeline:
        if embedding is None or not with_head or (pipeline.is_last and head is None):
            raise Unsupported("a pipelined model, its embedding or its head has a hook")
        if context.state_grouper.groups():
            raise Unsupported("a pipelined model has recurrent layers")
        head = _broadcast_head(pipeline, head, shape, context.compute_dtype)

    if not context.packed_modules.issuperset(compressed):
        raise Unsupported("a layer outside the decoder is compressed")
    groups = cache_groups(context)
    if not (groups and context.rope_pairs):
        raise Unsupported("no layer has attention with RoPE")
    input_scale = family.input_scale(decoder)
    logit_scale, softcap = _logit_settings(context, model, wrapper)
    growth = family.query_growth(config)
    layer_types = tuple(context.rope_pairs)
    spec = ModelSpec(
        modules=modules,
        embedding=embedding,
        placeholders=placeholders,
        input_scale=input_scale,
        layer_inputs=layer_inputs,
        rotary=RotarySpec(
            modules.rotary, family.rotary_form, layer_types, family.multimodal_rope, growth
        ),
        stages=stages,
        norm=norm,
        head=head,
        head_device=context.device,
        logit_scale=logit_scale,
        logit_softcap=softcap,
        vocab_size=shape[0],
        hidden_size=shape[1],
        dtype=context.dtype,
        compute_dtype=context.compute_dtype,
        cache_groups=groups,
        state_groups=tuple(StateGroup(*group) for group in context.state_grouper.groups()),
        varlen_functions=tuple(_varlen_function(config, group) for group in groups),
        ranks=ranks,
        pipeline=pipeline,
        graph_key=(*context.graph_key, placeholders, input_scale, logit_scale, softcap, growth),
        graph_obstacle=context.graph_obstacle,
        tokens_are_independent=context.tokens_are_independent,
        num_opaque_modules=context.num_opaque_modules,
        casts_inputs=context.casts_inputs,
        depends_on_values=context.depends_on_values,
        rounds_kv=context.rounds_kv,
        notes=context.notes,
        kv_weights=kv_weights,
        batch_shape=context.batch_shape,
        guard=_guard_skipped_code(context),
        tensors=tuple(context.weights),
    )
    check_fit(spec.shapes_agree())
    return spec


def extract_stages(
    context: Context, modules: list[Any], extract_layer: Callable[[Context, Any, int], Layer]
) -> tuple[Stage, ...]:
    if not modules:
        raise Unsupported("the model has no layers")
    own = [(index, x) for index, x in enumerate(modules) if not is_on_another_rank(x)]
    if not own:
        raise BadSplit(f"the pipeline has more stages than the {len(modules)} layers")
    stages = []
    for device, run in itertools.groupby(own, lambda pair: device_of(pair[1])):
        context.device = device
        layers = tuple(extract_layer(context, module, index) for index, module in run)
        stages.append(Stage(layers, device, backend_for(device)))
    return tuple(stages)


def _guard_skipped_code(context: Context) -> Guard:
    attention = context.config._attn_implementation or "eager"
    experts = getattr(context.config, "_experts_implementation", None) or "eager"
    implementations = (attention if attention in _ATTENTIONS else "flash_attention_2", experts)
    methods = tuple((cls, MODULE_METHODS) for cls in context.classes)
    guard = guard_for(methods, (*implementations, "grouped_mm", "batched_mm"))
    if guard.replaced:
        raise Unsupported(f"{guard.replaced} has been replaced")
    return guard


def _check_config(context: Context) -> None:
    dtype = context.dtype
    config = context.config
    if dtype not in DTYPES:
        raise Unsupported(f"the weights are {dtype}")
    if context.compute_dtype != dtype != torch.float32:
        raise Unsupported(f"{dtype} weights are autocast to {context.compute_dtype}")
    implementation = config._attn_implementation or "eager"
    if implementation not in _ATTENTIONS and not is_flash_attention(implementation):
        raise Unsupported(f"the attention implementation is {implementation!r}")
    looks_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if looks_ahead or getattr(config, "is_causal", True) is False:
        raise Unsupported("the model's attention is not causal")


def _check_wrapper(context: Context, model: Any, wrapper: Wrapper) -> None:
    """Check the module between a vision-language model and its decoder."""
    base = model.model
    cls = type(model.model)
    if not wrapper.defines(cls, "Model") or is_foreign(cls.forward):
        raise Unsupported(f"{wrapper.name}Model has been replaced")
    context.stand_in_for(base)
    for config in (model.config.get_text_config(), base.config.get_text_config()):
        if config is not context.config and vars(config) != vars(context.config):
            raise Unsupported("the decoder has a config of its own")


def _logit_settings(
    context: Context, model: Any, wrapper: Wrapper | None
) -> tuple[float, float | None]:
    """Return the logits' scale and softcap. They are applied by the class that has the head."""
    family = context.family
    if wrapper is None:
        return family.logit_scale(model.config), family.logit_softcap(model.config)
    return 1.0, family.logit_softcap(context.config) if wrapper.applies_softcap else None


def _varlen_function(config: Any, group: CacheGroup) -> flash.VarlenFunction | None:
    if group.spec.latent_dim or group.scales:  # It would read keys from before their rounding.
        return None
    if config._attn_implementation in flash.PACKAGES:
        varlen = flash.package_varlen(config._attn_implementation)
        # As stock does, for a quantised model that PEFT has upcast for training.
        is_upcast = group.spec.dtype == torch.float32 and hasattr(config, "_is_quantized")
        return flash.casting_to(config.dtype, varlen) if is_upcast else varlen
    if backend_for(group.spec.device) is TRITON and flash.bundled_is_faster(group.layout):
        return flash.bundled_varlen
    return None


def _extract_head(context: Context, module: Any, shape: tuple[int, int]) -> Linear | None:
    if is_compressed(module):
        return extract_linear(context, module)
    if call_alteration(module, may_be_sharded=True):
        return None
    if is_deepspeed(module) or (type(module) is nn.Linear and instance_forward(module)):
        return opaque_linear(context, module, shape)
    return extract_linear(context, module) if type(module) is nn.Linear else None


def _broadcast_head(
    pipeline: Pipeline, head: Linear | None, shape: tuple[int, int], dtype: torch.dtype
) -> Linear:
    """Make a head that gives every rank the last rank's logits."""

    def logits(hidden_states: Tensor) -> Tensor:
        own = None if head is None else linear_reference(hidden_states, head)
        return pipeline.broadcast_from_last(own, dtype, hidden_states.device)

    return Linear(OpaqueModule(logits, shape), None, dtype)
