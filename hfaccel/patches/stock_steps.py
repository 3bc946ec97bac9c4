"""Goes on with a call in stock's way, once the user's code has changed something during it.

Each step then passes through the model's own call. That runs hfaccel's forward pass on the model as
it has become, or stock's if that cannot be exact.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.patches.compat.versions import CACHE_KEYWORD


class StockSteps:
    def __init__(self, model: Any, model_kwargs: dict[str, Any]) -> None:
        """Make this before any callback runs. `model_kwargs` are those of the prompt."""
        self.model, self.model_kwargs = model, model_kwargs
        self._extend_kwargs = model._update_model_kwargs_for_generation

    def catch_up(self, num_new_tokens: int, use_cache: bool = True) -> None:
        """Extend the mask and the positions, which hfaccel's own loops do not keep."""
        no_outputs = CausalLMOutputWithPast()
        kwargs = self._extend_kwargs(no_outputs, self.model_kwargs, num_new_tokens=num_new_tokens)
        if not use_cache:
            del kwargs[CACHE_KEYWORD]
        self.model_kwargs = kwargs | {"use_cache": use_cache}

    def next_logits(self, input_ids: Tensor) -> Tensor:
        """Run the last column of `input_ids`. Returns fp32 logits, [rows, vocab_size]."""
        model, kwargs = self.model, self.model_kwargs
        length = 1 if kwargs["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=length, **kwargs
        )
        outputs = model(**inputs, return_dict=True)
        self.model_kwargs = model._update_model_kwargs_for_generation(outputs, kwargs)
        return outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True)
