"""Extracts a whole model, afresh for every call."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.cache.spec import CacheGroup
from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.pipeline import Pipeline, is_on_another_rank
from hfaccel.distributed.ranks import Ranks
from hfaccel.distributed.tensor_parallel import is_deepspeed
from hfaccel.errors import BadSplit, Unsupported
from hfaccel.executors.fused.extraction import llama, llamagen
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear, opaque_linear
from hfaccel.executors.fused.extraction.opaque import extract_opaque
from hfaccel.executors.fused.extraction.parts import extract_norm
from hfaccel.executors.fused.extraction.tensors import DTYPES, extract_matrix
from hfaccel.executors.fused.families import family_of
from hfaccel.executors.fused.spec import Layer, ModelSpec, Stage
from hfaccel.guards import Guard, guard_for
from hfaccel.inspection import MODULE_METHODS, call_alteration, instance_forward
from hfaccel.kernels.attention import flash
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.skinny import linear_reference
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import Linear

_HUB_FLASH = re.compile(r"[\w.-]+/(vllm-)?flash-attn.*")  # Kernels from the Hub.
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *flash.PACKAGES)


def extract_model(
    model: Any, ranks: Ranks, autocast: torch.dtype | None, with_head: bool
) -> ModelSpec:
    """Describe the model for the decoder. Raises Unsupported for what that would not reproduce."""
    family, _ = family_of(model)
    context = Context(model, family, ranks, autocast)
    _check_config(context)
    naming = llamagen if family.task == "ForImageGeneration" else llama
    modules, config = naming.top_modules(context, model), context.config
    context.children(modules.rotary, "RotaryEmbedding")
    layers = list(modules.layers)[: config.num_hidden_layers]
    stages = extract_stages(context, layers, naming.extract_layer)
    norm = None if is_on_another_rank(modules.norm) else extract_norm(context, modules.norm)
    hidden_size = len(stages[0].layers[0].attention.norm.weight)
    shape = (_vocab_size(context, modules.embedding), hidden_size)

    with context.outside_graphs():
        context.device = stages[0].device
        embedding = _extract_embedding(context, modules.embedding, shape)
        # The head has no say in keys and values.
        knows_kv = context.weights_are_known and embedding is not None
        kv_weights = tuple(context.weights) if knows_kv else None
        context.device = stages[-1].device
        head = _extract_head(context, modules.head, shape) if with_head else None
    pipeline = Pipeline(model._pp_stage) if getattr(model, "_pp_stage", None) else None
    if pipeline:
        if embedding is None or not with_head or (pipeline.is_last and head is None):
            raise Unsupported("a pipelined model, its embedding or its head has a hook")
        head = _broadcast_head(pipeline, head, shape, context.compute_dtype)

    groups, logit_scale = context.cache_grouper.groups(), family.logit_scale(model.config)
    spec = ModelSpec(
        modules=modules,
        embedding=embedding,
        stages=stages,
        norm=norm,
        head=head,
        logit_scale=logit_scale,
        vocab_size=shape[0],
        hidden_size=hidden_size,
        dtype=context.dtype,
        compute_dtype=context.compute_dtype,
        cache_groups=groups,
        varlen_functions=tuple(_varlen_function(config, group) for group in groups),
        ranks=ranks,
        pipeline=pipeline,
        graph_key=(*context.graph_key, logit_scale),
        is_capturable=context.is_capturable and len(stages) == 1 and pipeline is None,
        tokens_are_independent=context.tokens_are_independent,
        num_opaque_modules=context.num_opaque_modules,
        kv_weights=kv_weights,
        batch_shape=context.batch_shape,
        guard=_guard_skipped_code(context),
        tensors=tuple(context.weights),
    )
    if len({(group.spec.num_kv_heads, group.spec.head_dim) for group in groups}) > 1:
        raise Unsupported("the layers differ in their KV heads")
    check_fit(spec.shapes_agree())
    return spec


def extract_stages(
    context: Context, modules: list[Any], extract_layer: Callable[[Context, Any, int], Layer]
) -> tuple[Stage, ...]:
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
    dtype, config = context.dtype, context.config
    if dtype not in DTYPES:
        raise Unsupported(f"the weights are {dtype}")
    if context.compute_dtype != dtype != torch.float32:
        raise Unsupported(f"{dtype} weights are autocast to {context.compute_dtype}")
    implementation = config._attn_implementation or "eager"
    if implementation not in _ATTENTIONS and not _HUB_FLASH.fullmatch(implementation):
        raise Unsupported(f"the attention implementation is {implementation!r}")
    if getattr(config, "is_causal", True) is False:
        raise Unsupported("the model's attention is not causal")


def _varlen_function(config: Any, group: CacheGroup) -> flash.VarlenFunction | None:
    if config._attn_implementation in flash.PACKAGES:
        varlen = flash.package_varlen(config._attn_implementation)
        # As stock does, for a quantised model that PEFT has upcast for training.
        is_upcast = group.spec.dtype == torch.float32 and hasattr(config, "_is_quantized")
        return flash.casting_to(config.dtype, varlen) if is_upcast else varlen
    if backend_for(group.spec.device) is TRITON and flash.bundled_is_faster(group.layout):
        return flash.bundled_varlen
    return None


def _vocab_size(context: Context, embedding: Any) -> int:
    if is_on_another_rank(embedding):
        return context.config.vocab_size
    if not isinstance(getattr(embedding, "weight", None), Tensor):
        raise Unsupported(f"the embedding is a {type(embedding).__name__}, with no table")
    return len(embedding.weight)


def _extract_embedding(
    context: Context, module: Any, shape: tuple[int, int]
) -> Tensor | OpaqueModule | None:
    if is_on_another_rank(module):  # A pipeline's later ranks need only the count of tokens.
        dtype = context.dtype
        return OpaqueModule(lambda ids: ids.new_zeros(len(ids), shape[1], dtype=dtype), shape)
    if type(module) is not nn.Embedding or module.max_norm or call_alteration(module, True):
        return None
    table = None if instance_forward(module) else extract_matrix(context, module.weight)
    if isinstance(table, Tensor):
        return table
    return extract_opaque(context, module, shape, is_embedding=True)


def _extract_head(context: Context, module: Any, shape: tuple[int, int]) -> Linear | None:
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
