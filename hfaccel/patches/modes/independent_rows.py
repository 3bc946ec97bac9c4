"""A greedy or sampled call whose rows go their own ways, on the continuous loop."""

import copy
import functools
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.kv_cache import KVCache
from hfaccel.engine.engine import Engine
from hfaccel.engine.free_loop import ContinuousLoop
from hfaccel.engine.noise import StockNoise, borrow_generator
from hfaccel.engine.request import GREEDY, Prompt, Row, Sampling, StopRule
from hfaccel.engine.sequence import copy_sequences
from hfaccel.engine.worker import Worker
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.cache.padded_batch import gaps_in
from hfaccel.patches.call.callbacks import TextRequest
from hfaccel.patches.call.fused.padded_forward import PaddedForward, host_mask, host_positions
from hfaccel.patches.call.logits_processors import for_rows


def prompts_of(forward: PaddedForward, input_ids: Tensor, kwargs: dict[str, Any]) -> list[Prompt]:
    """Unpad each row. Equal neighbours get the same object.

    If the prompts are not plain ids, the tokens are zeros, and only their count is right.
    """
    histories, columns = input_ids.cpu().numpy().astype(np.int64), forward.prompt_columns
    mask = host_mask(kwargs.get("attention_mask"), len(histories), columns)
    ids = histories if histories.shape == mask.shape else np.zeros(mask.shape, np.int64)
    positions = np.zeros(mask.shape, np.int64)
    given = kwargs["position_ids"]
    given = host_positions(given[..., -1:] if forward.uses_own_prefill else given[..., -columns:])
    positions[:, -given.shape[1] :] = given
    is_new = np.ones(len(mask), bool)
    is_new[1:] = np.any([(x[1:] != x[:-1]).any(1) for x in (histories, mask, positions)], 0)
    gaps = gaps_in(mask) if forward.engine.executor.has_sliding_window else {}
    prompts: list[Prompt] = []
    for row, own in enumerate(mask):
        if is_new[row]:
            prompt = Prompt(ids[row, own], positions[row, own], histories[row], gaps.get(row, ()))
        prompts.append(prompt)
    return prompts


def waiting_loop(
    engine: Engine,
    device: torch.device,
    budget: float,
    max_len: int,
    speculate: bool,
    kv_cache: KVCache | None = None,
) -> ContinuousLoop:
    """Make a loop for rows that have yet to be computed, on this empty cache or on its own."""
    if kv_cache is None:
        kv_cache = KVCache(engine.executor.cache_groups, engine.executor.state_groups)
        for index, group in enumerate(kv_cache.groups):
            if group.spec.sliding_window is not None:
                kv_cache.eviction_windows[index] = group.spec.sliding_window
    kv_cache.budget.renew(budget)
    for pool in kv_cache.pools:
        pool.fit(max_len)  # Now, since enlarging blocks later would upset the budget.
    engine.update_prefix_cache(True, np.zeros(0), is_first=True)
    return ContinuousLoop(engine, kv_cache, device, speculate=speculate)


