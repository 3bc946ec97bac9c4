"""A returned cache, as other threads and other autograd modes read it."""

import copy
import threading
from contextlib import suppress

import pytest
import torch

import hfaccel
from hfaccel.patches.cache import paged_cache
from tests.helpers.pairs import TIMEOUT_S, Pair, assert_same, assert_same_cache, in_thread
from tests.helpers.tiny_models import text_model, text_prompts

pytestmark = pytest.mark.usefixtures("graphs")


def pair_of(kind):
    return Pair(text_model(kind), hfaccel.patch(text_model(kind)))


def first_turn(model):
    output = model.generate(**text_prompts(10), max_new_tokens=6, return_dict_in_generate=True)
    return output.sequences, output.past_key_values


def next_turn(model, ids, cache):
    return model.generate(ids.clone(), past_key_values=cache, max_new_tokens=8)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_two_threads_copy_it_at_once(kind, monkeypatch):
    expected, cache = (first_turn(model)[1] for model in pair_of(kind))
    extend = paged_cache.extend_dense
    meeting = threading.Barrier(2)
    arrivals = []

    def extend_in_company(*args):
        arrivals.append(threading.get_ident())
        with suppress(threading.BrokenBarrierError):
            meeting.wait(0.2)
        extend(*args)

    monkeypatch.setattr(paged_cache, "extend_dense", extend_in_company)
    for future in [in_thread(lambda: copy.deepcopy(cache)) for _ in range(2)]:
        assert_same_cache(future.result(TIMEOUT_S), expected)
    assert len(arrivals) == 1


def begun_in_inference_mode(model):
    with torch.inference_mode():
        ids, cache = first_turn(model)
    return next_turn(model, ids, cache)


def continued_in_inference_mode(model):
    ids, cache = first_turn(model)
    with torch.inference_mode():
        ids = next_turn(model, ids, cache)
    return next_turn(model, ids, cache)


def copied_in_inference_mode(model):
    ids, cache = first_turn(model)
    with torch.inference_mode():
        copy.deepcopy(cache)
    with torch.no_grad():
        return model(ids[:, -1:], past_key_values=cache).logits


@pytest.mark.parametrize(
    ("kind", "scenario"),
    [
        ("cohere2", begun_in_inference_mode),
        ("lfm2", continued_in_inference_mode),
        ("qwen3_5_text", continued_in_inference_mode),
        ("qwen3_5_text", copied_in_inference_mode),
    ],
)
def test_it_serves_outside_inference_mode_after_it_was_inside(kind, scenario):
    pair = pair_of(kind)
    for _ in range(2):  # The second finds a graph that was kept.
        assert_same(scenario(pair.fast), scenario(pair.stock))
