"""The loop of every greedy or sampled call, in place of stock's `_sample`.

On a GPU the next forward is queued before the host learns whether to stop, so the card never
waits for Python. Nothing else runs ahead: callbacks and the generator see stock's calls.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hfaccel.cache.batch_info import Steps, upload
from hfaccel.engine.model_runner import ModelRunner
from hfaccel.engine.sampler import Sampler
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.stopping import Stopping

PLANNED_STEPS = 32


class LiveRows:
    """The rows that the model still runs on."""

    def __init__(self, cache: PagedCache, every_row: Tensor) -> None:
        assert cache.sequences is not None
        self.runner: ModelRunner = cache.runner
        self.cache, self.sequences = cache, cache.sequences
        self.rows = np.arange(len(every_row))
        self.index: Tensor | None = None  # `rows` on the device, once some have left.
        self.logit_rows = every_row
        self.offsets = self.runner.positions + 1 - self.sequences.columns  # Position - column.
        self.planned: Iterator[tuple[Steps, int]] = iter(())

    def step(self, tokens: Tensor, most_steps: float) -> tuple[Tensor, Tensor]:
        """The next logits, and each row's place in them."""
        runner = self.runner
        if (step := next(self.planned, None)) is None:
            count = 1 if runner.rotary.depends_on_length else int(min(most_steps, PLANNED_STEPS))
            positions = self.offsets[self.rows, None] + self.sequences.columns
            steps = runner.plan(self.cache, self.rows, positions, count)
            self.planned = ((steps, index) for index in range(count))
            step = next(self.planned)
        tokens = tokens if self.index is None else tokens.index_select(0, self.index)
        if runner.prefixes:
            column = self.sequences.columns
            runner.prefixes.feed(self.rows, column, self.offsets[self.rows] + column, tokens)
        return runner.step(self.sequences, *step, tokens.to(runner.device)), self.logit_rows

    def keep(self, unfinished: np.ndarray) -> None:
        if np.count_nonzero(unfinished) == len(self.rows):
            return
        self.sequences.retire(np.flatnonzero(unfinished == 0))
        self.rows, device = np.flatnonzero(unfinished), self.logit_rows.device
        self.index = upload(self.rows, device)
        self.logit_rows = upload(np.maximum(unfinished.cumsum() - 1, 0), device)
        self.planned = iter(())


def decode_loop(
    model: Any,
    input_ids: Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    *,
    cache_is_kept: bool,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    config, device = generation_config, input_ids.device
    cache: PagedCache = model_kwargs[CACHE_KEYWORD]
    runner: ModelRunner = cache.runner
    stopping = Stopping(stopping_criteria, config, device)
    sampler = Sampler(
        logits_processor, config, input_ids, stopping.eos_token_ids, stopping.pad_token_id
    )
    # An unknown pad id is an error, but only once a finished row feeds it back.
    unobserved = runner.can_skip_work and 0 <= (stopping.pad_token_id or 0) < runner.weights.vocab
    # An assistant's drafts are too short for a wasted step to pay.
    runs_ahead = unobserved and runner.uses_graphs and input_ids.is_cuda and not config.is_assistant
    rows_leave = unobserved and sampler.ignores_finished_rows and not cache_is_kept
    if (ranks := runner.weights.ranks).are_several:
        # They have to run the same forwards, even if their generators differ.
        wishes = ranks.gather((runs_ahead, rows_leave and not config.do_sample))
        runs_ahead, rows_leave = map(all, zip(*wishes, strict=True))
    ids_are_read = bool(sampler.called or stopping.called)

    first = model._prefill(input_ids, config, model_kwargs, not config.is_assistant)
    logits, logit_rows = first.logits[:, -1], sampler.every_row
    live = LiveRows(cache, sampler.every_row)
    unfinished, length, new_tokens = torch.ones_like(sampler.every_row), input_ids.shape[1], []
    del first
    while True:
        status = sampler(input_ids, logits, logit_rows, unfinished)
        tokens, unfinished, length = status[0], status[1], length + 1
        if ids_are_read:
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
            if stopping.called:
                unfinished *= ~stopping.called(input_ids, sampler.scores)
            tokens = input_ids[:, -1]
        is_last, columns = stopping.reached(length), cache.get_seq_length()

        read_status = _start_reading(status)
        goes_on = False
        try:
            if runs_ahead and not is_last:
                logits, logit_rows = live.step(tokens, stopping.max_length - length)
            host_tokens, host_unfinished, broken = read_status()
            sampler.check(broken)
            new_tokens.append(host_tokens)
            if streamer is not None:
                streamer.put(torch.from_numpy(host_tokens.copy()))
            goes_on = not is_last and bool(host_unfinished.any())
        finally:
            if not goes_on:
                live.sequences.truncate(columns)
        if not goes_on:
            break
        if runner.prefixes and stopping.pad_token_id is not None:
            runner.prefixes.keep(live.sequences, np.flatnonzero(host_unfinished == 0))
        if rows_leave:
            live.keep(host_unfinished)
        if not runs_ahead:
            runner.check_ids(host_tokens)
            logits, logit_rows = live.step(tokens, stopping.max_length - length)

    if streamer is not None:
        streamer.end()
    if not ids_are_read:
        input_ids = torch.cat([input_ids, upload(np.stack(new_tokens, 1), device)], dim=-1)
    if not config.return_dict_in_generate:
        return input_ids
    return GenerateDecoderOnlyOutput(
        sequences=input_ids, scores=sampler.scores, logits=sampler.logits, **{CACHE_KEYWORD: cache}
    )


def _start_reading(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The result waits for that copy, not for later work."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy().copy()
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return host.numpy().copy()

    return wait
