"""LlamaGen's `_sample_codes`, as a request to the engine's decode loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.engine.decode_loop import DecodeLoop
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.errors import Unsupported
from hfaccel.kernels.runtime import upload
from hfaccel.models.llamagen.modeling import Sampling
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on, check_global_hooks
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.eligibility import ends_in_tokens
from hfaccel.patches.logits_processors import split_processors
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.state import PatchState


class ImageRequest:
    """A fixed number of codes per image, each from one sequence or, with guidance, from two."""

    def __init__(self, sampling: Sampling, num_codes: int, mask: Tensor) -> None:
        self.sampling, self.tokens_left = sampling, float(num_codes)
        called, params = split_processors(sampling.processors, sampling.do_sample)
        self.processors = transformers.LogitsProcessorList(called)
        num_images = len(mask) // (2 if sampling.guided_codes else 1)
        self._no_ids = torch.empty(num_images, 0, dtype=torch.int64, device=mask.device)
        self.sampler = Sampler(params, sampling.do_sample, self._no_ids)
        self.codes: list[np.ndarray] = []

    def process_logits(self, logits: Scores) -> Scores:
        scores = self.sampling.mix(logits.values, len(self.codes))
        return Scores(self.processors(self._no_ids, scores), logits.rows)

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        self.tokens_left -= 1
        return self.sampling.for_both_branches(tokens)

    def emit(self, tokens: np.ndarray) -> None:
        self.codes.append(tokens)
        if self.sampling.on_code:
            self.sampling.on_code()

    def on_advance(self) -> None:
        """Do nothing, since nobody sees this call's cache."""


def generate_codes(
    state: PatchState,
    stock_method: Callable[..., Tensor],
    model: Any,
    condition: Tensor,
    mask: Tensor,
    sampling: Sampling,
) -> Tensor:
    """Stand in for `_sample_codes`."""

    def examine() -> PaddedForward:
        check_global_hooks()
        check_resident(model)
        if not ends_in_tokens(mask):
            raise Unsupported("a caption has no tokens")
        executor = state.new_executor(model, Ranks(), autocast_on(device_of(model)), with_head=True)
        return PaddedForward(model, state, executor, mask.shape[1], OuterCall(True))

    if (forward := state.attempt(examine)) is None:
        return stock_method(model, condition, mask, sampling)

    cache, engine = PagedCache(transformers.DynamicCache()), forward.engine
    request = ImageRequest(sampling, model.config.block_size, mask)
    try:
        embeds = condition.to(engine.executor.dtype)
        logits = forward(cache, inputs_embeds=embeds, attention_mask=mask)[:, -1]
        assert cache.batch is not None
        loop = DecodeLoop(engine, request.sampler, request)
        loop.run(logits, cache.batch.kv_cache, cache.batch.sequences)
    finally:
        state.latest.report = forward.report()
        cache.drop_blocks()
    return upload(np.stack(request.codes, 1), mask.device)
