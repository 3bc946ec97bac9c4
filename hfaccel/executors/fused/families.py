"""What each supported family does differently. There is one decoder for them all."""

from typing import Any

from torch import nn

from hfaccel.errors import Unsupported
from hfaccel.executors.fused import settings
from hfaccel.executors.fused.family import Family, NormNames, Wrapper
from hfaccel.executors.fused.settings import config_window, layer_window
from hfaccel.inspection import unpatched
from hfaccel.kernels.moe.operands import RoutingRule


def _home(folder: str) -> str:
    return f"transformers.models.{folder}.modeling_{folder}"


def _stock(name: str, folder: str, **differences: Any) -> Family:
    return Family(name, _home(folder), **differences)


def _gptqmodel(folder: str, **classes: str) -> dict[str, str]:
    """Name the classes with which GPTQModel gives each expert linear layers of its own."""
    return {part: f"defuser.modeling.unfused_moe.{folder}.{x}" for part, x in classes.items()}


# What several families have in common.
_JOINED_MLP = dict(mlp_linears=("gate_up_proj", "down_proj"), activation="activation_fn")
_GEMMA = dict(
    scaled_embedding=True,
    logit_softcap=settings.final_softcap,
    norms=NormNames(
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    sliding_window=layer_window,
)
_GEMMA4 = _GEMMA | dict(layer_scalar=True, qk_norm="per head", value_norm=True, shared_kv=True)
_GRANITE = dict(
    input_scale=lambda base_model: base_model.embedding_multiplier,
    logit_scale=lambda config: 1 / config.logits_scaling,
    residual_scale=lambda layer: layer.residual_multiplier,
)
_OLMO = dict(
    norms=NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    qk_norm="across heads",
)
_DEEPSEEK_EXPERTS = dict(fp32_router=True, shared_expert="shared_experts")
_DEEPSEEK_V3 = _DEEPSEEK_EXPERTS | dict(
    latent_attention=True,
    interleaved_rope=lambda attention: attention.config.rope_interleave,
    routing=settings.deepseek_v3_routing,
)
_QWEN_SHARED_EXPERT = dict(shared_expert="shared_expert", shared_expert_gate="shared_expert_gate")
_QWEN_HYBRID = dict(
    zero_centered_norms=True, partial_rope=True, qk_norm="per head", gated_attention=True
)
_QWEN3_5 = _QWEN_HYBRID | dict(
    multimodal_rope=True, delta_rule_inputs=("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
)
_QWEN_VL = dict(task=None, runs_every_layer=True, multimodal_rope=True)

_LLAMA = _stock("Llama", "llama")
_MISTRAL = _stock("Mistral", "mistral", sliding_window=config_window)
FAMILIES = (
    _LLAMA,
    _MISTRAL,
    _stock("Ministral", "ministral", sliding_window=layer_window),
    _stock(
        "Ministral3",
        "ministral3",
        sliding_window=config_window,
        query_growth=settings.ministral3_growth,
    ),
    _stock(
        "Mixtral",
        "mixtral",
        variants=_gptqmodel(
            "mixtral", SparseMoeBlock="LinearMixtralSparseMoeBlock", MLP="MixtralBlockSparseTop2MLP"
        ),
        sliding_window=config_window,
    ),
    _stock("Qwen2", "qwen2", sliding_window=layer_window),
    _stock(
        "Qwen2Moe",
        "qwen2_moe",
        variants=_gptqmodel("qwen2_moe", SparseMoeBlock="LinearQwen2MoeSparseMoeBlock"),
        **_QWEN_SHARED_EXPERT,
        sliding_window=settings.mask_window,
        routing=settings.qwen_routing,
    ),
    _stock("Qwen3", "qwen3", sliding_window=layer_window, qk_norm="per head"),
    _stock(
        "Qwen3Moe",
        "qwen3_moe",
        variants=_gptqmodel("qwen3_moe", SparseMoeBlock="LinearQwen3MoeSparseMoeBlock"),
        sliding_window=config_window,
        qk_norm="per head",
        routing=settings.qwen_routing,
    ),
    _stock(
        "Qwen3Next",
        "qwen3_next",
        variants=_gptqmodel("qwen3_next", SparseMoeBlock="LinearQwen3NextSparseMoeBlock"),
        **_QWEN_HYBRID | _QWEN_SHARED_EXPERT,
        delta_rule_inputs=("in_proj_qkvz", "in_proj_ba"),
        routing=settings.qwen_routing,
    ),
    _stock(
        "Qwen3_5",
        "qwen3_5",
        **_QWEN3_5,
        classes={"Model": "Qwen3_5TextModel", "RotaryEmbedding": "Qwen3_5TextRotaryEmbedding"},
    ),
    _stock(
        "Qwen3_5Moe",
        "qwen3_5_moe",
        **_QWEN3_5 | _QWEN_SHARED_EXPERT,
        classes={
            "Model": "Qwen3_5MoeTextModel",
            "RotaryEmbedding": "Qwen3_5MoeTextRotaryEmbedding",
        },
    ),
    _stock(
        "Qwen2VL",
        "qwen2_vl",
        **_QWEN_VL,
        classes={"Model": "Qwen2VLTextModel", "MLP": "Qwen2MLP"},
        sliding_window=layer_window,
    ),
    _stock(
        "Qwen2_5_VL",
        "qwen2_5_vl",
        **_QWEN_VL,
        classes={"Model": "Qwen2_5_VLTextModel", "MLP": "Qwen2MLP"},
        sliding_window=layer_window,
    ),
    _stock("Qwen3VLText", "qwen3_vl", **_QWEN_VL, qk_norm="per head"),
    _stock("Qwen3VLMoeText", "qwen3_vl_moe", **_QWEN_VL, qk_norm="per head"),
    _stock(
        "Gemma2",
        "gemma2",
        **_GEMMA,
        classes={"ScaledWordEmbedding": "Gemma2TextScaledWordEmbedding"},
        zero_centered_norms=True,
        softcap=settings.attention_softcap,
    ),
    _stock(
        "Gemma3",
        "gemma3",
        **_GEMMA,
        classes={
            "Model": "Gemma3TextModel",
            "ScaledWordEmbedding": "Gemma3TextScaledWordEmbedding",
        },
        zero_centered_norms=True,
        qk_norm="per head",
    ),
    _stock(
        "Gemma4Text",
        "gemma4",
        **_GEMMA4,
        classes={"ForCausalLM": "Gemma4ForCausalLM", "RMSNorm": "Gemma4RMSNorm"},
        layer_inputs=True,
        experts_beside_mlp=lambda layer: layer.enable_moe_block,
    ),
    _stock(
        "Gemma4UnifiedText",
        "gemma4_unified",
        **_GEMMA4,
        classes={"ForCausalLM": "Gemma4UnifiedForCausalLM", "RMSNorm": "Gemma4UnifiedRMSNorm"},
    ),
    _stock(
        "Phi3",
        "phi3",
        **_JOINED_MLP,
        restart_column=lambda config: getattr(config, "original_max_position_embeddings", None),
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        partial_rope=True,
        sliding_window=config_window,
        joined_qkv=True,
    ),
    _stock(
        "Glm4",
        "glm4",
        **_JOINED_MLP,
        norms=NormNames(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
        partial_rope=True,
        interleaved_rope=lambda attention: True,
    ),
    _stock(
        "Glm4Moe",
        "glm4_moe",
        **_DEEPSEEK_EXPERTS,
        classes={"SparseMoeBlock": "Glm4MoeMoE", "TopKRouter": "Glm4MoeTopkRouter"},
        partial_rope=True,
        qk_norm="per head",
        uses_qk_norm=lambda attention: attention.use_qk_norm,
        routing=settings.deepseek_v3_routing,
    ),
    _stock(
        "Glm4MoeLite",
        "glm4_moe_lite",
        **_DEEPSEEK_V3,
        classes={"SparseMoeBlock": "Glm4MoeLiteMoE", "TopKRouter": "Glm4MoeLiteTopkRouter"},
    ),
    _stock("Olmo2", "olmo2", **_OLMO),
    _stock("Olmo3", "olmo3", **_OLMO, sliding_window=layer_window),
    _stock("Granite", "granite", **_GRANITE),
    _stock(
        "GraniteMoeHybrid",
        "granitemoehybrid",
        **_GRANITE,
        runs_every_layer=True,
        uncovered=settings.granite_hybrid_parts,
        feed_forward="shared_mlp",
        mlp_linears=("input_linear", "output_linear"),
        activation="activation",
    ),
    _stock(
        "SmolLM3",
        "smollm3",
        uses_rope=lambda attention: attention.use_rope,
        sliding_window=layer_window,
    ),
    _stock(
        "GptOss",
        "gpt_oss",
        classes={"SparseMoeBlock": "GptOssMLP"},
        variants={"SparseMoeBlock": "transformers.integrations.mxfp4.Mxfp4GptOssMLP"},
        runs_every_layer=True,
        fp32_norms=True,
        rotary_form="pairs",
        sliding_window=layer_window,
        sinks=True,
        router="router",
        routing=lambda block: RoutingRule(block.router.top_k, True),
        clamped_experts=True,
    ),
    _stock(
        "DeepseekV2",
        "deepseek_v2",
        **_DEEPSEEK_EXPERTS,
        classes={"SparseMoeBlock": "DeepseekV2Moe", "TopKRouter": "DeepseekV2TopkRouter"},
        latent_attention=True,
        rotary_form="complex",
        interleaved_rope=lambda attention: True,
        routing=settings.deepseek_v2_routing,
    ),
    _stock(
        "DeepseekV3",
        "deepseek_v3",
        **_DEEPSEEK_V3,
        classes={"SparseMoeBlock": "DeepseekV3MoE", "TopKRouter": "DeepseekV3TopkRouter"},
    ),
    Family(
        "Arctic",
        "hfaccel.models.arctic.modeling",
        borrowed={"Attention": _MISTRAL, "RMSNorm": _LLAMA, "RotaryEmbedding": _LLAMA},
        sliding_window=config_window,
        feed_forward="block_sparse_moe",
        mlp_linears=("w1", "w3", "w2"),
        routing=lambda block: RoutingRule(block.top_k, block.top_k > 1),
    ),
    Family(
        "Solar",
        "hfaccel.models.solar.modeling",
        borrowed=dict.fromkeys(("Attention", "MLP", "RMSNorm", "RotaryEmbedding"), _LLAMA),
        sliding_window=config_window,
        skips=lambda layer: layer.self_attn.config.skips(layer.self_attn.layer_idx, layer.training),
        logit_scale=lambda config: config.logit_scale,
    ),
    Family(
        "LlamaGen",
        "hfaccel.models.llamagen.modeling",
        task="ForImageGeneration",
        borrowed={"RMSNorm": _LLAMA},
        rotary_form="interleaved",
        mlp_linears=("w1", "w3", "w2"),
    ),
)
_GEMMA4_WRAPPER: dict[str, Any] = dict(
    applies_softcap=True, placeholders=settings.gemma4_placeholders
)
WRAPPERS = (
    Wrapper("Llava", _home("llava")),
    Wrapper("Mistral3", _home("mistral3")),
    Wrapper("Idefics3", _home("idefics3"), decoder="text_model"),
    Wrapper("SmolVLM", _home("smolvlm"), decoder="text_model"),
    Wrapper("Gemma3", _home("gemma3")),
    Wrapper("Gemma4", _home("gemma4"), **_GEMMA4_WRAPPER),
    Wrapper("Gemma4Unified", _home("gemma4_unified"), **_GEMMA4_WRAPPER),
    Wrapper("Qwen2VL", _home("qwen2_vl")),
    Wrapper("Qwen2_5_VL", _home("qwen2_5_vl")),
    Wrapper("Qwen3VL", _home("qwen3_vl")),
    Wrapper("Qwen3VLMoe", _home("qwen3_vl_moe")),
    Wrapper("Qwen3_5", _home("qwen3_5")),
    Wrapper("Qwen3_5Moe", _home("qwen3_5_moe")),
)
# By module and class name.
_FAMILY_OF_TASK = {(x.home, x.class_name(x.task)): x for x in FAMILIES if x.task}
_WRAPPER_OF_TASK = {(x.home, x.name + "ForConditionalGeneration"): x for x in WRAPPERS}


def family_of(model: nn.Module) -> tuple[Family, Any]:
    """Return the family of the model's decoder, and the stock class that the model derives from."""
    cls = _stock_class(type(model))
    if family := family_of_class(type(model)):
        return family, cls
    if wrapper_of(model) is None:
        raise Unsupported(f"there is no fused decoder for {type(model).__name__}")
    decoder = type(decoder_of(model))
    for family in FAMILIES:
        if family.defines(decoder, "Model"):
            return family, cls
    raise Unsupported(f"there is no fused decoder for {decoder.__name__}")


def family_of_class(cls: type) -> Family | None:
    """Return the family of a class that is no vision-language model."""
    return _FAMILY_OF_TASK.get(_key(_stock_class(cls)))


def wrapper_of(model: nn.Module) -> Wrapper | None:
    return _WRAPPER_OF_TASK.get(_key(_stock_class(type(model))))


def decoder_of(model: Any) -> Any:
    """Return the module that has the embedding and the layers."""
    wrapper = wrapper_of(model)
    return getattr(model.model, wrapper.decoder, None) if wrapper else model.base_model


def has_family(model: nn.Module) -> bool:
    try:
        family_of(model)
    except Unsupported:
        return False
    return True


def _stock_class(cls: type) -> type:
    """Return the listed class that `cls` is or derives from, or else `cls`."""
    for base in cls.__mro__:
        is_listed = _key(base) in _FAMILY_OF_TASK or _key(base) in _WRAPPER_OF_TASK
        if is_listed and unpatched(base) is base:
            return base
    return cls


def _key(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__
