"""The speculation benchmark's grown model, and its comparison, on a tiny model."""

import importlib

import pytest
import torch

from tests.helpers.pairs import build_model, prompts
from tests.helpers.processes import ROOT


@pytest.fixture
def speculation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("speculation")


@torch.no_grad()
def test_the_grown_model_has_the_small_ones_logits(speculation):
    small = build_model()
    grown = speculation.grow(small, hidden=96, feed_forward=200, layers=3, heads=12, kv_heads=3)
    ids = prompts(9)["input_ids"]
    torch.testing.assert_close(grown(ids).logits, small(ids).logits, atol=1e-3, rtol=0)


def test_it_counts_the_steps_that_drafts_save(speculation, tokenizer, free_drafts, monkeypatch):
    monkeypatch.setattr(speculation, "NEW_TOKENS", 40)
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[0].content[:20] }}")
    result = speculation.compare(build_model(), tokenizer, speculation.Case([["ab"], ["cd"]]))
    assert result["same_tokens"] and result["steps"] < result["plain_steps"] == 2 * 39
