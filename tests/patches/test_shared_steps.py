"""`batch_threads=True`: concurrent calls share passes, and each keeps its own settings."""

import threading
import weakref

import pytest
import torch
import transformers

import hfaccel
from tests.helpers.changes import FOLLOWED, LEFT_TO_STOCK, calling
from tests.helpers.hub import without_kernels
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import (
    TIMEOUT_S,
    WITH_LOGITS,
    Pair,
    RecordingStreamer,
    assert_same,
    build_model,
    check,
    check_scenario,
    garbage_collector_off,
    generate,
    generate_unseeded,
    in_thread,
    prompts,
)

pytestmark = pytest.mark.usefixtures("graphs")


def sharing(family="llama", **options):
    stock, fast = (build_model(family, **TINY.get(family, {})) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast, batch_threads=True, **options))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_lone_call_has_stocks_tokens_cache_and_generator(family):
    options = {"do_sample": True, "eos_token_id": list(range(7, 101, 9))}
    check(sharing(family), **prompts(70, 4, 9), **options)


def test_calls_of_every_kind_at_once():
    pair, start = sharing(), threading.Barrier(6, timeout=TIMEOUT_S)
    kinds = [
        lambda: {},
        lambda: {"repetition_penalty": 1.5, "eos_token_id": [7, 8]},
        lambda: {"no_repeat_ngram_size": 2, **RETURNED},
        lambda: {"streamer": RecordingStreamer()},
        lambda: WITH_LOGITS,
        lambda: calling("processor", {}),
    ]

    def call(model, index):
        options = kinds[index]() | prompts(5 + 9 * index, seed=index)
        if model is pair.fast:
            start.wait()
        output = generate_unseeded(model, **options, max_new_tokens=40)
        return output, getattr(options.get("streamer"), "events", None), hfaccel.report(model)

    futures = [in_thread(lambda index=index: call(pair.fast, index)) for index in range(6)]
    results = [future.result(TIMEOUT_S) for future in futures]
    assert_same([x[:2] for x in results], [call(pair.stock, index)[:2] for index in range(6)])
    assert max(report.peak_rows for *_, report in results) > 1


@pytest.mark.parametrize("kind", ["processor", "criterion", "streamer"])
def test_a_caller_that_hangs_or_fails_stalls_no_other(kind):
    pair, has_hung, may_go_on, threads = sharing(), threading.Event(), threading.Event(), []

    def hang_then_fail():
        threads.append(threading.current_thread())
        has_hung.set()
        may_go_on.wait(TIMEOUT_S)
        raise LookupError("mine")

    def slow_caller():
        threads.append(threading.current_thread())
        generate(pair.fast, **prompts(9), **calling(kind, {3: hang_then_fail}))

    slow = in_thread(slow_caller)
    assert has_hung.wait(TIMEOUT_S)
    check_scenario(pair, lambda model: generate(model, **prompts(20, 7)))
    may_go_on.set()
    with pytest.raises(LookupError, match="mine"):
        slow.result(TIMEOUT_S)
    assert threads[0] is threads[1]
    check(pair, **prompts(5))


def test_a_stock_streamer_gets_every_token(tokenizer):
    def scenario(model):
        streamer = transformers.TextIteratorStreamer(tokenizer)
        return generate(model, **prompts(9), streamer=streamer), list(streamer)

    check_scenario(sharing(), scenario)


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("change", [FOLLOWED[0], LEFT_TO_STOCK[0]], ids=lambda x: x.__name__)
def test_a_callback_that_changes_the_model(change):
    def scenario(model):
        return generate(model, **prompts(70, 4), **calling("processor", {3: lambda: change(model)}))

    check_scenario(sharing(), scenario, may_fall_back=True)


def test_rows_of_one_call_take_turns_in_too_little_memory():
    pair = sharing(kv_memory=3 * 64 * 512)
    check_scenario(pair, lambda x: generate(x, **prompts(70, 80, 9), **calling("processor", {})))
    with pytest.raises(torch.OutOfMemoryError, match="kv_memory"):
        generate(pair.fast, **prompts(300))


def test_nothing_outlives_the_calls():
    with garbage_collector_off():
        model = without_kernels(sharing().fast)
        generate(model, **prompts(9, 4))
        generate(model, **prompts(9), **calling("streamer", {}))
        references = [weakref.ref(item) for item in (model, *model.parameters())]
        del model
        assert all(reference() is None for reference in references)
    assert "hfaccel" not in {thread.name for thread in threading.enumerate()}


def test_a_call_that_joins_after_a_weight_change_takes_no_old_prefix():
    pair, has_hung, may_go_on = sharing(prefix_cache="1MiB"), threading.Event(), threading.Event()
    hang = calling("streamer", {3: lambda: has_hung.set() or may_go_on.wait(TIMEOUT_S)})
    earlier = in_thread(lambda: generate(pair.fast, **prompts(70), **hang))
    assert has_hung.wait(TIMEOUT_S)
    for model in pair:
        model.model.layers[0].self_attn.v_proj.weight.data *= -1
    check(pair, **prompts(70))
    may_go_on.set()
    earlier.result(TIMEOUT_S)


@pytest.mark.parametrize("options", [{}, {"eos_token_id": list(range(7, 101, 9))}], ids=str)
def test_recurrent_rows_that_end_while_others_have_gone_on(options):
    """Their earlier states have been freed by then, so ending must not go back to one."""
    pair, endless = sharing("qwen3_5"), threading.Event()

    def until_the_other_ends(input_ids, scores, **kwargs):
        return torch.tensor([endless.is_set()], device=input_ids.device)

    limits = {"max_new_tokens": 10**5, "stopping_criteria": [until_the_other_ends]}
    other = in_thread(lambda: generate_unseeded(pair.fast, **prompts(5), **limits))
    try:
        check_scenario(pair, lambda x: generate(x, **prompts(9, 4), **options, **WITH_LOGITS))
    finally:
        endless.set()
    other.result(TIMEOUT_S)
