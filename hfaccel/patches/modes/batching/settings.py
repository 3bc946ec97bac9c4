"""Reads what a manager's two configs, and each request, ask of sampling."""

from typing import Any, NamedTuple

import torch
import transformers
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)

from hfaccel.engine.noise import SeededNoise
from hfaccel.engine.sampler import Sampler
from hfaccel.errors import Unsupported
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.call.logits_processors import fused_params

_MAX_KEPT_SAMPLERS = 1024


class ManagerArguments(NamedTuple):
    """What stock's manager is made from."""

    model: Any
    config: Any  # A GenerationConfig.
    batching: Any  # A ContinuousBatchingConfig.
    workload_hints: Any


class SamplingSettings:
    def __init__(self, model: Any, config: Any, batching: Any) -> None:
        """Raises Unsupported for a processor that stock would apply and the sampler lacks."""
        processors = model._get_logits_processor(config)
        dropped = batching.drop_unsupported_processors
        kept = [
            processor
            for processor in processors
            if not (dropped and processor.supports_continuous_batching is False)
        ]
        for processor in kept:
            # Stock shows a processor only each request's last token, so a penalty would differ.
            if hasattr(processor, "penalty") or not fused_params([processor]):
                raise Unsupported(f"continuous batching has a {type(processor).__name__}")
        self._params = fused_params(kept) or SamplingParams()
        # Stock's own list warns of what it drops, and knows which settings a request may change.
        self.stock = ContinuousBatchingLogitsProcessorList(
            transformers.LogitsProcessorList(processors), batching.per_request_processors, dropped
        )
        self.device = model.device
        self._noise = None
        if config.do_sample:
            seed = int(torch.randint(2**62, ())) if batching.seed is None else batching.seed
            self._noise = SeededNoise(model.device, seed)
        self._with_logprobs = batching.return_logprobs
        self._samplers: dict[SamplingParams, Sampler] = {}

    def for_request(self, overrides: dict[str, Any]) -> Sampler:
        """Raises TypeError or ValueError for a bad setting."""
        self.stock.check_kwargs(overrides)
        known = {name: x for name, x in overrides.items() if name in self.stock.supported_keys}
        params = self._params._replace(**known)
        if not (params.temperature > 0 and params.top_k >= 0 and 0 <= params.top_p <= 1):
            raise ValueError(f"a sampling setting is out of range: {known}")
        if len(self._samplers) >= _MAX_KEPT_SAMPLERS:
            self._samplers.clear()
        sampler = Sampler(self.device, params, do_sample=self._noise is not None)
        sampler.noise = self._noise
        sampler.with_logprobs = self._with_logprobs
        return self._samplers.setdefault(params, sampler)
