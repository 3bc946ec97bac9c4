"""Passes that come through the model's own call, with the user's code running in between.

That code may change anything. So before each such pass the model is compared with what it was,
and examined again if it has changed. An embedding that the user can observe is called first, by
itself: whatever its hooks change then holds for the layers of that same pass, as on stock.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeModelOutputWithPast

from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.executors.fused.families import decoder_of
from hfaccel.patches.cache.eligibility import check_cache
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.eligibility import check_forward
from hfaccel.patches.call.fused.examination import Examined, examine
from hfaccel.patches.call.fused.hidden_states import OutputWithSharedKV, shared_kv, split_outputs
from hfaccel.patches.call.fused.merging import MergedPrompt, can_merge, run_towers
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.call.prompts import host_mask
from hfaccel.patches.compat.outer_call import autocast_on
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.in_flight import state_of
from hfaccel.patches.model.module_copies import call_after_embedding
from hfaccel.patches.model.report import Report, report_of
from hfaccel.patches.model.state import Options, PatchState
from hfaccel.patches.model.watch import ModelWatch


class Passes:
    """Those of one batch. See `Server`."""

    def __init__(
        self,
        state: PatchState,
        options: Options,
        examined: Examined,
        cache: PagedCache,
        columns: tuple[int, int],
        usage: Usage,
    ) -> None:
        """`columns` are the prompt's, cached or not, and the most that there will be."""
        self.model: Any = examined.look.model
        self.examined = examined
        self.cache = cache
        self.max_columns = columns[1]
        runner = state.paged_runner(examined.executor, options)
        self.forward = PaddedForward(runner, cache, usage, options.kv_memory, columns[0])
        self.watch: ModelWatch | None = None  # Set if the user's code runs between passes.
        # Set if any write to a weight matters, seen or not: stock would compute all tokens anew.
        self.checksum: bytes | None = None
        self.has_changed = False  # The model is no longer as the call found it.
        self.has_media = False  # Only the model's own forward can read the prompt.
        self.ran_own_decoder = False  # On the prompt, and not only its towers.
        self.fallback_reason: str | None = None  # Why stock had to take over during the call.
        self._state = state
        self._options = options
        self._usage = usage

    @property
    def executor(self) -> Executor:
        return self.examined.executor

    def report(self, notes: Iterable[str] = ()) -> Report:
        if self.fallback_reason:
            return Report(False, self.fallback_reason)
        if self.forward.has_run:
            self._usage.count_kv(self.forward.batch.kv_cache.budget.peak)
        return report_of(self.forward.runner, self._usage, notes)

    def close_prefix_cache(self) -> None:
        self.forward.runner.memory.close_prefix_cache()

    # Between the passes of hfaccel's own loops

    def is_unsafe(self) -> bool:
        """Whether a graph might now read freed memory. Quick, since the GPU may be waiting."""
        assert self.watch is not None
        if not (self.executor.embedding_is_lookup and self.executor.head_is_capturable):
            return self.is_stale(False)  # Those modules are called, with any new hook.
        return self.has_changed or self._cache_has_changed() or self.watch.weights_have_moved()

    def is_stale(self, ran_unwatched_code: bool) -> bool:
        """Whether, on any rank, the model or the cache has changed since the latest pass."""
        is_stale = self.has_changed or self._cache_has_changed()
        is_stale = is_stale or self._model_has_changed(ran_unwatched_code)
        return any(self.executor.ranks.gather(is_stale))

    def leave_own_loop(self, use_cache: bool = True) -> None:
        """Prepare for passes that come through the model's own call, after `is_stale`."""
        self.close_prefix_cache()
        if not use_cache:
            self.fall_back("with use_cache=False, a callback changed the model or the ids")
        elif self.cache.batch and not all(x.seq_len for x in self.cache.batch.sequences):
            self.cache.unpage()  # Rows that left come back as zeros, which no callback can see.

    def fall_back(self, reason: str) -> None:
        self.close_prefix_cache()
        self.has_changed = True
        self.fallback_reason = reason
        if state_of(self.model) is self._state:
            self._state.decline(reason)

    # Through the model's own call

    def forward_pass(
        self, module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        is_base = module is self.model.model
        is_ours = is_base or (module is self.model and self.examined.outer.skipped)
        if self.fallback_reason or not (is_ours and self._accepts(args, kwargs, is_base)):
            return stock_call(*args, **kwargs)
        if args:  # From transformers' processor for `guidance_scale`.
            (kwargs["input_ids"],) = args
        is_in_prompt = self.cache.get_seq_length() < self.forward.prompt_columns
        if self.has_media and is_in_prompt and not is_base:
            return self._prefill_media(stock_call, kwargs)
        if not self.executor.embedding_is_observed or kwargs.get("inputs_embeds") is not None:
            return self._run_layers(module, kwargs)
        embeds = self.executor.embed(kwargs["input_ids"].to(self.executor.device))
        return self.finish_pass(module, embeds, **kwargs)

    def finish_pass(self, module: Any, embeds: Tensor, /, **kwargs: Any) -> Any:
        """Go on with `module(**kwargs)` from its embedding's output, on the model as it is now."""
        executor = self.executor
        autocast = self.examined.outer.autocast
        inputs = kwargs | {"input_ids": None, "inputs_embeds": embeds}
        if self._accepts((), inputs, is_beneath_wrappers=module is not self.model):
            return self._run_layers(module, inputs)
        if self.cache.batch is None:  # In the prompt, there may have been none as yet.
            groups = (executor.cache_groups, executor.state_groups)
            self.forward.batch = PaddedBatch(*groups, len(embeds))
        with torch.autocast(executor.device.type, autocast) if autocast else nullcontext():
            return call_after_embedding(module, embeds, kwargs)

    def _run_layers(self, module: Any, kwargs: dict[str, Any]) -> Any:
        cache = {CACHE_KEYWORD: self.cache}
        executor = self.examined.executor
        if module is self.model and not executor.shows_layers:
            return CausalLMOutputWithPast(logits=self.forward(**kwargs), **cache)
        config = self.model.config.get_text_config()
        every_column: dict[str, Any] = kwargs | {"logits_to_keep": sys.maxsize}
        outputs = self.forward(**every_column)
        final, layers = split_outputs(outputs, executor, config, kwargs)
        if module is not self.model:  # It has every field that any family's outer forward reads.
            return MoeModelOutputWithPast(last_hidden_state=final, hidden_states=layers, **cache)
        kept = final[:, -kwargs.get("logits_to_keep", 1) :].to(executor.compute_dtype)
        logits = executor.run_head(kept.contiguous())
        output = OutputWithSharedKV(logits=logits, hidden_states=layers, **cache)
        if kwargs.get("return_shared_kv_states"):
            output.shared_kv_states = shared_kv(self.forward.batch, final.shape[1], config)
        return output

    def _prefill_media(self, stock_call: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """Let the model's own forward read the images. If possible, take over at its decoder."""
        cache = self.cache
        past = cache.get_seq_length()
        decoder = decoder_of(self.model)

        def with_dense_cache(inputs: dict[str, Any]) -> dict[str, Any]:
            return inputs | {CACHE_KEYWORD: cache.unpage()}

        if can_merge(self.model, self.executor):
            output = run_towers(
                self.model,
                self.executor,
                kwargs,
                may_stop=lambda: not self._hooks_have_changed_model(),
                otherwise=lambda inputs: decoder(**with_dense_cache(inputs)),
            )
        else:
            output = stock_call(**with_dense_cache(kwargs))
        if isinstance(output, MergedPrompt):
            return self._run_layers(self.model, kwargs | {"merged": output})
        return self._after_own_prefill(output.logits, past, kwargs)

    def _hooks_have_changed_model(self) -> bool:
        return self.watch is not None and self.watch.has_changed(compare_buffers=True)

    def _after_own_prefill(self, logits: Tensor, past: int, kwargs: dict[str, Any]) -> Any:
        """Page a prompt that the model's own decoder has computed, once it is whole."""
        cache = self.cache
        dense = cache.dense
        self.ran_own_decoder = True
        self.has_changed |= self._hooks_have_changed_model()
        mask = host_mask(kwargs.get("attention_mask"), len(logits), cache.get_seq_length())
        self._usage.prefill_tokens += int(mask[:, past : self.forward.prompt_columns].sum())
        if mask.shape[1] >= self.forward.prompt_columns:
            self.forward.page_prompt(mask, kwargs["position_ids"])
            if type(dense) is DynamicCache and not getattr(dense, "_is_user_defined", False):
                cache.empty_dense(self.model.config)
        return CausalLMOutputWithPast(logits=logits, **{CACHE_KEYWORD: cache})

    def _accepts(self, args: tuple, kwargs: dict[str, Any], is_beneath_wrappers: bool) -> bool:
        """Follow any change to the model. False if stock's call has to make this pass."""
        if not (self.watch or is_beneath_wrappers):
            return True
        executor = self.executor
        try:
            has_changed = self._model_has_changed(ran_unwatched_code=True)
            if is_beneath_wrappers:
                autocast = autocast_on(executor.device) or executor.dtype
                has_changed |= autocast != executor.compute_dtype
            was_unpaged = self.cache.batch is None and self.forward.has_run
            if any(executor.ranks.gather(has_changed or was_unpaged)):
                self._examine_again(is_beneath_wrappers)
            # After a change, the model may have a hook of its own to call.
            if is_ours := is_beneath_wrappers or self.examined.outer.skipped:
                check_forward(self.model, self.executor, args, kwargs, is_beneath_wrappers)
            if self.cache.get_seq_length() >= self.max_columns:
                raise Unsupported("the call went on beyond its max_length")
        except Unsupported as unsupported:
            self.fall_back(str(unsupported))
            return False
        return is_ours

    def _cache_has_changed(self) -> bool:
        return (
            self.forward.cache_has_changed() or self.forward.batch.num_columns >= self.max_columns
        )

    def _model_has_changed(self, ran_unwatched_code: bool) -> bool:
        """Ask the watch. Unwatched code is any of the user's that ran outside `ModelWatch.call`."""
        if self.watch is None:
            return False
        if ran_unwatched_code and self.cache.get_seq_length() >= self.forward.prompt_columns:
            self.close_prefix_cache()  # It may edit weights and undo that, unseen.
        if self.watch.has_changed(compare_buffers=ran_unwatched_code):
            return True
        return self.checksum is not None and self.checksum != self.executor.kv_checksum()

    def _examine_again(self, is_beneath_wrappers: bool) -> None:
        if state_of(self.model) is not self._state:
            raise Unsupported("the model was unpatched during the call")
        cache = self.cache

        def check(examined: Examined) -> tuple[None, None]:
            if cache.batch is not None and not examined.executor.suits(cache.batch.kv_cache):
                cache.unpage()
            num_rows = len(self.forward.batch) if self.forward.has_run else None
            check_cache(cache, examined.executor, num_rows, self.max_columns)
            return None, None

        self.close_prefix_cache()
        self.has_changed = True
        look = self._state.keeper.look_at(self.model)
        ranks = self.executor.ranks
        shows_layers = self.executor.shows_layers
        self.examined, _ = examine(
            look, self._options, ranks, cache.dense, check, tuple, is_beneath_wrappers, shows_layers
        )
        self.forward.runner = self._state.paged_runner(self.executor, self._options)
        if cache.batch is not None:
            self.forward.runner.memory.kv_cache = cache.batch.kv_cache
        if self.watch:
            self.watch = self.examined.watch()
