"""Stock's noise for any row and step, out of order."""

import numpy as np
import pytest
import torch

from hfaccel.engine import noise
from hfaccel.kernels.sampling.noise import draw_layout
from tests.helpers.models import ON_GPU
from tests.helpers.pairs import DEVICE, rng_state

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
