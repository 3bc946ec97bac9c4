"""Computes every token's hidden state, once for all the sequences that begin with it."""

from collections import defaultdict
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine import scheduler
from hfaccel.engine.beginnings import find_beginnings
from hfaccel.engine.engine import Engine
from hfaccel.engine.prefix_cache import PrefixCache
from hfaccel.engine.runner import Runner
from hfaccel.engine.sequence import Beginning, Sequence
from hfaccel.kernels.runtime import upload


def compute_all(
    runner: Runner, sequences: list[Sequence], kept: PrefixCache | None, keeps_kv: bool
) -> Tensor:
    """Compute sequences that have tokens and no KV. Returns all their hidden states, packed.

    `kept` has hidden states beside its KV. If nobody `keeps_kv`, it is held for a part at a time.
    """
    beginnings = find_beginnings({x: len(x.ids) for x in sequences})
    parts = [sequences] if keeps_kv else _parts_of(sequences, beginnings)
    if len(parts) == 1:
        return _compute_part(runner, sequences, beginnings, {}, kept)
    last_uses = {x: number for number, part in enumerate(parts) for x in part}
    last_uses |= {beginnings[x].source: last_uses[x] for x in chain(*parts) if x in beginnings}
    states: dict[Sequence, Tensor] = {}
    holding: list[Sequence] = []
    for number, part in enumerate(parts):
        packed = _compute_part(runner, part, beginnings, states, kept)
        states.update(zip(part, packed.split([x.seq_len for x in part]), strict=True))
        holding += part
        for sequence in holding:
            if last_uses[sequence] == number:
                sequence.drop_kv()
        holding = [x for x in holding if x.seq_len]
    return torch.cat([states[x] for x in sequences])


def _parts_of(
    sequences: list[Sequence], beginnings: dict[Sequence, Beginning]
) -> list[list[Sequence]]:
    """Cut them into about a pass's worth each. Those that share a beginning follow its source."""
    followers = defaultdict(list)
    for sequence, beginning in beginnings.items():
        followers[beginning.source].append(sequence)
    unplaced = [x for x in reversed(sequences) if x not in beginnings]
    parts: list[list[Sequence]] = []
    room = 0
    while unplaced:
        sequence = unplaced.pop()
        unplaced += followers[sequence]
        count = len(sequence.ids) - (beginnings[sequence].length if sequence in beginnings else 0)
        if count > room:
            parts.append([])
            room = scheduler.MAX_PREFILL_TOKENS
        parts[-1].append(sequence)
        room -= count
    return parts


def _compute_part(
    runner: Runner,
    sequences: list[Sequence],
    beginnings: dict[Sequence, Beginning],
    earlier: dict[Sequence, Tensor],
    kept: PrefixCache | None,
) -> Tensor:
    """Nothing is evicted. `earlier` has the hidden states of any sources in other parts."""
    beginnings = {x: beginnings[x] for x in sequences if x in beginnings}
    parts: list[Tensor] = []
    places = dict.fromkeys(sequences, np.zeros(0, np.int64))  # Of each one's states, in `parts`.

    def note(owners: list[Sequence], counts: list[int], states: Tensor) -> None:
        end = sum(map(len, parts))
        for sequence, count in zip(owners, counts, strict=True):
            places[sequence] = np.concatenate([places[sequence], np.arange(end, end + count)])
            end += count
        parts.append(states)

    if kept:
        least = [beginnings[x].length + 1 if x in beginnings else 1 for x in sequences]
        for sequence, states in kept.restore_with_states(sequences, least):
            beginnings.pop(sequence, None)
            note([sequence], [len(states)], states)
    waiting = sequences
    while waiting:
        unfinished = set(waiting)
        ready = [
            x for x in waiting if x not in beginnings or beginnings[x].source not in unfinished
        ]
        for sequence in filter(beginnings.__contains__, ready):
            source, length = beginnings[sequence]
            sequence.share_beginning(beginnings[sequence])
            if source in earlier:
                note([sequence], [length], earlier[source][:length])
            else:
                places[sequence] = places[source][:length]
        if lacking := [x for x in ready if x.num_missing]:
            counts = [x.num_missing for x in lacking]
            note(lacking, counts, _compute(runner, lacking))
        unfinished.difference_update(ready)
        waiting = [x for x in waiting if x in unfinished]

    order = np.concatenate([places[x] for x in sequences])
    packed = parts[0] if len(parts) == 1 else torch.cat(parts)
    if not np.array_equal(order, np.arange(len(packed))):
        packed = packed[upload(order, packed.device)]
    if kept:
        for sequence, states in zip(
            sequences, packed.split([x.seq_len for x in sequences]), strict=True
        ):
            kept.store(sequence, states)
    return packed


def _compute(runner: Runner, sequences: list[Sequence]) -> Tensor:
    engine = Engine(runner)
    engine.scheduler.evicts = False
    for sequence in sequences:
        sequence.num_outputs = sequence.num_missing
    states = engine.compute(sequences)
    assert states is not None
    return states
