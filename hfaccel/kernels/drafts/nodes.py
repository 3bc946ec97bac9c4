"""Trees of drafts, as kernels see them.

A row's *root* is its newest token, and every other *node* is a guess at what follows its parent.
A pass has each row's nodes in turn, parents first. A node's KV is written as far after the root's
as the node comes after the root. Attention reads it along the node's *path*, so that each key
stands where plain decoding would have put it, and the bits are the same.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.runtime import constant, jit, tl

MAX_NODES = 32  # In one row's tree.
MAX_REACH = 2 * MAX_NODES  # Of a node from the host's `seq_len`, which may be a pass behind.

# A node's record begins with its path. These are the columns after that.
DEPTH = constant(MAX_NODES)
SEQ_LEN = constant(MAX_NODES + 1)
TOKEN = constant(MAX_NODES + 2)
PREVIOUS = constant(MAX_NODES + 3)  # The token before its own.
CHANCE = constant(MAX_NODES + 4)  # That it is accepted, as estimated, in parts of `CERTAIN`.
PLACE = constant(MAX_NODES + 5)
NOISE_ROW = constant(MAX_NODES + 6)
WIDTH = constant(MAX_NODES + 8)
CERTAIN = constant(1 << 20)

# The columns of `Rows.counters`.
TEXT_LEN = constant(0)
NUM_CACHED = constant(1)
NUM_ANSWERED = constant(2)
TOKENS_LEFT = constant(3)
NUM_COUNTERS = constant(4)


class Rows(NamedTuple):
    """How far each row has got. The device may be a pass ahead of the host."""

    text: Tensor  # [rows, capacity] int32. The last of a row's `TEXT_LEN` tokens is its root.
    counters: Tensor  # [rows, NUM_COUNTERS]


class Trees(NamedTuple):
    """One pass's nodes. Those that a row has no use for are all zeros, like a graph's padding."""

    records: Tensor  # [nodes, WIDTH]

    @classmethod
    def empty(cls, num_nodes: int, device: torch.device) -> Trees:
        return cls(torch.zeros(num_nodes, int(WIDTH), dtype=torch.int64, device=device))

    @property
    def paths(self) -> Tensor:
        """[nodes, MAX_NODES] The nodes from the root to each one. The root fills the rest."""
        return self.records[:, :MAX_NODES]

    @property
    def depths(self) -> Tensor:
        return self.records[:, int(DEPTH)]

    @property
    def seq_lens(self) -> Tensor:
        """See `AttentionMetadata`."""
        return self.records[:, int(SEQ_LEN)]

    @property
    def tokens(self) -> Tensor:
        return self.records[:, int(TOKEN)]

    @property
    def places(self) -> Tensor:
        """Where each node's position is, in a table that the host has made for the pass."""
        return self.records[:, int(PLACE)]

    @property
    def noise_rows(self) -> Tensor:
        """Where the noise for the token after each node is; see `DraftNoise`."""
        return self.records[:, int(NOISE_ROW)]

    def to(self, device: torch.device) -> Trees:
        return Trees(self.records.to(device))

    def slots(self, kv_index: Tensor) -> Tensor:
        """Say where these tokens of each node's sequence are cached. Both are [nodes, any]."""
        roots = (self.seq_lens - 1 - self.depths).clamp(min=0)[:, None]
        nodes = self.paths.gather(1, (kv_index - roots).clamp(0, MAX_NODES - 1))
        return torch.where(kv_index > roots, roots + nodes - self.paths[:, :1], kv_index)


@jit()
def root_slot(records: tl.tensor, node: tl.tensor) -> tl.tensor:
    record = records + node * WIDTH
    return (tl.load(record + SEQ_LEN) - 1 - tl.load(record + DEPTH)).to(tl.int32)


@jit()
def path_slots(
    records: tl.tensor, node: tl.tensor, kv_index: tl.tensor, is_seen: tl.tensor
) -> tl.tensor:
    """See `Trees.slots`. Tokens that are not seen get the root's."""
    root = root_slot(records, node)
    path = records + node * WIDTH
    is_draft = is_seen & (kv_index > root)
    distances = (tl.load(path + kv_index - root, is_draft, 0) - tl.load(path)).to(tl.int32)
    return tl.where(is_draft, root + distances, tl.where(is_seen, kv_index, root))
