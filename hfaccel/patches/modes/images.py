"""LlamaGen's `_sample_codes`, in the in-step loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.engine.batch_steps import BatchSteps
from hfaccel.engine.engine import Engine
from hfaccel.engine.in_step import Callbacks, run_in_step
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.engine.sequence import Request
from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported
from hfaccel.guards import guard_for, instance_override
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.models.llamagen.modeling import Sampling
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.eligibility import check_mask, ends_in_tokens
from hfaccel.patches.call.fused.examination import Examined, new_executor
from hfaccel.patches.call.fused.passes import Passes
from hfaccel.patches.call.logits_processors import fused_params, split_processors
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on, check_global_hooks
from hfaccel.patches.compat.stock_code import IMAGE_LOOP_METHODS
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.model.path_to_model import path_to_model
from hfaccel.patches.model.state import Options, PatchState

_SKIPPED_METHODS = ("_sample_codes", "_logits")


class ImageCallbacks(Callbacks):
    """A fixed number of codes per image, each from one sequence or, with guidance, from two."""

    def __init__(self, passes: Passes, sampling: Sampling, mask: Tensor) -> None:
        self.passes = passes
        self.sampling = sampling
        self.tokens_left = passes.model.config.block_size
        called, fused = split_processors(sampling.processors, sampling.do_sample)
        self.processors = transformers.LogitsProcessorList(called)
        num_images = len(mask) // (2 if sampling.guided_codes else 1)
        self._no_ids = torch.empty(num_images, 0, dtype=torch.int64, device=mask.device)
        params = fused_params(fused) or SamplingParams()
        self.sampler = Sampler(mask.device, params, sampling.do_sample)
        self.sampler.start(list(range(num_images)), None)
        self.embeds: Tensor | None = None  # Of the latest codes, if the user's code runs.
        self.codes: list[np.ndarray] = []

    def process_logits(self, logits: Scores) -> Scores:
        scores = self.sampling.mix(logits.values, len(self.codes))
        return Scores(self.processors(self._no_ids, scores), logits.rows)

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        self.tokens_left -= 1
        next_inputs = self.sampling.for_both_branches(tokens)
        if self.passes.watch:  # Stock embeds them before it calls `on_code`.
            self.embeds = self.passes.executor.embed(next_inputs[:, None])
        return next_inputs

    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self.codes.append(tokens)
        if self.passes.watch and self.sampling.on_code:
            self.passes.watch.call(self.sampling.on_code)

    def can_run_ahead(self) -> bool:
        if not (self.passes.watch and self.emits_first):
            return True  # Its only callback comes later.
        self.passes.watch.start_reading_buffers()
        return not self.passes.watch.weights_have_moved()

    def is_stale(self) -> bool:
        watch = self.passes.watch
        is_unwatched = self.emits_first or self.passes.executor.runs_user_code
        return watch is not None and watch.has_changed(compare_buffers=is_unwatched)

    def embed(self, next_inputs: Tensor) -> Tensor:
        return next_inputs if self.embeds is None else self.embeds[:, 0]

    def on_commit(self) -> None:
        self.passes.forward.count_columns()


def generate_codes(
    state: PatchState,
    stock_method: Callable[..., Tensor],
    model: Any,
    condition: Tensor,
    mask: Tensor,
    sampling: Sampling,
) -> Tensor:
    """Stand in for `_sample_codes`."""

    options = state.options
    if (examined := state.attempt(lambda: _examine(state, options, model, mask))) is None:
        return stock_method(condition, mask, sampling)
    executor = examined.executor
    cache = PagedCache(transformers.DynamicCache())
    columns = (mask.shape[1], mask.shape[1] + model.config.block_size)
    passes = Passes(state, options, examined, cache, columns, usage := Usage())
    callbacks = ImageCallbacks(passes, sampling, mask)
    if sampling.on_code or executor.runs_user_code:
        passes.watch = examined.watch()
        path = path_to_model([sampling.on_code], examined.look.contents, executor.tensors)
        callbacks.emits_first = path is not None
    try:
        logits = passes.forward(inputs_embeds=condition.to(executor.dtype), attention_mask=mask)
        passes.close_prefix_cache()  # Only a caption is worth keeping.
        sequences = passes.forward.batch.sequences
        request = Request(usage, callbacks.sampler)
        for row, sequence in enumerate(sequences):
            sequence.row = row
            sequence.request = request
        steps = BatchSteps(Engine(passes.forward.runner), sequences, True, rows_leave=False)
        run_in_step(steps, callbacks, logits[:, -1])
        codes = upload(np.stack(callbacks.codes, 1), mask.device)
        if callbacks.tokens_left:
            passes.fall_back("a callback changed the model during the call")
            codes = stock_method(callbacks.embeds, mask, sampling, cache.unpage(), codes)
    finally:
        state.latest.report = passes.report()
        cache.drop_blocks()
    state.warn_if_slow()
    return codes


def _examine(state: PatchState, options: Options, model: Any, mask: Tensor) -> Examined:
    check_global_hooks()
    check_resident(model)
    if not ends_in_tokens(mask):
        raise Unsupported("a caption has no tokens")
    look = state.keeper.look_at(model)
    executor = new_executor(look, options, Ranks(), autocast_on(device_of(model)), with_head=True)
    check_mask(mask, executor, model.config)
    if name := instance_override(model, _SKIPPED_METHODS):
        raise Unsupported(f"the model has its own {name}")
    guard = guard_for(((type(model), _SKIPPED_METHODS), *IMAGE_LOOP_METHODS))
    if guard.replaced:
        raise Unsupported(f"{guard.replaced} has been replaced")
    return Examined(look, executor, OuterCall(skipped=True), (guard,))
