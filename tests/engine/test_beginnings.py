"""Rows that begin alike are computed once, with no option."""

import random

import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.engine.beginnings import find_beginnings
from hfaccel.engine.sequence import Sequence
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import DEVICE, PAD, build_pair, check, check_scenario, generate

pytestmark = pytest.mark.usefixtures("graphs")


def branching(*shares, seed=0):
    """Each row has so many tokens of one text, and then five of its own."""
    draw = random.Random(seed)
    text = [draw.randrange(3, 50) for _ in range(max(shares))]
    own = ([50 + row % 50, *draw.sample(range(3, 99), 4)] for row in range(len(shares)))
    return [text[:count] + rest for count, rest in zip(shares, own, strict=True)]


def padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[PAD] * (width - len(x)) + x for x in rows], device=DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def computed(pair):
    return hfaccel.report(pair.fast).prefill_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(
    "options", [{}, RETURNED, {"num_beams": 2}], ids=["plain", "kept", "beams"]
)
def test_each_distinct_beginning_once(family, options):
    pair = build_pair(family, **TINY.get(family, {}))
    check(pair, **padded(branching(100, 16, 100, 15, 70, 100)), **options)
    assert computed(pair) == 100 + 15 + 6 * 5


def test_equal_ids_at_other_positions_are_not_shared():
    inputs = padded(branching(40, 40))
    inputs["position_ids"] = (torch.arange(45) * torch.tensor([[1], [2]])).to(DEVICE)
    check(pair := build_pair(), **inputs)
    assert computed(pair) == 90


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.pairwise(strength=1)
def test_in_waves_with_samples_and_small_passes(family, seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", draw.choice([30, 200, 8192]))
    inputs = padded(branching(*draw.choices([20, 64, 90, 130], k=8), seed=seed))
    inputs |= {"do_sample": True, "num_return_sequences": 2, "eos_token_id": [*range(3, 9)]}
    pair = build_pair(family, **TINY.get(family, {}))
    generate(pair.fast, **inputs, max_new_tokens=70)
    budget = hfaccel.report(pair.fast).peak_kv_bytes // 2
    hfaccel.patch(pair.fast, kv_memory=budget, prefix_cache=draw.choice([None, "1MiB"]))
    check_scenario(pair, lambda model: generate(model, **inputs, max_new_tokens=70))


def test_later_requests_take_the_beginning_of_one_that_is_running():
    pair, rows = build_pair(), branching(*[80] * 12)
    config = transformers.GenerationConfig(max_new_tokens=40, eos_token_id=[*range(3, 20)])
    batching = transformers.ContinuousBatchingConfig(max_requests_per_batch=4)
    outputs = pair.fast.generate_batch(rows, config, batching, progress_bar=False)
    for row, output in zip(rows, outputs.values(), strict=True):
        expected = generate(pair.stock, **padded([row]), generation_config=config)
        assert output.generated_tokens == expected[0, len(row) :].tolist()
    assert computed(pair) == 80 + 12 * 5


@pytest.mark.parametrize("seed", range(20))
def test_a_source_has_the_tokens_and_waits_for_no_follower(seed):
    draw = random.Random(seed)
    sequences = [Sequence() for _ in range(30)]
    for sequence in sequences:
        parts = ([draw.randrange(2)] * draw.choice([3, 9, 20]) for _ in range(6))
        ids = torch.tensor([x for part in parts for x in part]).numpy()
        sequence.give(ids, torch.arange(len(ids)).numpy())
        sequence.seq_len = draw.choice([0, 0, draw.randrange(len(ids))])
    found = find_beginnings({x: len(x.ids) - 1 for x in sequences}, draw.choice([1, 4]))
    assert found
    for sequence, (source, length) in found.items():
        assert sequence.ids[:length] == source.ids[:length] and length < len(sequence.ids)
        assert length >= max(sequence.seq_len, source.seq_len) + 16
        assert source not in found or found[source].length + 16 <= length
