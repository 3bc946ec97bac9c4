"""A call on the generic executor."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from transformers import Cache, DynamicCache

from hfaccel.cache.budget import Budget
from hfaccel.engine import memory, scheduler
from hfaccel.engine.runner import Runner
from hfaccel.engine.sequence import UNKNOWN_ID, Sequence
from hfaccel.errors import Unsupported
from hfaccel.executors.generic.dense_cache import DenseCache, held_bytes
from hfaccel.executors.generic.dense_kv import capacity_for
from hfaccel.executors.generic.step_inputs import step_names
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.call.context import CallContext
from hfaccel.patches.call.generic.batch import DenseBatch, batch_of
from hfaccel.patches.call.generic.eligibility import (
    cache_to_run_on,
    check_static_masks,
    check_without_cache,
    fill_static,
    has_only_prompts,
    whole_input,
)
from hfaccel.patches.call.generic.examination import Facts, examine
from hfaccel.patches.call.generic.runner import DenseRunner
from hfaccel.patches.call.generic.sources import count_repeats, rows_of
from hfaccel.patches.call.plan import Loop, Saving, plan_call
from hfaccel.patches.call.prompts import unpadded_rows
from hfaccel.patches.compat.stock_code import has_own_steps, loop_guard
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.path_to_model import path_to_model
from hfaccel.patches.model.report import TOO_SHORT, Report, report_of
from hfaccel.patches.model.state import Options, PatchState

_LONG_ANSWER = 4096
_ACTIVATIONS_PER_CHANNEL = 32  # A prompt's token needs about so many numbers in a layer.


class GenericCall(CallContext):
    runner: DenseRunner

    def __init__(self, state: PatchState, options: Options, call: Call) -> None:
        super().__init__(state, options, call.model)
        model = call.model
        config = call.config
        keywords = [
            x for x in (CACHE_KEYWORD, "cache_params") if isinstance(call.kwargs.get(x), Cache)
        ]
        if bool(keywords) != bool(config.use_cache) or not model._supports_default_dynamic_cache():
            raise Unsupported("the model does not use one of transformers' caches in this call")
        self._keyword = keywords[0] if keywords else CACHE_KEYWORD
        self._given = call.kwargs.get(self._keyword)
        check_static_masks(call, self._given)
        is_returned = bool(config.return_dict_in_generate)
        is_cropped = call.mode == "_assisted_decoding"
        self.cache = cache_to_run_on(model, self._given, is_returned, is_cropped)
        self._look = state.keeper.look_at(model)
        self._facts = examine(self._look, self.cache)

        num_ids = call.input_ids.shape[-1]
        names = step_names(model)
        inputs = (call.kwargs.get(names.mask), call.kwargs.get(names.embeds))
        self.prompt_columns = max([num_ids, *(x.shape[1] for x in inputs if isinstance(x, Tensor))])
        self._dense = DenseCache(self.cache, call.max_length + self.prompt_columns - num_ids)
        self._num_columns = int(self.cache.get_seq_length()) if self._dense.filled_layers() else 0
        # Set if the cache is kept, and hfaccel's own loop has all rows in one batch.
        self._batch: DenseBatch | None = None
        self._first_row = Sequence()
        self.runner = DenseRunner(state, model, self._facts, self._dense, self._keyword)
        self._plan(call)
        if not config.use_cache:
            check_without_cache(call, self._facts, self.cache, self.runner.forward.has_callbacks)
        self._prepare_runner(call)

    def attach(self, call: Call) -> None:
        call.kwargs = call.kwargs | {self._keyword: self.cache, "use_cache": True}
        if self._given is None:  # Layers that checkpoint would drop the cache.
            for module in self.model.modules():
                if vars(module).get("gradient_checkpointing") and module.training:
                    self.borrowed.callback(setattr, module, "gradient_checkpointing", True)
                    module.gradient_checkpointing = False

    def forward_pass(
        self, module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """Count a pass that stock's code makes. The engine counts its own."""
        forward = self.runner.forward
        if module is not self.model:
            return stock_call(*args, **kwargs)
        names = forward.executor.names
        embeds = kwargs.get(names.embeds)
        tokens = kwargs.get(names.ids) if embeds is None else embeds
        num_rows, num_columns = tokens.shape[:2] if isinstance(tokens, Tensor) else (0, 0)
        in_prompt = max(min(self.prompt_columns - self._num_columns, num_columns), 0)
        self._num_columns += num_columns
        forward.steps_left = 0 if in_prompt else max(self._dense.max_columns - self._num_columns, 1)
        output = forward.forward_pass(module, stock_call, args, kwargs)
        self.usage.prefill_tokens += num_rows * in_prompt
        if not in_prompt:
            self.usage.count_step(num_rows, forward.has_replayed)
        if self.options.kv_memory:
            self.usage.count_kv(num_bytes := held_bytes(self.cache))
            Budget(self.options.kv_memory).check(num_bytes)
        return output

    def report(self) -> Report:
        forward = self.runner.forward
        if not (forward.has_replayed or forward.has_used_cache):
            return Report(
                False, "the model's keys and values are not in the cache that it was given"
            )
        notes = list(self.notes)
        if forward.wants_graphs and not (self.usage.has_replayed or forward.obstacle):
            notes.append(TOO_SHORT)
        self.usage.count_kv(max(self.runner.memory.budget.peak, held_bytes(self.cache)))
        return report_of(self.runner, self.usage, notes)

    def close(self, has_failed: bool) -> None:
        if self._batch and self.runner.may_run_ahead:
            self._dense.rewind(self._batch.num_columns - self._first_row.seq_len)
        self.runner.memory.close(self.arguments.cache_is_kept)
        if self.arguments.cache_is_supplied or (self.arguments.cache_is_kept and not has_failed):
            self._dense.compact()

    def returned(self, output: Any) -> Any:
        if (report := self.state.latest.report) and report.reason:
            self.state.decline(report.reason)
        if isinstance(output, Tensor):
            return output
        cache = self._batch.cache if self._batch else output.get(CACHE_KEYWORD)
        if self._given is not self.cache:
            cache = self._given
            if cache is not None:
                fill_static(cache, self.cache)
        elif self._batch is None:
            return output
        return type(output)(**{**output, CACHE_KEYWORD: cache})

    def callbacks(self, call: Call) -> TextCallbacks:
        return TextCallbacks(call, fuses=not self.arguments.has_user_callbacks)

    def prefill(self, call: Call) -> tuple[list[Sequence], Tensor]:
        batch = distinct = self._whole_batch(call)
        if (repeats := self._count_repeats(call)) > 1:
            rows = slice(None, None, repeats)
            ids = batch.input_ids[rows]
            distinct = replace(batch, input_ids=ids, kwargs=rows_of(batch.kwargs, rows))
        given = (distinct.input_ids, call.config, distinct.kwargs)
        logits = distinct.take_prefill(self.model._prefill(*given, is_first_iteration=True))
        if repeats > 1:
            logits = distinct.repeat(batch, logits)
            # A graph reads an input's KV once for all its rows, which outweighs any that finish.
            self.runner.memory.rows_can_leave &= not self.runner.forward.wants_graphs
        sequences = self._padded_rows()
        for sequence in sequences:
            sequence.seq_len = self.prompt_columns
        self.runner.memory.place(sequences, batch)
        self._batch = batch if self.arguments.cache_is_kept else None
        self._first_row = sequences[0]
        self.runner.may_run_ahead = self._batch is None or self._dense.can_rewind()
        return sequences, logits

    def queue(self, call: Call, tokens_left: float) -> list[Sequence] | None:
        """If they can be padded anew, even prompts that fit gain: each pass pads only its own."""
        num_rows = self.arguments.num_rows
        may_exceed = num_rows > 1 and self._may_exceed()
        is_large = num_rows > 1 and num_rows * self.prompt_columns > scheduler.MAX_PREFILL_TOKENS
        wave_size = self._rows_per_wave() if may_exceed else num_rows
        if self.plan.allows(Saving.SHARE) and (is_large or wave_size < num_rows):
            self.runner.share_out(self.options.kv_memory or default_budget(self.model))
            return sorted(self.shared_rows(call), key=lambda x: -x.prompt_len)
        if wave_size >= num_rows:
            return None
        self.runner.memory.wave_size = wave_size
        self.runner.new_batch = lambda sequences: self._rows_of(call, sequences)
        self.borrowed.callback(delattr, self.runner, "new_batch")  # It makes a reference cycle.
        sequences = self._padded_rows()
        for sequence, shown in zip(sequences, call.input_ids.cpu().numpy(), strict=True):
            sequence.shown_prompt = shown
        return sequences

    def shared_rows(self, call: Call) -> list[Sequence]:
        Runner.check_ids(self.runner, call.input_ids.cpu().numpy())
        self.runner.forward.has_used_cache = True  # As the probe has shown.
        return unpadded_rows(call, has_sliding_window=False)

    def sharing(self) -> tuple[Hashable, Callable[[], Runner]]:
        given = (self.state, self.options, self.model, self._facts, self._keyword)
        return id(self._facts), lambda: joinable_runner(*given)

    def _plan(self, call: Call) -> None:
        """Rows that might be rearranged are worth a probe, once for each state of the model."""
        has_own_loop = loop_guard(self.model, call.mode == "_beam_search") is None
        own_code: dict[str, Any] = {
            "has_own_steps": has_own_steps(self.model),
            "has_own_loop": has_own_loop,
        }
        self.arguments = arguments = call.arguments(self._given)
        may_rearrange = arguments.num_rows > 1 or self.options.batch_threads
        if call.user_callbacks:
            contents = self._look.contents
            path = path_to_model(call.user_callbacks, contents, contents.tensors)
            arguments = arguments._replace(path_to_model=path)
        if may_rearrange:
            whole = whole_input(call)
            is_plain = has_only_prompts(call, self._facts.traits.has_recurrent_layers)
            arguments = arguments._replace(whole_input=whole, has_only_prompts=is_plain)
        best = self._facts.traits._replace(**own_code, rows_can_leave=True, rows_can_join=True)
        savings = set(plan_call(best, arguments).reasons)
        may_gain = may_rearrange and not {Saving.LEAVE, Saving.SHARE} <= savings
        if best.has_encoder:  # Rows may also share their input.
            is_fresh = not (arguments.cache_is_supplied or arguments.whole_input)
            may_gain = is_fresh and arguments.num_rows > 1 and Saving.OWN_LOOP not in savings
        if may_gain and best.has_known_layers and not best.draws_numbers:
            self._facts.probe(self.model, self._keyword, self._whole_batch(call))
        self.arguments = arguments
        self.plan = plan_call(self._facts.traits._replace(**own_code), arguments)
        forward = self.runner.forward
        forward.has_callbacks = arguments.has_user_callbacks or any(own_code.values())
        is_harmless = self.plan.loop is not Loop.STOCK and not arguments.path_to_model
        forward.may_be_changed = not is_harmless

    def _prepare_runner(self, call: Call) -> None:
        runner = self.runner
        runner.pad_token_id = self.arguments.pad_token_id or 0
        runner.steps_plainly &= not any(name.endswith("token_type_ids") for name in call.kwargs)
        runner.memory.budget.limit = self.options.kv_memory or math.inf
        runner.memory.rows_can_leave = (
            self.plan.allows(Saving.LEAVE) and self.arguments.num_rows > 1
        )
        if call.mode == "_assisted_decoding" or call.config.is_assistant:
            runner.forward.give_up_graphs("drafts differ in length; leave assisted decoding out")
        if runner.forward.has_callbacks and self.arguments.cache_is_supplied and self._dense.cross:
            # A graph follows neither an exchanged half of the cache, nor keys that are set aside.
            runner.forward.give_up_graphs("your code could change the cache; leave the cache out")
        options = {"prefix_cache": self.options.prefix_tree, 'kv_cache="fp8"': self.options.fp8_kv}
        unused = (name for name, is_on in options.items() if is_on)
        self.notes += (f"{name} was not used: only the fused executor has it" for name in unused)

    def _whole_batch(self, call: Call) -> DenseBatch:
        kwargs = call.model_kwargs | {self._keyword: self.cache}
        given = (self._keyword, call.input_ids, kwargs, self._dense, self.prompt_columns)
        return DenseBatch(self.model, *given, dict.fromkeys(call.layer_outputs))

    def _count_repeats(self, call: Call) -> int:
        """Count the neighbouring rows that can share one input's cross-attention KV."""
        arguments = self.arguments
        traits = self._facts.traits
        if not (traits.has_encoder and traits.rows_can_leave and arguments.num_rows > 1):
            return 1
        if arguments.cache_is_supplied or arguments.whole_input or call.config.prefill_chunk_size:
            return 1
        return count_repeats(call.model_kwargs | {"decoder_input_ids": call.input_ids})

    def _padded_rows(self) -> list[Sequence]:
        """Return sequences that count stock's columns. Only the model knows their tokens."""
        sequences = [Sequence(row=row) for row in range(self.arguments.num_rows)]
        for sequence in sequences:
            sequence.give(np.full(self.prompt_columns, UNKNOWN_ID))
        return sequences

    def _rows_of(self, call: Call, sequences: list[Sequence]) -> DenseBatch:
        rows = slice(sequences[0].row, sequences[-1].row + 1)
        kwargs = {k: x[rows] if isinstance(x, Tensor) else x for k, x in call.model_kwargs.items()}
        return batch_of(
            self.model, self._keyword, call.input_ids[rows], kwargs, self._dense.max_columns
        )

    def _may_exceed(self) -> bool:
        """Make a quick guess, which errs on the large side, of whether the KV could be too much."""
        config = self.model.config.get_text_config(decoder=True)
        size = getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
        guess = 16 * size * self.arguments.num_rows * (self._dense.max_columns + 256)
        if self.options.kv_memory or guess <= memory.SURELY_FREE_BYTES:
            return bool(self.options.kv_memory)
        return guess > memory.free_bytes(self.model.device) / 4

    def _rows_per_wave(self) -> int:
        """Count the rows that fit with stock's columns, if all their prompts run in one pass."""
        model = self.model
        config = model.config.get_text_config(decoder=True)
        # A limit far beyond the model's positions, such as a tokenizer's, stands for none.
        positions = getattr(config, "max_position_embeddings", None) or 0
        columns = min(self._dense.max_columns, self.prompt_columns + max(positions, _LONG_ANSWER))
        row_bytes = self._facts.probe(model, self._keyword).row_bytes(
            capacity_for(columns, 1, columns)
        )
        if self.options.kv_memory:
            return min(
                max(self.options.kv_memory // max(row_bytes, 1), 1), scheduler.MAX_RUNNING_ROWS
            )
        per_token = _ACTIVATIONS_PER_CHANNEL * config.hidden_size + self.prompt_columns
        row_bytes += row_bytes // 4 + 16 * config.vocab_size
        row_bytes += per_token * model.dtype.itemsize * self.prompt_columns
        count = int(0.9 * memory.free_bytes(model.device)) // row_bytes
        return min(max(count, 1), scheduler.MAX_RUNNING_ROWS)


def default_budget(model: Any) -> int:
    """Return what is free, less the room for a pass, for logits and for moving a layer's rows."""
    config = model.config.get_text_config(decoder=True)
    room = memory.room_for_kv(model.device, 2 * config.hidden_size, config.vocab_size)
    return int(0.75 * room)


def joinable_runner(
    state: PatchState, options: Options, model: Any, facts: Facts, cache_keyword: str
) -> DenseRunner:
    """Make a runner for sequences that come from anywhere."""
    empty = DenseCache(DynamicCache(config=model.config), 0)
    runner = DenseRunner(state, model, facts, empty, cache_keyword)
    runner.share_out(options.kv_memory or default_budget(model))
    return runner
