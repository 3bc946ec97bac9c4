"""Caches that users are given or bring."""

import copy
import pickle

import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import step_graph
from hfaccel.executors.fused.decoder import StageDecoder
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import RETURNED, ids_of
from tests.helpers.pairs import (
    WINDOW,
    WITH_LOGITS,
    assert_accelerated,
    assert_same,
    assert_same_cache,
    build_pair,
    check_scenario,
    generate,
    new_tokens,
    prompts,
)

pytestmark = with_and_without_graphs


@pytest.fixture(params=[None, WINDOW], ids=["full", "window"])
def pair(request):
    return build_pair("mistral", sliding_window=request.param)


def next_turn(inputs, sequences, *lengths):
    """The conversation so far plus a padded reply, which leaves holes in the mask."""
    reply, mask = prompts(*lengths, seed=3), inputs["attention_mask"]
    mask = torch.nn.functional.pad(mask, (0, sequences.shape[1] - mask.shape[1]), value=1)
    return {
        "input_ids": torch.cat([sequences, reply["input_ids"]], 1),
        "attention_mask": torch.cat([mask, reply["attention_mask"]], 1),
    }


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_returned_layers_are_stocks(pair, options):
    inputs = prompts(130, 70)
    expected, actual = (generate(model, **inputs, **RETURNED, **options) for model in pair)
    assert_same_cache(actual.past_key_values, expected.past_key_values)


def test_an_early_end_leaves_no_extra_column(pair):
    eos = new_tokens(pair.stock, prompts(60))[0][4]
    expected, actual = (generate(m, **prompts(60), eos_token_id=eos, **RETURNED) for m in pair)
    assert_same_cache(actual.past_key_values, expected.past_key_values)


@pytest.mark.parametrize("between", ["nothing", "read", "deepcopy", "pickle"])
def test_padded_conversation_over_several_turns(pair, between, pools):
    def scenario(model):
        inputs, cache, outputs = prompts(70, 9), None, []
        for lengths in [(3, 20), (9, 1), (1, 1)]:
            output = generate(model, **inputs, past_key_values=cache, **WITH_LOGITS)
            assert cache is None or output.past_key_values is cache
            inputs, cache = next_turn(inputs, output.sequences, *lengths), output.past_key_values
            outputs += [output.sequences, output.logits, cache.get_seq_length()]
            if between == "read":
                assert cache.layers[0].keys.ndim == 4
            elif between != "nothing":
                cache = (copy.deepcopy if between == "deepcopy" else repickled)(cache)
                assert type(cache) is transformers.DynamicCache
        return outputs

    check_scenario(pair, scenario)
    assert hfaccel.report(pair.fast).prefill_tokens == 2 + 9 + 1
    assert len(pools) == (1 if between == "nothing" else 3)


def test_cached_columns_may_be_masked_afterwards(pair):
    def scenario(model):
        inputs = prompts(70, 9)
        first = generate(model, **inputs, **RETURNED)
        turn = next_turn(inputs, first.sequences, 3, 2)
        turn["attention_mask"][1, 74:79] = 0  # As a script hides what came after a row's EOS.
        return generate(model, **turn, past_key_values=first.past_key_values, **WITH_LOGITS)

    check_scenario(pair, scenario)


def repickled(value):
    return pickle.loads(pickle.dumps(value))


def test_returned_cache_works_in_an_unpatched_model_and_in_plain_forwards(pair):
    def scenario(model):
        first = generate(model, **prompts(30), **RETURNED)
        cache = first.past_key_values
        with torch.no_grad():
            logits = model(first.sequences[:, -1:], past_key_values=cache).logits
        ids = torch.cat([first.sequences, ids_of(3)], 1)
        return logits, generate(pair.stock, input_ids=ids, past_key_values=cache, **WITH_LOGITS)

    check_scenario(pair, scenario)


