"""What a processor, criterion or streamer changes takes effect at the same step as on stock."""

import copy
import ctypes
import itertools
import pickle
import queue
import sys
import time
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook

import hfaccel
from hfaccel.patches.call.fused import examination
from hfaccel.patches.model import watch as model_watch
from tests.helpers import changes
from tests.helpers.changes import CALLBACKS, FOLLOWED, LEFT_TO_STOCK, calling
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import RETURNED, TINY, assert_on_graphs, ids_of, speed_notes
from tests.helpers.pairs import (
    DEVICE,
    TIMEOUT_S,
    WITH_LOGITS,
    Pair,
    RecordingStreamer,
    add_lora,
    build_model,
    build_pair,
    check_scenario,
    generate,
    in_thread,
    new_tokens,
    prompts,
    rng_state,
)
from tests.helpers.tiny_models import image_prompts, vision_model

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


def test_a_change_after_some_rows_have_left(pair, steps):
    def scenario(model):
        limit = transformers.MaxLengthCriteria(74)

        def lift(ids, scores):  # Beyond the call's max_length, where stock's forward takes over.
            limit.max_length = 84
            return scores

        stop = stopping_at(71, 99, 72)
        stop["stopping_criteria"] += [limit, lambda ids, scores: lift(ids, ids[:, 0] < 0)]
        return generate(model, **prompts(70, 4, 9), **stop, do_sample=True), rng_state()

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


def test_without_a_cache_a_callback_that_could_change_the_model_is_accelerated(pair):
    check_change(pair, "streamer", lambda model: None, **prompts(9, 4), use_cache=False)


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


# Changes within a pass


def hook_every_module(model):
    def shift(module, args, output):
        if isinstance(output, torch.Tensor):
            return output + 0.1
        for name in ("logits", "last_hidden_state") if isinstance(output, dict) else ():
            if name in output:
                output[name] = output[name].roll(1, -1)
        return output

    for module in model.modules():
        module.register_forward_hook(shift)


def hook_the_model(model):
    model.register_forward_hook(
        lambda module, args, output: setattr(output, "logits", -output.logits)
    )


def remove_the_hook(model):
    model.get_input_embeddings()._forward_hooks.clear()


@pytest.mark.pairwise(strength=1)
@pytest.mark.parametrize(
    "change", [*FOLLOWED, *LEFT_TO_STOCK, hook_every_module, hook_the_model, remove_the_hook]
)
@pytest.mark.parametrize("number", [1, 4], ids=["prompt", "step"])
@pytest.mark.parametrize("mode", ["sampled", "beams", "lookup", "beneath a hook"])
def test_a_change_by_a_hook_on_the_embedding_holds_for_the_same_pass(pair, change, number, mode):
    options = {"beams": {"num_beams": 2}, "lookup": {"prompt_lookup_num_tokens": 2}}.get(mode)
    inputs = prompts(9) if mode == "lookup" else prompts(9, 4)

    def scenario(model):
        seen = []

        def hook(module, args, output):
            seen.append(args[0])
            if len(seen) == number:
                change(model)
            return output * 1.5

        model.get_input_embeddings().register_forward_hook(hook)
        if mode == "beneath a hook":
            model.register_forward_pre_hook(lambda *_: None)
        return generate(model, **inputs, **options or {"do_sample": True}, **WITH_LOGITS), seen

    check_scenario(pair, scenario, may_fall_back=change in (*LEFT_TO_STOCK, hook_every_module))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "granite", "qwen3_5", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("change", [changes.rebind_data, changes.hook_a_layer, hook_the_model])
@pytest.mark.parametrize("number", [1, 4], ids=["prompt", "step"])
def test_a_change_by_a_hook_on_the_embedding_in_other_families(family, change, number):
    def scenario(model):
        calls = itertools.count(1)

        def hook(module, args):
            if next(calls) == number:
                change(model)

        model.get_input_embeddings().register_forward_pre_hook(hook)
        return generate(model, **prompts(20, 4), **WITH_LOGITS), next(calls)

    pair = build_pair(family, **TINY.get(family, {}))
    check_scenario(pair, scenario, may_fall_back=change is changes.hook_a_layer)


def test_a_change_by_a_hook_on_the_vision_tower():
    def scenario(model):
        model.model.vision_tower.register_forward_hook(lambda *_: changes.change_a_setting(model))
        return generate(model, **image_prompts("llava", 20, 14), **WITH_LOGITS)

    check_scenario(Pair(vision_model("llava"), hfaccel.patch(vision_model("llava"))), scenario)


def test_a_hook_on_the_embedding_that_changes_nothing_costs_no_second_look(pair, monkeypatch):
    looks = mock.Mock(wraps=examination.read_outer_call)
    monkeypatch.setattr(examination, "read_outer_call", looks)
    pair.fast.get_input_embeddings().register_forward_hook(lambda *_: None)
    generate(pair.fast, **prompts(9, 4))
    assert looks.call_count == 1
    assert_on_graphs(pair.fast)


def test_an_embedding_of_the_users_decides_which_ids_exist(pair):
    def scenario(model):
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0] % 101)
        return generate(model, input_ids=prompts(9)["input_ids"] + 101, **WITH_LOGITS)

    check_scenario(pair, scenario)


@pytest.mark.parametrize("held", [lambda x: lambda: x, weakref.ref], ids=["closure", "weakref"])
def test_a_linear_of_the_users_that_changes_a_later_layer(pair, held):
    class Changing(torch.nn.Linear):
        def forward(self, x):
            self.later().scaling *= 1.2
            return super().forward(x)

    def scenario(model):
        linear = model.model.layers[0].mlp.down_proj
        linear.__class__ = Changing
        linear.later = held(model.model.layers[1].self_attn)
        return generate(model, **prompts(9), **WITH_LOGITS)

    check_scenario(pair, scenario)


