"""Stock's noise for any row and step, out of order."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import noise, sampler
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.kernels.sampling.noise import draw_layout
from tests.helpers.models import ON_GPU, RETURNED
from tests.helpers.pairs import (
    DEVICE,
    TIMEOUT_S,
    VOCAB_SIZE,
    assert_same,
    build_pair,
    check,
    generate,
    in_thread,
    prompts,
    rng_state,
)

DEVICE = torch.empty(0, device=DEVICE).device
KINDS = [noise.RedrawnNoise, pytest.param(noise.PhiloxNoise, marks=pytest.mark.gpu)]


def stock_draw(*shape):
    return torch.empty(shape, device=DEVICE).exponential_()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 101), (7, 5003), (70, 20_011)], ids=str)
def test_any_row_at_any_step_and_the_final_state(kind, shape):
    torch.manual_seed(5)
    draws, expected_state = [stock_draw(*shape) for _ in range(5)], rng_state()
    torch.manual_seed(5)
    borrowed, random = kind(DEVICE, shape[0]), np.random.default_rng(0)
    for _ in range(6):
        steps, rows = random.integers(4, size=5), random.integers(shape[0], size=5)
        expected = torch.stack([draws[step][row] for step, row in zip(steps, rows, strict=True)])
        assert torch.equal(borrowed.draw(steps, rows, shape[1]), expected)
    borrowed.give_back(5)
    assert torch.equal(rng_state(), expected_state)


@pytest.mark.parametrize("kind", KINDS)
def test_calls_that_overlap_never_get_the_same_numbers(kind):
    first, second, zero = kind(DEVICE, 1), kind(DEVICE, 1), np.zeros(1, np.int64)
    draws = [first.draw(zero, zero, 50), second.draw(zero, zero, 50), stock_draw(1, 50)]
    second.give_back(1)
    first.give_back(1)
    draws.append(stock_draw(1, 50))
    assert len({tuple(draw[0].tolist()) for draw in draws}) == 4


@pytest.mark.parametrize("wanted", [[0], [3, 69], range(30)], ids=str)
def test_a_steps_draw_has_the_wanted_rows_and_moves_the_generator_as_stock(wanted, monkeypatch):
    shape, is_wanted = (70, 20_011), np.isin(np.arange(70), wanted)
    torch.manual_seed(5)
    draws, expected_state = [stock_draw(*shape) for _ in range(2)], rng_state()
    torch.manual_seed(5)
    monkeypatch.setattr(noise, "MIN_SKIPPED_NUMBERS", 1)
    for expected in draws:
        drawn = noise.fill_noise(torch.zeros(shape, device=DEVICE), is_wanted)
        assert torch.equal(drawn[is_wanted], expected[is_wanted])
        assert drawn[~is_wanted].any() == (not ON_GPU or len(wanted) == 30)
    assert torch.equal(rng_state(), expected_state)


@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize("is_padded", [True, False])
def test_only_rows_that_are_padded_go_without_noise(executor, is_padded, graphs, monkeypatch):
    def spoil_the_rest(empty, is_wanted):
        drawn = noise.fill_noise(empty, is_wanted)
        drawn[~is_wanted] = torch.nan
        return drawn

    def ends_every_third(ids, scores):
        return ids[:, -1] % 3 == 0

    monkeypatch.setattr(noise, "MIN_SKIPPED_NUMBERS", 1)
    monkeypatch.setattr(sampler, "fill_noise", spy := mock.Mock(side_effect=spoil_the_rest))
    pair = build_pair()
    hfaccel.patch(pair.fast, executor=executor)
    options = {"eos_token_id": list(range(5, 25))}
    if not is_padded:  # Without an EOS id, stock lets a stopped row go on sampling.
        options = {"stopping_criteria": [ends_every_third]}
    check(pair, **prompts(*range(2, 22)), do_sample=True, max_new_tokens=16, **options)
    fewest = min(call.args[1].sum() for call in spy.call_args_list)
    assert fewest < 5 if is_padded else fewest == 20


def test_the_quick_way_is_taken():
    assert noise._philox_matches(DEVICE) if ON_GPU else noise._draws_in_order(DEVICE)


@pytest.mark.gpu
@pytest.mark.large
def test_a_draw_that_torch_splits():
    shape = (4301, 128_257)
    assert len(draw_layout(*shape, 1 << 18).bounds) == 3
    torch.manual_seed(5)
    rows = np.array([0, 2149, 2150, 2151, 4300])
    expected, state = [stock_draw(*shape)[rows] for _ in range(2)][1], rng_state()
    torch.manual_seed(5)
    borrowed = noise.PhiloxNoise(DEVICE, shape[0])
    assert torch.equal(borrowed.draw(np.ones(5, np.int64), rows, shape[1]), expected)
    borrowed.give_back(2)
    assert torch.equal(rng_state(), state)


@pytest.mark.parametrize("kind", KINDS)
def test_draws_of_others_fall_between_the_steps_as_on_stock(kind):
    def scenario(step):
        torch.manual_seed(5)
        draws = [step(0), stock_draw(7), step(1), torch.initial_seed()]
        torch.manual_seed(6)
        return [*draws, step(2), stock_draw(7)]

    expected = scenario(lambda step: stock_draw(3, 50))
    expected_state = rng_state()
    borrowed = kind(DEVICE, 3)
    assert_same(scenario(lambda step: borrowed.draw(np.full(3, step), np.arange(3), 50)), expected)
    again = borrowed.draw(np.arange(3), np.arange(3), 50)
    assert torch.equal(again, torch.stack([expected[0][0], expected[2][1], expected[4][2]]))
    borrowed.give_back(3)
    assert torch.equal(rng_state(), expected_state)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("other_draws_at, num_kept", [(0, 2), (1, 2), (2, 3), (3, 4)])
def test_spare_steps_are_given_back_unless_numbers_would_repeat(kind, other_draws_at, num_kept):
    def scenario(step, num_steps):
        torch.manual_seed(5)
        for number in range(num_steps):
            step(number)
            if number == other_draws_at:
                stock_draw(7)

    scenario(lambda number: stock_draw(1, 50), num_kept)
    expected_state = rng_state()
    borrowed = kind(DEVICE, 1)
    scenario(lambda number: borrowed.draw(np.array([number]), np.array([0]), 50), 4)
    borrowed.give_back(2)
    assert torch.equal(rng_state(), expected_state)


@pytest.mark.parametrize("options", [{}, {"batch_threads": True}], ids=str)
def test_a_call_beside_a_thread_that_draws(options, monkeypatch):
    def run_step(*args):
        in_thread(lambda: stock_draw(7)).result(TIMEOUT_S)
        passes.append(torch.initial_seed())
        return real(*args)

    pair = build_pair()
    passes = []
    real = PagedRunner.run_step
    hfaccel.patch(pair.fast, speculate=False, **options)
    call = prompts(9, 4) | RETURNED | {"do_sample": True, "eos_token_id": 7, "max_new_tokens": 6}
    monkeypatch.setattr(PagedRunner, "run_step", run_step)
    steps = generate(pair.fast, **call).sequences.shape[1] - 9
    state = rng_state()
    assert set(passes) == {torch.initial_seed()} == {1234}
    torch.manual_seed(1234)
    for shape in [(2, VOCAB_SIZE)] * steps + [(7,)] * len(passes):
        stock_draw(*shape)
    assert torch.equal(state, rng_state())


@pytest.mark.skipif(ON_GPU, reason="stock's device-side assertion ends the use of the GPU")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_threads": True},
        {"kv_memory": 65536},
        {"executor": "generic", "kv_memory": 20000},
    ],
    ids=str,
)
def test_the_generator_after_scores_that_are_not_finite(options):
    pair = build_pair()
    hfaccel.patch(pair.fast, **options)
    call = prompts(4, 4, 4, 4) | {"do_sample": True}
    token = generate(pair.stock, **call)[1, 6]
    states = []
    for model in pair:
        model.model.embed_tokens.weight.data[token] = torch.nan
        with pytest.raises(RuntimeError, match="probability tensor"):
            generate(model, **call)
        states.append(rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize("batch_threads", [False, True])
def test_the_generator_after_a_streamer_has_raised(batch_threads, free_drafts):
    pair = build_pair()
    hfaccel.patch(pair.fast, batch_threads=batch_threads)
    states = []
    for model in pair:
        tokenizer = mock.Mock(decode=mock.Mock(side_effect=["", "", "", LookupError]))
        streamer = transformers.TextStreamer(tokenizer)
        with pytest.raises(LookupError):
            generate(model, **prompts(70), do_sample=True, streamer=streamer, max_new_tokens=50)
        states.append(rng_state())
    assert torch.equal(*states)
