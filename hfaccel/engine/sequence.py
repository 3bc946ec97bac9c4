"""The record of one row: its tokens, its KV, and how far its answer has got."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.recurrent_state import StateTable
from hfaccel.engine.drafts.repeats import Repeats
from hfaccel.engine.sampler import Sampler
from hfaccel.engine.usage import Usage

UNKNOWN_ID = -1  # Of a token that the host has never read. Lower ids are those of `Embedded`.
NO_SLOT = -1
_NO_POSITIONS = np.zeros(0, np.int64)


class Embedded(NamedTuple):
    """Those of a sequence's tokens that were given as embeddings, such as an image's."""

    tokens: np.ndarray  # Their places in the sequence, in order.
    embeds: Tensor  # [tokens, embedding_size]
    axes: np.ndarray | None  # [tokens, 3] Their positions, for multimodal RoPE.
    deep_features: Tensor | None  # See `BatchInfo`.
    lookaheads: np.ndarray | None = None  # [tokens, cache groups] See `AttentionMetadata`.

    def between(self, begin: int, end: int) -> Embedded:
        own = slice(*self.tokens.searchsorted([begin, end]).tolist())
        return Embedded._make(None if x is None else x[own] for x in self)  # type: ignore[index]

    def run_after(self, token: int) -> int:
        """Count the later tokens that this one sees. They have to be computed in its pass."""
        own = self.between(token, token + 1).lookaheads
        return 0 if own is None else int(own.max(initial=0))

    def moved(self, distance: int) -> Embedded:
        return self._replace(tokens=self.tokens + distance)


class Beginning(NamedTuple):
    """A sequence's first tokens, which another computes."""

    source: Sequence
    length: int


@dataclass(eq=False, frozen=True)
class StopRule:
    """A criterion that treats each row alone, and reads only its last tokens."""

    criterion: Callable[[Tensor, Any], Tensor]
    num_tokens: int


@dataclass(eq=False, slots=True)
class Request:
    """What an owner asks for its sequences."""

    usage: Usage
    sampler: Sampler | None = None
    is_awaited: bool = False  # The owner is given `logits`, in its own thread, and chooses.
    max_new_tokens: float = math.inf
    eos_token_ids: frozenset[int] = frozenset()
    stop_rules: tuple[StopRule, ...] = ()
    # Called when a sequence ends or has `logits`. With `streams`, also when it has new tokens.
    notify: Callable[[Sequence], None] | None = None
    streams: bool = False
    keeps_kv: bool = False  # After the end. The scheduler clears this if it needs the room.
    owner: object = None  # Tells the calls apart that count towards one `usage`.


NO_REQUEST = Request(Usage())


