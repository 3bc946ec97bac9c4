"""Follows a lone row's verified tree on the host, for a loop that samples one token at a time."""

import numpy as np
from torch import Tensor

from hfaccel.engine.drafts.speculation import Speculation, Verified
from hfaccel.engine.runner import Memory
from hfaccel.kernels.drafts.accept import Accepted
from hfaccel.kernels.drafts.nodes import DEPTH, MAX_NODES, TOKEN
from hfaccel.kernels.runtime import start_reading, upload


class TreeWalk:
    def __init__(self, speculation: Speculation, verified: Verified) -> None:
        self._speculation = speculation
        self._verified = verified
        self._read_records = start_reading(verified.draft.trees.records)
        self._node = 0
        self._depth = 0

    @property
    def logits(self) -> Tensor:
        """[1, vocab_size] After the node that it has reached."""
        return self._verified.output.logits[self._node, None]

    def follow(self, token: int) -> bool:
        """Go on to the child with this token. False if there is none."""
        records = self._read_records()
        is_child = (records[:, DEPTH] == self._depth + 1) & (records[:, self._depth] == self._node)
        (found,) = (is_child & (records[:, TOKEN] == token)).nonzero()
        if not len(found):
            self._speculation.record(self._verified.draft.sizes.item(), self._depth + 1)
            return False
        self._node = int(found[0])
        self._depth += 1
        return True

    def keep(self, memory: Memory) -> None:
        """Count the node that it has reached as computed."""
        (sequence,) = self._verified.sequences
        if self._node != self._depth or sequence.states:
            stacked = np.zeros((len(Accepted._fields), 1, MAX_NODES), np.int64)
            accepted = Accepted(*stacked)
            accepted.nodes[0, self._depth] = self._node
            accepted.slots[0, self._depth] = sequence.seq_len
            device = self._verified.draft.cu_nodes.device
            self._speculation.keep(self._verified, upload(stacked, device))
        memory.accept(sequence, 1)
