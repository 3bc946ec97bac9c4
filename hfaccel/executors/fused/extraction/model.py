"""Reads a model into the records that the decoder runs on, afresh for every call."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.cache.batch_info import upload
from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.pipeline import Pipeline, blank_embedding, is_on_another_rank
from hfaccel.distributed.ranks import Ranks
from hfaccel.distributed.tensor_parallel import is_deepspeed
from hfaccel.errors import BadSplit, Unsupported
from hfaccel.executors.fused.extraction.linears import DTYPES, LinearExtractor, check_fit
from hfaccel.executors.fused.extraction.moe import separate_experts, stacked_experts
from hfaccel.executors.fused.families import Family
from hfaccel.executors.fused.spec import (
    Attention,
    FeedForward,
    Layer,
    ModelSpec,
    MoE,
    Stage,
    TopModules,
)
from hfaccel.inspection import call_alteration, instance_forward, is_foreign, replaced_helper
from hfaccel.kernels.attention import flash
from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.backend import TORCH, TRITON, backend_for
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import AttentionParams, Experts, Linear, RMSNorm
from hfaccel.quantization.deepspeed import DeepSpeedFPExperts

MAX_HEAD_DIM = 256
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *flash.PACKAGES)


class _Children(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise Unsupported(f"`{name}` has been removed, or replaced by something that is no module")


class ModelExtractor(LinearExtractor):
    """Raises Unsupported for whatever the decoder would not reproduce."""

    def __init__(
        self, model: Any, family: Family, ranks: Ranks, autocast: torch.dtype | None
    ) -> None:
        stored_dtype = next(x.dtype for x in model.parameters() if x.is_floating_point())
        super().__init__(stored_dtype, autocast or stored_dtype, device_of(model))
        self.model, self.family, self.ranks = model, family, ranks
        self.config = model.base_model.config  # A script may have given the outer model another.
        self.windows: set[int] = set()
        self.head_shapes: set[tuple[int, int]] = set()
        self.classes: set[type] = set()  # Of the parts whose forwards the decoder stands in for.

    def weights(self, with_head: bool) -> ModelSpec:
        self.check_config()
        trunk, config = self.trunk(), self.config
        self.part(trunk.rotary, "RotaryEmbedding")
        stages = self.stages(list(trunk.layers)[: config.num_hidden_layers])
        norm = None if is_on_another_rank(trunk.norm) else self.norm(trunk.norm)
        if helper := replaced_helper(self.classes, config._attn_implementation or "eager"):
            raise Unsupported(f"{helper} has been replaced")
        width = len(stages[0].layers[0].attention.norm.weight)
        elsewhere = is_on_another_rank(trunk.embedding)
        if not elsewhere and not isinstance(getattr(trunk.embedding, "weight", None), Tensor):
            raise Unsupported(f"the embedding is a {type(trunk.embedding).__name__}, with no table")
        shape = (config.vocab_size if elsewhere else len(trunk.embedding.weight), width)

        with self.outside_graphs():
            self.device = stages[0].block.device
            embedding = self.embedding(trunk.embedding, shape)
            # The head has no say in keys and values.
            contents = tuple(self.contents) if self.contents_are_known else None
            self.device = stages[-1].block.device
            head = self.head(trunk.head, shape) if with_head else None
        pipeline = None
        if stage := getattr(self.model, "_pp_stage", None):
            pipeline = Pipeline(stage, slots=2 * (stages[0].layers[0].skips is not None))
            if embedding is None or not with_head or (pipeline.is_last and head is None):
                raise Unsupported("a pipelined model, its embedding or its head has a hook")
            head = pipeline.shared_head(head, shape, self.dtype)

        window = min(self.windows, default=None)
        logit_scale = self.family.logit_scale(self.model.config)
        weights = ModelSpec(
            trunk=trunk,
            embedding=embedding,
            stages=stages,
            norm=norm,
            head=head,
            logit_scale=logit_scale,
            vocab=shape[0],
            width=width,
            dtype=self.stored_dtype,
            window=window,
            ranks=self.ranks,
            pipeline=pipeline,
            fingerprint=(*self.fingerprint, logit_scale),
            capturable=self.capturable and len(stages) == 1 and pipeline is None,
            tokens_are_independent=self.tokens_are_independent,
            contents=None if embedding is None else contents,
        )
        check_fit(weights.shapes_agree())
        return weights

    def check_config(self) -> None:
        config = self.config
        if self.stored_dtype not in DTYPES:
            raise Unsupported(f"the weights are {self.stored_dtype}")
        if self.dtype != self.stored_dtype != torch.float32:
            raise Unsupported(f"{self.stored_dtype} weights are autocast to {self.dtype}")
        implementation = config._attn_implementation or "eager"
        if implementation not in _ATTENTIONS and "/flash-attn" not in implementation:
            raise Unsupported(f"the attention implementation is {implementation!r}")
        if getattr(config, "is_causal", True) is False:
            raise Unsupported("the model's attention is not causal")

    def trunk(self) -> TopModules:
        base, head = self.part(self.model.model, "Model"), self.model.lm_head
        return TopModules(
            base["embed_tokens"], base["layers"], base["norm"], head, base["rotary_emb"]
        )

    def stages(self, modules: list[Any]) -> tuple[Stage, ...]:
        own = [(index, x) for index, x in enumerate(modules) if not is_on_another_rank(x)]
        if not own:
            raise BadSplit(f"the pipeline has more stages than the {len(modules)} layers")
        stages = []
        for self.device, run in itertools.groupby(own, lambda pair: device_of(pair[1])):
            indices, members = zip(*run, strict=True)
            layers = tuple(self.layer(x, indices[0], place) for place, x in enumerate(members))
            stages.append(self.stage(layers, indices[0]))
        return tuple(stages)

    def stage(self, layers: tuple[Layer, ...], first_layer: int) -> Stage:
        if len(self.head_shapes) != 1 or len(self.windows) > 1:
            raise Unsupported("the layers differ in their KV heads or their window")
        ((num_kv_heads, head_dim),) = self.head_shapes
        if head_dim > MAX_HEAD_DIM:
            raise Unsupported(f"the head size, {head_dim}, is above {MAX_HEAD_DIM}")
        backend, varlen = backend_for(self.device), None
        block = BlockLayout(
            len(layers),
            num_kv_heads,
            head_dim,
            self.dtype,
            self.device,
            first_layer,
            backend is TORCH,
        )
        if (implementation := self.config._attn_implementation) in flash.PACKAGES:
            varlen = flash.package_varlen(implementation)
        elif backend is TRITON and flash.bundled_is_faster(block):
            varlen = flash.bundled_varlen
        return Stage(layers, block, backend, varlen)

    def layer(self, module: Any, first_layer: int, place: int) -> Layer:
        """`place` counts from the stage's first layer."""
        parts = self.part(module, "DecoderLayer")
        family, norm = self.family, parts["post_attention_layernorm"]
        block, dense, mixture = parts[family.feed_forward], None, None
        if family.defines(type(block), "SparseMoeBlock"):
            mixture = MoE(self.norm(norm), self.experts(block))
            if "residual_mlp" in parts:
                dense = self.feed_forward(parts["residual_layernorm"], parts["residual_mlp"])
        elif family.defines(type(block), "DenseBlock"):
            dense = self.feed_forward(norm, self.part(block, "DenseBlock")["mlp"])
        else:
            dense = self.feed_forward(norm, block)
        attention = self.attention(parts["input_layernorm"], parts["self_attn"], place)
        if parts["self_attn"].layer_idx != first_layer + place:
            raise Unsupported("the layers have been reordered")
        self.fingerprint.append(skips := family.skips(module))
        return Layer(skips, attention, dense, mixture)

    def attention(self, norm: Any, module: Any, place: int) -> Attention:
        parts = self.part(module, "Attention")
        if module.training and module.attention_dropout:
            raise Unsupported("attention dropout is active; call model.eval()")
        if module.config is not self.config and vars(module.config) != vars(self.config):
            raise Unsupported("a layer has a config of its own")
        if not module.is_causal:
            raise Unsupported("a layer's attention is not causal")
        window = self.family.window(module)
        if window is not None:
            self.windows.add(window)
        heads = AttentionParams(place, module.scaling, window is not None)
        if self.family.head_norms:
            query_norm, key_norm = self.norm(parts["q_norm"]), self.norm(parts["k_norm"])
            check_fit(len(query_norm.weight) == len(key_norm.weight) == module.head_dim)
            heads = heads._replace(query_norm=query_norm, key_norm=key_norm)
        qkv = tuple(self.linear(parts[name]) for name in ("q_proj", "k_proj", "v_proj"))
        if self.ranks.tensor is not None:
            _check_heads(qkv, module.head_dim, module.num_key_value_groups)
        self.head_shapes.add((qkv[1].out_features // module.head_dim, module.head_dim))
        self.fingerprint += (module.scaling, module.head_dim, heads.windowed)
        return Attention(self.norm(norm), qkv, heads, self.linear(parts["o_proj"]))

    def feed_forward(self, norm: Any, module: Any) -> FeedForward:
        return FeedForward(self.norm(norm), *map(self.linear, self.mlp_modules(module)))

    def mlp_modules(self, module: Any) -> list[Any]:
        parts = self.part(module, "MLP")
        self.check_silu(module.act_fn)
        return [parts[name] for name in self.family.mlp_linears]

    def experts(self, block: Any) -> Experts | OpaqueModule:
        """The whole block is called where the kernels cannot read it."""
        parts = self.part(block, "SparseMoeBlock")
        if block.training and getattr(block, "jitter_noise", 0):
            raise Unsupported("router jitter is active; call model.eval()")
        gate, experts, router, matrices = parts["gate"], parts["experts"], None, None
        if isinstance(experts, nn.ModuleList):
            router, top_k = self.linear(gate), block.top_k
            matrices = separate_experts(self, [self.mlp_modules(expert) for expert in experts])
        elif self.is_own(gate, "TopKRouter") and instance_forward(gate) is None:
            self.check_plain(gate)
            weight, top_k = self.matrix(gate.weight), gate.top_k
            router = None if weight is None else Linear(weight, None, self.dtype)
            if isinstance(experts, DeepSpeedFPExperts) or self.is_own(experts, "Experts"):
                self.check_silu(experts.act_fn)
                matrices = stacked_experts(self, experts)
        if router is None or matrices is None:
            return self.called(block, ())
        by_role, addresses, all_reduce = matrices
        if not top_k <= router.out_features == addresses.shape[1]:
            raise Unsupported("num_experts_per_tok or the router does not fit the experts")
        self.fingerprint += (top_k, renormalize := self.family.renormalizes(block))
        aligned, table = not (addresses[:3] % 16).any(), upload(addresses, self.device)
        return Experts(router, by_role, table, aligned, top_k, renormalize, all_reduce)

    def norm(self, module: Any) -> RMSNorm:
        self.part(module, "RMSNorm")
        self.fingerprint.append(module.variance_epsilon)
        gain = self.small_weight(module)
        check_fit(gain.ndim == 1)
        return RMSNorm(gain, module.variance_epsilon)

    def embedding(self, module: Any, shape: tuple[int, int]) -> Tensor | OpaqueModule | None:
        if is_on_another_rank(module):
            return blank_embedding(shape, self.stored_dtype)
        if type(module) is not nn.Embedding or module.max_norm or call_alteration(module, True):
            return None
        table = None if instance_forward(module) else self.matrix(module.weight)
        return table if isinstance(table, Tensor) else self.called(module, shape, embeds=True)

    def head(self, module: Any, shape: tuple[int, int]) -> Linear | None:
        if call_alteration(module, may_be_sharded=True):
            return None
        if is_deepspeed(module) or (type(module) is nn.Linear and instance_forward(module)):
            return self.called_linear(module, shape)
        return self.linear(module) if type(module) is nn.Linear else None

    def is_own(self, module: Any, name: str) -> bool:
        cls = type(module)
        return self.family.defines(cls, name) and not is_foreign(cls.forward)

    def part(self, module: Any, name: str) -> dict[str, Any]:
        """Check that `module` is the family's own, and return its children."""
        if not self.is_own(module, name):
            raise Unsupported(f"{self.family.name}{name} has been replaced")
        self.check_plain(module)
        self.classes.add(type(module))
        return _Children(module._modules)

    def check_silu(self, activation: nn.Module) -> None:
        if type(activation).__name__ not in ("SiLU", "SiLUActivation"):
            raise Unsupported(f"the activation is {type(activation).__name__}, not SiLU")
        self.check_plain(activation)


def _check_heads(qkv: tuple[Linear, ...], size: int, group: int) -> None:
    """A rank needs whole groups of query heads, or part of one beside a copy of its KV head."""
    queries, keys = (linear.out_features / size for linear in qkv[:2])
    whole = min(queries, keys) >= 1 and queries % 1 == keys % 1 == 0
    if not whole or not (queries == keys * group or (keys == 1 and group % queries == 0)):
        raise BadSplit(
            f"tensor parallelism leaves a rank {queries:g} query heads and {keys:g} KV heads;"
            " choose a number of ranks that divides the model's KV heads"
        )
