"""The helpers notice what they are there to notice."""

import itertools

import pytest
import torch

from hfaccel.engine.step_graph import StepGraph
from hfaccel.executors.fused.decoder import StageDecoder
from tests.helpers import recorded_graphs
from tests.helpers.models import ON_GPU, RETURNED
from tests.helpers.pairs import assert_same, check, generate, prompts
from tests.helpers.selection import pairwise

cpu_only = pytest.mark.skipif(ON_GPU, reason="a GPU has real graphs")


@cpu_only
def test_a_replay_reads_the_buffers_anew_and_nothing_else():
    x, weight, settings = torch.ones(2), torch.nn.Parameter(torch.ones(2)), {"scale": 2}
    with torch.no_grad():
        graph, output = recorded_graphs.capture(lambda _: (x * weight)[:1] * settings["scale"])
        x.fill_(3)
        weight.fill_(5)
    settings["scale"], weight.data = 100, torch.zeros(2)
    graph.replay()
    assert output.tolist() == [3 * 5 * 2]


@cpu_only
@pytest.mark.parametrize(
    "read", [int, torch.Tensor.tolist, torch.Tensor.nonzero, lambda x: x[x > 0]], ids=range(4)
)
def test_a_host_sync_during_a_capture_is_an_error(read):
    with pytest.raises(recorded_graphs.HostSyncError):
        recorded_graphs.capture(lambda _: read(torch.ones(1)))


def test_a_setting_that_the_graph_key_lacks_gives_a_wrong_answer(pair, graphs, monkeypatch):
    check(pair, **prompts(9))
    monkeypatch.setattr("hfaccel.engine.step_graph.graph_key", lambda executor: 0)
    check(pair, **prompts(9))
    for model in pair:
        model.model.norm.variance_epsilon = 5.0
    with pytest.raises(AssertionError):
        check(pair, **prompts(9))


def test_a_replay_runs_none_of_the_decoders_python(pair, graphs, monkeypatch):
    generate(pair.fast, **prompts(9))
    calls, mlp, replay = [], StageDecoder.mlp, StepGraph.replay
    monkeypatch.setattr(StageDecoder, "mlp", lambda *args: calls.append("mlp") or mlp(*args))
    monkeypatch.setattr(StepGraph, "replay", lambda *args: calls.append("replay") or replay(*args))
    generate(pair.fast, **prompts(9), max_new_tokens=4)
    assert calls == ["replay"] * 4


@pytest.mark.parametrize(("row", "column"), [(0, 0), (1, 5), (1, 17)])
def test_caches_are_compared_by_their_contents(pair, row, column):
    expected, actual = (generate(model, **prompts(9, 4), **RETURNED) for model in pair)
    assert_same(actual, expected)
    actual.past_key_values.layers[1].values[row, :, column] = 0
    with pytest.raises(AssertionError):
        assert_same(actual, expected)


def test_the_quick_selection_has_every_pair_of_values():
    cases = list(itertools.product("ab", "cdefg", "hij"))
    chosen = [cases[index] for index in pairwise(cases)]
    assert len(chosen) <= 16
    for first, second in itertools.combinations(range(3), 2):
        assert {(x[first], x[second]) for x in chosen} == {(x[first], x[second]) for x in cases}
