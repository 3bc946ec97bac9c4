"""One call's use of the prefix tree: what it takes from there, and what it leaves."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.prefix_tree import PrefixTree, RadixNode, labels_of
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.engine.sequence import Sequence
from hfaccel.executors.base import Executor
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import ceil_div


class PrefixCache:
    def __init__(self, tree: PrefixTree, executor: Executor, has_states: bool = False) -> None:
        """If it `has_states`, its nodes also hold their tokens' final hidden states."""
        self._has_states = has_states
        self.tree = tree
        self.executor = executor
        self.key = self._key()
        self.is_trusted = False  # No callback can have changed the weights since `key` was made.
        self._is_unconfirmed = False  # It has stored KV that may be of other weights.

    def restore(self, sequences: list[Sequence]) -> None:
        """Fill empty sequences from the tree, short of the tokens whose outputs are wanted."""
        labels = [self._labels(x, max(len(x.ids) - x.num_outputs, 0)) for x in sequences]
        matches = [self.tree.match(self.key, x) for x in labels]
        lengths = np.min(self.executor.ranks.gather([length for _, length in matches]), 0).tolist()
        states = (
            self._rewind_to_states(sequences, labels, lengths) if self.executor.state_groups else {}
        )
        pairs = zip(matches, lengths, strict=True)
        _restore(sequences, [nodes[: ceil_div(length, BLOCK_SIZE)] for (nodes, _), length in pairs])
        _restore_states(states)
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence.seq_len = length

    def restore_with_states(
        self, sequences: list[Sequence], least: list[int]
    ) -> list[tuple[Sequence, Tensor]]:
        """Fill the empty sequences for which it has so many tokens. Returns their states."""
        matches = (self.tree.match(self.key, _known_labels(x, len(x.ids))) for x in sequences)
        found = zip(sequences, matches, least, strict=True)
        hits = [(x, nodes, length) for x, (nodes, length), count in found if length >= count]
        _restore([x for x, _, _ in hits], [nodes for _, nodes, _ in hits])
        for sequence, _, length in hits:
            sequence.seq_len = length
        return [(x, torch.cat([node.kv[-1] for node in nodes])[:n]) for x, nodes, n in hits]

    def store(self, sequence: Sequence, states: Tensor | None = None) -> None:
        """Offer the tree whatever the sequence has computed since it last did."""
        if sequence.seq_len <= sequence.num_stored:
            return
        labels = self._labels(sequence, min(sequence.seq_len, len(sequence.ids)))
        if len(labels) <= sequence.num_stored:
            return

        def views(index: int, num_tokens: int) -> list[Tensor] | None:
            tables = sequence.block_tables
            if any(table.blocks[index] == NO_BLOCK for table in tables):
                return None
            kv = [table.pool.view(table.blocks[index], num_tokens) for table in tables]
            return kv if states is None else [*kv, states.narrow(0, index * BLOCK_SIZE, num_tokens)]

        self._is_unconfirmed |= not self.is_trusted
        sequence.num_stored = len(labels)
        state = None
        if len(labels) == sequence.seq_len and len(labels) in sequence.checkpoints:
            state = [x.pool.whole(x.block_at(len(labels))) for x in sequence.states]
        self.tree.insert(self.key, labels, views, state)

    def finish(self, sequences: list[Sequence]) -> None:
        """Store every answer, and see that no callback has changed the weights meanwhile."""
        for sequence in sequences:
            self.store(sequence)
        # Every rank takes part in `_key`, so none decides alone.
        if any(self.executor.ranks.gather(self._is_unconfirmed)) and self._key() == self.key:
            self._is_unconfirmed = False

    def close(self) -> None:
        if self._is_unconfirmed:
            self.tree.discard(self.key)

    def _rewind_to_states(
        self, sequences: list[Sequence], labels: list[np.ndarray], lengths: list[int]
    ) -> dict[Sequence, tuple[int, RadixNode]]:
        """Shorten `lengths` to where every rank has a recurrent state, and return those states.

        Each sequence will leave one where it parts from the tree, and one in its last whole block.
        """
        kept = [self.tree.match_states(self.key, x) for x in labels]
        by_rank = self.executor.ranks.gather([set(x) for x in kept])
        states = {}
        for index, sequence in enumerate(sequences):
            sequence.checkpoints = {_whole_blocks(lengths[index]), len(labels[index])}
            usable = set.intersection(*(own[index] for own in by_rank))
            length = lengths[index] = max((x for x in usable if x <= lengths[index]), default=0)
            if length:
                states[sequence] = (length, kept[index][length])
        return states

    def _labels(self, sequence: Sequence, count: int) -> np.ndarray:
        """An answer may be another row's prompt, whose KV has to be that of a prefill."""
        if self.executor.state_groups:  # KV is of no use beyond the last state.
            count = _whole_blocks(min(count, sequence.prompt_len - 1))
        elif self.executor.keeps_forms:
            count = min(count, sequence.prompt_len)
        return _known_labels(sequence, count)

    def _key(self) -> tuple[Hashable, ...]:
        return (self._has_states, *self.executor.ranks.gather(self.executor.kv_checksum()))


