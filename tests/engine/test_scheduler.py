"""Random budgets, stops, cancellations and interrupts: each row still gets its own answer."""

import functools
import random

import numpy as np
import pytest
import torch
import transformers

import hfaccel
from hfaccel.distributed.ranks import Ranks
from hfaccel.engine.drafts.speculation import speculation_for
from hfaccel.engine.engine import Engine
from hfaccel.engine.free_loop import FreeLoop
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.sampler import Sampler
from hfaccel.engine.sequence import Request, Sequence
from hfaccel.engine.usage import Usage
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.call.fused.examination import new_executor
from hfaccel.patches.model.kept import Look
from hfaccel.patches.model.state import PATCH_STATES, Options
from hfaccel.patches.modes.batching.eligibility import batching_runner
from tests.helpers.models import TINY, ids_of
from tests.helpers.pairs import DEVICE, build_model, build_pair, generate, prompts, rng_state

FAMILIES = ["llama", "gemma3", "qwen3_5", "deepseek_v3"]
LENGTHS, MOST_NEW = (1, 3, 60, 64, 130), 12


@pytest.fixture(autouse=True)
def few_rows_make_prompts_gather(seed, monkeypatch):
    rows = (1, 2, 256)[seed % 3]
    monkeypatch.setattr("hfaccel.engine.scheduler.ROWS_PER_GATHERING_PASS", rows)


def seeds(count):
    return [pytest.param(x, marks=pytest.mark.exhaustive if x >= 8 else ()) for x in range(count)]


@functools.cache
def stock_answer(family, length):
    model, ids = build_model(family, **TINY.get(family, {})), ids_of(length, seed=length)
    return ids[0].cpu().numpy(), model.generate(ids, max_new_tokens=MOST_NEW)[0, length:].tolist()


def bytes_for(executor, num_blocks):
    """Return a budget with so many blocks in every pool."""
    states = sum(group.state_bytes for group in executor.state_groups)
    return num_blocks * (BLOCK_SIZE * sum(x.token_bytes for x in executor.cache_groups) + states)


def executor_of(model):
    return new_executor(Look(model), Options(), Ranks(), None, with_head=True)


@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize("seed", seeds(120))
@torch.no_grad()
def test_rows_that_come_and_go_at_random(seed, executor, request, free_drafts):
    draw, family = random.Random(seed), FAMILIES[seed % 4]
    if seed // 4 % 2:
        request.getfixturevalue("graphs")
    model = build_model(family, **TINY.get(family, {}))
    budget = bytes_for(executor_of(model), draw.choice([3, 4, 7, 40]))
    if executor == "generic":  # Its buffers hold what a window has left behind too.
        budget *= 2
    options = {"prefix_cache": draw.choice([None, "1MiB"]), "kv_memory": budget}
    hfaccel.patch(model, executor=executor, **options)
    runner = batching_runner(PATCH_STATES[model], model, transformers.ContinuousBatchingConfig())
    runner.memory.open_prefix_cache()
    engine = Engine(runner, rows_may_wait=True)
    loop = FreeLoop(engine, speculation_for(engine))
    greedy = Sampler(runner.device, SamplingParams(), do_sample=False)
    scheduler = loop.scheduler
    scheduler.max_rows, scheduler.max_tokens = draw.choice([2, 5, 99]), draw.choice([20, 100, 8192])

    expected, cancelled, notified, to_add = {}, set(), [], 6
    while loop.step() or to_add:
        if to_add and draw.random() < 0.4:
            ids, answer = stock_answer(family, draw.choice(LENGTHS))
            shown, rows, to_add = ids.copy(), [], to_add - 1
            for _ in range(draw.choice([1, 1, 3])):
                limit, eos = draw.randint(1, MOST_NEW), draw.choice(answer + [-1] * 6)
                asked = Request(Usage(), greedy, False, limit, {eos}, notify=notified.append)
                rows.append(Sequence(request=asked, shown_prompt=shown))
                rows[-1].give(ids, np.arange(len(ids)))
                expected[rows[-1]] = answer[: min(limit, (answer + [eos]).index(eos) + 1)]
            scheduler.add(rows)
        if expected and draw.random() < 0.08:
            cancelled.add(row := draw.choice(list(expected)))
            loop.end([row])
        if scheduler.running and draw.random() < 0.08:
            scheduler.preempt(draw.choice(scheduler.running))
        assert len(scheduler.running) <= scheduler.max_rows

    assert sorted(map(id, notified)) == sorted(map(id, expected))
    for row, answer in expected.items():
        assert row.error is None
        assert row.answer.tolist() == (answer[: len(row.answer)] if row in cancelled else answer)
    assert scheduler.memory.budget.peak <= budget
    assert scheduler.memory.used_bytes == 0


@pytest.mark.parametrize("seed", seeds(80))
def test_waves_give_stocks_tokens_and_generator_even_after_an_interrupt(
    seed, request, pools, free_drafts
):
    draw, family = random.Random(seed), FAMILIES[seed % 4]
    if seed // 4 % 2:
        request.getfixturevalue("graphs")
    pair = build_pair(family, **TINY.get(family, {}))
    budget = bytes_for(executor_of(pair.fast), draw.choice([3, 6, 11]))
    hfaccel.patch(pair.fast, kv_memory=budget, prefix_cache=draw.choice([None, "1MiB"]))
    maybe = {
        "eos_token_id": draw.sample(range(3, 101), 8),
        "repetition_penalty": 1.3,
        "no_repeat_ngram_size": 2,
        "min_new_tokens": 3,
    }
    options = {name: value for name, value in maybe.items() if draw.random() < 0.5}
    if draw.random() < 0.7:
        options |= {"do_sample": True, "top_p": 0.9, "num_return_sequences": draw.choice([1, 2])}
    options |= prompts(*draw.choices(LENGTHS, k=9), seed=seed) | {"max_new_tokens": MOST_NEW}

    passes, run_step = iter(range(draw.randint(0, 3))), PagedRunner.run_step

    def interrupted(*arguments):
        if next(passes, None) is None:
            raise KeyboardInterrupt
        return run_step(*arguments)

    with pytest.MonkeyPatch.context() as patcher, pytest.raises(KeyboardInterrupt):
        patcher.setattr(PagedRunner, "run_step", interrupted)
        generate(pair.fast, **options)
    assert not any(pool.slabs for pool in pools)
    assert torch.initial_seed() == 1234 and (
        DEVICE.type == "cpu" or torch.cuda.initial_seed() == 1234
    )

    expected, expected_rng = generate(pair.stock, **options), rng_state()
    assert torch.equal(generate(pair.fast, **options), expected)
    assert torch.equal(rng_state(), expected_rng)
    report = hfaccel.report(pair.fast)
    assert 0 < report.peak_kv_bytes <= budget and report.executor == "fused"
