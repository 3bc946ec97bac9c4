"""Errors in the middle of a call leave nothing behind, and nothing stale."""

import contextlib
import gc
import inspect
import random
import sys

import pytest
import torch
import transformers

import hfaccel
from hfaccel.cache import slab_pool
from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.prefix_tree import PrefixTree, RadixNode
from hfaccel.engine import scheduler, step_graph
from hfaccel.engine.blocks import Blocks
from hfaccel.engine.graph_capture import Graph
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.sampler import Sampler
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.step_graph import StepGraph
from hfaccel.executors.fused.decoder import StageDecoder
from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import (
    ON_GPU,
    RETURNED,
    assert_on_graphs,
    ids_of,
)
from tests.helpers.pairs import assert_same, assert_same_cache, build_pair, generate, prompts

pytestmark = with_and_without_graphs

PLACES = [
    (StageDecoder, "mlp"),
    (BlockPool, "_new_slab"),
    (BlockPool, "view"),
    (RadixNode, "__init__"),
    (Sampler, "sample"),
    (StepGraph, "replay"),
]


def holds_memory(pools):
    return any(pool.slabs for pool in pools)


def fail_later(patcher, place, calls, error):
    original, left = getattr(*place), iter(range(calls))

    def failing(*args, **kwargs):
        if next(left, None) is None:
            raise error("injected")
        return original(*args, **kwargs)

    patcher.setattr(*place, failing)


@pytest.mark.exhaustive
def test_200_mixed_calls_with_faults(pools):
    draw, pair, failures = random.Random(0), build_pair("mistral", sliding_window=70), 0
    hfaccel.patch(pair.fast, prefix_cache=150_000)
    modes = [{}, {"do_sample": True}, {"num_beams": 2}, {"eos_token_id": [5, 6, 7]}, RETURNED]
    allocated = []
    for call in range(200):
        lengths = [draw.choice([1, 9, 63, 100]) for _ in range(draw.randint(1, 3))]
        options = prompts(*lengths, seed=call % 3) | draw.choice(modes) | {"max_new_tokens": 4}
        if call % 40 == 39:
            for model in pair:
                model.model.layers[0].mlp.up_proj.weight.data.neg_()
        with pytest.MonkeyPatch.context() as patcher:
            error = draw.choice([torch.OutOfMemoryError, KeyboardInterrupt])
            fail_later(patcher, draw.choice(PLACES), draw.randrange(3), error)
            try:
                generate(pair.fast, **options)
            except error:
                failures += 1
                assert not holds_memory(pools[-1:])  # While the traceback still has every frame.
        assert_same(generate(pair.fast, **options), generate(pair.stock, **options))
        assert_on_graphs(pair.fast)
        pools.clear()
        assert PATCH_STATES[pair.fast].options.prefix_tree.nbytes <= 150_000
        if call % 100 == 99:
            hfaccel.release(pair.fast)
            del options
            gc.collect()
            allocated.append(torch.cuda.memory_allocated() if ON_GPU else live_tensors())
    assert failures > 60 and allocated[0] == allocated[1]


def live_tensors():
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


def test_a_supplied_cache_can_be_used_again_after_a_failed_prefill(monkeypatch):
    pair, cache = build_pair(), transformers.DynamicCache()
    with monkeypatch.context() as patcher, pytest.raises(torch.OutOfMemoryError):
        fail_later(patcher, PLACES[0], 1, torch.OutOfMemoryError)
        generate(pair.fast, **prompts(70), past_key_values=cache)
    retried = generate(pair.fast, **prompts(70), past_key_values=cache)
    assert_same(retried, generate(pair.stock, **prompts(70)))