class IndependentRows:
    def __init__(self, forward: PaddedForward, request: TextRequest, prompts: list[Prompt]) -> None:
        self.forward, self.request, self.device = forward, request, request.sampler.device
        stopping, self._num_streamed = request.stopping, 0
        self._length = request.input_ids.shape[1]  # The columns of the row that is furthest.
        eos_token_ids = stopping.eos_token_ids()
        eos = frozenset(() if eos_token_ids is None else eos_token_ids.tolist())
        # Copies, since a criterion moves its own tensors to the device of its input.
        rules = tuple(
            StopRule(copy.copy(x), getattr(x, "maximum_token_len", 1)) for x in stopping.called
        )
        usage = forward.engine.usage
        ignored = request.ignored_columns
        starts = [0] * len(prompts) if ignored is None else ignored.tolist()
        self.rows = [
            Row(prompt, None, usage, request.tokens_left, eos, rules, index, starts[index])
            for index, prompt in enumerate(prompts)
        ]

    def run(self, loop: ContinuousLoop, logits: Tensor | None = None) -> None:
        """Generate in this thread. With `logits`, the rows' sequences have their prompts."""
        with self._sampling(self._take):
            if logits is None:
                loop.scheduler.add(self.rows)
            else:
                loop.start(self.rows, logits)
            del logits
            while loop.step():
                if running := loop.scheduler.running:
                    self._remind(len(running[0].answer))  # The oldest row.

    def run_shared(self) -> None:
        """Generate on the worker that other threads use too. Kept rows go to the call's batch."""
        arrived: queue.SimpleQueue[tuple[Row, int, bool]] = queue.SimpleQueue()
        with (
            self._sampling(lambda row: arrived.put((row, len(row.answer), row.is_done))),
            join_worker(self.forward, self.device, self.rows) as worker,
        ):
            try:
                num_left = len(self.rows)
                while num_left:
                    row, num_tokens, is_done = arrived.get()
                    self._take(row, num_tokens)
                    num_left -= is_done
                if self.rows[0].keeps_blocks:
                    fetch_rows(self.forward, worker, self.rows)
            finally:
                worker.send(lambda: worker.loop.scheduler.release(self.rows))

    def new_tokens(self) -> np.ndarray:
        """Return [rows, columns], padded as stock pads."""
        count, stopping = max(len(row.answer) for row in self.rows), self.request.stopping
        tokens = np.full((len(self.rows), count), stopping.pad_token_id or 0)
        for own, row in zip(tokens, self.rows, strict=True):
            own[: len(row.answer)] = row.answer
        return tokens

    def sequences(self, new_tokens: np.ndarray) -> Tensor:
        return torch.cat([self.request.input_ids, upload(new_tokens, self.device)], dim=-1)

    def _take(self, row: Row, num_tokens: int | None = None) -> None:
        if (streamer := self.request.streamer) is not None:
            for token in row.answer[self._num_streamed : num_tokens]:
                self._num_streamed += 1
                self._remind(self._num_streamed)
                streamer.put(torch.tensor([token], device="cpu"))
        self._remind(len(row.answer) if num_tokens is None else num_tokens)
        if row.error and (num_tokens is None or num_tokens == len(row.answer)):
            raise row.error

    def _remind(self, num_tokens: int) -> None:
        """Note that a row has so many new tokens, as stock's batch would have had in turn."""
        length = self.request.input_ids.shape[1] + num_tokens
        if length > self._length:
            self.request.stopping.remind(self._length + 1, length)
            self._length = length

    @contextmanager
    def _sampling(self, notify: Callable[[Row], None]) -> Iterator[None]:
        request = self.request
        noise: StockNoise | None = None
        try:
            if request.config.do_sample:
                noise = borrow_generator(self.device, len(self.rows))
            processors = functools.partial(for_rows, request.processors)
            sampling = Sampling(
                request.sampler.params, noise, processors if request.processors else None
            )
            if not (noise or request.processors or sampling.params != SamplingParams()):
                sampling = GREEDY
            for row in self.rows:
                row.sampling, row.notify = sampling, notify
                row.streams = request.streamer is not None
            yield
        finally:
            for row in self.rows:
                row.notify, row.drafter = None, None  # They would keep the model in a cycle.
            if noise:
                noise.give_back(self._num_stock_steps())

    def _num_stock_steps(self) -> int:
        """Count the draws that stock would have made by the end, or by the first error."""
        if self.request.streamer is not None:
            return self._num_streamed
        failed = [len(row.answer) for row in self.rows if row.error]
        return min(failed) if failed else max(len(row.answer) for row in self.rows)


def fetch_rows(forward: PaddedForward, worker: Worker, rows: list[Row]) -> None:
    """Copy the rows' KV from the worker to the call's empty batch, if that can hold it."""
    batch = forward.batch
    empty = batch.kv_cache
    if empty.eviction_windows != worker.loop.scheduler.kv_cache.eviction_windows:
        return  # The worker has evicted what this cache keeps.
    filled = KVCache(empty.groups, empty.state_groups, empty.budget.limit)
    filled.eviction_windows = empty.eviction_windows
    copied = worker.send(lambda: copy_sequences([row.sequence for row in rows], filled))
    try:
        batch.sequences = copied.result()
        batch.kv_cache = filled
    except torch.OutOfMemoryError:
        filled.close()


@contextmanager
def join_worker(forward: PaddedForward, device: torch.device, rows: list[Row]) -> Iterator[Worker]:
    """Run rows beside those of every other thread that found the model as this one has."""
    state, executor = forward.state, forward.engine.executor
    stream = torch.cuda.current_stream(executor.device) if executor.device.type == "cuda" else None
    options = (state.kv_memory, state.speculate, state.prefix_tree)
    # A worker keeps prefixes under the weights that it began with.
    weights = executor.kv_checksum() if state.prefix_tree else None

    def new_loop() -> ContinuousLoop:
        engine = state.new_engine(executor.clone())
        return waiting_loop(engine, device, state.kv_budget(executor), 1 << 30, state.speculate)

    with state.workers.join(
        (executor.identity, weights, device, stream, options), new_loop, rows
    ) as worker:
        yield worker
