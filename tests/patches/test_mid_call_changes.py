"""What a processor, criterion or streamer changes takes effect at the same step as on stock."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import hfaccel
from hfaccel.patches import examination, model_watch
from tests.helpers import changes
from tests.helpers.changes import CALLBACKS, FOLLOWED, LEFT_TO_STOCK, calling
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import RETURNED, assert_on_graphs, ids_of
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    RecordingStreamer,
    add_lora,
    build_model,
    build_pair,
    check_scenario,
    generate,
    prompts,
    rng_state,
)

pytestmark = [with_and_without_graphs, pytest.mark.filterwarnings("ignore:hfaccel")]
each_callback = pytest.mark.parametrize("kind", CALLBACKS)


def check_change(pair, kind, change, may_fall_back=False, **options):
    def scenario(model):
        callback = calling(kind, {4: partial(change, model)})
        return generate(model, **options, **callback), rng_state()

    return check_scenario(pair, scenario, may_fall_back=may_fall_back)[0]


@each_callback
@pytest.mark.parametrize("change", FOLLOWED)
def test_changes_that_the_fast_path_follows(pair, kind, change):
    check_change(pair, kind, change, **prompts(9, 4), do_sample=True, **WITH_LOGITS)
    assert_on_graphs(pair.fast)


@each_callback
@pytest.mark.parametrize("change", LEFT_TO_STOCK)
def test_changes_that_hand_the_call_to_stock(pair, kind, change):
    check_change(pair, kind, change, True, **prompts(9, 4), do_sample=True, **WITH_LOGITS)
    assert not hfaccel.report(pair.fast).accelerated


@pytest.mark.pairwise
@pytest.mark.parametrize("change", FOLLOWED + LEFT_TO_STOCK)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 2.0},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_in_other_modes(options, change):
    pair = build_pair("mistral", sliding_window=8)
    check_change(pair, "criterion", change, True, **prompts(12), **options, **WITH_LOGITS)
    if change in FOLLOWED and "use_cache" not in options:
        assert hfaccel.report(pair.fast).accelerated


@pytest.mark.parametrize("change", [changes.rebind_data, *LEFT_TO_STOCK])
def test_in_hfaccels_own_beam_search(pair, change):
    def scenario(model):
        (processor,) = calling("processor", {10: partial(change, model)})["logits_processor"]
        allowed = lambda row, ids: processor(ids, list(range(3, 101)))  # noqa: E731
        options = {"num_beams": 3, "prefix_allowed_tokens_fn": allowed, **WITH_LOGITS}
        return generate(model, **prompts(9), **options)

    check_scenario(pair, scenario, may_fall_back=change in LEFT_TO_STOCK)


@pytest.mark.parametrize("change", [changes.rebind_data, changes.hook_a_layer])
def test_after_some_rows_have_left(pair, change, steps):
    def scenario(model):
        ends = torch.tensor([71, 99, 72], device=DEVICE)
        stop = {
            "stopping_criteria": [lambda ids, scores: ends <= ids.shape[1]],
            "eos_token_id": 101,
        }
        streamer = calling("streamer", {6: partial(change, model)})
        return generate(model, **prompts(70, 4, 9), **stop, **streamer, do_sample=True), rng_state()

    check_scenario(pair, scenario, may_fall_back=True)
    assert (1, 1) in steps


def test_a_hook_added_to_the_model_itself(pair):
    def negate(module, args, output):
        output.logits = -output.logits

    hook = lambda model: model.register_forward_hook(negate)  # noqa: E731
    check_change(pair, "processor", hook, **prompts(9, 4), **WITH_LOGITS)


@each_callback
@pytest.mark.parametrize("action", ["merge_adapter", "disable_adapter_layers", "scale"])
def test_adapters(kind, action):
    def change(model):
        if action == "scale":
            return changes.layer_of(model).mlp.down_proj.set_scale("default", 5)
        getattr(model.base_model, action)()

    pair = Pair(*map(add_lora, build_pair()))
    check_change(pair, kind, change, **prompts(9, 4), **WITH_LOGITS)


@each_callback
def test_code_replaced_during_the_call(pair, kind):
    def scenario(model):
        patcher = mock.patch.object(type(model.model.norm), "forward", lambda self, x: x.tanh())
        try:
            return generate(model, **prompts(9), **calling(kind, {3: patcher.start}), **WITH_LOGITS)
        finally:
            patcher.stop()

    check_scenario(pair, scenario, may_fall_back=True)


@each_callback
@pytest.mark.parametrize(
    ("processor", "name", "value"),
    [
        (partial(transformers.TemperatureLogitsWarper, 3.0), "temperature", 0.01),
        (partial(transformers.TopKLogitsWarper, 90), "top_k", 2),
        (partial(transformers.TopKLogitsWarper, 5), "filter_value", 9.0),
        (partial(transformers.TopPLogitsWarper, 0.1), "min_tokens_to_keep", 30),
        (partial(transformers.MinPLogitsWarper, 0.0), "min_p", 0.9),
        (partial(transformers.RepetitionPenaltyLogitsProcessor, 1.0), "penalty", 0.1),
        (partial(transformers.RepetitionPenaltyLogitsProcessor, 0.1), "prompt_ignore_length", 9),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fused_processors_settings(pair, kind, processor, name, value):
    def scenario(model):
        fused = processor()
        options = calling(kind, {3: partial(setattr, fused, name, value)})
        options["logits_processor"] = [*options.get("logits_processor", ()), fused]
        return generate(model, **prompts(9, 4), do_sample=True, top_k=0, **options), rng_state()

    check_scenario(pair, scenario)


@each_callback
@pytest.mark.parametrize("limit", [10, 14, 40, None])
def test_a_built_in_criterions_settings(pair, kind, limit):
    def scenario(model):
        length, eos = transformers.MaxLengthCriteria(18), transformers.EosTokenCriteria(101)
        change = (length, "max_length", limit) if limit else (eos, "eos_token_id", torch.arange(40))
        options = calling(kind, {3: partial(setattr, *change)})
        options["stopping_criteria"] = [*options.get("stopping_criteria", ()), length, eos]
        return generate(model, **prompts(9, 4), max_new_tokens=40, eos_token_id=101, **options)

    check_scenario(pair, scenario)


def test_ids_that_a_processor_rewrites_without_a_cache(pair):
    def overwrite(input_ids, scores):
        if input_ids.shape[1] == 11:
            input_ids[:, 3] = 5
        return scores

    options = {"use_cache": False, "logits_processor": [overwrite], **WITH_LOGITS}
    check_scenario(pair, lambda x: generate(x, **prompts(9), **options), may_fall_back=True)


CACHE_USES = {
    "length": lambda cache: cache.get_seq_length(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "read": lambda cache: cache.layers[1].keys.clone(),
    "write": lambda cache: cache.layers[0].values[:, :, -3:].neg_().sum(),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0], device=DEVICE)),
}


@pytest.mark.pairwise
@each_callback
@pytest.mark.parametrize("use", CACHE_USES)
@pytest.mark.parametrize("origin", ["returned", "supplied"])
def test_a_callback_uses_the_cache_of_the_call(pair, kind, use, origin):
    def scenario(model):
        given = transformers.DynamicCache() if origin == "supplied" else None
        first = generate(model, **prompts(60, 60), past_key_values=given, **RETURNED)
        cache, seen = first.past_key_values, []
        action = lambda: seen.append(CACHE_USES[use](cache))  # noqa: E731
        turn = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
        callback = calling(kind, {3: action, 5: action})
        output = generate(model, **turn, past_key_values=cache, **callback, **WITH_LOGITS)
        assert given is None or type(given) is transformers.DynamicCache
        return output, seen

    check_scenario(pair, scenario)


def test_strict_raises_at_a_change_that_it_cannot_follow():
    model = hfaccel.patch(build_model(), strict=True)
    callback = calling("processor", {3: partial(changes.hook_a_layer, model)})
    with pytest.raises(NotImplementedError, match="has a hook"):
        generate(model, **prompts(9), **callback)
    assert not hfaccel.report(model).accelerated


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_the_prefix_cache_keeps_nothing_from_weights_that_were_put_back(pair, options):
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    flip = pair.fast.model.layers[0].mlp.up_proj.weight.data.neg_
    callback = calling("criterion", {2: flip, 5: flip})
    answered = generate(pair.fast, input_ids=ids_of(30), **callback, **options)
    turn = {"input_ids": answered, "attention_mask": torch.ones_like(answered), **WITH_LOGITS}
    check_scenario(pair, lambda model: generate(model, **turn))
    assert hfaccel.report(pair.fast).prefill_tokens == 10


def test_callbacks_that_change_nothing_cost_no_second_look_and_no_pass(pair, steps, monkeypatch):
    monkeypatch.setattr(
        examination, "read_outer_call", looks := mock.Mock(wraps=examination.read_outer_call)
    )

    def busy(input_ids, scores):
        scores[:, 5] += pair.fast.lm_head.weight.sum()
        return scores.mul_(2)

    generate(pair.fast, **prompts(9), logits_processor=[busy], streamer=RecordingStreamer())
    assert (looks.call_count, len(steps)) == (1, 9)


def test_transformers_own_callbacks_are_not_watched(pair, tokenizer, monkeypatch):
    monkeypatch.setattr(model_watch.ModelWatch, "__init__", None)
    options = {"stop_strings": ["the"], "tokenizer": tokenizer, "no_repeat_ngram_size": 2}
    streamer = transformers.TextIteratorStreamer(tokenizer)
    generate(pair.fast, **prompts(9), **options, streamer=streamer, guidance_scale=2.0)
    assert_on_graphs(pair.fast)
