"""Finds the prompts that begin alike, so that their first tokens are computed only once."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from hfaccel.engine.sequence import Beginning, Sequence

MIN_SHARED_TOKENS = 16  # Fewer do not repay the copy of a block, and another pass.


class _Link(NamedTuple):
    sequence: Sequence
    start: int  # It computes its tokens from here on.
    shared_len: int  # With the link before it.


def find_beginnings(limits: dict[Sequence, int], multiple: int = 1) -> dict[Sequence, Beginning]:
    """Say which sequences gain by another's KV. Each may share its limit's worth of tokens."""
    groups = defaultdict(list)
    for sequence, limit in limits.items():
        if limit >= MIN_SHARED_TOKENS:
            groups[sequence.ids[:MIN_SHARED_TOKENS].tobytes()].append(sequence)
    beginnings: dict[Sequence, Beginning] = {}
    for group in groups.values():
        if len(group) > 1:
            beginnings |= _find_in_group({x: _tokens(x, limits[x]) for x in group}, multiple)
    return beginnings


def _find_in_group(tokens: dict[Sequence, np.ndarray], multiple: int) -> dict[Sequence, Beginning]:
    """In sorted order, each shares the most with its neighbour. Find who computes that part."""
    beginnings = {}
    chain: list[_Link] = []  # Those that compute the latest one's tokens, in turn.
    for sequence in sorted(tokens, key=lambda x: tokens[x].tobytes()):
        length = _common_tokens(tokens[sequence], tokens[chain[-1].sequence]) if chain else 0
        length -= length % multiple
        while chain and length < chain[-1].start + MIN_SHARED_TOKENS:
            length = min(length, chain.pop().shared_len)
        gains = length >= sequence.seq_len + MIN_SHARED_TOKENS
        if gains:
            beginnings[sequence] = Beginning(chain[-1].sequence, length)
        chain.append(_Link(sequence, length if gains else sequence.seq_len, length))
    return beginnings


class RunningPrompts:
    """Those whose KV later sequences of the same owner can take."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, dict[Sequence, None]] = {}
        self._keys: dict[Sequence, list[Hashable]] = {}

    def add(self, sequence: Sequence) -> None:
        self._keys[sequence] = keys = _keys_of(sequence)
        for key in keys:
            self._by_key.setdefault(key, {})[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        for key in self._keys.pop(sequence, ()):
            del self._by_key[key][sequence]
            if not self._by_key[key]:
                del self._by_key[key]

    def find(self, sequence: Sequence, limit: int) -> Beginning | None:
        keys = reversed(_keys_of(sequence))
        if not (alike := next(filter(None, map(self._by_key.get, keys)), None)):
            return None
        source = next(reversed(alike))
        computed = min(source.seq_len, source.prompt_len)
        length = _common_tokens(_tokens(sequence, limit), _tokens(source, computed))
        return Beginning(source, length) if length >= sequence.seq_len + MIN_SHARED_TOKENS else None


def _keys_of(sequence: Sequence) -> list[Hashable]:
    """Hash its first 16, 32, 64, ... tokens. Between two owners' calls, weights may change."""
    owner = sequence.request.owner or sequence.request.usage
    doublings = (sequence.prompt_len // MIN_SHARED_TOKENS).bit_length()
    firsts = (sequence.ids[: MIN_SHARED_TOKENS << x] for x in range(doublings))
    return [(owner, hash(ids.tobytes())) for ids in firsts]


def _tokens(sequence: Sequence, count: int) -> np.ndarray:
    """Return [tokens, 2]: ids and positions. It stops at a gap, which changes KV too."""
    count = min(count, sequence.gaps[0][0]) if sequence.gaps else count
    return np.stack([np.array(sequence.ids[:count]), sequence.positions_of(0, count)], 1)


def _common_tokens(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    return int(np.append((first[:size] != second[:size]).any(1), True).argmax())
