"""The sampler against its reference, and the reference against transformers."""

from functools import partialmethod
from unittest import mock

import pytest
import torch
import transformers

from hfaccel.kernels.sampling.sampler import (
    SamplerState,
    SamplingParams,
    next_tokens,
    next_tokens_reference,
)
from tests.helpers.kernels import each_dtype, random
from tests.helpers.pairs import DEVICE

pytestmark = pytest.mark.pairwise

FILTERS = {
    "none": SamplingParams(),
    "penalty": SamplingParams(penalty=1.7, temperature=0.7),
    "top_k": SamplingParams(top_k=5),
    "wide_top_k": SamplingParams(top_k=300),
    "top_k_beyond_vocab": SamplingParams(top_k=10**6),
    "top_p": SamplingParams(temperature=1.3, top_p=0.5),
    "only_the_best": SamplingParams(top_p=0.0),
    "min_p": SamplingParams(min_p=0.2),
    "all": SamplingParams(1.3, 0.8, 12, 0.7, 0.1),
}
each_filter = pytest.mark.parametrize("filters", FILTERS.values(), ids=FILTERS)


def rows_for(logits, filters, **changes):
    every = torch.arange(len(logits), device=DEVICE)
    seen = torch.rand(logits.shape, device=DEVICE) < 0.3 if filters.penalty != 1 else None
    return SamplerState(every, torch.ones_like(every), seen, None, None)._replace(**changes)


def compare(logits, noise, filters, rows):
    own = rows._replace(seen_tokens=None if rows.seen_tokens is None else rows.seen_tokens.clone())
    actual = next_tokens(logits, noise, filters, own)
    as_on_a_gpu = partialmethod(torch.Tensor.sort, stable=True)
    with mock.patch.object(torch.Tensor, "sort", as_on_a_gpu):
        assert torch.equal(actual, next_tokens_reference(logits, noise, filters, rows))
    assert rows.seen_tokens is None or torch.equal(own.seen_tokens, rows.seen_tokens)
    return actual


@each_dtype
@each_filter
@pytest.mark.parametrize("vocab", [101, 2500, pytest.param(128_256, marks=pytest.mark.gpu)])
def test_draws_the_references_tokens(dtype, filters, vocab):
    logits = random(48 if DEVICE.type == "cuda" else 6, vocab, dtype=dtype, scale=2)
    logits[0, 7:] = -torch.inf
    logits[1] = logits[1].round()  # Ties on every boundary.
    noise = torch.empty(logits.shape, device=DEVICE).exponential_()
    compare(logits, noise, filters, rows_for(logits, filters))


@each_filter
@pytest.mark.parametrize("temperature", [1e-5, 1e-9])
def test_the_noise_decides_a_tie_at_any_temperature(filters, temperature):
    """Such scores are so large that adding the noise to them would round it away."""
    filters = filters._replace(temperature=temperature)
    logits = random(8, 700, dtype=torch.bfloat16)
    logits[:, 3::50] = 24  # Within groups, and between them.
    noise = 1 + torch.rand(logits.shape, device=DEVICE) / 2
    compare(logits, noise, filters, rows_for(logits, filters))


@each_filter
def test_reference_draws_transformers_tokens(filters):
    logits = random(64, 500, dtype=torch.float32, scale=2)
    logits[:32] = logits[:32].round()  # Ties on every boundary.
    ids = torch.randint(500, (64, 100), device=DEVICE)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(filters.penalty),
            transformers.TemperatureLogitsWarper(filters.temperature),
            transformers.TopKLogitsWarper(filters.top_k or 500),
            transformers.TopPLogitsWarper(filters.top_p),
            transformers.MinPLogitsWarper(filters.min_p),
        ]
    )
    torch.manual_seed(1)
    expected = torch.multinomial(processors(ids, logits).softmax(-1), 1)[:, 0]
    torch.manual_seed(1)
    noise = torch.empty_like(logits).exponential_()
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, True)
    rows = rows_for(logits, filters, seen_tokens=seen)
    assert torch.equal(next_tokens_reference(logits, noise, filters, rows)[0], expected)


def test_greedy_takes_the_first_of_equal_scores_and_nan_above_all():
    logits = random(3, 700, dtype=torch.float32)
    logits[0, [300, 301, 650]] = 9
    logits[1, 444] = torch.nan
    logits[2] = -torch.inf
    assert compare(logits, None, SamplingParams(), rows_for(logits, SamplingParams()))[
        0
    ].tolist() == [
        300,
        444,
        0,
    ]


def test_finished_rows_are_padded_and_eos_finishes_a_row():
    logits = torch.eye(200, device=DEVICE)[[150, 20, 30]]
    places, unfinished, eos = (
        torch.tensor(x, device=DEVICE) for x in ([0, 0, 1, 2], [1, 0, 1, 1], [7, 20])
    )
    status = compare(logits, None, SamplingParams(), SamplerState(places, unfinished, None, eos, 3))
    assert status.tolist() == [[150, 3, 20, 30], [1, 0, 0, 1], [0, 0, 0, 0]]


def test_any_of_many_eos_ids_finishes_a_row():
    logits = torch.eye(700, device=DEVICE)[[0, 1, 512, 513, 600, 601]]
    rows = rows_for(logits, SamplingParams(), eos_token_ids=torch.arange(1, 601, device=DEVICE))
    assert compare(logits, None, SamplingParams(), rows)[1].tolist() == [1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "filters", [SamplingParams(), SamplingParams(top_k=5, top_p=0.9)], ids=["plain", "filtered"]
)
def test_rows_without_a_distribution_are_flagged(filters):
    logits = random(4, 300, dtype=torch.float32)
    logits[0, 5], logits[1, 299], logits[2] = torch.nan, torch.inf, -torch.inf
    noise = torch.empty_like(logits).exponential_()
    tokens, _, broken = next_tokens(logits, noise, filters, rows_for(logits, filters))
    assert broken.tolist() == [1, 1, 1, 0]
    assert ((tokens >= 0) & (tokens < 300)).all()


@pytest.mark.parametrize("filters", [SamplingParams(top_p=0.9), SamplingParams(min_p=0.5)])
def test_the_draw_may_lie_in_a_group_whose_best_draw_is_filtered_out(filters):
    logits = torch.full((1, 600), -20.0, device=DEVICE)
    logits[0, [5, 130, 131, 400]] = torch.tensor([5.0, 0.0, 5.0, 5.0], device=DEVICE)
    noise = torch.ones_like(logits)
    noise[0, [130, 131, 400]] = torch.tensor([1e-9, 0.1, 0.5], device=DEVICE)
    assert compare(logits, noise, filters, rows_for(logits, filters))[0].tolist() == [131]
