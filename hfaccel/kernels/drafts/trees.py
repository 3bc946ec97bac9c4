"""Drafts each row's tree: it adds the likeliest node, again and again.

A node's children are the table's candidates, and the next token of the row's *chain*. That is what
followed the longest earlier match of the row's last tokens, or else an assistant's draft. So where
the text repeats, the tree is one long path.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.kernels.drafts.nodes import (
    CERTAIN,
    CHANCE,
    DEPTH,
    MAX_NODES,
    NOISE_ROW,
    NUM_ANSWERED,
    NUM_CACHED,
    NUM_COUNTERS,
    PLACE,
    PREVIOUS,
    SEQ_LEN,
    TEXT_LEN,
    TOKEN,
    TOKENS_LEFT,
    WIDTH,
    Rows,
    Trees,
)
from hfaccel.kernels.drafts.table import (
    NUM_CANDIDATES,
    NUM_ORDERS,
    CandidateTable,
    find_entry,
    find_entry_reference,
    merge_equal,
)
from hfaccel.kernels.runtime import constant, jit, tl

MAX_MATCH = constant(32)
MAX_VOCAB_SIZE = 1 << 20
_TOKEN_MASK = constant(MAX_VOCAB_SIZE - 1)


class Guessing(NamedTuple):
    """These suit SmolLM2's answers to other prompts than the benchmark's."""

    votes: tuple[float, float, float] = (0.3, 1.0, 1.5)  # Of each order's entry.
    coverage: tuple[float, float, float] = (0.2, 0.5, 0.7)  # How often the best order has a hit.
    noise_power: float = 0.5  # At a temperature of 1.


GUESSING = Guessing()


class DraftNoise(NamedTuple):
    """The noise with which the rows' next tokens will be sampled. It tells likely winners."""

    values: Tensor | None  # [rows, steps, vocab_size] None if the drafter cannot read them.
    num_steps: int = 1  # A row's step s is at s % num_steps.
    temperature: float = 0.0

    @property
    def power(self) -> float:
        return min(GUESSING.noise_power * self.temperature, 0.75)


class Drafting(NamedTuple):
    """What the host asks of one pass."""

    cu_nodes: Tensor  # [rows + 1] Where each row's nodes begin.
    origins: Tensor  # [rows] Added to a node's index in its sequence, this gives its place.
    rates: Tensor  # By a match's bit length: how often it goes on, in parts of `CERTAIN`.
    vocab_size: int
    may_branch: bool
    noise: DraftNoise
    given: Tensor | None = None  # [rows, MAX_NODES] Chains that are taken for certain.


def draft_trees_reference(
    trees: Trees, rows: Rows, table: CandidateTable, drafting: Drafting
) -> None:
    """All are on a CPU."""
    bounds = drafting.cu_nodes.tolist()
    rates = (drafting.rates / int(CERTAIN)).tolist()
    noise = drafting.noise
    records = trees.records.numpy()
    for row, (text_len, num_cached, num_answered, tokens_left) in enumerate(rows.counters.tolist()):
        text = rows.text[row, :text_len].numpy()
        match, source = _longest_match_reference(text)
        chain = np.resize(text[source:], MAX_NODES)
        chain = chain if drafting.given is None else drafting.given[row].numpy()
        first = bounds[row]
        # Each has its chance negated, its parent's path, its token, and whether it is the chain's.
        frontier: list[tuple[float, list[int], int, bool]] = [(-1.0, [], int(text[-1]), True)]
        for node in range(first, min(bounds[row + 1], first + tokens_left)):
            chance, path, token, is_chain = heapq.heappop(frontier)
            depth = len(path)
            previous = int(records[path[-1], TOKEN] if path else text[max(text_len - 2, 0)])
            step = (num_answered + depth) % noise.num_steps
            records[node, :MAX_NODES] = [*path, node] + [first] * (MAX_NODES - 1 - depth)
            records[node, DEPTH] = depth
            records[node, SEQ_LEN] = num_cached + depth + 1
            records[node, TOKEN] = token
            records[node, PREVIOUS] = previous
            records[node, CHANCE] = -chance * int(CERTAIN)
            records[node, PLACE] = int(drafting.origins[row]) + num_cached + depth
            records[node, NOISE_ROW] = row * noise.num_steps + step

            rate = rates[min(match + depth, int(MAX_MATCH)).bit_length()] if match else 0.0
            rate = is_chain * (rate if drafting.given is None else 1.0)
            shares = _candidates_reference(table, token, previous, 1 - rate, drafting.vocab_size)
            shares[next_in_chain := int(chain[depth]) % drafting.vocab_size] += rate
            if noise.values is not None:
                shares = _with_noise_reference(shares, noise.values[row, step].numpy(), noise.power)
            frontier = frontier if drafting.may_branch else []
            for child, share in shares.items():
                goes_on = is_chain and child == next_in_chain
                heapq.heappush(frontier, (chance * share, [*path, node], child, goes_on))


