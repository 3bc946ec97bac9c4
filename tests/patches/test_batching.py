"""`generate_batch()` and the continuous-batching manager."""

import asyncio
import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

import hfaccel
from hfaccel.engine.paged_runner import PagedRunner
from tests.helpers.models import ids_of
from tests.helpers.pairs import DEVICE, TIMEOUT_S, add_lora, build_model, garbage_collector_off

PROMPTS = [ids_of(length, seed=length)[0].tolist() for length in (3, 70, 18)]
SMALL = {"num_blocks": 16, "max_batch_tokens": 128}
pytestmark = pytest.mark.usefixtures("graphs")


def configs(batching=(), **generation):
    generation = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": -1} | generation
    return {
        "generation_config": transformers.GenerationConfig(**generation),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            **SMALL | dict(batching)
        ),
    }


def greedy(model, prompt, count=8):
    ids = torch.tensor([prompt], device=DEVICE)
    return model.generate(input_ids=ids, max_new_tokens=count)[0, len(prompt) :].tolist()


def finished(manager, count):
    results = {}
    while len(results) < count:
        result = manager.get_result(timeout=TIMEOUT_S)
        results |= {result.request_id: result} if result.is_finished() else {}
    return results


def test_results_are_those_of_stocks_own_manager(pair, capsys):
    options = {"record_timestamps": True, "progress_bar": True}
    batching = {"return_logprobs": True, "use_cuda_graph": False}
    own, stock = (x.generate_batch(PROMPTS, **configs(batching), **options) for x in pair[::-1])
    assert list(own) == list(stock) and capsys.readouterr().err.count("3/3") >= 2
    for result, expected in zip(own.values(), stock.values(), strict=True):
        assert type(result) is GenerationOutput and len(result.timestamps) == 8
        for name in ("request_id", "prompt_ids", "generated_tokens", "status", "error"):
            assert getattr(result, name) == getattr(expected, name)
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    report = hfaccel.report(pair.fast)
    assert (report.prefill_tokens, report.peak_rows, report.cuda_graph) == (91, 3, True)
    assert pair.fast.config._attn_implementation == "sdpa"


def test_samples_are_named_as_stocks_and_follow_the_seed(pair):
    def answers(seed):
        options = configs({"seed": seed}, do_sample=True, num_return_sequences=3)
        with pair.fast.continuous_batching_context_manager(**options) as manager:
            manager.add_requests(PROMPTS[:1])
            results = finished(manager, 3)
        names = ("req_0", "req_0__child#0", "req_0__child#1")
        return [tuple(results[name].generated_tokens) for name in names]

    assert answers(1) == answers(np.int64(1)) != answers(2) and len(set(answers(1))) == 3
    assert hfaccel.report(pair.fast).prefill_tokens == 3


def test_each_request_has_its_own_limits_and_settings(pair):
    expected = greedy(pair.stock, PROMPTS[0])
    options = configs({"per_request_processors": True}, do_sample=True, top_k=50, temperature=3.0)
    with pair.fast.continuous_batching_context_manager(**options) as manager:
        manager.add_request(PROMPTS[0], "short", max_new_tokens=2, top_k=1)
        manager.add_request(PROMPTS[0], "stopped", eos_token_id=[expected[3]], top_k=1)
        manager.add_request(PROMPTS[0], "sampled")
        manager.add_request(PROMPTS[0], "nothing", max_new_tokens=0)
        tokens = {name: x.generated_tokens for name, x in finished(manager, 4).items()}
    assert tokens.pop("sampled") != expected
    stopped = expected[: expected.index(expected[3]) + 1]
    assert tokens == {"short": expected[:2], "stopped": stopped, "nothing": []}


def test_a_bad_request_fails_alone(pair):
    hfaccel.patch(pair.fast, kv_memory=128 * 512)
    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        bad = {"empty": [], "out of range": [5, 999], "kv_memory": [5] * 300}
        for cause, ids in bad.items():
            manager.add_request(ids, cause)
        manager.add_request([5], "Unknown", top_q=1)
        manager.add_request(PROMPTS[1], "good")
        results = finished(manager, 5)
    assert results.pop("good").generated_tokens == greedy(pair.stock, PROMPTS[1])
    for cause, result in results.items():
        assert result.status is RequestStatus.FAILED and cause in result.error


