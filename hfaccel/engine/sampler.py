"""Chooses each step's tokens: the user's processors as stock calls them, the rest fused."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from hfaccel.engine.cuda_graphs import CAPTURE_LOCK
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.runtime import launching_on
from hfaccel.kernels.sampling.sampler import SamplerState, SamplingParams

# In the order that the sampler applies them. Each setting has the same name on both sides.
_FUSABLE = (
    (transformers.RepetitionPenaltyLogitsProcessor, "penalty"),
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
# These treat each row alone and remember nothing, so a finished row's logits do not matter.
_ROW_WISE = (
    *(cls for cls, _ in _FUSABLE),
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TypicalLogitsWarper,
)


def split_processors(processors: list[Any], do_sample: bool) -> tuple[list[Any], SamplingParams]:
    """Take from the end of the list what the sampler can do itself."""
    called, settings = list(processors), {}
    for cls, name in reversed(_FUSABLE if do_sample else _FUSABLE[:1]):
        if called and type(called[-1]) is cls and _has_default_options(called[-1]):
            settings[name] = getattr(called.pop(), name)
    return called, SamplingParams(**settings)


def _has_default_options(processor: Any) -> bool:
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "prompt_ignore_length", None) is None
    )


class Sampler:
    """Works on the device of `input_ids`, as stock does, and so on that device's generator."""

    def __init__(
        self,
        processors: list[Any],
        config: Any,
        input_ids: Tensor,
        eos_token_ids: Tensor | None,
        pad_token_id: int | None,
    ) -> None:
        returned = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None
        self.do_sample = config.do_sample
        called, self.filters = list(processors), SamplingParams()
        if self.scores is None:
            called, self.filters = split_processors(called, self.do_sample)
        self.called = transformers.LogitsProcessorList(called)
        self.device = input_ids.device
        self.next_tokens = backend_for(self.device).next_tokens
        self.every_row = torch.arange(len(input_ids), device=self.device)
        self.eos_token_ids, self.pad_token_id = eos_token_ids, pad_token_id
        self.seen: Tensor | None = None

    @property
    def ignores_finished_rows(self) -> bool:
        unrecorded = self.scores is None and self.logits is None
        row_wise = all(type(processor) in _ROW_WISE for processor in self.called)
        return self.pad_token_id is not None and unrecorded and row_wise

    @staticmethod
    def check(broken: Any) -> None:
        """Take the last row of the sampler's result, on the host or not."""
        if broken.any():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")

    def __call__(
        self, input_ids: Tensor, logits: Tensor, logit_rows: Tensor, unfinished: Tensor
    ) -> Tensor:
        """See `next_tokens`. Unless processors are called, `input_ids` may be just the prompt."""
        scores, noise_dtype = logits.to(self.device), torch.float32
        if self.called or self.scores is not None or self.logits is not None:
            raw = scores[logit_rows].float()
            scores = self.called(input_ids, raw)
            logit_rows, noise_dtype = self.every_row, scores.dtype
            if self.scores is not None:
                self.scores += (scores,)
            if self.logits is not None:
                self.logits += (raw,)

        shape = (len(input_ids), scores.shape[1])
        if self.filters.penalty != 1 and self.seen is None:
            self.seen = scores.new_zeros(shape, dtype=torch.bool)
            row, column = (input_ids < shape[1]).nonzero(as_tuple=True)
            self.seen[row, input_ids[row, column]] = True
        noise = None
        if self.do_sample:
            # The very draw that torch.multinomial makes, finished rows included.
            with CAPTURE_LOCK:
                noise = scores.new_empty(shape, dtype=noise_dtype).exponential_().float()
        rows = SamplerState(
            logit_rows, unfinished, self.seen, self.eos_token_ids, self.pad_token_id
        )
        with launching_on(self.device):
            return self.next_tokens(scores.contiguous(), noise, self.filters, rows)