def _longest_match_reference(text: np.ndarray) -> tuple[int, int]:
    ends = np.arange(1, len(text))
    found = (0, 0)
    for length in range(1, min(int(MAX_MATCH), len(text)) + 1):
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-length]]
        if not len(ends):
            break
        found = (length, int(ends[-1]))
    return found


def _candidates_reference(
    table: CandidateTable, token: int, previous: int, scale: float, vocab_size: int
) -> dict[int, float]:
    tags, totals, tokens, weights = (x.numpy() for x in table)
    found = (find_entry_reference(x, token, previous, table.per_order) for x in range(NUM_ORDERS))
    entries = {order: entry for order, (entry, tag) in enumerate(found) if tags[entry] == tag}
    shares: dict[int, float] = defaultdict(float)
    for order, entry in entries.items():
        vote = GUESSING.votes[order] / sum(GUESSING.votes[x] for x in entries)
        factor = scale * vote * GUESSING.coverage[max(entries)] / max(float(totals[entry]), 1e-6)
        for child, weight in zip(tokens[entry].tolist(), weights[entry].tolist(), strict=True):
            shares[child % vocab_size] += min(weight * factor, 1.0)
    return shares


def _with_noise_reference(
    shares: dict[int, float], noise: np.ndarray, power: float
) -> dict[int, float]:
    luck = np.maximum(noise.take([*shares], mode="clip"), 1e-6) ** -power / math.gamma(1 - power)
    weights = np.array([*shares.values()]) * luck
    rest = max(1 - sum(shares.values()), 1e-6)
    return dict(zip(shares, (weights / (weights.sum() + rest)).tolist(), strict=True))


def draft_trees(trees: Trees, rows: Rows, table: CandidateTable, drafting: Drafting) -> None:
    """Fill in empty trees. A row gets no more nodes than it has tokens left."""
    noise = drafting.noise
    _draft_trees[(len(rows.text),)](
        trees.records,
        rows.text,
        rows.text.stride(0),
        rows.counters,
        tuple(table),
        table.per_order,
        drafting.cu_nodes,
        drafting.origins,
        drafting.rates,
        drafting.given,
        drafting.vocab_size,
        int(drafting.may_branch),
        noise.values,
        noise.num_steps,
        1 if noise.values is None else noise.values.shape[2],
        noise.power,
        math.gamma(1 - noise.power),
        NODES=MAX_NODES,
        VOTES=GUESSING.votes,
        COVERAGE=GUESSING.coverage,
        enable_fp_fusion=True,
    )