def test_streaming_cancelling_and_a_hard_stop(pair):
    manager = pair.fast.init_continuous_batching(**configs())
    endless = [manager.add_request(PROMPTS[0], max_new_tokens=10**6) for _ in range(2)]
    streamed = manager.add_request(PROMPTS[2], streaming=True)
    manager.start()
    manager.cancel_request(endless[0])
    expected = greedy(pair.stock, PROMPTS[2])
    so_far = [result.generated_tokens for result in manager.request_id_iter(streamed)]
    assert so_far == [expected[: count + 1] for count in range(8)]
    manager.stop(hard_stop=True)
    assert [(x.request_id, x.status) for x in manager] == [(endless[1], RequestStatus.FAILED)]
    assert not manager.is_running()
    with pytest.warns(UserWarning, match="has been stopped"):
        assert manager.add_request(PROMPTS[0]) is None


@pytest.mark.parametrize(
    ("cancelled", "has_begun", "left"),
    [("a__child#0", True, {"a"}), ("a", True, {"a__child#0"}), ("a", False, set())],
)
def test_each_sample_is_cancelled_by_its_own_id(cancelled, has_begun, left, pair):
    options = configs(do_sample=True, num_return_sequences=2, max_new_tokens=10**6)
    manager = pair.fast.init_continuous_batching(**options)
    manager.add_request(PROMPTS[0], "a", streaming=True)
    if not has_begun:
        manager.cancel_request(cancelled)
    manager.start()
    if has_begun:
        assert manager.get_result(timeout=TIMEOUT_S).generated_tokens
        manager.cancel_request(cancelled)
    manager.stop(hard_stop=True)
    assert {x.request_id for x in manager if x.status is RequestStatus.FAILED} == left


def test_a_result_handler_runs_on_its_event_loop(pair):
    async def ask(manager):
        result = asyncio.get_running_loop().create_future()
        manager.register_result_handler("mine", result.set_result)
        manager.add_request(PROMPTS[0], "mine")
        return await asyncio.wait_for(result, TIMEOUT_S)

    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        assert asyncio.run(ask(manager)).generated_tokens == greedy(pair.stock, PROMPTS[0])


def test_a_kept_manager_follows_new_weights_and_adapters(pair):
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    for change in (lambda x: x, add_lora):
        stock, fast = map(change, pair)
        (result,) = fast.generate_batch(PROMPTS[1:2], **configs(), persistent_manager=True).values()
        assert result.generated_tokens == greedy(stock, PROMPTS[1])
    pair.fast.destroy_cached_continuous_batching_manager()


def test_a_pause_gives_memory_back_and_loses_nothing(pair, pools):
    with pair.fast.continuous_batching_context_manager(**configs(max_new_tokens=150)) as manager:
        manager.add_request(PROMPTS[1], "mine", streaming=True)
        manager.get_result(timeout=TIMEOUT_S)
        with manager.pause(), manager.pause(release_memory=True) as released:
            assert released > 0 and not any(pool.capacity for pool in pools)
            with pytest.raises(RuntimeError, match="inside a pause"):
                manager.stop()
        assert finished(manager, 1)["mine"].generated_tokens == greedy(pair.stock, PROMPTS[1], 150)


def test_generate_with_a_paged_cache(pair):
    ids = torch.tensor([PROMPTS[2]], device=DEVICE)
    output = pair.fast.generate(ids, cache_implementation="paged", max_new_tokens=8)
    assert output.flatten().tolist() == PROMPTS[2] + greedy(pair.stock, PROMPTS[2])
    assert hfaccel.report(pair.fast).accelerated


def test_what_is_not_served_falls_back_aloud():
    options = configs({"use_cuda_graph": False}, do_sample=True, typical_p=0.5)
    with pytest.raises(NotImplementedError, match="TypicalLogitsWarper"):
        hfaccel.patch(build_model(), strict=True).generate_batch(PROMPTS, **options)
    model = hfaccel.patch(build_model())
    with pytest.warns(UserWarning, match="TypicalLogitsWarper"):
        assert len(model.generate_batch(PROMPTS, **options)) == 3
    assert not hfaccel.report(model).accelerated


def test_the_callers_autocast_does_not_reach_the_managers_thread(pair):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        (result,) = pair.fast.generate_batch(PROMPTS[:1], **configs()).values()
    assert result.generated_tokens == greedy(pair.stock, PROMPTS[0])


def answer_to(manager, prompt, **options):
    request_id = manager.add_request(prompt, **options)
    result = finished(manager, 1)[request_id]
    assert result.error is None
    return result.generated_tokens


BAD_PROMPTS = [[[5, 6], [7]], [[5, 6]], [5.5], ["5"], "five", None, 5, [None], [2**70], [-1]]
BAD_OPTIONS = [
    *({"max_new_tokens": x} for x in ("8", [8, 9], float("nan"), object())),
    *({"eos_token_id": x} for x in ("7", [[5, 6], [7]], [None], 7.5, object())),
    {"streaming": np.ones(2)},
]