@dataclass(eq=False, slots=True)
class Sequence:
    """One row, without padding. Nothing here assumes that rows advance together."""

    # Its tokens.
    ids: array[int] = field(default_factory=lambda: array("q"))  # The prompt, then the answer.
    prompt_len: int = 0
    positions: np.ndarray = field(default_factory=lambda: _NO_POSITIONS)  # Later ones count on.
    embedded: Embedded | None = None  # For as long as those tokens may have to be computed.
    num_outputs: int = 1  # Hidden states are wanted for so many of the last tokens.
    slot: int = NO_SLOT  # Where the device has the newest token, until that reaches `ids`.
    # Each (token, size): before that token, a sliding window counts `size` tokens that are absent.
    gaps: tuple[tuple[int, int], ...] = ()

    # Its KV.
    seq_len: int = 0  # The tokens whose keys and values are in the cache.
    block_tables: list[BlockTable] = field(default_factory=list)  # One per cache group.
    states: list[StateTable] = field(default_factory=list)  # One per group of recurrent layers.
    rollback_len: int | None = None  # Set if it may be truncated, as far back as this length.
    num_stored: int = 0  # The tokens that the prefix cache has been offered.
    # The lengths at which a prefill stops, for others to take its recurrent state.
    checkpoints: set[int] = field(default_factory=set)
    beginning: Beginning | None = None  # Set while it waits for that.

    # Its answer.
    request: Request = NO_REQUEST
    row: int = 0  # In the caller's batch.
    # What callbacks are shown of the prompt. Sequences with the same object have the same prompt.
    shown_prompt: np.ndarray | None = None
    logprobs: list[float] = field(default_factory=list)
    logits: Tensor | None = None  # For `notify` to take. They stay while the owner is awaited.
    repeats_itself: Repeats | None = None  # Set once it may draft. It has to see every token.
    is_done: bool = False
    error: BaseException | None = None

    @property
    def answer(self) -> array[int]:
        return self.ids[self.prompt_len :]

    @property
    def answer_len(self) -> int:
        """How many tokens of the answer have reached the host."""
        return len(self.ids) - self.prompt_len

    @property
    def num_answered(self) -> int:
        return len(self.ids) - self.prompt_len + (self.slot >= 0)

    @property
    def tokens_left(self) -> float:
        return self.request.max_new_tokens - self.num_answered

    @property
    def num_missing(self) -> int:
        """How many of its tokens have no KV yet. For a sequence that is decoding, one."""
        return len(self.ids) + (self.slot >= 0) - self.seq_len

    @property
    def num_to_checkpoint(self) -> float:
        later = (x - self.seq_len for x in self.checkpoints if x > self.seq_len)
        return min(later, default=math.inf)

    def repeats(self, other: Sequence) -> bool:
        """Whether it can take the other's KV, once that has computed the prompt."""
        is_same = self.shown_prompt is other.shown_prompt and self.shown_prompt is not None
        return is_same and not (self.seq_len or self.num_answered or other.num_answered)

    def position_of(self, token: int) -> int:
        given = self.positions
        return given.item(token) if token < len(given) else given.item(-1) + 1 + token - len(given)

    def positions_of(self, begin: int, end: int) -> np.ndarray:
        given = self.positions[begin:end]
        if (num_later := end - begin - len(given)) == 0:
            return given
        return np.concatenate([given, self.position_of(end - num_later) + np.arange(num_later)])

    def shown_ids(self, num_tokens: int = 0) -> np.ndarray:
        """Return what processors and criteria are shown, or only its last `num_tokens`."""
        assert self.shown_prompt is not None
        first = max(len(self.ids) - num_tokens, self.prompt_len) if num_tokens else self.prompt_len
        return np.concatenate([self.shown_prompt[-num_tokens:], self.ids[first:]])[-num_tokens:]

    def give(self, ids: np.ndarray, positions: np.ndarray | None = None) -> None:
        """Add tokens that are not its own choice. They and all before them become the prompt."""
        if positions is not None:
            self.positions = np.concatenate([self.positions_of(0, len(self.ids)), positions])
        self.ids.frombytes(ids.astype(np.int64, copy=False).tobytes())
        self.prompt_len = len(self.ids)

    def end_request(self) -> None:
        """Forget the owner, which a returned cache must not keep alive."""
        self.request = NO_REQUEST
        self.slot = NO_SLOT
        self.is_done = False
        self.shown_prompt = self.repeats_itself = self.error = None

    def share_kv(self, other: Sequence) -> None:
        """Take the other's blocks, which are copied when either writes to them."""
        self.block_tables = [table.fork() for table in other.block_tables]
        self.states = [table.fork(other.seq_len) for table in other.states]
        self.seq_len = other.seq_len
        self.num_stored = other.num_stored

    def share_beginning(self, beginning: Beginning) -> None:
        self.beginning = None
        self.drop_kv()
        self.share_kv(beginning.source)
        self.drop_kv(beginning.length)

    def fork(self) -> Sequence:
        copy = replace(self, ids=self.ids[:], logprobs=[])
        copy.share_kv(self)
        return copy

    def drop_kv(self, seq_len: int = 0) -> None:
        """Keep the KV of at most `seq_len` tokens, and free any blocks reserved beyond them.

        Recurrent state can go back only to 0, or to where the latest passes began.
        """
        self.seq_len = seq_len = min(self.seq_len, seq_len)
        self.num_stored = min(self.num_stored, seq_len)
        for table in self.block_tables:
            table.truncate(seq_len)
        for state in self.states:
            state.keep_only(seq_len)
            state.drop_ahead()

    def truncate(self, num_tokens: int) -> None:
        """Forget the tokens after the first `num_tokens`."""
        self.drop_kv(num_tokens)
        del self.ids[num_tokens:]
        self.prompt_len = len(self.ids)
        self.positions = self.positions[:num_tokens]
        self.embedded = None
        if self.gaps:
            self.gaps = tuple(gap for gap in self.gaps if gap[0] < num_tokens)

    def window_starts(self, tokens: np.ndarray, window: int) -> np.ndarray:
        """Return the first token that each of `tokens` sees through a sliding window."""
        if not self.gaps:
            return np.maximum(tokens + 1 - window, 0)
        strides = np.ones(max(int(tokens.max()), self.gaps[-1][0]) + 1, np.int64)
        after_gap, sizes = np.array(self.gaps).T
        strides[after_gap] += sizes
        distances = strides.cumsum()
        return distances.searchsorted(distances[tokens] + 1 - window)
