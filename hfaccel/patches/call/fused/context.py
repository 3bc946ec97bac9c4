"""A call on the fused executor."""

import hashlib
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from hfaccel.cache.kv_cache import KVCache
from hfaccel.distributed.ranks import ranks_of
from hfaccel.engine import memory, scheduler
from hfaccel.engine.blocks import copy_sequences
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.runner import Runner
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.worker import Worker
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.bits import bits_note
from hfaccel.guards import Guard
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.cache.supplied_cache import filled_on_demand
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.call.context import CallContext
from hfaccel.patches.call.fused.callbacks import WatchedCallbacks
from hfaccel.patches.call.fused.completion import complete_cache
from hfaccel.patches.call.fused.eligibility import (
    check_call,
    check_images_without_cache,
    check_without_cache,
)
from hfaccel.patches.call.fused.examination import Examined, examine
from hfaccel.patches.call.fused.guidance import page_guidance
from hfaccel.patches.call.fused.hidden_states import wants_layers
from hfaccel.patches.call.fused.labelling import labelled
from hfaccel.patches.call.fused.merging import MergedPrompt, can_merge, merged_prompt
from hfaccel.patches.call.fused.multimodal import has_media, host_positions
from hfaccel.patches.call.fused.passes import Passes
from hfaccel.patches.call.fused.restart import may_restart
from hfaccel.patches.call.plan import Arguments, CallPlan, Loop, plan_call
from hfaccel.patches.call.prompts import host_mask, sequences_of, unpadded_rows
from hfaccel.patches.compat.stock_code import has_own_steps, loop_guard
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.path_to_model import path_to_model
from hfaccel.patches.model.report import Report
from hfaccel.patches.model.state import Options, PatchState
from hfaccel.patches.model.traits import fused_traits

_OWN_DECODER = "prefix_cache was not used: the model's own decoder has to read its images"


class _Planned(NamedTuple):
    arguments: Arguments
    plan: CallPlan
    columns: tuple[int, int]  # The prompt's, and the most that there will be.
    has_images: bool
    loop_guard: Guard | None