@jit(
    "text_stride", "per_order", "origins", "rates", "vocab_size", "may_branch", "num_steps",
    "noise_size",
)  # fmt: skip
def _draft_trees(
    records: tl.tensor,
    text: tl.tensor,
    text_stride: tl.tensor,
    counters: tl.tensor,
    table: tl.tuple,
    per_order: tl.tensor,
    cu_nodes: tl.tensor,
    origins: tl.tensor,
    rates: tl.tensor,
    given: tl.tensor,
    vocab_size: tl.tensor,
    may_branch: tl.tensor,
    noise: tl.tensor,
    num_steps: tl.tensor,
    noise_size: tl.tensor,
    noise_power: tl.tensor,
    mean_luck: tl.tensor,
    NODES: tl.constexpr,
    VOTES: tl.constexpr,
    COVERAGE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    text += row * text_stride
    counters += row * NUM_COUNTERS
    text_len = tl.load(counters + TEXT_LEN).to(tl.int32)
    num_answered = tl.load(counters + NUM_ANSWERED)
    first = tl.load(cu_nodes + row)
    count = tl.minimum(tl.load(cu_nodes + row + 1) - first, tl.load(counters + TOKENS_LEFT))
    match, source = _longest_match(text, text_len)

    # A candidate is one number, which sorts by its chance: from the top, the bits of that (31),
    # its parent (at 24), whether it is the chain's (at 20), and its token.
    # A node is one too: its ancestors and itself as bits (at 28), its depth (at 20), its token.
    own = tl.arange(0, NODES)
    lane = tl.arange(0, 4 * NUM_CANDIDATES)
    frontier = tl.full((NODES, 4 * NUM_CANDIDATES), -1, tl.int64)
    best = tl.load(text + text_len - 1).to(tl.int64) | (0x3F800000 << 32 | 1 << 20)
    before_root = tl.load(text + tl.maximum(text_len - 2, 0)).to(tl.int64) & _TOKEN_MASK
    nodes = tl.zeros((NODES,), tl.int64)
    previous_tokens = tl.zeros((NODES,), tl.int64)
    chances = tl.zeros((NODES,), tl.float32)
    for node in range(count.to(tl.int32)):
        parent = tl.sum(tl.where(own == (best >> 24 & 0xFF), nodes, 0))
        depth = tl.where(node == 0, 0, (parent >> 20 & 0xFF) + 1)
        previous = tl.where(node == 0, before_root, parent & _TOKEN_MASK)
        token = best & _TOKEN_MASK
        chance = (best >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        family = parent >> 28 | tl.full((), 1, tl.int64) << node
        nodes = tl.where(own == node, family << 28 | depth << 20 | token, nodes)
        previous_tokens = tl.where(own == node, previous, previous_tokens)
        chances = tl.where(own == node, chance, chances)

        if given is None:
            next_in_chain = tl.load(text + source + depth % (text_len - source))
            length = tl.minimum(match + depth, MAX_MATCH).to(tl.float32)
            bit_length = tl.maximum((length.to(tl.int32, bitcast=True) >> 23) - 126, 0)
            rate = tl.load(rates + bit_length, match > 0, 0).to(tl.float32) / CERTAIN
        else:
            next_in_chain = tl.load(given + row * NODES + depth).to(tl.int32)
            rate = 1.0
        next_in_chain = (next_in_chain & _TOKEN_MASK) % vocab_size
        is_chain = (best >> 20 & 1) == 1
        rate = tl.where(is_chain, rate, 0.0)
        children, shares = _candidates(table, per_order, token, previous, VOTES, COVERAGE)
        children = tl.where(children < 0, next_in_chain, children % vocab_size)
        shares = tl.where(lane == NUM_ORDERS * NUM_CANDIDATES, rate, shares * (1 - rate))
        if noise is not None:
            step = row * num_steps + (num_answered + depth) % num_steps
            drawn = tl.load(noise + step * noise_size + tl.minimum(children, noise_size - 1))
            rest = tl.maximum(1 - tl.sum(shares), 1e-6)
            shares *= tl.exp(-noise_power * tl.log(tl.maximum(drawn, 1e-6))) / mean_luck
            shares /= tl.sum(shares) + rest
        shares = merge_equal(children, shares)

        bits = (chance * tl.minimum(shares, 1.0)).to(tl.int32, bitcast=True).to(tl.int64)
        goes_on = (is_chain & (children == next_in_chain)).to(tl.int32)
        keys = tl.where(shares >= 0, bits << 32 | (node << 24 | goes_on << 20 | children), -1)
        frontier = tl.where((frontier == best) | (may_branch == 0), -1, frontier)
        frontier = tl.where(own[:, None] == node, keys[None, :], frontier)
        best = tl.max(frontier)

    is_live = own < count
    record = records + (first + own) * WIDTH
    depths = nodes >> 20 & 0xFF
    index = tl.load(counters + NUM_CACHED) + depths
    tl.store(record + DEPTH, depths, is_live)
    tl.store(record + SEQ_LEN, index + 1, is_live)
    tl.store(record + TOKEN, nodes & _TOKEN_MASK, is_live)
    tl.store(record + PREVIOUS, previous_tokens, is_live)
    tl.store(record + CHANCE, (chances * CERTAIN).to(tl.int64), is_live)
    tl.store(record + PLACE, tl.load(origins + row) + index, is_live)
    tl.store(record + NOISE_ROW, row * num_steps + (num_answered + depths) % num_steps, is_live)
    is_on_path = (nodes[:, None] >> (28 + own[None, :]) & 1) == 1
    is_beyond = is_live[:, None] & (own[None, :] > depths[:, None])
    tl.store(record[:, None] + depths[None, :], first + own[None, :], is_on_path)
    tl.store(record[:, None] + own[None, :], first, is_beyond)


@jit()
def _longest_match(text: tl.tensor, text_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the length of the longest earlier match of the last tokens, and its latest end."""
    best = tl.zeros((), tl.int64)
    for start in range(1, text_len, 1024):
        ends = start + tl.arange(0, 1024)
        matches = ends < text_len
        length = 0
        latest = 1
        while (latest > 0) & (length < tl.minimum(MAX_MATCH, text_len)):
            length += 1
            matches &= ends >= length
            matches &= tl.load(text + ends - length, matches) == tl.load(text + text_len - length)
            latest = tl.max(tl.where(matches, ends, 0))
            best = tl.maximum(
                best, tl.where(latest > 0, tl.cast(length, tl.int64) << 32 | latest, 0)
            )
    return (best >> 32).to(tl.int32), best.to(tl.int32)


@jit()
def _candidates(
    table: tl.tuple,
    per_order: tl.tensor,
    token: tl.tensor,
    previous: tl.tensor,
    VOTES: tl.constexpr,
    COVERAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each order's candidates in turn, with their shares. Lanes that have none get -1."""
    lane = tl.arange(0, 4 * NUM_CANDIDATES)
    order = lane // NUM_CANDIDATES
    entry, tag = find_entry(tl.minimum(order, NUM_ORDERS - 1), token, previous, per_order)
    is_found = (tl.load(table[0] + entry) == tag) & (order < NUM_ORDERS)
    total = tl.maximum(tl.load(table[1] + entry), 1e-6)
    tokens = tl.load(table[2] + entry * NUM_CANDIDATES + lane % NUM_CANDIDATES)
    weights = tl.load(table[3] + entry * NUM_CANDIDATES + lane % NUM_CANDIDATES)
    votes = tl.where(is_found, _by_order(order, VOTES), 0.0)
    coverage = tl.max(tl.where(is_found, _by_order(order, COVERAGE), 0.0))
    factor = votes * coverage * NUM_CANDIDATES / tl.maximum(tl.sum(votes), 1e-6) / total
    return tl.where(is_found, tokens, -1), tl.minimum(tl.maximum(weights, 0.0) * factor, 1.0)


@jit()
def _by_order(order: tl.tensor, VALUES: tl.constexpr) -> tl.tensor:
    return tl.where(order == 0, VALUES[0], tl.where(order == 1, VALUES[1], VALUES[2]))
