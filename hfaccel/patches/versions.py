"""Where the supported transformers releases differ. Features are probed, not numbers."""

import inspect

from transformers import GenerationMixin

_PREPARE = inspect.signature(GenerationMixin.prepare_inputs_for_generation)

# In generate()'s keywords, forwards and outputs.
CACHE_KEYWORD = "cache" if "cache" in _PREPARE.parameters else "past_key_values"
