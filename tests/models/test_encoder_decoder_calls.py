"""Random calls of encoder-decoders give what stock gives. HFACCEL_TEST_DRAWS sets how many."""

import functools
import os
import random
from contextlib import nullcontext

import pytest
import torch

import hfaccel
from tests.contract.test_encoder_decoders import audio, whisper
from tests.helpers.encoder_decoders import encoder_decoder, sources
from tests.helpers.pairs import DEVICE, Pair, assert_same, generate, rng_state

pytestmark = [pytest.mark.usefixtures("graphs"), pytest.mark.filterwarnings("ignore")]
NUM_DRAWS = int(os.environ.get("HFACCEL_TEST_DRAWS", 60))
KINDS = ["bart", "t5", "m2m_100", "moonshine", "vision-encoder-decoder", "longt5", "t5gemma"]


@functools.cache
def pair_of(kind, attention):
    """Shared by the draws, so that each meets what earlier ones have left."""
    return Pair(*(encoder_decoder(kind, attention) for _ in range(2)))


class Streamer:
    def __init__(self, seen):
        self.put = lambda tokens: seen.append(tokens.tolist())
        self.end = lambda: seen.append(None)


def draw_options(draw, num_rows):
    choices = {
        "num_beams": [2, 3],
        "do_sample": [True],
        "num_return_sequences": [2],
        "eos_token_id": [list(range(5, 128, 9)), list(range(3, 128, 30))],
        "repetition_penalty": [1.3],
        "no_repeat_ngram_size": [2],
        "min_new_tokens": [6],
        "suppress_tokens": [list(range(10, 70))],
        "begin_suppress_tokens": [list(range(60, 120))],
        "forced_bos_token_id": [7],
        "bad_words_ids": [[[9], [11, 12]]],
        "return_dict_in_generate": [True],
        "output_scores": [True],
        "output_hidden_states": [True],
        "output_attentions": [True],
        "use_cache": [False],
        "decoder_input_ids": [torch.tensor([[1, 8, 9]] * num_rows, device=DEVICE)],
    }
    chosen = {name: draw.choice(x) for name, x in choices.items() if draw.random() < 0.25}
    if not chosen.keys() & {"num_beams", "do_sample"}:
        chosen.pop("num_return_sequences", None)
    return chosen | {"max_new_tokens": draw.choice([1, 5, 12, 20])}


@pytest.mark.parametrize(
    "seed",
    [pytest.param(x, marks=() if x < 6 else pytest.mark.exhaustive) for x in range(NUM_DRAWS)],
)
def test_a_random_call(seed):
    draw = random.Random(seed)
    pair = pair_of(draw.choice(KINDS), draw.choice([None, None, "eager"]))
    lengths = [draw.randint(6, 70) for _ in range(draw.choice([1, 2, 5]))]
    inputs = sources(pair.stock, *lengths, seed=seed)
    options = draw_options(draw, len(lengths))
    callback = draw.choice([None, None, None, "streamer", "processor", "criterion"])
    mode = draw.choice([nullcontext, nullcontext, torch.inference_mode])
    hfaccel.patch(pair.fast, batch_threads=draw.random() < 0.2)

    def outcome(model):
        seen = []

        def processor(ids, scores):
            seen.append(ids.tolist())
            return scores.roll(1, 1)

        def criterion(ids, scores, **kwargs):
            seen.append(ids.tolist())
            return ids[:, -1] % 11 == 0

        own = {
            "streamer": {} if "num_beams" in options else {"streamer": Streamer(seen)},
            "processor": {"logits_processor": [processor]},
            "criterion": {"stopping_criteria": [criterion]},
        }
        with mode():
            return generate(model, **inputs, **options, **own.get(callback, {})), seen, rng_state()

    assert_same(outcome(pair.fast), outcome(pair.stock))
    assert hfaccel.report(pair.fast).accelerated or options.get("use_cache") is False


@pytest.mark.skipif(DEVICE.type != "cpu", reason="torch.ao has only kernels for a CPU")
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_an_encoder_that_scales_by_its_batch_reads_each_batch_anew():
    def scenario(model):
        torch.manual_seed(1)
        fallback = {"temperature": (0.0, 0.4, 0.8), "logprob_threshold": -1.5}
        clips = audio(310, 170, 250)
        return model.generate(**clips, max_new_tokens=12, return_timestamps=True, **fallback)

    stock, fast = (torch.ao.quantization.quantize_dynamic(whisper()).eval() for _ in range(2))
    assert_same(scenario(hfaccel.patch(fast)), scenario(stock))
