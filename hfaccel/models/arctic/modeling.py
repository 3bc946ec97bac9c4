"""Snowflake Arctic: a mixture of experts, optionally beside a dense residual MLP.

Modules have the published checkpoint's names, so its keys load and save unchanged.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mistral.modeling_mistral import MistralAttention

from hfaccel.models.arctic.rank_checkpoint import RankCheckpoint, rank_files
from hfaccel.models.common import ATTENTION_TP_PLAN, DecoderConfig, DecoderForCausalLM, DecoderModel
from hfaccel.quantization import deepspeed


class ArcticConfig(DecoderConfig):
    model_type = "arctic"
    default_theta = 1e6
    base_model_tp_plan = ATTENTION_TP_PLAN | {
        f"layers.*.{mlp}.{name}": "rowwise" if name == "w2" else "colwise"
        for mlp in ("block_sparse_moe.experts.*", "block_sparse_moe.mlp", "residual_mlp")
        for name in ("w1", "w2", "w3")
    }

    intermediate_size: int = 14336
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 1
    moe_layer_frequency: int = 2
    parallel_attn_mlp_res: bool = False

    def check_fields(self) -> None:
        if not 1 <= self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}, but must be from 1 to"
                f" num_local_experts ({self.num_local_experts})"
            )
        if self.moe_layer_frequency < 1:
            raise ValueError(f"moe_layer_frequency is {self.moe_layer_frequency}, not at least 1")


class ArcticMLP(nn.Module):
    def __init__(self, config: ArcticConfig, intermediate_size: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.hidden_size, intermediate_size, bias=False)  # Gate.
        self.w2 = nn.Linear(intermediate_size, config.hidden_size, bias=False)  # Down.
        self.w3 = nn.Linear(config.hidden_size, intermediate_size, bias=False)  # Up.
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(self.act_fn(self.w1(x)) * self.w3(x))


class ArcticDenseBlock(nn.Module):
    def __init__(self, config: ArcticConfig) -> None:
        super().__init__()
        self.mlp = ArcticMLP(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x)


class ArcticSparseMoeBlock(nn.Module):
    def __init__(self, config: ArcticConfig) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_tok
        self.gate = nn.Linear(config.hidden_size, config.num_local_experts, bias=False)
        self.experts = nn.ModuleList(
            ArcticMLP(config, config.intermediate_size) for _ in range(config.num_local_experts)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        topk_weights, topk_ids = self.gate(tokens).softmax(-1, dtype=torch.float32).topk(self.top_k)
        if self.top_k > 1:
            topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
        output = torch.zeros_like(tokens)
        for expert in topk_ids.unique().tolist():
            token, place = (topk_ids == expert).nonzero(as_tuple=True)
            weighted = self.experts[expert](tokens[token]) * topk_weights[token, place, None]
            output.index_add_(0, token, weighted.to(output.dtype))
        return output.view_as(x)


class ArcticDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: ArcticConfig, layer_idx: int) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        eps = config.rms_norm_eps
        sparse = (layer_idx + 1) % config.moe_layer_frequency == 0
        self.self_attn = MistralAttention(config, layer_idx)
        self.block_sparse_moe = (ArcticSparseMoeBlock if sparse else ArcticDenseBlock)(config)
        self.input_layernorm = LlamaRMSNorm(hidden_size, eps)
        self.post_attention_layernorm = LlamaRMSNorm(hidden_size, eps)
        if sparse and config.parallel_attn_mlp_res:
            self.residual_layernorm = LlamaRMSNorm(hidden_size, eps)
            self.residual_mlp = ArcticMLP(config, hidden_size)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        attended = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        if not hasattr(self, "residual_mlp"):
            return attended + self.block_sparse_moe(self.post_attention_layernorm(attended))
        # Despite its name, this norm reads the layer's input, from before attention.
        output = self.block_sparse_moe(self.post_attention_layernorm(hidden_states))
        return attended + self.residual_mlp(self.residual_layernorm(attended)) + output


def _from_deepspeeds(config: Any) -> dict[str, Any]:
    """Translate `deepspeed.linear.QuantizationConfig`, which Snowflake's instructions pass."""
    fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    if "q_bits" not in fields:
        raise TypeError(f"ds_quantization_config is a {type(config).__name__} without q_bits")
    if fields["q_bits"] == 8 and fields.get("mantissa_bits", 3) != 3:
        raise ValueError(f"mantissa_bits is {fields['mantissa_bits']!r}; at 8 bits it has to be 3")
    return {"bits": fields["q_bits"], "group_size": fields.get("group_size", 512)}