def test_malformed_requests_of_every_kind_fail_alone(pair):
    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        *bad, good = manager.add_requests([*BAD_PROMPTS, PROMPTS[0]])
        causes = dict.fromkeys(bad, "token id")
        for options in BAD_OPTIONS:
            (name,) = options
            causes[manager.add_request(PROMPTS[0], **options)] = name.replace("streaming", "truth")
        results = finished(manager, len(causes) + 1)
    assert results[good].generated_tokens == greedy(pair.stock, PROMPTS[0])
    for request_id, cause in causes.items():
        assert results[request_id].status is RequestStatus.FAILED
        assert cause in results[request_id].error


def test_requests_in_every_form_that_stock_takes(pair):
    prompt = PROMPTS[0]
    expected = greedy(pair.stock, prompt)
    stopped = expected[: expected.index(expected[3]) + 1]
    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        for form in (tuple, iter, np.array, lambda x: torch.tensor(x, device=DEVICE)):
            assert answer_to(manager, form(prompt), request_id=7) == expected
        for limit in (2.5, np.int64(3), torch.tensor(3)):
            assert answer_to(manager, prompt, max_new_tokens=limit) == expected[:3]
        for eos in ({expected[3]}, torch.tensor([expected[3]]), [float(expected[3]), 2**70]):
            assert answer_to(manager, prompt, eos_token_id=eos, max_new_tokens=10**400) == stopped


def test_an_id_names_one_request_at_a_time(pair):
    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        manager.add_request(PROMPTS[1], "req_0", max_new_tokens=10**6)
        with pytest.raises(ValueError, match="'req_0' is already"):
            manager.add_request(PROMPTS[0], "req_0")
        assert answer_to(manager, PROMPTS[0]) == greedy(pair.stock, PROMPTS[0])
        manager.cancel_request("req_0")
        assert answer_to(manager, PROMPTS[2], request_id="req_0") == greedy(pair.stock, PROMPTS[2])


def test_a_handler_whose_event_loop_has_closed_fails_no_other(pair):
    async def register(manager):
        manager.register_result_handler("gone", print)

    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        asyncio.run(register(manager))
        manager.add_request(PROMPTS[2], "gone", streaming=True)
        assert answer_to(manager, PROMPTS[0]) == greedy(pair.stock, PROMPTS[0])


def hook(model):
    return model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, x: -3 * x)


def train(model):
    """With a rate of 1, dropout is not random."""
    model.model.layers[0].mlp.act_fn = torch.nn.Dropout(1.0)
    model.train()


CHANGES = [hook, train, hfaccel.unpatch, lambda model: model.double()]
each_change = pytest.mark.parametrize("change", CHANGES, ids=["hook", "train", "unpatch", "fp64"])
EAGER = {"use_cuda_graph": False, "return_logprobs": True}


@each_change
def test_a_kept_manager_gives_stocks_answers_after_a_change(change, pair):
    def answers(model):
        results = model.generate_batch(PROMPTS, **configs(EAGER), persistent_manager=True)
        return [x.generated_tokens for x in results.values()]

    answers(pair.fast)
    for model in pair:
        change(model)
    falls_back = change in (hook, train)
    with pytest.warns(UserWarning, match="leaving this to stock") if falls_back else nullcontext():
        assert answers(pair.fast) == [greedy(pair.stock, prompt) for prompt in PROMPTS]
    is_generic = pair.fast.dtype == torch.float64
    assert hfaccel.report(pair.fast).executor == ("generic" if is_generic else None)
    assert pair.fast.training == pair.stock.training
    assert pair.fast.config._attn_implementation == "sdpa"


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("is_busy", [False, True])
@each_change
def test_a_running_manager_gives_stocks_answers_after_a_change(change, is_busy, pair):
    with pair.fast.continuous_batching_context_manager(**configs(EAGER)) as manager:
        if is_busy:
            manager.add_request(PROMPTS[2], "endless", max_new_tokens=10**6)
        answer_to(manager, PROMPTS[0])
        with manager.pause() if is_busy and change is not hook else nullcontext():
            for model in pair:
                change(model)
        try:
            manager.add_request(PROMPTS[0], "streamed", streaming=True)
            results = list(manager.request_id_iter("streamed"))
        finally:
            manager.cancel_request("endless")
    expected = greedy(pair.stock, PROMPTS[0])
    assert [x.generated_tokens for x in results] == [expected[: count + 1] for count in range(8)]
    assert len(results[-1].logprobs) == 8 and not hfaccel.report(pair.fast).accelerated


