"""Numeric settings of any type that stock accepts, and stock's reminder of the context length."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.generation import stopping_criteria

import hfaccel
from tests.helpers.pairs import (
    assert_accelerated,
    assert_same,
    build_pair,
    generate,
    prompts,
    rng_state,
)

pytestmark = pytest.mark.usefixtures("graphs")
EARLY_EOS = {"eos_token_id": list(range(7, 101, 5))}
SAMPLED = {"do_sample": True}
# For each path, the options of patch(), the prompts' lengths and the options of generate().
PATHS = {
    "one row": ({}, (9,), {}),
    "in step": ({"speculate": False}, (9, 4), {}),
    "sampled": ({}, (9, 4), SAMPLED),
    "returned": ({}, (9, 4), {"return_dict_in_generate": True}),
    "beams": ({}, (9, 4), {"num_beams": 2}),
    "lookup": ({}, (9,), {"prompt_lookup_num_tokens": 2}),
    "waves": ({"kv_memory": 70_000}, (9, 4, 5, 6, 7, 8, 3, 9), {}),
    "shared": ({"batch_threads": True}, (9, 4), {}),
}
LENGTHS = [
    {"max_new_tokens": np.int64(8)},
    {"max_new_tokens": 7.5},
    {"max_new_tokens": torch.tensor(6)},
    {"max_length": int(1e30), **EARLY_EOS},
    {"max_new_tokens": math.inf, **EARLY_EOS},
]
OTHERS = [
    *({"max_new_tokens": x} for x in (np.float32(4.5), np.uint8(5), 6.0, 0.5, torch.tensor(3.5))),
    *({"max_length": x, **EARLY_EOS} for x in (1e30, 2**63 - 1, 2**31, math.nan, np.int32(15))),
    *({"min_new_tokens": x, **EARLY_EOS} for x in (np.int64(4), 3.5, torch.tensor(4), 10**30)),
    *({"min_length": x, **EARLY_EOS} for x in (np.int64(14), 13.5, torch.tensor(14), 10**30)),
    *({"top_k": x, **SAMPLED} for x in (np.int64(4), 4.0, True, 10**30)),
    *({"temperature": x, **SAMPLED} for x in (np.float64(0.7), np.float32(0.7), 2, 1e30)),
    *({"top_p": x, **SAMPLED} for x in (np.float32(0.7), torch.tensor(0.7), 0)),
    *({"min_p": x, **SAMPLED} for x in (np.float32(0.1), torch.tensor(0.1), 1)),
    *({"repetition_penalty": x} for x in (np.float64(1.5), np.float32(1.5), 1e30)),
    *({"no_repeat_ngram_size": x} for x in (np.int64(2), True)),
    *({"eos_token_id": x} for x in (np.int64(12), 12.0, np.arange(7, 99, 5), torch.tensor(12))),
    *({"pad_token_id": x, **EARLY_EOS} for x in (np.int64(2), 2.0, torch.tensor(2), [2], [1, 2])),
    *({"num_beams": x} for x in (np.int64(3), 3.0, torch.tensor(3), True)),
    *({"num_return_sequences": x, **SAMPLED} for x in (np.int64(2), torch.tensor(2))),
    *({"length_penalty": x, **EARLY_EOS} for x in (np.float32(0.5), torch.tensor(2), -1, 99.0)),
    *({"length_penalty": x, **EARLY_EOS} for x in (np.int64(-1), np.int64(30), math.inf)),
    {"prefill_chunk_size": 10**9},
    *({"guidance_scale": x} for x in (np.float32(2), torch.tensor(2.0))),
    {"max_time": np.float32(1e9)},
]


def check_setting(executor, path, setting):
    patch_options, lengths, options = PATHS[path]
    pair, arguments = build_pair(), prompts(*lengths) | options | setting
    if "num_beams" in setting or "guidance_scale" in setting:  # They need the whole batch.
        patch_options = patch_options | {"kv_memory": None}
    elif (executor, path) == ("generic", "waves") and "eos_token_id" in setting:
        patch_options = {"kv_memory": 700_000}  # Without a limit, a row's buffers begin larger.
    hfaccel.patch(pair.fast, executor=executor, **patch_options)
    try:
        expected = generate(pair.stock, **arguments), rng_state()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        with pytest.raises(type(error)):
            generate(pair.fast, **arguments)
    else:
        assert_same((generate(pair.fast, **arguments), rng_state()), expected)
        assert_accelerated(pair.fast)


@pytest.mark.pairwise(strength=1)
@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("setting", LENGTHS, ids=lambda x: repr(next(iter(x.values()))))
def test_length_limits_of_any_type(executor, path, setting):
    check_setting(executor, path, setting)


@pytest.mark.exhaustive
@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize("path", ["one row", "sampled", "beams", "shared"])
@pytest.mark.parametrize("setting", OTHERS, ids=lambda x: repr(next(iter(x.items()))))
def test_other_settings_of_any_type(executor, path, setting):
    if path == "beams" and setting.get("max_length") == 2**31:
        pytest.skip("stock allocates every column")
    check_setting(executor, path, setting)


@pytest.mark.pairwise
@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("max_length", [13, 14])
def test_the_reminder_of_the_context_length(executor, path, max_length):
    patch_options, lengths, options = PATHS[path]
    pair, counts = build_pair(max_position_embeddings=12), []
    hfaccel.patch(pair.fast, executor=executor, **patch_options)
    for model in pair:
        with mock.patch.object(stopping_criteria.logger, "warning_once") as warning:
            generate(model, **prompts(*lengths), **options, max_length=max_length)
        counts.append(warning.call_count)
    assert bool(counts[1]) == bool(counts[0]) == (max_length == 14)


@pytest.mark.parametrize("batch_threads", [False, True])
def test_the_reminder_comes_at_its_place_in_the_stream(tokenizer, batch_threads):
    def tokens_before_it(model):
        streamer, seen = transformers.TextIteratorStreamer(tokenizer), []
        note = lambda message: seen.append(streamer.text_queue.qsize())  # noqa: E731
        with mock.patch.object(stopping_criteria.logger, "warning_once", note):
            generate(model, **prompts(9), streamer=streamer)
        return seen[0]

    pair = build_pair(max_position_embeddings=12)
    hfaccel.patch(pair.fast, batch_threads=batch_threads)
    assert tokens_before_it(pair.fast) == tokens_before_it(pair.stock) == 4
