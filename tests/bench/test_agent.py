"""The conversation benchmark, on a tiny recurrent model."""

import importlib

from tests.helpers.models import TINY
from tests.helpers.pairs import build_model
from tests.helpers.processes import ROOT


def test_it_counts_what_the_prefix_cache_saves(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    agent = importlib.import_module("agent")
    for name, size in {"FIRST_TOKENS": 60, "TURNS": 2, "GIVEN_TOKENS": 10, "NEW_TOKENS": 2}.items():
        monkeypatch.setattr(agent, name, size)
    model = build_model("qwen3_5", **TINY["qwen3_5"])
    model.generation_config.eos_token_id = None
    counts = [agent.converse(model, size)["prefill_tokens"] for size in (None, "4MiB")]
    assert counts == [70 + 82, 70 + 82 - 64]
