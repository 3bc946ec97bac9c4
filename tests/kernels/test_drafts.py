"""The drafter's kernels against their references, and trees against their paths one by one."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.delta_rule.state import StateLayout
from hfaccel.kernels.drafts import nodes
from hfaccel.kernels.drafts.accept import Accepted
from hfaccel.kernels.drafts.nodes import MAX_NODES, Rows, Trees
from hfaccel.kernels.drafts.table import CandidateTable
from hfaccel.kernels.drafts.trees import Drafting, DraftNoise
from hfaccel.kernels.operands import AttentionParams
from tests.helpers.attention import metadata_for
from tests.helpers.cards import has_fast_dot
from tests.helpers.pairs import DEVICE
from tests.helpers.trees import path_of, random_trees
from tests.kernels.delta_rule import cases

CPU = torch.device("cpu")
BACKENDS = [(TORCH, CPU), (TRITON, DEVICE)]
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
each_backend = pytest.mark.parametrize(("backend", "device"), BACKENDS, ids=["torch", "triton"])


def learnt(backend, device, vocab_size, num_passes=3, size=4):
    table, draw = CandidateTable.empty(vocab_size, device), random.Random(0)
    generator = torch.Generator().manual_seed(0)
    for _ in range(num_passes):
        trees = random_trees([3, 9], [size, size], draw, device)
        trees.records[size - 1] = 0
        logits = torch.randn(2 * size, vocab_size, generator=generator)
        logits[:, :5] += 3
        backend.learn_candidates(table, trees, logits.to(device))
    return table


def drafted(backend, device, table, texts, sizes, tokens_left=99, **options):
    text = torch.tensor([[*x, *[7] * (1200 - len(x))] for x in texts], dtype=torch.int32)
    counters = torch.tensor([[len(x), len(x) + 4, 3, tokens_left] for x in texts])
    rates = torch.tensor([0, 0.1, 0.3, 0.5, 0.8, 0.9, 0.95]) * int(nodes.CERTAIN)
    plan = (torch.tensor([0, *np.cumsum(sizes)]), torch.arange(len(texts)) * 64, rates.long())
    options = {"may_branch": True, "noise": DraftNoise(None)} | options
    drafting = Drafting(*(x.to(device) for x in plan), 90, **options)
    trees = Trees.empty(sum(sizes) + 2, device)
    rows = Rows(text.to(device), counters.to(device))
    backend.draft_trees(trees, rows, CandidateTable._make(x.to(device) for x in table), drafting)
    return trees.to(CPU)


@pytest.mark.parametrize("vocab_size", [90, 9000])
def test_learning(vocab_size):
    expected, actual = (learnt(*x, vocab_size) for x in BACKENDS)
    assert expected.tags.count_nonzero() > 10
    torch.testing.assert_close(tuple(x.cpu() for x in actual), tuple(expected))


@each_backend
def test_logits_that_are_no_numbers_leave_the_table_usable(backend, device):
    table, trees = CandidateTable.empty(9, device), random_trees([3], [3], random.Random(0), device)
    logits = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]], device=device).repeat(1, 9)
    backend.learn_candidates(table, trees, logits)
    assert table.weights.isfinite().all() and (table.tokens >= 0).all()


@pytest.mark.parametrize("case", ["greedy", "sampled", "chain", "last tokens"])
def test_drafting(case):
    table, draw = learnt(TORCH, CPU, 90, 12, 8), random.Random(1)
    texts = [[draw.randrange(5) for _ in range(length)] for length in (1, 12, 1100)]
    noise = torch.empty(3, 8, 90).exponential_(generator=torch.Generator().manual_seed(0))
    results = []
    for backend, device in BACKENDS:
        options = {
            "sampled": {"noise": DraftNoise(noise.to(device), 8, 0.7)},
            "chain": {"may_branch": False},
            "last tokens": {"tokens_left": 3},
        }
        results.append(drafted(backend, device, table, texts, [12, 2, 7], **options.get(case, {})))
    expected, actual = results
    chances = [x.records[:, int(nodes.CHANCE)] for x in results]
    assert (chances[0] - chances[1]).abs().max() <= 4
    chances[1].copy_(chances[0])
    assert torch.equal(actual.records, expected.records)
    assert actual.seq_lens.count_nonzero() == (8 if case == "last tokens" else 21)
    assert (actual.depths[:12].max() == 11) == (case == "chain")


@each_backend
def test_a_repeat_or_a_given_chain_is_followed_to_the_end(backend, device):
    table, text = CandidateTable.empty(90, CPU), [*range(20, 27)] * 6
    trees = drafted(backend, device, table, [text], [MAX_NODES])
    assert trees.tokens[:MAX_NODES].tolist() == (text[-1:] + text)[:MAX_NODES]
    assert path_of(trees, MAX_NODES - 1) == list(range(MAX_NODES))
    given = torch.arange(87, 87 + MAX_NODES, device=device)[None]
    trees = drafted(backend, device, learnt(TORCH, CPU, 90), [text], [5], given=given)
    assert trees.tokens[:5].tolist() == [26, 87, 88, 89, 0]


@each_backend
@pytest.mark.parametrize("seed", range(3))
def test_the_sampled_path_is_accepted(backend, device, seed):
    draw, sizes = random.Random(seed), [MAX_NODES, 3, 9]
    trees = random_trees([60, 5, 7], sizes, draw, device)
    trees.records[MAX_NODES : MAX_NODES + 3] = 0  # The second row has ended.
    paths = [path_of(trees, draw.randrange(MAX_NODES)), [], path_of(trees, draw.randrange(35, 44))]
    status = torch.full((3, sum(sizes)), 77, device=device)
    status[2] = torch.arange(sum(sizes)) % 2
    for path in paths:
        status[0, path[:-1]] = trees.tokens[path[1:]]
    counters = torch.tensor([[4, 60, 1, 50], [2, 5, 2, 0], [6, 7, 3, 9]])
    rows = Rows(torch.zeros(3, 40, dtype=torch.int32, device=device), counters.clone().to(device))
    bounds = torch.tensor([0, *np.cumsum(sizes)], device=device)
    accepted = Accepted(*backend.accept_paths(trees, rows, bounds, status))
    for row, path in enumerate(paths):
        tokens, count = status[0, path].tolist(), len(path)
        text_len, num_cached, num_answered, tokens_left = counters[row].tolist()
        assert accepted.tokens[row].tolist() == tokens + [-1] * (MAX_NODES - count)
        assert accepted.is_invalid[row, :count].tolist() == [x % 2 for x in path]
        assert accepted.nodes[row, :count].tolist() == [x - path[0] for x in path]
        assert accepted.slots[row, :count].tolist() == [*range(num_cached, num_cached + count)]
        assert rows.text[row, text_len : text_len + count].tolist() == tokens
        moved = [text_len + count, num_cached + count, num_answered + count, tokens_left - count]
        assert rows.counters[row].tolist() == moved


@each_backend
@pytest.mark.parametrize(("context_len", "window"), [(59, None), (124, None), (70, 3)])
def test_a_node_attends_as_plain_decoding_does(backend, device, context_len, window):
    """Then the KV of a path is moved, and is that of plain decoding too."""
    torch.manual_seed(0)
    size, dtype = 9, HALF if backend is TRITON else torch.float32
    trees = random_trees([context_len], [size], random.Random(2), device)
    spec = CacheSpec(1, 32, dtype, device, window, single_slab=backend is TORCH)
    pool = BlockPool(CacheGroup(spec, (0,)))
    params, context = AttentionParams(0, 0.3), BlockTable(pool)
    heads = [torch.randn(context_len + size, x, 32, device=device).to(dtype) for x in (2, 1, 1)]
    first = metadata_for([context], [0], [context_len])
    backend.rope_and_write_kv(*(x[:context_len] for x in heads), None, params, first)
    heads = [x[context_len:] for x in heads]

    table = context.fork()
    metadata = metadata_for([table], [context_len], [context_len + size])
    starts = window and (trees.seq_lens - window).clamp(min=0)
    seq_lens = trees.seq_lens.contiguous()
    metadata = dataclasses.replace(metadata, seq_lens=seq_lens, window_starts=starts, trees=trees)
    query, _ = backend.rope_and_write_kv(*heads, None, params, metadata)
    outputs = backend.verify_attention(query, params, metadata)

    is_exact = backend is TRITON and has_fast_dot()
    tolerance = {"atol": 0, "rtol": 0} if is_exact else {"atol": 2e-3, "rtol": 0}
    path, plain = path_of(trees, size - 1), context.fork()
    assert path != list(range(len(path)))
    for index, node in enumerate(path, context_len):
        step = metadata_for([plain], [index], [index + 1])
        own = (x[node, None] for x in heads)
        expected = backend.decode_attention(*own, None, params, step)
        torch.testing.assert_close(outputs[node], expected[0], **tolerance)

    accepted = Accepted(*torch.zeros(4, 1, MAX_NODES, dtype=torch.long, device=device))
    accepted.nodes[0, : len(path)] = torch.tensor(path)
    accepted.slots[0] = context_len + torch.arange(MAX_NODES)
    last = sorted(enumerate(table.blocks), key=lambda x: x[0] % 2)
    blocks = [block for index, block in last if index >= len(table.blocks) - 2]
    addresses = torch.tensor(pool.addresses[blocks], device=device)[None]
    backend.move_kv(accepted, addresses, pool.layout, pool.block_size)
    for index in range(context_len, context_len + len(path)):
        moved, own = (pool.whole(x.blocks[index // 64])[..., index % 64, :] for x in (table, plain))
        assert torch.equal(moved, own)


@each_backend
def test_a_node_has_the_recurrent_state_of_plain_decoding(backend, device):
    torch.manual_seed(0)
    size, dim = 6, 128 if device.type == "cuda" else 8
    layout = StateLayout(2, 1, 2, dim, dim, 4, device)
    trees = random_trees([5], [size], random.Random(2), device)
    params = cases.random_params(layout, HALF)
    projected = cases.random_projections(layout, size, HALF)
    storage = torch.randn(2 * size + 1, *layout.block_shape(), device=device)
    metadata = cases.metadata_for(layout, storage, [0] * size, range(1, size + 1), [1] * size)
    metadata = dataclasses.replace(metadata, trees=trees, storage=None)
    outputs = backend.decode_delta_rule(cases.side_by_side(projected, layout), params, metadata)
    assert 1 < trees.depths.max() < size - 1
    tolerance = {"atol": 0, "rtol": 0} if backend is TRITON else {}
    for node in range(size):
        path = path_of(trees, node)
        source = 1 + size + path[-2] if node else 0
        step = cases.metadata_for(layout, storage, [source], [1 + size + node], [1])
        inputs = cases.side_by_side(projected[node, None], layout)
        expected = backend.decode_delta_rule(inputs, params, step)[0]
        torch.testing.assert_close(outputs[node], expected, **tolerance)
        torch.testing.assert_close(storage[1 + node, 1], storage[1 + size + node, 1], **tolerance)
