"""Chooses the rows of each pass: waiting and running queues, within the cache's budget.

Rows are admitted in order. Their prompts are cut into chunks that share passes with the rows that
are decoding. If those run out of blocks, the youngest is *preempted*: it gives up its blocks, goes
back to the head of the queue, and is computed again later. Before that, any finished rows that
have kept their blocks give them up.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from hfaccel.cache.block_table import missing_blocks
from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.prefix_tree import labels_of
from hfaccel.engine import paged_blocks as passes
from hfaccel.engine.engine import Engine
from hfaccel.engine.paged_blocks import ScheduledBatch, Scheduler, Step, steps_worth_describing
from hfaccel.engine.request import Row
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import ceil_div

MAX_RUNNING_ROWS = 1024  # More would make products no more efficient, and logits larger.
# A pass with prompts has no graph. With many rows and few prompts, the GPU would then wait for the
# host. So prompts gather in between, for one pass per so many decoding rows.
ROWS_PER_GATHERING_PASS = 256


class Plan(NamedTuple):
    """One forward pass, whose blocks are reserved."""

    decoding: list[Row]
    step: Step | None  # Theirs.
    prefilling: list[Row]
    chunks: ScheduledBatch | None  # Theirs.
    copies: dict[Row, list[Row]]  # Of a prompt that this pass completes.


class ContinuousScheduler:
    def __init__(self, engine: Engine, kv_cache: KVCache, keeps_blocks: bool = False) -> None:
        """With `keeps_blocks`, the rows are known to fit, and finished ones keep their KV."""
        self.engine, self.kv_cache, self.keeps_blocks = engine, kv_cache, keeps_blocks
        self.max_rows, self.max_tokens = MAX_RUNNING_ROWS, passes.MAX_PREFILL_TOKENS
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []  # Oldest first.
        self.finished: list[Row] = []  # Those that have kept their blocks for their owners.
        self.too_large: list[tuple[Row, torch.OutOfMemoryError]] = []  # For the loop to end.
        self._plan: Plan | None = None  # The latest, until the rows change.
        self._passes = Scheduler(kv_cache, [], None)  # Of the latest plan's decoding rows.
        self._num_alike = 0  # Passes since the rows last changed.
        self._num_gathering = math.inf  # Passes since the last with prompts, unless that was full.
        # Processors are called once for each step that any row is at. So rows that have some are
        # admitted in cohorts, which then keep in step: only when no more than so many are running.
        self._cohort_threshold = math.inf

    def add(self, rows: list[Row]) -> None:
        """Queue rows. Those whose prompts are in the cache already run at once."""
        for row in rows:
            (self.running if row.sequence.seq_len else self.waiting).append(row)
        self.replan()

    def remove(self, rows: list[Row]) -> None:
        """Let go of rows that are done."""
        for row in rows:
            sequence = row.sequence
            is_kept = (self.keeps_blocks or row.keeps_blocks) and not row.error
            if is_kept:
                # A pass that ran ahead has computed its last token, which stock does not.
                sequence.truncate(len(row.prompt.tokens) + len(row.answer) - 1)
                sequence.next_position = row.position_of(sequence.seq_len)
            self._offer_prefix(row)
            if not is_kept:
                sequence.truncate(0)
            elif row.keeps_blocks:
                self.finished.append(row)
        self.running = [row for row in self.running if not row.is_done]
        while self.waiting and self.waiting[0].is_done:
            self.waiting.popleft()
        self.replan()

    def release(self, rows: list[Row]) -> None:
        """Let these rows keep no blocks once they have finished, as some may have already."""
        for row in rows:
            row.keeps_blocks = False
            if row.is_done:
                row.sequence.truncate(0)
        self.finished = [row for row in self.finished if row.keeps_blocks]

    def preempt(self, row: Row) -> None:
        self._offer_prefix(row)
        row.sequence.truncate(0)
        self.running.remove(row)
        self.waiting.appendleft(row)
        self.replan()

    def replan(self) -> None:
        self._plan, self._num_alike = None, 0

    def decoding(self) -> list[Row]:
        """List the rows that lack only their newest token's KV, and may have another token."""
        return [
            row
            for row in self.running
            if row.num_missing == 1 and 0 < row.num_answered < row.max_new_tokens
        ]

    def schedule(self, drafts: dict[Row, list[int]] | None = None) -> Plan | None:
        """Plan the next pass. None if no row can run until a token arrives."""
        if self._plan and self._passes.next_step and not drafts:
            return self._plan._replace(step=self._passes.next_step)
        self._evict_unreadable()
        if drafts and (step := self._reserve_drafts(drafts)):
            return Plan(list(drafts), step, [], None, {})

        num_running, decoding = len(self.running), self.decoding()
        admits_alone = self._wants_cohorts() and self._may_admit()
        while not self._has_room(needs := self._blocks_for(decoding, [1] * len(decoding))):
            self._free_some()
            decoding = self.decoding()
        chunks: dict[Row, int] = {}
        copies: dict[Row, list[Row]] = {}
        is_gathering = self._num_gathering < len(decoding) // ROWS_PER_GATHERING_PASS
        if len(self.running) == num_running and not is_gathering:
            needs = self._add_chunks(chunks, copies, needs, self.max_tokens - len(decoding))
        if admits_alone and chunks:
            decoding = []
        if not (decoding or chunks):
            return self._schedule_if_stuck()

        self._passes = Scheduler(self.kv_cache, [row.sequence for row in decoding], None)
        num_steps = 1 if chunks else self._num_steps(decoding)
        if num_steps > 1:
            ahead = self._blocks_for(decoding, [num_steps] * len(decoding))
            ahead += self._per_pool(0, states=len(decoding))  # A shared state needs a second.
            needs, num_steps = (ahead, num_steps) if self._has_room(ahead) else (needs, 1)
        self.kv_cache.make_room(needs)
        step, batch = None, None
        if decoding:
            ones = np.ones(len(decoding), np.int64)
            step = Step(self._passes.reserve(self._passes.running, ones, num_steps), 0)
        if chunks:
            prompts = Scheduler(self.kv_cache, [row.sequence for row in chunks], None)
            batch = prompts.reserve(prompts.running, np.array([*chunks.values()]))
        self._plan = Plan(decoding, step, list(chunks), batch, copies)
        return self._plan

    def advance(self, plan: Plan) -> None:
        """Count a pass's tokens as computed. For a pass with drafts, see `accept`."""
        if plan.step:
            self._passes.advance(plan.step)
        self._num_alike += 1
        if plan.chunks is None:
            self._num_gathering += 1
            return
        for row, count in zip(plan.prefilling, plan.chunks.query_lens.tolist(), strict=True):
            row.sequence.seq_len += count
            if row.sequence.seq_len == len(row.prompt.tokens):
                self._offer_prefix(row)
            row.sequence.next_position = row.position_of(row.sequence.seq_len)
            for copy in plan.copies.get(row, ()):
                copy.sequence = row.sequence.fork()
        self.replan()

    def accept(self, row: Row, num_tokens: int) -> None:
        """Count the first tokens that a pass with drafts has computed for this row."""
        row.sequence.seq_len += num_tokens
        row.sequence.next_position += num_tokens
        self.replan()

    # Admission

    def _add_chunks(
        self, chunks: dict[Row, int], copies: dict[Row, list[Row]], needs: np.ndarray, budget: int
    ) -> np.ndarray:
        """Fill the pass with prompt tokens. Returns `needs`, with their blocks added."""
        begun = deque(x for x in self.running if x.num_missing > (x.num_answered > 0))
        budget, may_admit = max(budget, 1), self._may_admit()
        while budget > 0:
            if begun:
                row = begun.popleft()
            elif may_admit and (admitted := self._admit(needs)):
                row = admitted
            else:
                break
            count, is_alone = min(row.num_missing, budget), len(self.running) == 1
            while count and not self._has_room(needs + self._blocks_for([row], [count])):
                count = count // 2 if is_alone else 0
            if not count:
                if is_alone:
                    self._refuse(row)
                break
            needs = needs + self._blocks_for([row], [count])
            chunks[row], budget = count, budget - count
            if count == row.num_missing and not row.answer:
                copies[row] = self._admit_copies(row, needs)
        if chunks:  # If the pass is full, the prompts go on in the next.
            self._num_gathering = 0 if budget > 0 else math.inf
            self._cohort_threshold = 0.75 * len(self.running) if budget > 0 else math.inf
        return needs

    def _admit(self, needs: np.ndarray) -> Row | None:
        """Take the first waiting row, if it fits whole and leaves the others room to grow."""
        while self.waiting and self.waiting[0].is_done:
            self.waiting.popleft()
        if not self.waiting or len(self.running) >= self.max_rows or self.waiting[0].slot >= 0:
            return None
        row, cache = self.waiting[0], self.kv_cache
        whole = self._per_pool(ceil_div(row.num_missing + 1, BLOCK_SIZE), states=2)
        fits = self._has_room(needs + whole + self._headroom(len(self.running)))
        if self.running and not fits:
            return None
        self.running.append(self.waiting.popleft())
        row.sequence = Sequence(cache.new_block_tables(), cache.new_state_tables())
        row.sequence.gaps, num_cached = row.prompt.gaps, 0
        if self.engine.prefix_cache and fits:
            cache.make_room(needs + whole)
            _label(row)
            limit = np.array([row.num_missing - 1])
            (num_cached,) = self.engine.prefix_cache.prefill([row.sequence], limit, lambda _: None)
            row.sequence.next_position = row.position_of(row.sequence.seq_len)
        row.usage.prefill_tokens += max(len(row.prompt.tokens) - int(num_cached), 0)
        return row

    def _admit_copies(self, row: Row, needs: np.ndarray) -> list[Row]:
        copies: list[Row] = []
        while self.waiting and len(self.running) < self.max_rows:
            other = self.waiting[0]
            spare = self._headroom(len(self.running) - len(copies)) + len(copies) + 1
            is_copy = other.prompt is row.prompt and not (other.num_answered or other.is_done)
            if not (is_copy and self._has_room(needs + spare)):
                break
            copies.append(other)
            self.running.append(self.waiting.popleft())
        return copies

    def _wants_cohorts(self) -> bool:
        sampling = self.waiting[0].sampling if self.waiting else None
        return sampling is not None and sampling.processors is not None

    def _may_admit(self) -> bool:
        return not self._wants_cohorts() or len(self.running) <= self._cohort_threshold

    # Blocks

    def _has_room(self, needs: np.ndarray) -> bool:
        if self.keeps_blocks or self.kv_cache.has_room(needs):
            return True
        if len(self.running) > 1:
            return False
        self.kv_cache.shrink()  # One pool's free blocks may be what another lacks.
        if self.finished and not self.kv_cache.has_room(needs):
            self._stop_keeping()
            return self._has_room(needs)
        return self.kv_cache.has_room(needs)

    def _stop_keeping(self) -> None:
        """Not all rows fit. Keeping some would only leave less room for the rest to run in."""
        self.release([*self.finished, *self.running, *self.waiting])

    def _blocks_for(self, rows: list[Row], counts: list[int]) -> np.ndarray:
        """Count the new blocks in each pool that one pass with so many tokens per row needs."""
        sequences, needs = [row.sequence for row in rows], self._per_pool(0, states=len(rows))
        begins = [sequence.seq_len for sequence in sequences]
        ends = [begin + count for begin, count in zip(begins, counts, strict=True)]
        for group, pool in enumerate(self.kv_cache.pools if rows else ()):
            pool.fit(max(ends))
            tables = [sequence.block_tables[group] for sequence in sequences]
            needs[group] = len(missing_blocks(tables, begins, ends))
        return needs

    def _per_pool(self, blocks: int, states: int) -> np.ndarray:
        """Return a count for each of the cache's pools: of KV blocks, then of recurrent states."""
        cache = self.kv_cache
        return np.array([blocks] * len(cache.pools) + [states] * len(cache.state_pools))

    def _headroom(self, num_rows: int) -> np.ndarray:
        """Return the blocks to keep free, so that preemption stays rare."""
        return self._per_pool(ceil_div(num_rows, 2), states=num_rows)

    def _num_steps(self, rows: list[Row]) -> int:
        """Choose how many steps to describe at once. No waiting row is admitted during those."""
        most: float = self._num_alike
        if not self.waiting:
            most = steps_worth_describing(len(rows), most)
        if most < 2 or any(row.sampling is None for row in rows):
            return 1
        tokens_left = min(row.max_new_tokens - row.num_answered for row in rows)
        return self._passes.num_steps(min(tokens_left, most))

    def _reserve_drafts(self, drafts: dict[Row, list[int]]) -> Step | None:
        counts = [1 + len(draft) for draft in drafts.values()]
        if not self._has_room(needs := self._blocks_for(list(drafts), counts)):
            return None
        self.kv_cache.make_room(needs)
        self._plan, verified = None, Scheduler(self.kv_cache, [x.sequence for x in drafts], None)
        return Step(verified.reserve(verified.running, np.array(counts)), 0)

    def _evict_unreadable(self) -> None:
        if self.kv_cache.eviction_windows or self.kv_cache.state_pools:
            for row in self.running if self.engine.prefix_cache else ():
                _label(row)
            sequences = [row.sequence for row in self.running]
            scheduler = Scheduler(self.kv_cache, sequences, self.engine.prefix_cache)
            if scheduler.evict_unreadable() and self.keeps_blocks:
                scheduler.shrink_sliding_pools()

    def _free_some(self) -> None:
        if self.finished:
            self._stop_keeping()
        # A lone row whose token is on its way is not refused yet, since that may be its last.
        elif len(self.running) > 1 or self.running[0].slot >= 0:
            self.preempt(self.running[-1])
        else:
            self._refuse(self.running[0])

    def _refuse(self, row: Row) -> None:
        num_tokens, limit = len(row.prompt.tokens) + row.num_answered, self.kv_cache.budget.limit
        self.too_large.append((row, too_large(num_tokens, limit)))
        row.sequence.truncate(0)
        self.running.remove(row)

    def _schedule_if_stuck(self) -> Plan | None:
        """An owner that samples may be waiting for a row that its other rows leave no room for."""
        unserved = [*(x for x in self.running if x.num_missing > 1), *self.waiting]
        owners = {row.usage for row in unserved if row.sampling is None and not row.is_done}
        idle = [row for row in self.running if not row.num_missing and row.usage in owners]
        for row in idle:
            self.preempt(row)
            self.waiting.popleft()  # Its next token brings it back.
        return self.schedule() if idle else None

    def _offer_prefix(self, row: Row) -> None:
        if self.engine.prefix_cache and row.sequence.seq_len > row.sequence.num_stored:
            _label(row)
            self.engine.prefix_cache.store(row.sequence)


def too_large(num_tokens: int, budget: float) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"one row of {num_tokens} tokens does not fit in kv_memory, {budget:.0f} bytes"
    )


def _label(row: Row) -> None:
    row.sequence.labels = labels_of(row.tokens(), row.positions()).tobytes()