class FusedCall(CallContext):
    cache: PagedCache

    def __init__(self, state: PatchState, options: Options, call: Call) -> None:
        """Raises Unsupported on every rank or on none."""
        super().__init__(state, options, call.model)
        self._given = given = call.kwargs.get(CACHE_KEYWORD)
        ranks = ranks_of(call.model)
        examined, planned = examine(
            state.keeper.look_at(call.model),
            options,
            ranks,
            given.dense if type(given) is PagedCache else given,
            lambda examined: _plan(call, examined),
            lambda: _inputs_of(call),
            shows_layers=wants_layers(call),
        )
        self.arguments, self.plan, columns, has_images, guard = planned
        self.prompt_columns = columns[0]
        self.cache = self._paged_cache(examined)
        self.passes = passes = Passes(state, options, examined, self.cache, columns, self.usage)
        passes.has_media = has_images

        # With images, the model's own forward calls modules that the executor knows nothing of.
        runs_hooks = has_images and examined.look.has_hooks
        runs_hooks |= guard is None or examined.executor.runs_user_code
        if any(ranks.gather(runs_hooks or self.arguments.has_user_callbacks)):
            passes.watch = examined.watch(*filter(None, [guard]))
            is_harmless = self.plan.loop is Loop.IN_STEP and not self.arguments.path_to_model
            is_alone = call.config.use_cache and not (runs_hooks or ranks.are_several)
            passes.watch.covers_model = not (is_harmless and is_alone)
        if self.arguments.path_to_model and not call.config.use_cache:
            passes.checksum = examined.executor.kv_checksum()

    @property
    def runner(self) -> PagedRunner:  # type: ignore[override]
        return self.passes.forward.runner

    def attach(self, call: Call) -> None:
        call.kwargs = call.kwargs | {CACHE_KEYWORD: self.cache, "use_cache": True}
        passes = self.passes
        page_guidance(call.processors, passes, self.state, self.options, self.borrowed)
        if self._is_filled and self.arguments.cache_is_supplied and passes.watch:
            self.borrowed.enter_context(filled_on_demand(self.cache))
        is_stocks_search = self.plan.loop is Loop.STOCK and call.mode == "_beam_search"
        is_unread = passes.examined.outer.skipped and not (passes.watch or passes.has_media)
        if is_stocks_search and is_unread:
            # Stock's loop extends these at every step, and only the host reads them.
            for name in ("attention_mask", "position_ids"):
                if call.kwargs.get(name) is not None:
                    call.kwargs[name] = call.kwargs[name].cpu()

    def forward_pass(
        self, module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        return self.passes.forward_pass(module, stock_call, args, kwargs)

    def report(self) -> Report:
        is_unused = self.options.prefix_tree and self.passes.ran_own_decoder
        notes = [*self.notes, _OWN_DECODER] if is_unused else [*self.notes]
        if self.passes.has_media and self.passes.executor.keeps_bits:
            notes.append(bits_note("the model's own code reads the images and sounds"))
        return self.passes.report(notes)

    def close(self, has_failed: bool) -> None:
        cache = self.cache
        prefix_cache = self.runner.memory.prefix_cache
        is_wanted = self.arguments.cache_is_supplied or not has_failed
        is_wanted &= self.arguments.cache_is_kept
        try:
            if prefix_cache and cache.batch is self.passes.forward.batch and not has_failed:
                prefix_cache.finish(self.passes.forward.batch.sequences)
        finally:
            self.passes.close_prefix_cache()
            cache.leave(is_wanted, self._is_filled, has_failed)

    def returned(self, output: Any) -> Any:
        if isinstance(output, Tensor):
            return output
        kept = self.cache if self.arguments.cache_is_kept else None
        return type(output)(**{**output, CACHE_KEYWORD: self._given if self._is_filled else kept})

    def callbacks(self, call: Call) -> TextCallbacks:
        return WatchedCallbacks(call, self.passes, bool(self.arguments.path_to_model))

    def prefill(self, call: Call) -> tuple[list[Sequence], Tensor]:
        config = call.config
        output = self.model._prefill(
            call.input_ids, config, call.model_kwargs, not config.is_assistant
        )
        return self.passes.forward.batch.sequences, output.logits[:, -1]

    def queue(self, call: Call, tokens_left: float) -> list[Sequence] | None:
        if (budget := self._budget_if_exceeded(call, tokens_left)) is None:
            return None
        if (sequences := self.shared_rows(call)) is None:
            return None
        batch = self.passes.forward.batch
        batch.adopt(sequences)
        max_len = int(max(x.prompt_len for x in sequences) + tokens_left)
        self.runner.memory.share_out(budget, max_len, batch.kv_cache)
        self.runner.memory.open_prefix_cache()
        self.passes.forward.count_columns(0)
        return sequences

    def shared_rows(self, call: Call) -> list[Sequence] | None:
        if self.arguments.has_media:
            return self._merged_rows(call)
        self.runner.check_ids(call.input_ids.cpu().numpy())
        self._open_empty_batch(self._mask(call))
        return unpadded_rows(call, self.passes.executor.has_sliding_window)

    def sharing(self) -> tuple[Hashable, Callable[[], Runner]]:
        executor = self.passes.executor
        options = self.options

        def new_runner() -> Runner:
            runner = self.state.paged_runner(executor.clone(), options)
            runner.memory.share_out(options.kv_memory or memory.default_budget(executor), 1 << 30)
            runner.memory.open_prefix_cache()
            return runner

        # A worker keeps prefixes under the weights that it began with.
        weights = executor.kv_checksum() if options.prefix_tree else None
        return (executor.identity, weights), new_runner

    def agree(self, *wishes: bool) -> list[bool]:
        return [all(each) for each in zip(*self.passes.executor.ranks.gather(wishes), strict=True)]

    def fetch(self, worker: Worker, sequences: list[Sequence], may_exceed: bool) -> None:
        batch = self.passes.forward.batch
        empty = batch.kv_cache
        if may_exceed:
            empty.budget.limit = math.inf
        batch.adopt([Sequence(x.ids[:], x.prompt_len, x.positions, gaps=x.gaps) for x in sequences])
        runner = worker.loop.engine.runner
        assert isinstance(runner, PagedRunner)
        if empty.eviction_windows != runner.memory.kv_cache.eviction_windows:
            return  # The worker has evicted what this cache keeps.
        filled = KVCache(empty.groups, empty.state_groups, empty.budget.limit)
        filled.eviction_windows = empty.eviction_windows
        try:
            batch.sequences = worker.send(lambda: copy_sequences(sequences, filled)).result()
            batch.kv_cache = self.runner.memory.kv_cache = filled
        except torch.OutOfMemoryError:
            filled.close()

    def complete_cache(self, new_tokens: np.ndarray, may_wait: bool) -> None:
        batch = self.passes.forward.batch
        if self.runner.memory.is_shared_out and not any(x.seq_len for x in batch.sequences):
            self.cache.drop_blocks()  # They suit the longest answer that there might have been.
            self._open_empty_batch(batch.mask)
            self.passes.forward.batch.adopt(batch.sequences)
        complete_cache(self.passes, self.state, self.options, new_tokens, may_wait)

    @property
    def _is_filled(self) -> bool:
        """Whether the caller gets its own cache back, or a static one, rather than the blocks."""
        arguments = self.arguments
        is_dense = type(self._given) is not PagedCache
        wants_own = arguments.cache_is_supplied or arguments.cache_is_static
        return arguments.cache_is_kept and is_dense and wants_own

    def _paged_cache(self, examined: Examined) -> PagedCache:
        if type(self._given) is PagedCache:
            return self._given
        if self.arguments.cache_is_kept or type(self._given) is DynamicCache:
            return PagedCache(self._given)
        # A config may name a window that the model ignores, and its cache would slide.
        has_other_layers = examined.executor.has_sliding_window or examined.executor.state_groups
        return PagedCache(DynamicCache(config=self.model.config if has_other_layers else None))

    def _budget_if_exceeded(self, call: Call, tokens_left: float) -> int | None:
        """Return the budget, unless all rows are sure to fit in it at once."""
        executor = self.passes.executor
        kv_memory = self.options.kv_memory
        num_rows = self.arguments.num_rows
        if num_rows == 1 and not kv_memory:
            return None
        evicts = any(self.cache.is_sliding)
        is_many = num_rows > scheduler.MAX_RUNNING_ROWS
        most = memory.most_bytes(
            executor, np.full(num_rows, self.prompt_columns + tokens_left), evicts
        )
        if not is_many and most <= (kv_memory or memory.SURELY_FREE_BYTES):
            return None
        prompt_lens = self._mask(call).sum(1)
        budget = kv_memory or memory.default_budget(executor, num_rows)
        memory.check_one_row(executor, int(prompt_lens.max()), budget)
        # A lone row gains nothing from waiting, except that its prompt can be cut finer.
        final_lens = prompt_lens + (tokens_left if num_rows > 1 else 0)
        exceeds = is_many or memory.most_bytes(executor, final_lens, evicts) > budget
        return budget if exceeds else None

    def _merged_rows(self, call: Call) -> list[Sequence] | None:
        """Run any towers on the whole batch. None if the model's own decoder has to read it."""
        executor = self.passes.executor
        inputs = self.model.prepare_inputs_for_generation(
            call.input_ids, next_sequence_length=None, is_first_iteration=True, **call.model_kwargs
        )
        if not self.passes.has_media:
            prompt: MergedPrompt | None = MergedPrompt(inputs["inputs_embeds"])
        else:
            prompt = merged_prompt(self.model, executor, inputs | {"return_dict": True})
        if prompt is None:
            return None
        mask = self._mask(call)
        positions, axes = host_positions(inputs["position_ids"], mask.shape)
        ids, embedded = labelled(prompt, mask, axes, executor)
        self._open_empty_batch(mask)
        shown_ids = call.input_ids.cpu().numpy().astype(np.int64)
        sequences = sequences_of(call, shown_ids, ids, positions, executor.has_sliding_window)
        for sequence, own in zip(sequences, embedded, strict=True):
            sequence.embedded = own
        return sequences

    def _open_empty_batch(self, mask: np.ndarray) -> None:
        """Give the cache the prompt's columns, with sequences that have yet to get their tokens."""
        self.passes.forward.open(mask, 0).append(mask)
        self.passes.forward.count_columns(0)

    def _mask(self, call: Call) -> np.ndarray:
        given = call.kwargs.get("attention_mask")
        return host_mask(given, self.arguments.num_rows, self.prompt_columns)


def _plan(call: Call, examined: Examined) -> tuple[_Planned, Hashable]:
    """Raises Unsupported. Also returns what the ranks have to agree on."""
    model = call.model
    executor = examined.executor
    cache = call.kwargs.get(CACHE_KEYWORD)
    columns = check_call(call, executor)
    past = 0 if cache is None else int(cache.get_seq_length())
    has_images = has_media(model, call.input_ids, call.kwargs, executor.vocab_size)
    guard = loop_guard(model, call.mode == "_beam_search")
    traits = fused_traits(executor)._replace(
        is_wrapped=not examined.outer.skipped,
        has_own_steps=has_own_steps(model),
        has_own_loop=guard is None,
    )
    arguments = call.arguments(cache)
    has_embeds = call.kwargs.get("inputs_embeds") is not None
    dense = cache.dense if type(cache) is PagedCache else cache
    is_given = arguments.cache_is_supplied or getattr(dense, "_is_user_defined", False)
    path = None
    if call.user_callbacks and call.mode == "_sample":
        path = path_to_model(call.user_callbacks, examined.look.contents, executor.tensors)
    arguments = arguments._replace(
        may_restart=may_restart(model, *columns),
        cache_has_past=bool(is_given or past),
        cache_is_static=dense is not None and dense.is_compileable,
        has_media=has_images or has_embeds,
        media_can_wait=not has_images or (not has_embeds and _towers_may_run_first(call, examined)),
        path_to_model=path,
        shows_layers=executor.shows_layers,
    )
    plan = plan_call(traits, arguments)
    if arguments.cache_is_kept and executor.rounds_kv and executor.cache_groups[0].spec.latent_dim:
        raise Unsupported("the cache is kept, and would hold latents that are rounded to FP8")
    if executor.shows_layers and (has_images or not examined.outer.skipped):
        raise Unsupported("`output_hidden_states` is combined with images or a hook on the model")
    if has_images and arguments.cache_is_static and hasattr(model, "create_masks_for_generate"):
        raise Unsupported("a static cache gives this model's images other masks; leave it out")
    if has_images and not call.config.use_cache:
        check_images_without_cache(call, may_be_changed=bool(path))
    if not call.config.use_cache:
        is_unwatched = plan.loop in (Loop.BEAM, Loop.STOCK)
        check_without_cache(executor, is_unwatched and (bool(call.user_callbacks) or guard is None))
    return _Planned(arguments, plan, columns, has_images, guard), (plan.loop, past)


def _towers_may_run_first(call: Call, examined: Examined) -> bool:
    """Whether they can run by themselves, with no hook that might change the decoder."""
    if examined.look.has_hooks or call.config.prefill_chunk_size:
        return False
    return can_merge(call.model, examined.executor)


def _inputs_of(call: Call) -> tuple[Any, ...]:
    given = (call.input_ids, call.kwargs.get("attention_mask"))
    tokens = [x.tolist() for x in given if x is not None]
    return call.mode, hashlib.sha256(repr(tokens).encode()).digest(), call.max_length
