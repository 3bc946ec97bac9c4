"""Computes every token's hidden state, once for all the sequences that begin with it."""

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.beginnings import find_beginnings
from hfaccel.engine.engine import Engine
from hfaccel.engine.prefix_cache import PrefixCache
from hfaccel.engine.runner import Runner
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.runtime import upload


def compute_all(runner: Runner, sequences: list[Sequence], kept: PrefixCache | None) -> Tensor:
    """Compute sequences that have tokens and no KV. Returns all their hidden states, packed.

    Nothing is evicted. `kept` has hidden states beside its KV.
    """
    beginnings = find_beginnings({x: len(x.ids) for x in sequences})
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