@pytest.mark.filterwarnings("ignore:hfaccel")
def test_stock_finishes_what_was_begun_and_the_next_session_is_fused_again(pair):
    options = configs(EAGER, max_new_tokens=40) | {"persistent_manager": True}
    with pair.fast.continuous_batching_context_manager(**options) as manager:
        manager.add_request(PROMPTS[1], "mine", streaming=True)
        manager.get_result(timeout=TIMEOUT_S)
        with manager.pause():
            handle = pair.fast.model.norm.register_forward_hook(lambda *_: None)
        assert finished(manager, 1)["mine"].generated_tokens == greedy(pair.stock, PROMPTS[1], 40)
    handle.remove()
    (result,) = pair.fast.generate_batch(PROMPTS[:1], **options).values()
    assert result.generated_tokens == greedy(pair.stock, PROMPTS[0], 40)
    assert hfaccel.report(pair.fast).accelerated


def test_a_deleted_models_weights_are_freed_at_once():
    model = hfaccel.patch(build_model())
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    with garbage_collector_off():
        model.generate_batch(PROMPTS, **configs())
        del model
        assert weight() is None


@pytest.mark.parametrize("free", [hfaccel.release, hfaccel.unpatch])
def test_what_a_persistent_manager_holds_can_be_freed(free):
    model = hfaccel.patch(build_model())
    model.generate_batch(PROMPTS, **configs(), persistent_manager=True)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    model.load_state_dict({key: x.clone() for key, x in model.state_dict().items()}, assign=True)
    free(model)
    gc.collect()
    assert weight() is None


def test_a_strict_manager_refuses_a_changed_model(pair):
    hfaccel.patch(pair.fast, strict=True)
    options = configs() | {"persistent_manager": True}
    with pair.fast.continuous_batching_context_manager(**options) as manager:
        hook(pair.fast)
        manager.add_request(PROMPTS[0], "mine")
        assert "cannot accelerate" in finished(manager, 1)["mine"].error
    with pytest.raises(NotImplementedError, match="hook"):
        pair.fast.generate_batch(PROMPTS, **options)


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("stop", [{"block": False}, {"timeout": 0}], ids=str)
def test_leaving_the_context_without_waiting_drains(stop, is_kept, pair):
    options = configs(max_new_tokens=30) | {"persistent_manager": is_kept}
    with pair.fast.continuous_batching_context_manager(**options, **stop) as manager:
        first = manager.add_request(PROMPTS[0])
    with pair.fast.continuous_batching_context_manager(**options) as later:
        second = later.add_request(PROMPTS[0])
    expected = greedy(pair.stock, PROMPTS[0], 30)
    assert finished(manager, 1)[first].generated_tokens == expected
    assert finished(later, 1)[second].generated_tokens == expected


@pytest.mark.filterwarnings("ignore:hfaccel is leaving")
@pytest.mark.parametrize("is_handed_over", [False, True])
def test_a_failed_pass_is_fatal_as_on_stock(is_handed_over, pair, monkeypatch):
    def fail(*args):
        raise RuntimeError("the card is gone")

    manager = pair.fast.init_continuous_batching(**configs(EAGER))
    manager.add_requests(PROMPTS)
    with monkeypatch.context() as patches:
        patches.setattr(PagedRunner, "run_step", fail)
        with pair.fast.model.norm.register_forward_hook(fail) if is_handed_over else nullcontext():
            manager.start()
            assert [x.error for x in manager] == ["the card is gone"] * 3
    assert str(manager.background_thread_status.fatal_error) == "the card is gone"
    assert manager.get_result() is None
    with pytest.warns(UserWarning, match="fatal error"):
        assert manager.add_request(PROMPTS[0]) is None
    manager.start()
    assert manager.background_thread_status.fatal_error is None
    assert answer_to(manager, PROMPTS[0]) == greedy(pair.stock, PROMPTS[0])
    manager.stop()


def test_running_out_of_memory_fails_only_the_requests_of_that_time(pair, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("full")

    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        with monkeypatch.context() as patches:
            patches.setattr(PagedRunner, "run_step", fail)
            manager.add_request(PROMPTS[0], "mine")
            assert finished(manager, 1)["mine"].error == "full"
        assert answer_to(manager, PROMPTS[0]) == greedy(pair.stock, PROMPTS[0])


def test_a_manager_without_graphs_says_so_at_once(pair):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(pair.fast, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    with pytest.warns(UserWarning, match="slow without CUDA graphs") as caught:
        pair.fast.init_continuous_batching(**configs())
    assert hfaccel.report(pair.fast).graph_obstacle in str(caught.pop(UserWarning).message)
