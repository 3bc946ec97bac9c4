"""`unpatch()` from another thread, at any moment of a call."""

import sys

import pytest
import torch

import hfaccel
from tests.helpers.pairs import TIMEOUT_S, build_model, generate, in_thread, prompts

pytestmark = [pytest.mark.usefixtures("graphs", "free_drafts"), pytest.mark.filterwarnings("error")]
NUM_MOMENTS = 24


def interrupted(model, call, moment, interruption):
    """Make the call, and interrupt it as its nth frame of hfaccel's begins. Counts those frames."""
    count = 0

    def on_event(frame, event, argument):
        nonlocal count
        home = frame.f_globals.get("__name__", "")
        # Not beneath the lock that the other thread has to take.
        if event == "call" and home.startswith("hfaccel.patches") and "in_flight" not in home:
            count += 1
            if count == moment:
                interruption(model)

    sys.setprofile(on_event)
    try:
        return call(model), count
    finally:
        sys.setprofile(None)


def from_another_thread(model):
    in_thread(lambda: hfaccel.unpatch(model)).result(TIMEOUT_S)


def repeating_call():
    """Return a call whose text repeats from the start, so that it drafts, and stock's answer."""
    stock = build_model()
    options = {"sequence_bias": {(7, 8): 99.0, (8, 9): 99.0, (9, 7): 99.0}, "max_new_tokens": 24}
    ids = torch.tensor([[7, 8, 9] * 4], device=stock.device)
    options |= {"input_ids": ids, "return_dict_in_generate": True}

    def call(model):
        output = generate(model, **options)
        return output.sequences, output.past_key_values.layers[1].keys

    return call, call(stock)


@pytest.mark.parametrize(
    "executor", ["fused", pytest.param("generic", marks=pytest.mark.exhaustive)]
)
def test_a_call_ends_with_stocks_result_and_then_the_model_is_stock(executor):
    call, expected = repeating_call()
    model = build_model()
    classes = [type(module) for module in model.modules()]
    _, total = interrupted(hfaccel.patch(model, executor=executor), call, 0, None)
    assert hfaccel.report(model).steps < 20
    early = range(1, 3 * NUM_MOMENTS, 6)
    for moment in (*early, *range(1, total, total // NUM_MOMENTS)):
        hfaccel.patch(model, executor=executor, strict=True)
        actual, _ = interrupted(model, call, moment, from_another_thread)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
        assert moment > total // 2 or [type(module) for module in model.modules()] == classes


def test_new_calls_are_stocks_at_once_and_a_new_patch_stays():
    def meanwhile():
        hfaccel.unpatch(model)
        assert hfaccel.report(model).reason == "the model is not patched"
        assert torch.equal(generate(model, **prompts(9)), expected)
        hfaccel.patch(model)

    model = hfaccel.patch(build_model())
    expected = generate(build_model(), **prompts(9))
    interruption = lambda _: in_thread(meanwhile).result(TIMEOUT_S)  # noqa: E731
    actual, _ = interrupted(model, lambda x: generate(x, **prompts(9)), 40, interruption)
    assert torch.equal(actual, expected) and torch.equal(generate(model, **prompts(9)), expected)
    assert hfaccel.report(model).executor == "fused"
