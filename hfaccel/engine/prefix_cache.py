"""One call's use of the prefix tree: what it takes from there, and what it leaves."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.prefix_tree import PrefixTree, RadixNode
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.engine.sequence import Sequence
from hfaccel.executors.base import Executor
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import ceil_div


class PrefixCache:
    def __init__(self, tree: PrefixTree, executor: Executor) -> None:
        self.tree, self.executor = tree, executor
        self.key = self._key()
        self._is_past_prefill = False
        # It has stored KV from after a callback, which may have changed the weights.
        self._is_unconfirmed = False

    def prefill(
        self, sequences: list[Sequence], limits: np.ndarray, compute: Callable[[list[int]], None]
    ) -> np.ndarray:
        """Fill empty sequences from the tree, up to `limits`, and `compute` the rest of each row.

        Rows that would compute the same block wait for the first of them, and copy it. Returns
        how many tokens each sequence took from the tree.
        """
        labels = [self._labels(sequence) for sequence in sequences]
        rows = [row for row, own in enumerate(labels) if len(own)]
        num_cached = np.zeros(len(sequences), np.int64)
        for may_wait in (True, False):
            if not rows:
                break
            matches = [self.tree.match(self.key, labels[row][: limits[row]]) for row in rows]
            lengths = np.min(self.executor.ranks.gather([length for _, length in matches]), 0)
            wave, waiting, begun = {}, [], set()
            for row, (nodes, _), length in zip(rows, matches, lengths.tolist(), strict=True):
                beginning = labels[row][: length + BLOCK_SIZE].tobytes()
                if may_wait and length + BLOCK_SIZE <= limits[row] and beginning in begun:
                    waiting.append(row)
                    continue
                begun.add(beginning)
                wave[row], num_cached[row] = nodes[: ceil_div(length, BLOCK_SIZE)], length

            _restore([sequences[row] for row in wave], list(wave.values()))
            for row in wave:
                sequences[row].seq_len = int(num_cached[row])
            compute(list(wave))
            for row in wave:
                self.store(sequences[row])
            rows = waiting
        self._is_past_prefill = True
        return num_cached

    def store(self, sequence: Sequence) -> None:
        """Offer the tree whatever the sequence has computed since it last did."""
        labels = self._labels(sequence)[: sequence.seq_len]
        if len(labels) <= sequence.num_stored:
            return

        def views(index: int, num_tokens: int) -> list[Tensor] | None:
            tables = sequence.block_tables
            if any(table.blocks[index] == NO_BLOCK for table in tables):
                return None
            return [table.pool.view(table.blocks[index], num_tokens) for table in tables]

        self._is_unconfirmed |= self._is_past_prefill
        sequence.num_stored = len(labels)
        self.tree.insert(self.key, labels, views)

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

    def _labels(self, sequence: Sequence) -> np.ndarray:
        """Return the labels before the first gap: gaps change KV, and labels do not show them."""
        labels = np.frombuffer(sequence.labels, np.int64)
        return labels[: sequence.gaps[0][0]] if sequence.gaps else labels

    def _key(self) -> tuple[bytes, ...]:
        return tuple(self.executor.ranks.gather(self.executor.kv_checksum()))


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


def _copy_in(pool: BlockPool, sources: list[Tensor]) -> list[int]:
    """Copy each of the tree's tensors to a new block."""
    pool.fit(max(source.shape[3] for source in sources))
    blocks = pool.allocate(len(sources))
    whole_targets, whole_sources = [], []
    for block, source in zip(blocks, sources, strict=True):
        target = pool.view(block, source.shape[3])
        if target.is_contiguous():
            whole_targets.append(target)
            whole_sources.append(source)
        else:  # A strided one would slow them all.
            target.copy_(source)
    if whole_targets:
        torch._foreach_copy_(whole_targets, whole_sources)
    if sources[0].is_cuda:  # Another thread may evict them before the copy has run.
        stream = torch.cuda.current_stream(sources[0].device)
        for source in sources:
            source.record_stream(stream)
    return blocks
