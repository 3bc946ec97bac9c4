"""KV that outlives calls: a radix tree of blocks, evicted least recently used first.

A token's *label* is an int64 that stands for its id and position. Blocks are copied in and out
and never change, so a call pins nothing, and the budget holds whatever calls are running.

Recurrent state cannot be cut back, so it is kept only at the ends of some blocks. It is that
block's child, with no tokens, and is evicted like any leaf.
"""

from __future__ import annotations

import bisect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from hfaccel.forks import free_in_child
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE

LABEL_BYTES = 8
_LABELS = attrgetter("labels")


def labels_of(ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return (positions << 32) + ids


@dataclass(eq=False)
class RadixNode:
    """The KV of up to `BLOCK_SIZE` tokens. Only a full node has children."""

    labels: bytes
    kv: list[Tensor]  # Per cache group, [layers, 2, num_kv_heads, tokens, head_dim].
    children: list[RadixNode] = field(default_factory=list)  # Sorted by labels.

    def __len__(self) -> int:
        return len(self.labels) // LABEL_BYTES

    @property
    def has_state(self) -> bool:
        return bool(self.children) and not self.children[0].labels


class PrefixTree:
    """The kept prefixes. Each `key`, which stands for a state of the weights, has its own root."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._lock = free_in_child(threading.RLock())
        self._reset()

    def _reset(self) -> None:
        self.nbytes = 0
        self._roots: dict[Hashable, list[RadixNode]] = {}
        # Oldest first. A node is newer than its descendants, so the oldest is a leaf.
        self._sizes: OrderedDict[RadixNode, int] = OrderedDict()
        # Not on the node, where the cycle would keep a dropped tree's memory until a collection.
        self._siblings: dict[RadixNode, list[RadixNode]] = {}
        self._is_changing = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock. If an interrupt left an earlier change half done, start from empty."""
        with self._lock:
            if self._is_changing:
                self._reset()
            self._is_changing = True
            yield
            self._is_changing = False

    def match(self, key: Hashable, labels: np.ndarray) -> tuple[list[RadixNode], int]:
        """Return the nodes of the longest kept prefix of `labels`, and its length."""
        with self._changing():
            path, length = _walk(self._roots.get(key, []), labels)
            self._touch(path)
        return path, length

    def match_states(self, key: Hashable, labels: np.ndarray) -> dict[int, RadixNode]:
        """Return the recurrent states that are kept for prefixes of `labels`, by their lengths."""
        with self._changing():
            path, length = _walk(self._roots.get(key, []), labels)
            whole = enumerate(path[: length // BLOCK_SIZE], 1)
            states = {count * BLOCK_SIZE: x.children[0] for count, x in whole if x.has_state}
            self._touch([*path, *list(states.values())[-1:]])
        return states

    def insert(
        self,
        key: Hashable,
        labels: np.ndarray,
        views_of: Callable[[int, int], list[Tensor] | None],
        state: list[Tensor] | None = None,
    ) -> None:
        """Keep copies of `views_of(block, tokens)`, until it gives None or the budget is full.

        `state` is the recurrent state after `labels`, which are then whole blocks.
        """
        with self._changing():
            root = self._roots.setdefault(key, [])
            path, length = _walk(root, labels)
            self._touch(path)
            is_new = length < len(labels)
            if is_new:
                partial = path.pop() if length % BLOCK_SIZE else None
                outgrown = partial if partial and len(partial) == length % BLOCK_SIZE else None
                self._extend(root, path, outgrown, labels, views_of)
            if state and len(path) * BLOCK_SIZE == len(labels) and not path[-1].has_state:
                is_new = True
                if sum(self._sizes[x] for x in path) + sum(x.nbytes for x in state) <= self.budget:
                    self._append(root, path, b"", state)
            if is_new:
                self._touch(path)
                for device in {x.device for node in path[-2:] for x in node.kv if x.is_cuda}:
                    torch.cuda.current_stream(device).synchronize()  # Readers may use another.
            self._roots = {key: root for key, root in self._roots.items() if root}

    def discard(self, key: Hashable) -> None:
        with self._changing():
            nodes = list(self._roots.pop(key, []))
            while nodes:
                nodes += nodes[0].children
                self._remove(nodes.pop(0))

    def clear(self) -> None:
        with self._changing():
            self._reset()

    def _extend(
        self,
        root: list[RadixNode],
        path: list[RadixNode],
        outgrown: RadixNode | None,
        labels: np.ndarray,
        views_of: Callable[[int, int], list[Tensor] | None],
    ) -> None:
        path_bytes = sum(self._sizes[node] for node in path)
        for begin in range(len(path) * BLOCK_SIZE, len(labels), BLOCK_SIZE):
            own = labels[begin : begin + BLOCK_SIZE]
            if (views := views_of(begin // BLOCK_SIZE, len(own))) is None:
                return
            path_bytes += sum(view.nbytes for view in views)
            if path_bytes > self.budget:
                return
            if outgrown and outgrown in self._sizes:
                self._remove(outgrown)
            self._append(root, path, own.tobytes(), views)

    def _append(
        self, root: list[RadixNode], path: list[RadixNode], labels: bytes, views: list[Tensor]
    ) -> None:
        """Add a node to the end of `path`, at the cost of others than those."""
        size = sum(view.nbytes for view in views)
        while self.nbytes + size > self.budget:
            self._remove(next(node for node in self._sizes if node not in path))
        siblings = path[-1].children if path else root
        node = RadixNode(labels, [view.clone() for view in views])
        bisect.insort(siblings, node, key=_LABELS)
        self._sizes[node] = size
        self._siblings[node] = siblings
        self.nbytes += size
        path.append(node)

    def _touch(self, path: list[RadixNode]) -> None:
        for node in reversed(path):
            self._sizes.move_to_end(node)

    def _remove(self, node: RadixNode) -> None:
        self._siblings.pop(node).remove(node)
        self.nbytes -= self._sizes.pop(node)


def _walk(children: list[RadixNode], labels: np.ndarray) -> tuple[list[RadixNode], int]:
    path: list[RadixNode] = []
    length = 0
    while children and length == len(path) * BLOCK_SIZE < len(labels):
        own = labels[length : length + BLOCK_SIZE].tobytes()
        place = bisect.bisect_left(children, own, key=_LABELS)
        if place < len(children) and children[place].labels == own:
            node = children[place]
            shared = len(children[place])
        else:  # In sorted order, the longest shared beginning is a neighbour's.
            neighbours = children[max(place - 1, 0) : place + 1]
            node = max(neighbours, key=lambda node: _shared_labels(node.labels, own))
            if not (shared := _shared_labels(node.labels, own)):
                break
        path.append(node)
        length = length + shared
        children = node.children
    return path, length


def _shared_labels(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size - (difference.bit_length() + 7) // 8) // LABEL_BYTES