def test_crop_repeat_and_select():
    def scenario(model):
        first = generate(model, **prompts(70), **RETURNED)
        cache = first.past_key_values
        cache.crop(-20)
        cache.batch_repeat_interleave(3)
        ids = torch.cat([first.sequences[:, :59].repeat(3, 1), prompts(4, 4, 4)["input_ids"]], 1)
        second = generate(model, input_ids=ids, past_key_values=cache, **WITH_LOGITS)
        cache.batch_select_indices(torch.tensor([2]))
        third = generate(model, input_ids=second.sequences[2:], past_key_values=cache)
        return second.logits, third, [(keys, values) for keys, values, *_ in cache]

    check_scenario(build_pair(), scenario)


def test_cropping_past_the_window_raises_stocks_error():
    for model in build_pair("mistral", sliding_window=WINDOW):
        cache = generate(model, **prompts(30), **RETURNED).past_key_values
        with pytest.raises(RuntimeError, match="does not track past states"):
            cache.crop(-2)


def test_a_recording_cache_keeps_blocks_that_it_may_be_cropped_back_to():
    def scenario(model):
        first = generate(model, **prompts(30), **RETURNED)
        cache = first.past_key_values
        cache.activate_past_recording()
        ids = torch.cat([first.sequences, ids_of(200)], 1)
        generate(model, input_ids=ids, past_key_values=cache, max_new_tokens=1)
        cache.crop(-190)
        return generate(model, input_ids=ids[:, :52], past_key_values=cache, max_new_tokens=1)

    check_scenario(build_pair("mistral", sliding_window=WINDOW), scenario)


@pytest.mark.parametrize("kind", ["configured", "bare", "static"])
@pytest.mark.parametrize("beams", [1, 2])
def test_supplied_cache_is_used_and_filled(pair, kind, beams):
    def scenario(model):
        cache = {
            "configured": lambda: transformers.DynamicCache(config=model.config),
            "bare": transformers.DynamicCache,
            "static": lambda: transformers.StaticCache(model.config, max_cache_len=128),
        }[kind]()
        options = {"past_key_values": cache, "disable_compile": True, "num_beams": beams}
        first = generate(model, **prompts(70), **options)
        second = generate(model, input_ids=torch.cat([first, ids_of(5)], 1), **options, **RETURNED)
        assert second.past_key_values is cache
        return second.sequences, cache

    (expected, stock_cache), (actual, cache) = map(scenario, pair)
    assert_accelerated(pair.fast)
    assert torch.equal(actual, expected)
    assert_same_cache(cache, stock_cache)


def test_only_the_new_ids_with_the_whole_mask(pair):
    def scenario(model):
        cache = generate(model, **prompts(30), **RETURNED).past_key_values
        mask = ids_of(39 + 4).ne(-1).long()
        return generate(model, input_ids=ids_of(4), attention_mask=mask, past_key_values=cache)

    check_scenario(pair, scenario)


def test_a_requested_static_cache_is_returned_as_one(pair):
    options = {"cache_implementation": "static", "disable_compile": True, **RETURNED}
    expected, actual = (generate(model, **prompts(20), **options) for model in pair)
    assert type(actual.past_key_values) is transformers.StaticCache
    assert_same_cache(actual.past_key_values, expected.past_key_values)


def test_interrupt_in_a_streamer_leaves_a_supplied_cache_as_stock_does(pair):
    class Impatient:
        puts = 0

        def put(self, value):
            self.puts += 1
            if self.puts == 5:
                raise KeyboardInterrupt

    caches = [transformers.DynamicCache(config=model.config) for model in pair]
    for model, cache in zip(pair, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            generate(model, **prompts(20), past_key_values=cache, streamer=Impatient())
    assert_same_cache(*reversed(caches))


def test_a_failed_forward_leaves_the_cache_usable(pair, monkeypatch):
    firsts = [generate(model, **prompts(70), **RETURNED) for model in pair]
    ids = torch.cat([firsts[0].sequences, ids_of(90)], 1)
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(StageDecoder, "mlp", lambda *args: 1 / 0)
        broken.setattr(step_graph, "MAX_CAPTURED_PREFILL_TOKENS", 0)  # A graph would not call it.
        generate(pair.fast, input_ids=ids, past_key_values=firsts[1].past_key_values)
    expected, actual = (
        generate(model, input_ids=ids, past_key_values=first.past_key_values, **WITH_LOGITS)
        for model, first in zip(pair, firsts, strict=True)
    )
    assert_same(actual, expected)
