"""The fused executor's memory: blocks of KV and of recurrent state, and the prefix cache."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.block_table import allocate_slots, missing_blocks
from hfaccel.cache.budget import Budget
from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.cache.recurrent_state import allocate_states
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.engine.beginnings import RunningPrompts, find_beginnings
from hfaccel.engine.prefix_cache import PrefixCache
from hfaccel.engine.runner import Batch, Memory, Step
from hfaccel.engine.sequence import Sequence
from hfaccel.executors.base import Executor
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.delta_rule.tiles import MAX_CHUNK
from hfaccel.kernels.drafts.accept import MAX_MOVED_BLOCKS, Accepted
from hfaccel.kernels.runtime import ceil_div, launching_on, upload


class Blocks(Memory):
    kv_cache: KVCache  # Its owner sets it before the first pass.

    def __init__(self, executor: Executor, prefix_tree: PrefixTree | None) -> None:
        self.executor = executor
        self.prefix_cache: PrefixCache | None = None  # Set while every cached token's id is known.
        self._prefix_tree = prefix_tree if executor.supports_prefix_caching else None
        self.is_shared_out = False  # Sequences wait for blocks, so none stay free for long.
        self._has_evicted = False
        self._running_prompts = RunningPrompts()

    @property
    def replays_answers(self) -> bool:  # type: ignore[override]
        return self.executor.keeps_forms

    def share_out(self, budget: float, max_len: int, kv_cache: KVCache | None = None) -> None:
        """Prepare for sequences that wait their turn, in this empty cache or in one of its own."""
        if kv_cache is None:
            kv_cache = KVCache(self.executor.cache_groups, self.executor.state_groups)
            windows = enumerate(group.spec.sliding_window for group in kv_cache.groups)
            kv_cache.eviction_windows = {index: x for index, x in windows if x is not None}
        kv_cache.budget.renew(budget)
        for pool in kv_cache.pools:
            pool.fit(max_len)  # Now, since enlarging blocks later would upset the budget.
        self.kv_cache = kv_cache
        self.is_shared_out = True

    def take_over(self, earlier: "Blocks") -> None:
        earlier.close_prefix_cache()
        self.kv_cache = earlier.kv_cache
        self.is_shared_out = earlier.is_shared_out

    def open_prefix_cache(self) -> None:
        self.close_prefix_cache()
        if self._prefix_tree is not None:
            self.prefix_cache = PrefixCache(self._prefix_tree, self.executor)

    def kept_states(self) -> PrefixCache | None:
        """Return the prefix cache's part that has hidden states, for a pass with no callbacks."""
        if self._prefix_tree is None or self.executor.shows_layers:
            return None
        kept = PrefixCache(self._prefix_tree, self.executor, has_states=True)
        kept.is_trusted = True
        return kept

    def close_prefix_cache(self) -> None:
        if self.prefix_cache:
            self.prefix_cache.close()
        self.prefix_cache = None
        self._running_prompts = RunningPrompts()

    @contextmanager
    def trusting_weights(self, is_before_callbacks: bool) -> Iterator[None]:
        """What is stored meanwhile stays in the prefix cache even if the call fails later."""
        prefix_cache = self.prefix_cache if is_before_callbacks else None
        try:
            if prefix_cache:
                prefix_cache.is_trusted = True
            yield
        finally:
            if prefix_cache:
                prefix_cache.is_trusted = False

    def shrink_sliding_pools(self) -> None:
        """Give back evicted blocks' memory, where there is too much of it to be reused."""
        self._has_evicted = False
        for group in self.kv_cache.eviction_windows:
            pool = self.kv_cache.pools[group]
            if 2 * pool.capacity >= 3 * pool.num_used:
                pool.shrink()

    # See `Memory`.

    @property
    def budget(self) -> Budget:  # type: ignore[override]
        return self.kv_cache.budget

    @property
    def token_bytes(self) -> int:
        groups = self.kv_cache.groups
        unlimited = [x for x in groups if x.spec.sliding_window is None] or groups
        return sum(group.token_bytes for group in unlimited)

    @property
    def used_bytes(self) -> int:
        return sum(pool.num_used * pool.block_bytes for pool in self.kv_cache.all_pools)

    def num_admissible(self, running: list[Sequence], waiting: list[Sequence]) -> int:
        needs = self._per_pool(0, states=0)
        count = 0
        others = len(running)  # A copy's one block is its own room to grow.
        for sequence in waiting:
            is_copy = count and sequence.repeats(waiting[count - 1])
            num_blocks = 1 if is_copy else ceil_div(sequence.num_missing + 1, BLOCK_SIZE)
            whole = self._per_pool(num_blocks, states=1 if is_copy else 2)
            headroom = self._per_pool(ceil_div(others, 2), states=others)  # Keeps preemption rare.
            if not self.kv_cache.has_room(needs + whole + headroom):
                break
            needs += whole
            count += 1
            others += not is_copy
        if self.prefix_cache:
            self.kv_cache.make_room(needs)
        return count

    def start(self, sequences: list[Sequence], has_room: bool) -> None:
        for sequence in sequences:
            if not sequence.block_tables:
                sequence.block_tables = self.kv_cache.new_block_tables()
                sequence.states = self.kv_cache.new_state_tables()
        pairs = zip(sequences, [None, *sequences], strict=False)
        distinct = [x for x, other in pairs if not (other and x.repeats(other))]
        if self.prefix_cache and has_room:
            self.prefix_cache.restore(distinct)
        if self.executor.tokens_are_independent and not self.executor.rope_depends_on_length:
            self._share_beginnings(distinct)

    def cut(self, prompts: Iterable[Sequence], max_tokens: int) -> list[int]:
        """Cut only at a checkpoint or a pass's limit: FlashAttention cannot read blocks."""
        room = max_tokens if self.executor.tokens_are_independent else math.inf
        replays_answers = self.replays_answers
        multiple = self._chunk_multiple
        counts: list[int] = []
        for sequence in prompts:
            wanted = sequence.num_missing - replays_answers * sequence.num_answered
            wanted = int(min(wanted, sequence.num_to_checkpoint))
            if counts and wanted > room:
                break
            most = wanted if wanted <= room else max(int(room) // multiple, 1) * multiple
            counts.append(min(wanted, most))
            if sequence.embedded:
                counts[-1] += sequence.embedded.run_after(sequence.seq_len + counts[-1] - 1)
            room -= counts[-1]
        return counts

    def max_steps(self, sequences: list[Sequence]) -> float:
        """Look ahead only to the end of the longest sequence's block, so as to reserve little."""
        if self.executor.rope_depends_on_length:
            return 1
        longest = max(sequence.seq_len for sequence in sequences)
        for pool in self.kv_cache.pools:
            pool.fit(longest + 1)
        return pool.block_size - longest % pool.block_size

    def make_room(self, step: Step) -> bool:
        needs = sum(self._needs(batch) for batch in (step.decodes, step.prompts) if batch)
        assert isinstance(needs, np.ndarray)
        if has_room := self.kv_cache.has_room(needs):
            self.kv_cache.make_room(needs)
        return has_room

    def reserve(self, step: Step) -> None:
        for batch in filter(None, (step.decodes, step.prompts)):
            begins, ends = _bounds(batch)
            for group in range(len(self.kv_cache.pools)):
                allocate_slots([x.block_tables[group] for x in batch.sequences], begins, ends)
            for group in range(len(self.kv_cache.state_pools) if batch.reach is None else 0):
                states = [x.states[group] for x in batch.sequences]
                allocate_states(states, begins, batch.query_lens.tolist(), batch.num_steps)
        if self._has_evicted and not (self.is_shared_out or step.prompts):
            self.shrink_sliding_pools()

    def evict(self, sequences: list[Sequence]) -> None:
        for sequence in sequences if self.kv_cache.state_pools else ():
            for state in sequence.states:
                state.keep_only(sequence.seq_len)
        for group, window in self.kv_cache.eviction_windows.items():
            for sequence in sequences:
                table = sequence.block_tables[group]
                first = _first_kept_token(sequence, window)
                if table.has_blocks_before(first):
                    if sequence.num_stored < first // BLOCK_SIZE * BLOCK_SIZE:
                        self.offer(sequence)
                    table.free_before(first)
                    self._has_evicted = True

    def offer(self, sequence: Sequence) -> None:
        if self.prefix_cache:
            self.prefix_cache.store(sequence)

    def move_kv(self, sequences: list[Sequence], accepted: Tensor) -> None:
        width = int(MAX_MOVED_BLOCKS)
        for group, pool in enumerate(self.kv_cache.pools):
            blocks = np.full((len(sequences), width), NO_BLOCK)
            for row, sequence in enumerate(sequences):
                first = sequence.seq_len // BLOCK_SIZE
                last = sequence.block_tables[group].blocks[first : first + width]
                for index, block in enumerate(last, first):
                    blocks[row, index % width] = block
            device = pool.layout.device
            paths = Accepted(*accepted.to(device))
            addresses = upload(pool.addresses[blocks], device)
            with launching_on(device):
                backend_for(device).move_kv(paths, addresses, pool.layout, pool.block_size)

    def keep_states(
        self, sequences: list[Sequence], accepted: Tensor, states: list[Tensor], sizes: np.ndarray
    ) -> None:
        for group, (pool, blocks) in enumerate(zip(self.kv_cache.state_pools, states, strict=True)):
            last_nodes = Accepted(*accepted).nodes.amax(1, keepdim=True).to(blocks.device)
            targets = pool.allocate(len(sequences))
            for row, own in enumerate(blocks.split(sizes.tolist())):
                sequences[row].states[group].ahead.append(targets[row])
                torch.index_select(own, 0, last_nodes[row], out=pool.whole(targets[row])[None])

    def accept(self, sequence: Sequence, count: int) -> None:
        super().accept(sequence, count)
        for state in sequence.states:
            state.arrive(sequence.seq_len)

    def share(self, sequence: Sequence, source: Sequence) -> None:
        sequence.share_kv(source)

    def free(self, sequence: Sequence) -> None:
        self._running_prompts.remove(sequence)
        sequence.drop_kv()

    def shrink(self, is_idle: bool = False) -> None:
        self.kv_cache.shrink()
        if is_idle and self.prefix_cache:
            self.prefix_cache.finish([])

    def close(self) -> None:
        self.close_prefix_cache()
        self.kv_cache.close()

    @property
    def _chunk_multiple(self) -> int:
        """Where a prompt may be cut, for the same bits."""
        return MAX_CHUNK if self.replays_answers and self.executor.state_groups else 1

    def _share_beginnings(self, sequences: list[Sequence]) -> None:
        limits = {x: min(x.prompt_len, len(x.ids) - x.num_outputs) for x in sequences}
        has_states = bool(self.executor.state_groups)
        if self.is_shared_out and not has_states:
            for sequence, limit in limits.items():
                found = self._running_prompts.find(sequence, limit)
                if found and all(x.blocks[0] != NO_BLOCK for x in found.source.block_tables):
                    sequence.share_beginning(found)
            for sequence in sequences:
                self._running_prompts.add(sequence)
        # The prefix cache keeps a state only at the end of a block.
        multiple = BLOCK_SIZE if has_states and self.prefix_cache else self._chunk_multiple
        for sequence, beginning in find_beginnings(limits, multiple).items():
            sequence.beginning = beginning
            if has_states:
                beginning.source.checkpoints.add(beginning.length)

    def _needs(self, batch: Batch) -> np.ndarray:
        """Count the new blocks in each pool that the batch's passes need."""
        states_each = min(batch.num_steps, 2)  # A state that is shared needs a second.
        needs = self._per_pool(0, states=states_each * len(batch.sequences))
        begins, ends = _bounds(batch)
        for group, pool in enumerate(self.kv_cache.pools):
            pool.fit(max(ends))
            tables = [sequence.block_tables[group] for sequence in batch.sequences]
            needs[group] = len(missing_blocks(tables, begins, ends))
        return needs

    def _per_pool(self, blocks: int, states: int) -> np.ndarray:
        """Return a count for each of the cache's pools: of KV blocks, then of recurrent states."""
        cache = self.kv_cache
        return np.array([blocks] * len(cache.pools) + [states] * len(cache.state_pools))


def _bounds(batch: Batch) -> tuple[list[int], list[int]]:
    begins = [sequence.seq_len for sequence in batch.sequences]
    counts = batch.query_lens * batch.num_steps if batch.reach is None else batch.reach
    return begins, (counts + begins).tolist()


def _first_kept_token(sequence: Sequence, window: int) -> int:
    """Keep one token more than the next query sees: a static cache holds a whole window."""
    next_token = sequence.seq_len
    if sequence.rollback_len is not None:
        next_token = min(next_token, sequence.rollback_len)
    if sequence.gaps:
        return int(sequence.window_starts(np.array(next_token), window + 1))
    return next_token - window


def copy_sequences(sequences: list[Sequence], kv_cache: KVCache) -> list[Sequence]:
    """Return copies in another cache of the same groups. Blocks that are shared stay so."""
    copies = [
        replace(
            x,
            ids=x.ids[:],
            block_tables=kv_cache.new_block_tables(),
            states=kv_cache.new_state_tables(),
        )
        for x in sequences
    ]
    pairs = [(old, new) for old, new in zip(sequences, copies, strict=True) if old.seq_len]
    if not pairs:
        return copies
    for group, pool in enumerate(kv_cache.pools):
        source = pairs[0][0].block_tables[group].pool
        pool.fit(max(old.seq_len for old, _ in pairs))
        size = min(pool.block_size, source.block_size)
        held = [x.block_tables[group].blocks[: ceil_div(x.seq_len, BLOCK_SIZE)] for x, _ in pairs]
        distinct = {block for blocks in held for block in blocks} - {NO_BLOCK}
        targets = dict(zip(distinct, pool.allocate(len(distinct)), strict=True))
        for block, target in targets.items():
            pool.view(target, size).copy_(source.view(block, size))
        for (_, new), blocks in zip(pairs, held, strict=True):
            new.block_tables[group].share([targets.get(block, NO_BLOCK) for block in blocks])
        pool.free(list(targets.values()))  # Now the tables hold them.
    for group, state_pool in enumerate(kv_cache.state_pools):
        for (old, new), target in zip(pairs, state_pool.allocate(len(pairs)), strict=True):
            table = old.states[group]
            state_pool.whole(target).copy_(table.pool.whole(table.block_at(old.seq_len)))
            new.states[group].blocks = {old.seq_len: target}
    return copies