@pytest.mark.parametrize("case", ["guidance", "paging", "supplied", "static"])
def test_every_pool_of_a_failed_call_goes_back(case, pools, monkeypatch):
    pair, filling = build_pair(), (BlockPool, "read")
    earlier = pair.stock(**prompts(5), use_cache=True).past_key_values
    place, options = {
        "guidance": ((TextCallbacks, "check_stop"), {"guidance_scale": 2.0}),
        "paging": ((BlockLayout, "quantize"), {"past_key_values": earlier}),
        "supplied": (filling, {"past_key_values": transformers.DynamicCache()}),
        "static": (
            filling,
            {"cache_implementation": "static", "disable_compile": True, **RETURNED},
        ),
    }[case]
    with monkeypatch.context() as patcher, pytest.raises(torch.OutOfMemoryError) as raised:
        fail_later(patcher, place, 0, torch.OutOfMemoryError)
        generate(pair.fast, **prompts(9), **options)
    assert raised.traceback and len(pools) == 1 + (case == "guidance")
    assert not holds_memory(pools)
    assert_same(generate(pair.fast, **prompts(9)), generate(pair.stock, **prompts(9)))


@pytest.mark.parametrize("can_shrink", [True, False])
def test_a_continued_cache_gives_back_what_a_failed_turn_reserved(can_shrink, pools, monkeypatch):
    pair, ids = build_pair(), ids_of(400)
    caches = [generate(x, input_ids=ids[:, :9], max_new_tokens=1, **RETURNED) for x in pair]
    stock_cache, cache = (output.past_key_values for output in caches)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 100)
    with monkeypatch.context() as patcher, pytest.raises(KeyboardInterrupt):
        fail_later(patcher, (PagedRunner, "run_prefill"), 2, KeyboardInterrupt)
        if not can_shrink:
            fail_later(patcher, (slab_pool, "upload"), 0, torch.OutOfMemoryError)
        generate(pair.fast, input_ids=ids, past_key_values=cache)
    (pool,) = pools
    assert pool.num_used == 1
    # Only a single slab has to be copied in order to shrink.
    assert (pool.capacity == 1) == (can_shrink or not pool.group.spec.single_slab)
    retried = generate(pair.fast, input_ids=ids, past_key_values=cache)
    assert_same(retried, generate(pair.stock, input_ids=ids, past_key_values=stock_cache))


@contextlib.contextmanager
def lines_run_in(classes, interrupted=None):
    """Collects the lines of the classes' files as they run. Ctrl-C comes at `interrupted`."""
    files, lines, earlier = {inspect.getfile(x) for x in classes}, set(), sys.gettrace()

    def trace(frame, event, value):
        line = (frame.f_code.co_filename, frame.f_lineno)
        if event == "line":
            lines.add(line)
            if line == interrupted:
                raise KeyboardInterrupt  # This also ends the tracing.
        return trace if line[0] in files else None

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


@pytest.mark.exhaustive
def test_a_continued_cache_survives_an_interrupt_at_any_line_of_its_books():
    pair, ids, books = (
        build_pair(),
        ids_of(190),
        (BlockPool, BlockTable, Sequence, PaddedBatch, Blocks, scheduler.Scheduler),
    )
    one_token = {"max_new_tokens": 1, **RETURNED}
    expected = generate(pair.stock, input_ids=ids, **one_token).past_key_values

    def first_turn():
        return generate(pair.fast, input_ids=ids[:, :9], **one_token).past_key_values

    cache = first_turn()
    with lines_run_in(books) as lines:
        generate(pair.fast, input_ids=ids, past_key_values=cache, **one_token)
    assert len(lines) > 50
    for line in sorted(lines):
        cache = first_turn()
        with pytest.raises(KeyboardInterrupt), lines_run_in(books, line):
            generate(pair.fast, input_ids=ids, past_key_values=cache, **one_token)
        if cache.get_seq_length() < 190:
            generate(pair.fast, input_ids=ids, past_key_values=cache, **one_token)
        assert_same_cache(cache, expected)


