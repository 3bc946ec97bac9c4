"""hfaccel's own beam search against stock's, and the searches that it leaves to stock's loop."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine.beam_steps import PagedBeamSteps
from hfaccel.patches.compat.stock_code import BEAM_METHODS
from hfaccel.patches.modes import decoding
from hfaccel.patches.modes.beam_search import beams
from hfaccel.patches.modes.beam_search.beams import Ranking
from hfaccel.patches.modes.beam_search.candidates import RunningBeams
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import ON_GPU, RETURNED, assert_on_graphs, ids_of
from tests.helpers.pairs import (
    DEVICE,
    assert_accelerated,
    assert_same,
    build_pair,
    check,
    check_scenario,
    generate,
    prompts,
)

pytestmark = with_and_without_graphs

EVERYTHING = RETURNED | {"output_scores": True, "output_logits": True}


@pytest.fixture
def own_loop(monkeypatch):
    monkeypatch.setattr(decoding, "beam_loop", spy := mock.Mock(wraps=decoding.beam_loop))
    return spy


def scripted_head(seed, levels, spread):
    """A hook that gives both models the very same logits, with few values and so many ties."""
    steps = itertools.count(seed * 1000)

    def hook(module, arguments, logits):
        generator = torch.Generator().manual_seed(next(steps))
        drawn = torch.randint(levels, logits.shape, generator=generator) * (spread / levels)
        drawn[..., 12:] -= 30  # So that EOS is likely.
        return drawn.to(logits)

    return hook


def only(tokens):
    return lambda row, ids: tokens


def draw_search(draw):
    num_beams = draw.choice([2, 3, 4, 9])
    options = {
        "num_beams": num_beams,
        "num_return_sequences": draw.choice([1, num_beams, num_beams]),
        "max_new_tokens": draw.choice([1, 2, 7, 20]),
        "early_stopping": draw.choice([True, False, "never"]),
        # CUDA divides by way of a reciprocal, and that last bit would decide scripted near-ties.
        "length_penalty": draw.choice([0] if ON_GPU else [1.0, 0, 0.5, 2, -1.0]),
        "eos_token_id": draw.choice([None, 2, [2, 5], [4, 5, 6, 7, 8]]),
        "pad_token_id": draw.choice([0, 1]),
    }
    processing = [
        {"min_new_tokens": 1, "repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2, "renormalize_logits": True},
        # Fewer allowed sequences than beams: stock then returns some that it had ruled out.
        {"prefix_allowed_tokens_fn": only(draw.choice([[2], [3], [2, 3]]))},
        {"forced_eos_token_id": 2},
        {"do_sample": True, "top_k": 0},
        {"stopping_criteria": [transformers.EosTokenCriteria(3)]},
    ]
    return options | draw.choice([{}, {}, {}, *processing])


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (50, 100, 150))]
)
def test_random_searches_with_ties(first_seed, own_loop):
    pair = build_pair(num_hidden_layers=1)
    for seed in range(first_seed, first_seed + 50):
        draw = random.Random(seed)
        inputs, options = prompts(*[5, 2, 4][: draw.choice([1, 3])]), draw_search(draw)
        script = seed, draw.choice([1, 2, 5, 10**6]), draw.choice([1, 8, 200])
        outputs = []
        for model in pair:
            with model.lm_head.register_forward_hook(scripted_head(*script)):
                outputs.append(generate(model, **inputs, **options, **EVERYTHING))
        try:
            assert_same(*reversed(outputs))
        except AssertionError as error:
            error.add_note(f"seed {seed}: {options}")
            raise
    assert own_loop.call_count == 50


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.5])
@pytest.mark.parametrize("early_stopping", [True, False, "never"])
def test_it_ends_at_stocks_step(pair, early_stopping, length_penalty, own_loop):
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    options |= {"eos_token_id": list(range(3, 20)), "max_new_tokens": 30}
    check(pair, **prompts(9, 4), num_beams=3, num_return_sequences=3, **options)
    assert own_loop.call_count == 2


@pytest.mark.parametrize("odd", [0.5, -np.inf, np.nan])
def test_ranking_is_the_devices_own(odd):
    generator, ranking = np.random.default_rng(0), Ranking(4, DEVICE)
    for share in [0, 0.1, 0.5, 1] * 25:
        scores = generator.random((2, 12), np.float32)
        scores[generator.random(scores.shape) < share] = odd
        expected = torch.from_numpy(scores).to(DEVICE).topk(4).indices.tolist()
        assert ranking(scores).tolist() == ranking(scores).tolist() == expected


def test_a_step_waits_for_its_candidates_alone(pair, monkeypatch):
    """Ranking on the device would also wait for the pass that ran ahead."""
    monkeypatch.setattr(beams, "upload", asked := mock.Mock(wraps=beams.upload))
    generate(pair.fast, **prompts(9), num_beams=4, max_new_tokens=30, eos_token_id=None)
    assert_on_graphs(pair.fast)
    assert asked.call_count <= 2  # For ties among the first step's finished, and the last's.


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("window", [None, 5, 70])
@pytest.mark.parametrize("do_sample", [False, True])
def test_passes_run_ahead_on_keys_that_the_device_has_reordered(window, do_sample, monkeypatch):
    pair, reorder = build_pair("mistral", sliding_window=window), PagedBeamSteps.reorder
    calls = []
    monkeypatch.setattr(PagedBeamSteps, "reorder", lambda *x: calls.append(reorder(*x)))
    options = {"num_beams": 3, "max_new_tokens": 80, "eos_token_id": None, "do_sample": do_sample}
    check_scenario(pair, lambda model: generate(model, **prompts(60, 4), **options, **EVERYTHING))
    assert len(calls) == 80


@pytest.mark.usefixtures("graphs")
def test_the_choice_of_beams_is_replayed_from_a_graph(pair, monkeypatch):
    extend, calls = RunningBeams.extend, []
    monkeypatch.setattr(RunningBeams, "extend", lambda *x: calls.append(x) or extend(*x))
    options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": list(range(3, 20))}
    options |= {"max_new_tokens": 12, "early_stopping": "never", "length_penalty": 2.0}
    check_scenario(pair, lambda model: generate(model, **prompts(9, 4), **options, **RETURNED))
    assert (len(calls), hfaccel.report(pair.fast).steps) == (2, 11)  # The first and the last.


def test_stop_strings(pair, tokenizer, own_loop):
    answer = generate(pair.stock, **prompts(9, 4), num_beams=3)[0, 9:]
    options = {"stop_strings": [tokenizer.decode(answer[3:5]), "e"], "tokenizer": tokenizer}
    check(pair, **prompts(9, 4), num_beams=3, num_return_sequences=3, **options)
    assert own_loop.call_count == 2


@pytest.mark.parametrize(
    "options",
    [
        {"guidance_scale": 2.0},
        {
            "sequence_bias": [[[5, 9], 4.0]],
            "bad_words_ids": [[7]],
            "encoder_repetition_penalty": 2.0,
        },
        {"cache_implementation": "static"},
        {"position_ids": 3 * torch.arange(18, device=DEVICE).view(2, 9)},
        {"prefill_chunk_size": 4},
        {"do_sample": True, "top_p": 0.9, "eos_token_id": [2, 5, 6], "num_return_sequences": 3},
        {"max_new_tokens": 70, "output_scores": True, "num_return_sequences": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(pair, options, own_loop):
    check(pair, **prompts(9, 4), num_beams=3, **options)
    assert own_loop.call_count == 2


def test_from_embeddings(pair, own_loop):
    inputs = prompts(9, 4)
    embeds = pair.stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    check(pair, **inputs, inputs_embeds=embeds, num_beams=3, repetition_penalty=1.3)
    assert own_loop.call_count == 2


def test_the_prefix_cache_keeps_each_beams_own_tokens(pair):
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": None}
    answer = check(pair, input_ids=ids_of(9), **options)[:1]
    check(pair, input_ids=torch.cat([answer, ids_of(3)], 1))
    check_scenario(pair, lambda model: generate(model, input_ids=answer[:, :15], **EVERYTHING))
    assert hfaccel.report(pair.fast).prefill_tokens == 1


class Overwriting(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        input_ids[:, 0] = 5
        return scores


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [Overwriting()]},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 7 == 0]},
    ],
    ids=["processor", "criterion"],
)
def test_other_searches_keep_stocks_loop(pair, options, own_loop):
    check_scenario(pair, lambda model: generate(model, **prompts(9, 4), num_beams=3, **options))
    assert not own_loop.called


@pytest.mark.parametrize("name", [*BEAM_METHODS, "_reorder_cache"])
def test_a_users_own_step_of_the_search_is_called(pair, name):
    calls = []

    def method(self, *args, **kwargs):
        calls.append(name)
        if name == "_reorder_cache":
            args[0].reorder_cache(args[1])
            return args[0]
        return getattr(super(own_class, self), name)(*args, **kwargs)

    method.__name__ = name
    own_class = type("Own", (type(pair.stock),), {name: method})
    hfaccel.unpatch(pair.fast)
    pair.fast.__class__ = own_class
    actual = generate(hfaccel.patch(pair.fast), **prompts(9), num_beams=2)
    assert_same(actual, generate(pair.stock, **prompts(9), num_beams=2))
    assert_accelerated(pair.fast)
    assert calls


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"low_memory": True}, ValueError),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(30)]}, IndexError),
    ],
)
def test_stocks_errors_stand(pair, options, error):
    for model in pair:
        with pytest.raises(error):
            generate(model, **prompts(9), num_beams=2, eos_token_id=None, **options)