def _known_labels(sequence: Sequence, count: int) -> np.ndarray:
    """Label the first tokens. Stop at a gap: that changes KV, and labels do not show it."""
    count = min(count, sequence.gaps[0][0]) if sequence.gaps else count
    return labels_of(np.array(sequence.ids[:count]), sequence.positions_of(0, count))


def _whole_blocks(num_tokens: int) -> int:
    return max(num_tokens, 0) // BLOCK_SIZE * BLOCK_SIZE


def _restore(sequences: list[Sequence], paths: list[list[RadixNode]]) -> None:
    """Give each sequence blocks with its path's KV. Paths that share a node share its block."""
    nodes = list(dict.fromkeys(node for path in paths for node in path))
    if not nodes:
        return
    for group, table in enumerate(sequences[0].block_tables):
        pool = table.pool
        blocks = dict(zip(nodes, _copy_in(pool, [node.kv[group] for node in nodes]), strict=True))
        for sequence, path in zip(sequences, paths, strict=True):
            sequence.block_tables[group].share([blocks[node] for node in path])
        pool.free(list(blocks.values()))  # So that a sole holder may write to its last block.


def _restore_states(states: dict[Sequence, tuple[int, RadixNode]]) -> None:
    """Give each sequence its recurrent state. Those with the same node share a block."""
    holders: dict[RadixNode, Sequence] = {}
    for sequence, (length, node) in states.items():
        holder = holders.setdefault(node, sequence)
        if holder is not sequence:
            sequence.states = [table.fork(length) for table in holder.states]
            continue
        for table, source in zip(sequence.states, node.kv, strict=True):
            (table.blocks[length],) = table.pool.allocate(1)
            table.pool.whole(table.blocks[length]).copy_(source)
            _keep_until_read([source])


def _copy_in(pool: BlockPool, sources: list[Tensor]) -> list[int]:
    """Copy each of the tree's tensors to a new block."""
    pool.fit(max(source.shape[3] for source in sources))
    blocks = pool.allocate(len(sources))
    whole_targets = []
    whole_sources = []
    for block, source in zip(blocks, sources, strict=True):
        target = pool.view(block, source.shape[3])
        if target.is_contiguous():
            whole_targets.append(target)
            whole_sources.append(source)
        else:  # A strided one would slow them all.
            target.copy_(source)
    if whole_targets:
        torch._foreach_copy_(whole_targets, whole_sources)
    _keep_until_read(sources)
    return blocks


def _keep_until_read(sources: list[Tensor]) -> None:
    """Another thread may evict the tree's tensors before the copy has run."""
    if sources[0].is_cuda:
        stream = torch.cuda.current_stream(sources[0].device)
        for source in sources:
            source.record_stream(stream)