def test_a_returned_cache_can_be_read_after_a_failed_attempt(monkeypatch):
    stock, own = (generate(x, **prompts(9), **RETURNED).past_key_values for x in build_pair())
    with monkeypatch.context() as patcher, pytest.raises(torch.OutOfMemoryError):
        fail_later(patcher, (BlockPool, "read"), 1, torch.OutOfMemoryError)
        list(own.layers)
    assert_same_cache(own, stock)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["prefill", "pool growth", "capture"])
def test_out_of_memory_under_a_cap(phase, pools, monkeypatch):
    pair = build_pair(hidden_size=1024, intermediate_size=4096, num_key_value_heads=4)
    options = prompts(*[60] * 64) | {"max_new_tokens": 8}
    expected = generate(pair.stock, **options)
    place, calls = {
        "prefill": ((StageDecoder, "mlp"), 0),
        "pool growth": ((BlockPool, "_new_slab"), 1),
        "capture": ((Graph, "capturing"), 0),
    }[phase]
    original, left, fillers = getattr(*place), iter(range(calls)), []

    def capped(*args, **kwargs):
        if next(left, None) is None:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(1e-6)
            with contextlib.suppress(torch.OutOfMemoryError):  # The gaps that earlier tests left.
                while True:
                    fillers.append(torch.empty(8 << 20, dtype=torch.uint8, device="cuda"))
        return original(*args, **kwargs)

    try:
        with monkeypatch.context() as patcher:
            patcher.setattr(*place, capped)
            with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
                generate(pair.fast, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert pools and not holds_memory(pools)
    assert_same(generate(pair.fast, **options), expected)
    assert_on_graphs(pair.fast)


@pytest.mark.gpu
def test_a_capture_takes_back_memory_that_torch_has_only_cached(monkeypatch):
    monkeypatch.setattr(step_graph, "MAX_CAPTURED_PREFILL_TOKENS", 0)  # Its pool would have room.
    pair = build_pair()
    expected = generate(pair.stock, **prompts(9))
    generate(pair.fast, **prompts(9, 9))
    hfaccel.release(pair.fast)
    torch.cuda.empty_cache()
    generate(pair.fast, **prompts(9), max_new_tokens=1)
    # Larger than any gap, so that it gets a segment of its own.
    torch.empty(torch.cuda.memory_reserved() + (256 << 20), dtype=torch.uint8, device="cuda")
    total = torch.cuda.get_device_properties(0).total_memory
    capturing = Graph.capturing
    limits = []

    def at_the_limit(*args, **kwargs):
        limits.append(torch.cuda.memory_reserved() / total)
        torch.cuda.set_per_process_memory_fraction(limits[0])
        return capturing(*args, **kwargs)

    try:
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(Graph, "capturing", at_the_limit)
            assert_same(generate(pair.fast, **prompts(9)), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    # Some release after 2.11 began to free it within the first attempt.
    assert len(limits) == 2 or (len(limits) == 1 and torch.__version__ >= "2.12")
    assert_on_graphs(pair.fast)


def test_the_prefix_cache_survives_an_interrupt_at_any_line():
    pair, inputs = build_pair(), [prompts(70, seed=0), prompts(70, seed=1), prompts(90, seed=0)]
    expected = [generate(pair.stock, **x, max_new_tokens=2) for x in inputs]

    def fill():
        hfaccel.release(pair.fast)
        return [generate(pair.fast, **x, max_new_tokens=2) for x in inputs]

    hfaccel.patch(pair.fast, prefix_cache=60_000)  # Too small for all, so that some are evicted.
    with lines_run_in([PrefixTree]) as lines:
        fill()
    assert len(lines) > 50
    for line in sorted(lines):
        with pytest.raises(KeyboardInterrupt), lines_run_in([PrefixTree], line):
            fill()
        assert_same([generate(pair.fast, **x, max_new_tokens=2) for x in inputs], expected)
        assert hfaccel.report(pair.fast).accelerated
