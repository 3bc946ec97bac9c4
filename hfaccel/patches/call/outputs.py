"""What a call collects at each step, and the object in which stock returns that."""

from typing import Any

from torch import Tensor
from transformers.generation import utils as generation

from hfaccel.patches.call.arguments import Call
from hfaccel.patches.compat.versions import CACHE_KEYWORD

# By whether the model has an encoder, and whether it searched with beams.
_CLASSES = {
    (False, False): generation.GenerateDecoderOnlyOutput,
    (False, True): generation.GenerateBeamDecoderOnlyOutput,
    (True, False): generation.GenerateEncoderDecoderOutput,
    (True, True): generation.GenerateBeamEncoderDecoderOutput,
}


class StepOutputs:
    def __init__(self, call: Call) -> None:
        config = call.config
        self._is_returned = is_returned = bool(config.return_dict_in_generate)
        self.scores: tuple[Tensor, ...] | None = (
            () if is_returned and config.output_scores else None
        )
        self.logits: tuple[Tensor, ...] | None = (
            () if is_returned and config.output_logits else None
        )
        has_encoder = bool(call.model.config.is_encoder_decoder)
        self._class = _CLASSES[has_encoder, call.mode == "_beam_search"]
        self._layers: dict[str, tuple[Any, ...]] = dict.fromkeys(call.layer_outputs, ())
        self._of_encoder = {
            f"encoder_{name}": call.kwargs["encoder_outputs"].get(name)
            for name in ("attentions", "hidden_states")
            if f"decoder_{name}" in self._layers
        }

    @property
    def has_scores(self) -> bool:
        """Whether it collects scores or logits."""
        return self.scores is not None or self.logits is not None

    def add_scores(self, logits: Tensor, scores: Tensor) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)

    def add_layers(self, layer_outputs: dict[str, Any]) -> None:
        for name in self._layers:
            self._layers[name] += (layer_outputs[name],)

    def result(self, sequences: Tensor, cache: Any, **of_beams: Any) -> Any:
        if not self._is_returned:
            return sequences
        fields = self._layers | self._of_encoder | of_beams | {CACHE_KEYWORD: cache}
        return self._class(sequences=sequences, scores=self.scores, logits=self.logits, **fields)
