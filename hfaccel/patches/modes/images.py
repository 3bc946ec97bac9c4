"""LlamaGen's `_sample_codes`, as a request to the engine's decode loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.engine.batch_steps import ScheduledSteps
from hfaccel.engine.in_step import DecodeLoop
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.errors import Unsupported
from hfaccel.guards import guard_for, instance_override
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.models.llamagen.modeling import Sampling
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.eligibility import check_mask, ends_in_tokens
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.call.logits_processors import fused_params, split_processors
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on, check_global_hooks
from hfaccel.patches.compat.stock_code import IMAGE_LOOP_METHODS
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.model.examination import Examined
from hfaccel.patches.model.path_to_model import path_to_model
from hfaccel.patches.model.state import PatchState

_SKIPPED_METHODS = ("_sample_codes", "_logits")


class ImageRequest:
    """A fixed number of codes per image, each from one sequence or, with guidance, from two."""

    def __init__(self, forward: PaddedForward, sampling: Sampling, mask: Tensor) -> None:
        self.forward, self.sampling = forward, sampling
        self.tokens_left: float = forward.model.config.block_size
        called, fused = split_processors(sampling.processors, sampling.do_sample)
        self.processors = transformers.LogitsProcessorList(called)
        num_images = len(mask) // (2 if sampling.guided_codes else 1)
        self._no_ids = torch.empty(num_images, 0, dtype=torch.int64, device=mask.device)
        self.sampler = Sampler(sampling.do_sample, self._no_ids)
        self.sampler.params = fused_params(fused) or SamplingParams()
        self.emits_first = False
        self.embeds: Tensor | None = None  # Of the latest codes, if the user's code runs.
        self.codes: list[np.ndarray] = []

    def process_logits(self, logits: Scores) -> Scores:
        scores = self.sampling.mix(logits.values, len(self.codes))
        return Scores(self.processors(self._no_ids, scores), logits.rows)

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        self.tokens_left -= 1
        next_inputs = self.sampling.for_both_branches(tokens)
        if self.forward.watch:  # Stock embeds them before it calls `on_code`.
            self.embeds = self.forward.engine.executor.embed(next_inputs[:, None])
        return next_inputs

    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self.codes.append(tokens)
        if self.forward.watch and self.sampling.on_code:
            self.forward.watch.call(self.sampling.on_code)

    def can_run_ahead(self) -> bool:
        if not (self.forward.watch and self.emits_first):
            return True  # Its only callback comes later.
        self.forward.watch.start_reading_buffers()
        return not self.forward.watch.weights_have_moved()

    def is_stale(self) -> bool:
        watch = self.forward.watch
        is_unwatched = self.emits_first or self.forward.engine.executor.runs_user_code
        return watch is not None and watch.has_changed(compare_buffers=is_unwatched)

    def embed(self, next_inputs: Tensor) -> Tensor:
        return next_inputs if self.embeds is None else self.embeds[:, 0]

    def on_advance(self) -> None:
        self.forward.count_column()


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
        check_mask(mask, executor, model.config)
        if name := instance_override(model, _SKIPPED_METHODS):
            raise Unsupported(f"the model has its own {name}")
        guard = guard_for(((type(model), _SKIPPED_METHODS), *IMAGE_LOOP_METHODS))
        if guard.replaced:
            raise Unsupported(f"{guard.replaced} has been replaced")
        examined, columns = Examined(executor, OuterCall(skipped=True), (guard,)), mask.shape[1]
        return PaddedForward(model, state, examined, columns, columns + model.config.block_size)

    if (forward := state.attempt(examine)) is None:
        return stock_method(condition, mask, sampling)

    cache, engine = PagedCache(transformers.DynamicCache()), forward.engine
    request = ImageRequest(forward, sampling, mask)
    if sampling.on_code or engine.executor.runs_user_code:
        forward.start_watching()
        request.emits_first = bool(path_to_model([sampling.on_code], engine.executor.tensors))
    try:
        embeds = condition.to(engine.executor.dtype)
        logits = forward(cache, inputs_embeds=embeds, attention_mask=mask)[:, -1]
        batch = forward.batch
        steps = ScheduledSteps(engine, request.sampler, batch.kv_cache, batch.sequences)
        DecodeLoop(steps, request.sampler, request).run(logits)
        codes = upload(np.stack(request.codes, 1), mask.device)
        if request.tokens_left:
            forward.fall_back(cache, "a callback changed the model during the call")
            codes = stock_method(request.embeds, mask, sampling, cache.unpage(), codes)
    finally:
        state.latest.report = forward.report()
        cache.drop_blocks()
    state.warn_if_slow()
    return codes
