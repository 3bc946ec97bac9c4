"""`generate_batch()` and the continuous-batching manager."""

import asyncio

import pytest
import torch
import transformers
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

import hfaccel
from tests.helpers.models import ids_of
from tests.helpers.pairs import DEVICE, TIMEOUT_S, add_lora, build_model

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

    assert answers(1) == answers(1) != answers(2) and len(set(answers(1))) == 3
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
