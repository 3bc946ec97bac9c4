"""Reads a model into the records that the decoder runs on, afresh for every call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hfaccel.cache.batch_info import upload
from hfaccel.kernels.flash_attention import PACKAGES
from hfaccel.kernels.operands import Experts, Heads, Linear, Lora, Norm
from hfaccel.kernels.pages import BlockShape
from hfaccel.patches.families import Family
from hfaccel.patches.outcome import Unsupported
from hfaccel.patches.plainness import alteration, is_rebound
from hfaccel.patches.weights import Attention, FeedForward, Layer, Mixture, Trunk, Weights

LARGEST_HEAD = 256
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *PACKAGES)


class Reader:
    """Raises Unsupported for whatever the decoder would not reproduce."""

    def __init__(self, model: Any, family: Family, autocast: torch.dtype | None) -> None:
        self.model, self.family = model, family
        first = next(model.parameters())
        self.stored_dtype, self.device = first.dtype, first.device
        self.dtype = autocast or first.dtype
        self.fingerprint: list[Any] = [self.device, self.dtype]
        self.windows: set[int] = set()
        self.head_shapes: set[tuple[int, int]] = set()

    def weights(self, head: bool) -> Weights:
        config = self.model.config
        if self.stored_dtype not in _DTYPES:
            raise Unsupported(f"the weights are {self.stored_dtype}")
        if self.dtype != self.stored_dtype != torch.float32:
            raise Unsupported(f"{self.stored_dtype} weights are autocast to {self.dtype}")
        implementation = config._attn_implementation or "eager"
        if implementation not in _ATTENTIONS and "/flash-attn" not in implementation:
            raise Unsupported(f"the attention implementation is {implementation!r}")
        if getattr(config, "is_causal", True) is False:
            raise Unsupported("the model's attention is not causal")

        trunk = self.trunk()
        self.part(trunk.rotary, "RotaryEmbedding")
        modules = list(trunk.layers)[: config.num_hidden_layers]
        layers = tuple(self.layer(module, index) for index, module in enumerate(modules))
        norm = self.norm(trunk.norm)
        self.fingerprint.append(logit_scale := self.family.logit_scale(config))
        if len(self.head_shapes) != 1 or len(self.windows) > 1:
            raise Unsupported("the layers differ in their KV heads or their window")
        ((kv_heads, head_size),) = self.head_shapes
        if head_size > LARGEST_HEAD:
            raise Unsupported(f"the head size, {head_size}, is above {LARGEST_HEAD}")
        weights = Weights(
            trunk=trunk,
            embedding=self.embedding(trunk.embedding),
            layers=layers,
            norm=norm,
            head=self.head(trunk.head) if head else None,
            logit_scale=logit_scale,
            block=BlockShape(len(layers), kv_heads, head_size, self.dtype, self.device),
            window=min(self.windows, default=None),
            fingerprint=tuple(self.fingerprint),
        )
        if not weights.shapes_agree():
            raise Unsupported("the weights' shapes do not fit one another")
        return weights

    def trunk(self) -> Trunk:
        base, head = self.part(self.model.model, "Model"), self.model.lm_head
        return Trunk(base["embed_tokens"], base["layers"], base["norm"], head, base["rotary_emb"])

    def layer(self, module: Any, index: int) -> Layer:
        parts = self.part(module, "DecoderLayer")
        family, norm = self.family, parts["post_attention_layernorm"]
        block, dense, mixture = parts[family.feed_forward], None, None
        if family.defines(type(block), "SparseMoeBlock"):
            mixture = Mixture(self.norm(norm), self.experts(block))
            if "residual_mlp" in parts:
                dense = self.feed_forward(parts["residual_layernorm"], parts["residual_mlp"])
        elif family.defines(type(block), "DenseBlock"):
            dense = self.feed_forward(norm, self.part(block, "DenseBlock")["mlp"])
        else:
            dense = self.feed_forward(norm, block)
        self.fingerprint.append(skips := family.skips(module))
        attention = self.attention(parts["input_layernorm"], parts["self_attn"], index)
        return Layer(skips, attention, dense, mixture)

    def attention(self, norm: Any, module: Any, index: int) -> Attention:
        parts = self.part(module, "Attention")
        if module.training and module.attention_dropout:
            raise Unsupported("attention dropout is active; call model.eval()")
        if module.layer_idx != index:
            raise Unsupported("the layers have been reordered")
        window = self.family.window(module)
        if window is not None:
            self.windows.add(window)
        heads = Heads(index, module.scaling, window is not None)
        if self.family.head_norms:
            query_norm, key_norm = self.norm(parts["q_norm"]), self.norm(parts["k_norm"])
            heads = heads._replace(query_norm=query_norm, key_norm=key_norm)
        qkv = tuple(self.linear(parts[name]) for name in ("q_proj", "k_proj", "v_proj"))
        self.head_shapes.add((qkv[1].weight.shape[0] // module.head_dim, module.head_dim))
        self.fingerprint += (module.scaling, module.head_dim, heads.windowed)
        return Attention(self.norm(norm), qkv, heads, self.linear(parts["o_proj"]))

    def feed_forward(self, norm: Any, module: Any) -> FeedForward:
        return FeedForward(self.norm(norm), *self.mlp(module))

    def mlp(self, module: Any) -> list[Linear]:
        parts = self.part(module, "MLP")
        self.check_silu(module.act_fn)
        return [self.linear(parts[name]) for name in self.family.mlp_linears]

    def experts(self, block: Any) -> Experts:
        parts = self.part(block, "SparseMoeBlock")
        if block.training and getattr(block, "jitter_noise", 0):
            raise Unsupported("router jitter is active; call model.eval()")
        gate, experts = parts["gate"], parts["experts"]
        if isinstance(experts, nn.ModuleList):
            router, top_k = self.linear(gate), block.top_k
            matrices, addresses = self.separate_experts(experts)
        else:
            self.part(gate, "TopKRouter")
            router, top_k = Linear(self.tensor(gate.weight), None, self.dtype), gate.top_k
            matrices, addresses = self.stacked_experts(experts)
        if not top_k <= len(router.weight) == addresses.shape[1]:
            raise Unsupported("num_experts_per_tok or the router does not fit the experts")
        self.fingerprint += (top_k, renormalise := self.family.renormalises(block))
        aligned = not (addresses % 16).any()
        table = upload(addresses, self.device)
        return Experts(router, matrices, table, aligned, top_k, renormalise)

    def separate_experts(self, modules: Any) -> tuple[tuple[Any, ...], np.ndarray]:
        by_role = list(zip(*map(self.mlp, modules), strict=True))
        for linears in by_role:
            shape = linears[0].weight.shape
            if any(x.adapters or x.bias is not None or x.weight.shape != shape for x in linears):
                raise Unsupported("an expert has an adapter, a bias or a shape of its own")
        matrices = tuple([linear.weight for linear in linears] for linears in by_role)
        return matrices, np.array([[matrix.data_ptr() for matrix in role] for role in matrices])

    def stacked_experts(self, module: Any) -> tuple[tuple[Any, ...], np.ndarray]:
        self.part(module, "Experts")
        self.check_silu(module.act_fn)
        matrices = (*self.tensor(module.gate_up_proj).chunk(2, 1), self.tensor(module.down_proj))
        expert = np.arange(len(module.down_proj))
        return matrices, np.stack(
            [x.data_ptr() + expert * x.stride(0) * x.itemsize for x in matrices]
        )

    def norm(self, module: Any) -> Norm:
        self.part(module, "RMSNorm")
        self.fingerprint.append(module.variance_epsilon)
        return Norm(self.tensor(module.weight), module.variance_epsilon)

    def linear(self, module: Any, any_dtype: bool = False) -> Linear:
        self.check_plain(module)
        cls = type(module)
        if cls is nn.Linear:
            weight, bias = self.tensor(module.weight, any_dtype), module.bias
            bias = None if bias is None else self.tensor(bias, any_dtype)
            self.fingerprint.append(bias is None)
            return Linear(weight, bias, self.dtype)
        if (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear"):
            base = self.linear(module.base_layer)
            return base._replace(adapters=base.adapters + self.adapters(module))
        raise Unsupported(f"a projection is a {cls.__module__}.{cls.__name__}")

    def adapters(self, module: Any) -> tuple[Lora, ...]:
        if module.disable_adapters and module.merged:
            module.unmerge()  # As its next forward would.
        if module.disable_adapters or module.merged:
            return ()
        adapters = []
        for name in module.active_adapters:
            if name not in module.lora_A:
                continue
            if name in module.lora_variant:
                variant = type(module.lora_variant[name]).__name__
                raise Unsupported(f"an adapter is a {variant}; merge it")
            dropout = module.lora_dropout[name]
            if dropout.training and getattr(dropout, "p", 0):
                raise Unsupported("LoRA dropout is active; call model.eval()")
            self.check_plain(dropout)
            down, up = (self.linear(half[name], True) for half in (module.lora_A, module.lora_B))
            if up.bias is not None:
                raise Unsupported("an adapter has lora_bias; merge it")
            adapters.append(Lora(down.weight, up.weight, module.scaling[name]))
            self.fingerprint.append(module.scaling[name])
        return tuple(adapters)

    def embedding(self, module: Any) -> Tensor | None:
        if not isinstance(getattr(module, "weight", None), Tensor):
            raise Unsupported(f"the embedding is a {type(module).__name__}, with no table")
        plain = type(module) is nn.Embedding and not alteration(module) and not module.max_norm
        return self.tensor(module.weight) if plain else None

    def head(self, module: Any) -> Linear | None:
        plain = type(module) is nn.Linear and not alteration(module)
        return self.linear(module) if plain else None

    def tensor(self, tensor: Tensor, any_dtype: bool = False) -> Tensor:
        if type(tensor) not in (nn.Parameter, Tensor):
            raise Unsupported(f"a weight is a {type(tensor).__name__}")
        if tensor.device != self.device or tensor.is_meta:
            raise Unsupported("the weights are offloaded or on several devices")
        dtype = tensor.dtype
        if dtype != self.stored_dtype and not (any_dtype and dtype in _DTYPES):
            raise Unsupported(f"the weights mix {self.stored_dtype} and {dtype}")
        if not tensor.is_contiguous():
            raise Unsupported("a weight is not contiguous")
        self.fingerprint += (tensor.data_ptr(), tensor.shape, dtype)
        return tensor

    def part(self, module: Any, name: str) -> dict[str, Any]:
        """Check that `module` is the family's own, and return its children."""
        cls = type(module)
        if not self.family.defines(cls, name) or is_rebound(cls):
            raise Unsupported(f"{self.family.name}{name} has been replaced")
        self.check_plain(module)
        return module._modules

    def check_silu(self, activation: nn.Module) -> None:
        if type(activation).__name__ not in ("SiLU", "SiLUActivation"):
            raise Unsupported(f"the activation is {type(activation).__name__}, not SiLU")
        self.check_plain(activation)

    def check_plain(self, module: nn.Module) -> None:
        if change := alteration(module):
            raise Unsupported(f"a {type(module).__name__} module has {change}")
