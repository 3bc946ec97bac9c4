"""A table of the model's own top candidates for the token after the last none, one or two.

Every pass has logits for all its nodes, the rejected ones too, so the table needs no training
("token recycling", arXiv 2408.08696). An *entry* is a running average for one such context. An
entry that is stale, or that two threads have written at once, only makes a poor guess.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.drafts.nodes import CERTAIN, CHANCE, PREVIOUS, SEQ_LEN, TOKEN, WIDTH, Trees
from hfaccel.kernels.runtime import constant, jit, next_power_of_two, tl

NUM_CANDIDATES = constant(16)
NUM_ORDERS = constant(3)  # An entry's order is the length of its context.
MAX_ENTRIES = 1 << 16  # Of each order.
# Only the best token of each remainder by this can be a candidate, which spares a sort.
NUM_CLASSES = constant(512)


class Learning(NamedTuple):
    temperature: float = 2.0  # The same words in another text are followed less surely.
    forgetting: tuple[float, float, float] = (0.005, 0.05, 0.15)  # By order, at a root.


LEARNING = Learning()


class CandidateTable(NamedTuple):
    """Entry 0 has no context. Then come those of one token, and as many of two."""

    tags: Tensor  # [entries] int32. A hash of the context, or 0 for none as yet.
    totals: Tensor  # [entries] Of all the weights, with those of candidates that were dropped.
    tokens: Tensor  # [entries, NUM_CANDIDATES] int32
    weights: Tensor  # [entries, NUM_CANDIDATES]

    @classmethod
    def empty(cls, vocab_size: int, device: torch.device) -> CandidateTable:
        count = 1 + 2 * min(next_power_of_two(8 * vocab_size), MAX_ENTRIES)
        shapes = [(count,), (count,), (count, int(NUM_CANDIDATES)), (count, int(NUM_CANDIDATES))]
        dtypes = (torch.int32, torch.float32, torch.int32, torch.float32)
        with torch.inference_mode(False):
            pairs = zip(shapes, dtypes, strict=True)
            return cls._make(torch.zeros(x, dtype=dtype, device=device) for x, dtype in pairs)

    @property
    def per_order(self) -> int:
        return len(self.tags) // 2


def find_entry_reference(order: int, token: int, previous: int, per_order: int) -> tuple[int, int]:
    key = (0, token, (previous * 1_000_003 + token) * 40_503 % 2_147_483_647)[order]
    return (1 + (order - 1) * per_order + key % per_order if order else 0), key + 1


@jit()
def find_entry(
    order: tl.tensor, token: tl.tensor, previous: tl.tensor, per_order: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a context's entry and its tag. Tokens are int64."""
    pair = (previous * 1_000_003 + token) * 40_503 % 2_147_483_647
    key = tl.where(order == 0, 0, tl.where(order == 1, token, pair))
    return tl.where(order == 0, 0, 1 + (order - 1) * per_order + key % per_order), key + 1


def learn_candidates_reference(table: CandidateTable, trees: Trees, logits: Tensor) -> None:
    """The table is on a CPU."""
    padded = F.pad(logits.float(), (0, -logits.shape[1] % int(NUM_CLASSES)), value=-torch.inf)
    scores, turns = (
        padded.nan_to_num(-1e30, 1e30, -1e30).unflatten(1, (-1, int(NUM_CLASSES))).max(1)
    )
    scores, classes = scores.topk(int(NUM_CANDIDATES))
    top_tokens = (turns.gather(1, classes) * int(NUM_CLASSES) + classes).tolist()
    shares = (scores / LEARNING.temperature).softmax(1).tolist()
    tags, totals, tokens, weights = (x.numpy() for x in table)
    written = set()
    for record, top, own_shares in zip(trees.records.tolist(), top_tokens, shares, strict=False):
        trust = (record[CHANCE] / int(CERTAIN)) ** 0.5
        for order, forgetting in enumerate(LEARNING.forgetting if record[SEQ_LEN] else ()):
            context = (record[TOKEN], record[PREVIOUS])
            entry, tag = find_entry_reference(order, *context, table.per_order)
            if entry in written:
                continue
            written.add(entry)
            kept = (1 - forgetting * trust) * (tags[entry] == tag)
            merged = {token: share * trust for token, share in zip(top, own_shares, strict=True)}
            for token, weight in zip(tokens[entry].tolist(), weights[entry].tolist(), strict=True):
                merged[token] = merged.get(token, 0) + weight * kept
            best = sorted(merged, key=merged.__getitem__, reverse=True)[:NUM_CANDIDATES]
            tokens[entry] = best
            weights[entry] = np.array([merged[token] for token in best])
            totals[entry] = totals[entry] * kept + trust
            tags[entry] = tag


def learn_candidates(table: CandidateTable, trees: Trees, logits: Tensor) -> None:
    """Take the contiguous logits of the first nodes. Of those with one entry, the first writes."""
    _learn_candidates[(len(logits),)](
        tuple(table),
        table.per_order,
        trees.records,
        logits,
        VOCAB_SIZE=logits.shape[1],
        TEMPERATURE=LEARNING.temperature,
        FORGETTING=LEARNING.forgetting,
        num_warps=8,
        enable_fp_fusion=True,
    )


