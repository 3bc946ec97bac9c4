"""Goes on with a call in stock's way, once the user's code has changed something during it.

Each step then passes through the model's own call. That runs hfaccel's forward pass on the model as
it has become, or stock's if that cannot be exact.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.compat.versions import CACHE_KEYWORD, next_kwargs


class StockSteps:
    def __init__(self, model: Any, model_kwargs: dict[str, Any]) -> None:
        """Make this before any callback runs. `model_kwargs` are those of the prompt."""
        self.model = model
        self.model_kwargs = model_kwargs
        self._extend_kwargs = model._update_model_kwargs_for_generation
        # Set if the next pass has begun already. It stands in for the model's call, once.
        self.finish_pass: Callable[..., Any] | None = None

    def catch_up(self, num_new_tokens: int, use_cache: bool = True) -> None:
        """Extend the mask and the positions, which hfaccel's own loops do not keep."""
        no_outputs = CausalLMOutputWithPast()
        kwargs = self._extend_kwargs(no_outputs, self.model_kwargs, num_new_tokens=num_new_tokens)
        if not use_cache:
            del kwargs[CACHE_KEYWORD]
        self.model_kwargs = kwargs | {"use_cache": use_cache}

    def next_logits(self, input_ids: Tensor) -> Tensor:
        """Run the last column of `input_ids`. Returns fp32 logits, [rows, vocab_size]."""
        model = self.model
        kwargs = self.model_kwargs
        length = 1 if kwargs["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=length, **kwargs
        )
        outputs = (self.finish_pass or model)(**inputs, return_dict=True)
        self.finish_pass = None
        self.model_kwargs = next_kwargs(model, outputs, kwargs)
        return outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True)


def finish_as_stock(steps: StockSteps, callbacks: TextCallbacks, call: Call) -> Tensor:
    """Generate the remaining tokens with nothing fused and nothing run ahead."""
    input_ids = callbacks.sequences()
    device = input_ids.device
    pad_token_id = callbacks.stopping.pad_token_id
    unfinished = upload(callbacks.unfinished, device)
    while steps.model._has_unfinished_sequences(not unfinished.any(), False, device=device):
        logits = steps.next_logits(input_ids)
        scores = call.processors(input_ids, logits)
        callbacks.outputs.add_scores(logits, scores)
        if callbacks.config.do_sample:
            tokens = torch.multinomial(torch.nn.functional.softmax(scores, dim=-1), 1)[:, 0]
        else:
            tokens = torch.argmax(scores, dim=-1)
        if pad_token_id is not None:
            tokens = torch.where(unfinished == 1, tokens, pad_token_id)
        input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
        unfinished = unfinished & ~call.criteria(input_ids, callbacks.outputs.scores)
        if callbacks.streamer is not None:
            callbacks.streamer.put(tokens.cpu())
    return input_ids
