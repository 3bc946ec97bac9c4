"""The rehearsal before a model's first pass: what it runs, and that no call could notice it."""

import pytest

from hfaccel.cache.batch_info import Phase
from hfaccel.engine import rehearsal
from hfaccel.engine.step_graph import StepGraph
from tests.helpers.pairs import WITH_LOGITS, RecordingStreamer, build_pair, check, generate, prompts

pytestmark = pytest.mark.usefixtures("graphs", "free_drafts")
SAMPLED = {"do_sample": True, "repetition_penalty": 1.2}


@pytest.fixture
def rehearsed(monkeypatch):
    """The phase of each pass that is rehearsed, and then "sample" and "draft"."""
    seen = []

    def make_graph(executor, inputs):
        seen.append(inputs.shape.phase)
        return StepGraph(executor, inputs)

    def noting(name):
        function = getattr(rehearsal, f"_{name}")
        return lambda *args, **kwargs: seen.append(name) or function(*args, **kwargs)

    monkeypatch.setattr(rehearsal, "StepGraph", make_graph)
    for name in ("sample", "draft"):
        monkeypatch.setattr(rehearsal, f"_{name}", noting(name))
    return seen


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("lengths", [(9,), (400, 380, 390)], ids=["graph", "too-long-for-one"])
def test_only_a_first_call_is_rehearsed_and_it_is_stocks(lengths, options, rehearsed):
    check(build_pair(), **prompts(*lengths), **options)
    assert rehearsed == [Phase.DECODE, Phase.VERIFY, Phase.PREFILL, "sample", "draft"]


def test_a_sampled_call_in_step_keeps_stocks_random_numbers(pair, rehearsed):
    check(pair, **prompts(9), **SAMPLED, **WITH_LOGITS)
    assert "draft" in rehearsed


def test_a_streamed_batch_rehearses_no_drafts(pair, rehearsed):
    generate(pair.fast, **prompts(9, 5), streamer=RecordingStreamer())
    assert rehearsed == [Phase.DECODE, Phase.PREFILL, "sample"]


def test_a_call_that_only_prefills_in_a_graph_rehearses_decoding_too(pair, rehearsed):
    generate(pair.fast, **prompts(9), max_new_tokens=1)
    assert rehearsed == [Phase.DECODE, Phase.PREFILL]


def test_calls_that_will_capture_no_graph_are_not_rehearsed(pair, rehearsed):
    """Each would seem to be the first."""
    generate(pair.fast, **prompts(400, 380, 390), max_new_tokens=1)
    assert rehearsed == []
