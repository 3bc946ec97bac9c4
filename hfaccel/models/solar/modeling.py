"""Solar Pro: Llama layers in a sliding window, with skips that blend in earlier residuals."""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from transformers import MistralConfig, MistralForCausalLM, MistralModel
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer
from transformers.utils import can_return_tuple

from hfaccel.models.common import DecoderConfig, DecoderForCausalLM, DecoderModel

_SKIP_DEFAULTS = {
    "bskcn_1": (12, 20, 32, 44),
    "bskcn_2": (20, 32),
    "bskcn_3": (16, 24, 36, 48),
    "bskcn_4": (28, 40),
    "bskcn_tv": (0.9, 0.8),
}
_SLOTS = (("bskcn_1", "bskcn_3"), ("bskcn_2", "bskcn_4"))  # Where each is saved, and blended.


class Skips(NamedTuple):
    """What happens before a layer: the residual is saved in some slots, then others blended in."""

    saved: tuple[int, ...]
    blended: tuple[int, ...]
    saved_weight: float  # The saved residual's part in the blend.


class SolarConfig(DecoderConfig):
    model_type = "solar"
    base_model_tp_plan = MistralConfig.base_model_tp_plan

    intermediate_size: int = 11008
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    sliding_window: int | None = 2047
    attention_bias: bool = False
    mlp_bias: bool = False
    logit_scale: float = 1.0
    # None means the default, and an empty list means no skips.
    bskcn_1: list[int] | None = None
    bskcn_2: list[int] | None = None
    bskcn_3: list[int] | None = None
    bskcn_4: list[int] | None = None
    bskcn_tv: list[float] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        for name, default in _SKIP_DEFAULTS.items():
            given = getattr(self, name)
            setattr(self, name, list(default if given is None else given))
        self.attention_bias = bool(kwargs.pop("bias", False)) or self.attention_bias
        super().__post_init__(**kwargs)

    def check_fields(self) -> None:
        if len(self.bskcn_tv or ()) != 2:
            raise ValueError(f"bskcn_tv is {self.bskcn_tv}, not [training share, inference share]")
        for saves, blends in _SLOTS:
            first_save = min(getattr(self, saves), default=self.num_hidden_layers)
            for layer in getattr(self, blends):
                if layer < min(first_save, self.num_hidden_layers):
                    raise ValueError(f"{blends} blends at layer {layer}, before {saves} has saved")

    def check_stage(self, layers: range) -> None:
        """Refuse a skip that crosses pipeline stages: transformers passes on only the residual."""
        for saves, blends in _SLOTS:
            for layer in set(getattr(self, blends)).intersection(layers):
                if not any(layers.start <= save <= layer for save in getattr(self, saves)):
                    raise ValueError(
                        f"the skip that {blends} blends at layer {layer} crosses a pipeline stage;"
                        " only a generate() call that hfaccel accelerates can carry it"
                    )

    def skips(self, layer: int, training: bool) -> Skips:
        saved, blended = (
            tuple(slot for slot, name in enumerate(names) if layer in getattr(self, name))
            for names in zip(*_SLOTS, strict=True)
        )
        assert self.bskcn_tv is not None
        return Skips(saved, blended, self.bskcn_tv[0 if training else 1])


class SolarDecoderLayer(LlamaDecoderLayer):
    def __call__(
        self, hidden_states: Tensor, *, saved_residuals: dict[int, Tensor], **kwargs: Any
    ) -> Any:
        """Apply the skips here, outside `forward`, which gradient checkpointing runs again."""
        attention = self.self_attn
        saved, blended, saved_weight = attention.config.skips(attention.layer_idx, self.training)
        saved_residuals |= dict.fromkeys(saved, hidden_states)
        for slot in blended:
            earlier = saved_residuals[slot].to(hidden_states.device)
            hidden_states = saved_weight * earlier + (1 - saved_weight) * hidden_states
        return super().__call__(hidden_states, **kwargs)


class _SolarTraits:
    _no_split_modules = ["SolarDecoderLayer"]
    _can_record_outputs = {"hidden_states": SolarDecoderLayer, "attentions": LlamaAttention}


class SolarModel(_SolarTraits, DecoderModel):
    config_class = SolarConfig
    layer_class = SolarDecoderLayer

    @functools.wraps(MistralModel.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Both reach the layers. FlashAttention takes its window from there, not from the mask.
        extras = {"saved_residuals": {}, "sliding_window": self.config.sliding_window}
        return MistralModel.forward(self, *args, **kwargs | extras)


class SolarForCausalLM(_SolarTraits, DecoderForCausalLM):
    config_class = SolarConfig
    model_class = SolarModel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Check the skips on every rank, before a pipeline's later stages wait for input."""
        if stage := getattr(self, "_pp_stage", None):
            count = self.config.num_hidden_layers
            for rank in range(stage.pp_size):
                self.config.check_stage(range(*stage.layer_range_for_rank(rank, count)))
        return super().__call__(*args, **kwargs)

    @can_return_tuple
    @functools.wraps(MistralForCausalLM.forward)  # generate() reads the signature.
    def forward(self, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
        output = MistralForCausalLM.forward(self, *args, return_dict=True, **kwargs)
        scale = self.config.logit_scale
        loss = output.loss
        logits = output.logits if scale == 1 else output.logits * scale
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return type(output)(**{**output, "logits": logits, "loss": loss})