@jit("per_order")
def _learn_candidates(
    table: tl.tuple,
    per_order: tl.tensor,
    records: tl.tensor,
    logits: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TEMPERATURE: tl.constexpr,
    FORGETTING: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64)
    record = records + node * WIDTH
    if tl.load(record + SEQ_LEN) == 0:
        return
    token = tl.load(record + TOKEN)
    previous = tl.load(record + PREVIOUS)
    trust = tl.sqrt(tl.load(record + CHANCE).to(tl.float32) / CERTAIN)

    # The first half of the lanes has the new candidates, and the second an entry's.
    lane = tl.arange(0, 2 * NUM_CANDIDATES)
    is_new = lane < NUM_CANDIDATES
    top, scores = _top_tokens(logits + node * VOCAB_SIZE, lane, VOCAB_SIZE)
    shares = tl.where(is_new, tl.exp((scores - tl.max(scores)) / TEMPERATURE), 0.0)
    shares *= trust / tl.sum(shares)

    for order in tl.static_range(NUM_ORDERS):
        entry, tag = find_entry(order, token, previous, per_order)
        if _is_first_with(entry, order, records, node, per_order):
            kept = tl.where(tl.load(table[0] + entry) == tag, 1 - FORGETTING[order] * trust, 0.0)
            total = tl.load(table[1] + entry) * kept + trust
            old = entry * NUM_CANDIDATES + lane - NUM_CANDIDATES
            tokens = tl.where(is_new, top, tl.load(table[2] + old, ~is_new, 0))
            weights = shares + tl.load(table[3] + old, ~is_new, 0.0) * kept
            weights = merge_equal(tokens, weights)
            is_ahead = (weights[None, :] > weights[:, None]) | (
                (weights[None, :] == weights[:, None]) & (lane[None, :] < lane[:, None])
            )
            rank = tl.sum(is_ahead.to(tl.int32), 1)
            tl.debug_barrier()
            tl.store(table[0] + entry, tag)
            tl.store(table[1] + entry, total)
            tl.store(table[2] + entry * NUM_CANDIDATES + rank, tokens, rank < NUM_CANDIDATES)
            tl.store(table[3] + entry * NUM_CANDIDATES + rank, weights, rank < NUM_CANDIDATES)


@jit()
def merge_equal(tokens: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Give each token's first lane the sum of its weights, and its other lanes -1."""
    lane = tl.arange(0, tokens.shape[0])
    is_same = tokens[:, None] == tokens[None, :]
    is_first = tl.min(tl.where(is_same, lane[None, :], tokens.shape[0]), 1) == lane
    return tl.where(is_first, tl.sum(tl.where(is_same, weights[None, :], 0.0), 1), -1.0)


@jit()
def _top_tokens(
    logits: tl.tensor, lane: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Put the best tokens and their scores into the first lanes."""
    offsets = tl.arange(0, 16)[:, None] * NUM_CLASSES + tl.arange(0, NUM_CLASSES)[None, :]
    best = tl.full(offsets.shape, -1e30, tl.float32)
    best_tokens = offsets
    for start in range(0, VOCAB_SIZE, 16 * NUM_CLASSES):
        score = tl.load(logits + start + offsets, start + offsets < VOCAB_SIZE, float("-inf"))
        is_better = score.to(tl.float32) > best  # Never for NaN.
        best = tl.where(is_better, tl.minimum(score.to(tl.float32), 1e30), best)
        best_tokens = tl.where(is_better, start + offsets, best_tokens)

    # A score's bits, made to sort as integers do, and below them the token.
    bits = best.to(tl.int32, bitcast=True)
    keys = tl.max((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | best_tokens, 0)
    lowest = tl.min(keys)
    top = lowest + tl.zeros_like(lane)
    for rank in range(NUM_CANDIDATES):
        key = tl.max(keys)
        top = tl.where(lane == rank, key, top)
        keys = tl.where(keys == key, lowest, keys)
    top_bits = (top >> 32).to(tl.int32)
    scores = (top_bits ^ ((top_bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    return top.to(tl.int32), scores


@jit()
def _is_first_with(
    entry: tl.tensor, order: tl.constexpr, records: tl.tensor, node: tl.tensor, per_order: tl.tensor
) -> tl.tensor:
    count = 0
    for start in range(0, node.to(tl.int32), 128):
        others = start + tl.arange(0, 128)
        record = records + others * WIDTH
        is_live = tl.load(record + SEQ_LEN, others < node, 0) > 0
        context = (tl.load(record + TOKEN, is_live, 0), tl.load(record + PREVIOUS, is_live, 0))
        entries, _ = find_entry(order, context[0], context[1], per_order)
        count += tl.sum((is_live & (entries == entry)).to(tl.int32))
    return count == 0