# Writes that torch's operations in the callback's thread do not show


def through_numpy(weight):
    view = weight.detach().numpy()

    def write():
        view[...] = -view

    return write


def through_an_address(weight):
    address, zeros = weight.data_ptr(), bytes(weight.nbytes)
    return lambda: ctypes.memmove(address, zeros, len(zeros))


def through_a_thread(weight):
    return lambda: in_thread(weight.data.neg_).result(TIMEOUT_S)


def through_queues(weight):
    asked, done = queue.Queue(), queue.Queue()
    in_thread(lambda: (asked.get(timeout=TIMEOUT_S), weight.data.neg_(), done.put(None)))
    return lambda: (asked.put(None), done.get())


def through_flags(weight):
    asked, done = [], []

    def serve():
        while not asked:
            time.sleep(0.001)
        done.append(weight.data.neg_().ndim)

    def write():
        asked.append(None)
        while not done:
            pass

    in_thread(serve)
    return write


WRITES = [through_a_thread, through_queues, through_flags]
WRITES += [through_numpy, through_an_address] if DEVICE.type == "cpu" else []


@pytest.mark.pairwise
@each_callback
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["weight", "rope", "weight without a cache"])
def test_a_write_that_torch_does_not_show(pair, kind, write, target):
    def scenario(model):
        base = model.model
        tensor = base.rotary_emb.inv_freq if target == "rope" else base.layers[0].mlp.up_proj.weight
        options = calling(kind, {4: write(tensor)}) | {"use_cache": "without" not in target}
        return generate(model, **prompts(9, 4), **options, **WITH_LOGITS)

    check_scenario(pair, scenario, may_fall_back="without" in target)


@pytest.mark.pairwise(strength=1)
@each_callback
@pytest.mark.parametrize("write", WRITES)
def test_such_a_write_comes_before_any_draft(pair, kind, write, free_drafts):
    def scenario(model):
        model.lm_head.weight.data[10:] = 0  # So that the answer repeats itself.
        model.model.layers[0].self_attn.o_proj.weight.data.zero_()
        model.model.layers[1].self_attn.o_proj.weight.data.zero_()
        callback = calling(kind, {24: write(model.model.norm.weight)})
        return generate(model, **prompts(9), **callback, max_new_tokens=30, **WITH_LOGITS)

    check_scenario(pair, scenario)


class Collecting(transformers.TextStreamer):
    def on_finalized_text(self, text, stream_end=False):
        self.texts = [*earlier_texts(self), text.strip()]
        print(f"{time.perf_counter():.1f} {text}", end="", file=sys.stderr, flush=True)


def earlier_texts(streamer):
    return [text for text in streamer.__dict__.get("texts", ()) if text]


class Queueing(transformers.TextIteratorStreamer):
    def put(self, value):
        super().put(torch.as_tensor(np.asarray(value.tolist())))


@pytest.mark.parametrize(
    ("new_streamer", "is_ahead"),
    [
        (transformers.TextIteratorStreamer, True),
        (lambda tokenizer: RecordingStreamer(), True),
        (Collecting, True),
        (Queueing, True),
        (lambda tokenizer: mock.Mock(), False),
    ],
)
@pytest.mark.usefixtures("graphs")
def test_a_pass_runs_ahead_of_a_simple_streamer(pair, tokenizer, steps, new_streamer, is_ahead):
    first = new_tokens(pair.stock, prompts(9))[0]
    hfaccel.patch(pair.fast, speculate=False)
    generate(pair.fast, **prompts(9), streamer=new_streamer(tokenizer), eos_token_id=first[2])
    assert len(steps) == first.index(first[2]) + is_ahead
    assert_on_graphs(pair.fast)


# Finished rows


def stopping_at(*lengths):
    ends = torch.tensor(lengths, device=DEVICE)
    return {"stopping_criteria": [lambda ids, scores: ends <= ids.shape[1]], "eos_token_id": 101}


@pytest.mark.parametrize("batch_threads", [False, True])
@pytest.mark.parametrize("where", ["layer", "head", "everywhere"])
def test_a_late_hook_sees_stocks_finished_rows(pair, where, batch_threads):
    def scenario(model):
        seen, handles = [], []
        module = model.lm_head if where == "head" else model.model.layers[1].mlp

        def record(called, args, output):
            seen.extend([output] if called is module else [])

        register = register_module_forward_hook if where == "everywhere" else None
        hook = lambda: handles.append((register or module.register_forward_hook)(record))  # noqa: E731
        streamer = calling("streamer", {5: partial(changes.scale_in_place, model), 7: hook})
        try:
            return generate(model, **prompts(9, 4, 9), **stopping_at(10, 99, 12), **streamer), seen
        finally:
            handles[0].remove()

    hfaccel.patch(pair.fast, batch_threads=batch_threads)
    assert len(check_scenario(pair, scenario, may_fall_back=True)[1]) == 4


def test_rows_leave_unless_a_callback_could_hook_the_model(pair, steps):
    options = prompts(9, 4, 9) | stopping_at(10, 99, 12)
    check_scenario(pair, lambda model: generate(model, **options, streamer=RecordingStreamer()))
    assert steps[-1] == (1, 1) and not speed_notes(hfaccel.report(pair.fast))
    generate(pair.fast, **options, **calling("streamer", {3: pair.fast.parameters}))
    assert steps[-1] == (3, 1) and "a `LlamaForCausalLM`" in hfaccel.report(pair.fast).notes[0]
