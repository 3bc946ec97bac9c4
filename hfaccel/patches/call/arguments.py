"""The arguments of one of stock's decoding methods, and what they mean for the call's plan."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
import transformers
from torch import Tensor

from hfaccel.forks import cached_property
from hfaccel.inspection import package_of
from hfaccel.patches.call.device_rules import without_waits
from hfaccel.patches.call.logits_processors import is_row_wise, split_processors
from hfaccel.patches.call.plan import Arguments
from hfaccel.patches.call.stopping import (
    UNREACHABLE_LENGTH,
    called_criteria,
    pads_finished_rows,
    whole_length,
)
from hfaccel.patches.compat.stock_code import runs_user_code

_ROW_WISE_CRITERIA = (transformers.StopStringCriteria, transformers.EosTokenCriteria)
_GUIDANCE = transformers.ClassifierFreeGuidanceLogitsProcessor


@dataclass
class Call:
    stock_method: Callable[..., Any]  # `_sample`, `_beam_search` or `_assisted_decoding`.
    model: Any
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    kwargs: dict[str, Any]

    @property
    def mode(self) -> str:
        return self.stock_method.__name__

    @property
    def streamer(self) -> Any:
        return self.kwargs.get("streamer")

    @property
    def model_kwargs(self) -> dict[str, Any]:
        return {
            name: x for name, x in self.kwargs.items() if name not in ("streamer", "synced_gpus")
        }

    @property
    def max_length(self) -> int:
        limits = (self.config.max_length, self.criteria.max_length)
        return max(whole_length(limit) for limit in limits if limit is not None)

    @cached_property
    def user_callbacks(self) -> list[Any]:
        callbacks = [*self.processors, *self.criteria, self.streamer]
        return [x for x in callbacks if x is not None and runs_user_code(x, self.model)]

    def is_users(self, callback: Any) -> bool:
        return any(callback is x for x in self.user_callbacks)

    def called(self, processors: list[Any]) -> transformers.LogitsProcessorList:
        """Return what does the work of these processors, in hfaccel's own loops."""
        if self.user_callbacks:
            return transformers.LogitsProcessorList(processors)
        return without_waits(processors)

    @property
    def layer_outputs(self) -> list[str]:
        """Name the fields of each pass's output that the call returns."""
        config = self.config
        has_encoder = self.model.config.is_encoder_decoder
        own = ("attentions", "hidden_states")
        names = [
            f"decoder_{x}" if has_encoder else x for x in own if getattr(config, f"output_{x}")
        ]
        names += ["cross_attentions"] if has_encoder and config.output_attentions else []
        return names if config.return_dict_in_generate else []

    def run_as_stock(self) -> Any:
        given = (self.model, self.input_ids, self.processors, self.criteria, self.config)
        return self.stock_method(*given, **self.kwargs)

    def arguments(self, cache: Any) -> Arguments:
        """Describe all that does not depend on the executor. `cache` is the one that was given."""
        config = self.config
        is_returned = bool(config.return_dict_in_generate)
        is_supplied = getattr(cache, "_is_user_defined", False)
        outputs = (x for x in ("output_scores", "output_logits") if getattr(config, x))
        users = [x for x in self.processors if self.is_users(x)]
        processors = [*users, *(x for x in self.processors if not is_row_wise(x))]
        criteria = called_criteria(self.criteria)
        pads = pads_finished_rows(self.criteria)
        pad = config._pad_token_tensor
        return Arguments(
            mode=self.mode,
            num_rows=len(self.input_ids),
            max_length=self.max_length,
            do_sample=bool(config.do_sample),
            is_plain_search=self.is_plain_search(),
            is_assistant=bool(config.is_assistant),
            has_synced_gpus=bool(self.kwargs.get("synced_gpus")),
            shows_layers=bool(config.output_attentions or config.output_hidden_states),
            cache_is_supplied=is_supplied,
            cache_is_kept=cache is not None and (is_supplied or is_returned),
            pads_finished_rows=pads,
            pad_token_id=int(pad) if pads and pad is not None and pad.numel() == 1 else None,
            per_step_output=next(outputs, None) if is_returned else None,
            has_processors=bool(split_processors(list(self.processors), config.do_sample)[0]),
            whole_processor=first_name(processors),
            merges_rows=any(type(x) is _GUIDANCE for x in self.processors),
            has_criteria=bool(criteria),
            whole_criterion=first_name([x for x in criteria if type(x) not in _ROW_WISE_CRITERIA]),
            has_streamer=self.streamer is not None,
            has_user_streamer=self.is_users(self.streamer),
            has_user_callbacks=bool(self.user_callbacks),
        )

    def ends_in_text(self) -> bool:
        """Whether no row ends in an image, to which stock would count the new tokens too."""
        types = (x for name, x in self.kwargs.items() if name.endswith("token_type_ids"))
        return not any(x[:, -1].any() for x in types if isinstance(x, Tensor))

    def is_plain_search(self) -> bool:
        """Whether it is a beam search that hfaccel's own loop can reproduce."""
        config = self.config
        if self.mode != "_beam_search" or hasattr(self.model, "_reorder_cache"):
            return False
        # Stock's penalties have the default dtype.
        if (
            config.low_memory
            or self.input_ids.ndim != 2
            or torch.get_default_dtype() != torch.float32
        ):
            return False
        # Users' callbacks are handed stock's own buffers, and may write to them.
        if any(package_of(type(x)) != "transformers" for x in (*self.processors, *self.criteria)):
            return False
        # With other types, stock's buffers raise an error, or its arithmetic rounds differently.
        sizes = (config.max_length, config.num_beams, config.num_return_sequences)
        if not all(isinstance(size, Integral) for size in sizes):
            return False
        if not isinstance(config.length_penalty, int | float):
            return False
        limit = self.criteria.max_length  # Beyond the config's, stock overruns its buffers.
        return limit is not None and whole_length(limit) <= config.max_length < UNREACHABLE_LENGTH


def first_name(callbacks: list[Any]) -> str | None:
    if not callbacks:
        return None
    name = getattr(callbacks[0], "__name__", type(callbacks[0]).__name__)
    return f"`{name}`" if package_of(callbacks[0]) == "transformers" else f"your `{name}`"