def _check_residual_mlp(info: dict[str, Any]) -> None:
    """Refuse a config that disagrees with the checkpoint. vLLM's say `use_residual` instead."""
    for kind, needed in (("unexpected_keys", True), ("missing_keys", False)):
        # compressed-tensors saves the shapes of weights that it has unpacked, and loads none.
        if any(".residual_mlp." in key and "weight_shape" not in key for key in info[kind]):
            raise ValueError(
                f"the checkpoint has {'' if needed else 'no '}residual_mlp weights, unlike its"
                f" config; load it with parallel_attn_mlp_res={needed}"
            )


def _with_quantization(source: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    deepspeed.register_quantizer()
    if (snowflakes := kwargs.pop("ds_quantization_config", None)) is not None:
        if kwargs.get("quantization_config") is not None:
            raise ValueError("pass either quantization_config or ds_quantization_config, not both")
        kwargs["quantization_config"] = _from_deepspeeds(snowflakes)
    given = kwargs.get("quantization_config")
    if isinstance(given, str):
        if given not in deepspeed.FORMATS:
            raise ValueError(f"{given!r} is not one of {', '.join(deepspeed.FORMATS)}")
        kwargs["quantization_config"] = deepspeed.DeepSpeedFPConfig(deepspeed.FORMATS[given])
    elif isinstance(given, dict) and given.keys() <= {"bits", "group_size"}:
        kwargs["quantization_config"] = deepspeed.DeepSpeedFPConfig(**given)
    folder = Path(source or "", kwargs.get("subfolder") or "")
    if source is None or not rank_files(folder):
        return source, kwargs
    if given is not None:
        raise ValueError(f"{folder} is already quantised; pass no quantization_config")
    config = kwargs.get("config")
    if not isinstance(config, ArcticConfig):
        config, kwargs = ArcticConfig.from_pretrained(folder, return_unused_kwargs=True, **kwargs)
    checkpoint = RankCheckpoint(folder, config)
    config.quantization_config = checkpoint.format.to_dict()
    return None, kwargs | {"config": config, "state_dict": checkpoint.state_dict()}


class _ArcticTraits:
    _no_split_modules = ["ArcticDecoderLayer"]
    _can_compile_fullgraph = False  # The loop over experts depends on the data.
    _can_record_outputs = {"hidden_states": ArcticDecoderLayer, "attentions": MistralAttention}

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | None,
        *args: Any,
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load a checkpoint, and raise an error rather than leave an expert with random weights.

        It also reads a folder of quantised rank shards, and takes "deepspeed-fp8", "deepspeed-fp6"
        or a dict of `bits` and `group_size` as a `quantization_config`. Snowflake's
        `ds_quantization_config` works too.
        """
        source, kwargs = _with_quantization(pretrained_model_name_or_path, kwargs)
        tolerant = kwargs.pop("ignore_mismatched_sizes", False)
        model, info = super().from_pretrained(  # type: ignore[misc]
            source, *args, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs
        )
        lacking = [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]
        if experts := sorted(key for key in lacking if ".block_sparse_moe." in key):
            raise ValueError(
                f"the checkpoint lacks {len(experts)} of the experts' weights, or has them in"
                f" another shape; the first is {experts[0]}"
            )
        if source != pretrained_model_name_or_path and info["missing_keys"]:
            raise ValueError(f"every rank lacks the shard with {min(info['missing_keys'])}")
        _check_residual_mlp(info)
        if info["mismatched_keys"] and not tolerant:
            key, stored, expected = min(info["mismatched_keys"])
            raise ValueError(f"{key} is {list(stored)} in the checkpoint, not {list(expected)}")
        return (model, info) if output_loading_info else model


class ArcticModel(_ArcticTraits, DecoderModel):
    config_class = ArcticConfig
    layer_class = ArcticDecoderLayer


class ArcticForCausalLM(_ArcticTraits, DecoderForCausalLM):
    config_class = ArcticConfig
    model_class = ArcticModel
