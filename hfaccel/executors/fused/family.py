"""The record of what a family of models does differently from Llama."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from hfaccel.executors.fused.rotary import QueryGrowth, RotaryForm
from hfaccel.inspection import unpatched
from hfaccel.kernels.moe.operands import RoutingRule
from hfaccel.models.solar.modeling import Skips


class NormNames(NamedTuple):
    """A layer's attributes. A norm *after* a part applies before its result joins the residual."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


class Family(NamedTuple):
    """Each function takes the module, or the config, that stock reads the setting from."""

    name: str  # The prefix of its classes.
    home: str  # Their module.
    task: str | None = "ForCausalLM"  # None for a decoder that only a vision-language model has.
    classes: Mapping[str, str] = {}  # By part, class names that are not the prefix and the part.
    borrowed: Mapping[str, "Family"] = {}  # Parts that are another family's classes.
    # By part, the full name of a class that a quantised model may have in its place.
    variants: Mapping[str, str] = {}

    # The model
    scaled_embedding: bool = False  # Its class is the family's, and has an `embed_scale`.
    input_scale: Callable[[Any], float] = lambda base_model: 1.0
    layer_inputs: bool = False  # Gemma 4's per-layer inputs.
    runs_every_layer: bool = False  # Not only the first `num_hidden_layers`.
    logit_scale: Callable[[Any], float] = lambda config: 1.0
    logit_softcap: Callable[[Any], float | None] = lambda config: None
    # On passing this many columns, generation drops its cache and computes every token again.
    restart_column: Callable[[Any], int | None] | None = None
    uncovered: Callable[[Any], str | None] = lambda base_model: None  # What the decoder lacks.

    # A layer
    norms: NormNames = NormNames()
    zero_centered_norms: bool = False
    fp32_norms: bool = False  # Their weights may be fp32, and their results are cast back.
    residual_scale: Callable[[Any], float] = lambda layer: 1.0
    layer_scalar: bool = False  # A buffer of this name multiplies the layer's output.
    dropouts: tuple[str, ...] = ()
    skips: Callable[[Any], Skips | None] = lambda layer: None

    # RoPE
    rotary_form: RotaryForm = "halves"
    partial_rope: bool = False  # It may leave a head's last channels alone.
    multimodal_rope: bool = False
    interleaved_rope: Callable[[Any], bool] = lambda attention: False
    uses_rope: Callable[[Any], bool] = lambda attention: True

    # The token mixer
    sliding_window: Callable[[Any], int | None] = lambda attention: None
    joined_qkv: bool = False
    qk_norm: Literal["per head", "across heads"] | None = None  # Before RoPE.
    uses_qk_norm: Callable[[Any], bool] = lambda attention: True
    query_growth: Callable[[Any], QueryGrowth | None] = lambda config: None
    value_norm: bool = False
    shared_kv: bool = False  # A layer may read another's KV, or use its keys as values.
    gated_attention: bool = False
    softcap: Callable[[Any], float | None] = lambda attention: None
    sinks: bool = False
    latent_attention: bool = False
    delta_rule_inputs: tuple[str, ...] = ()  # The projections of its linear-attention layers.

    # The feed-forward
    feed_forward: str = "mlp"  # The layer's attribute.
    mlp_linears: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    activation: str = "act_fn"
    router: str = "gate"
    routing: Callable[[Any], RoutingRule] = lambda block: RoutingRule(block.gate.top_k, True)
    fp32_router: bool = False
    clamped_experts: bool = False  # gpt-oss's, which have biases, as does its router.
    shared_expert: str | None = None
    shared_expert_gate: str | None = None
    experts_beside_mlp: Callable[[Any], bool] = lambda layer: False  # As Gemma 4 has them.

    def defines(self, cls: type, part: str) -> bool:
        """Whether `cls` is the family's own class for this part, such as "MLP"."""
        owner = self.borrowed.get(part, self)
        cls = unpatched(cls)
        names = (f"{owner.home}.{owner.class_name(part)}", self.variants.get(part))
        return f"{cls.__module__}.{cls.__name__}" in names

    def class_name(self, part: str) -> str:
        return self.classes.get(part, self.name + part)


class Wrapper(NamedTuple):
    """A vision-language model, which holds some family's decoder and has the head itself."""

    name: str
    home: str
    decoder: str = "language_model"  # The attribute of its base model.
    applies_softcap: bool = False  # It applies its decoder's `logit_softcap`.
    # See `ModelSpec`.
    placeholders: Callable[[Any], tuple[tuple[int, int], ...]] = lambda config: ()

    def defines(self, cls: type, part: str) -> bool:
        return (cls := unpatched(cls)).__name__ == self.name + part and cls.__module__ == self.home
