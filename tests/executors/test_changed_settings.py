"""Every number and flag on a model or its config, changed after patching, one at a time."""

import copy

import pytest

import hfaccel
from tests.helpers.models import TINY
from tests.helpers.pairs import (
    FAMILIES,
    WITH_LOGITS,
    assert_same,
    build_pair,
    generate,
    prompts,
)


def ref_counts(model):
    """The config, and the last module of each class."""
    return [model.config, *{type(x).__name__: x for x in model.modules()}.values()]


def settings(holder):
    for name, value in vars(holder).items():
        if type(value) is bool:
            yield name, not value
        elif type(value) in (int, float):
            yield name, value // 2 if type(value) is int else value + 0.5
        elif value is None and not name.startswith("_"):
            yield name, 3


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=() if x in ("llama", "qwen3_moe") else pytest.mark.exhaustive)
        for x in FAMILIES
    ],
)
def test_stocks_answer_wherever_stock_has_one(family, graphs):
    pair, compared = build_pair(family, **TINY.get(family, {})), 0
    # A change is tried on the CPU first: on a GPU, a bad index ends the whole process's CUDA.
    scout = copy.deepcopy(pair.stock).cpu()
    inputs, options = prompts(9, 9), WITH_LOGITS | {"max_new_tokens": 2}
    for alike in zip(*map(ref_counts, (scout, *pair)), strict=True):
        for name, value in list(settings(alike[0])):
            with pytest.MonkeyPatch.context() as patcher:
                for holder in alike:
                    patcher.setitem(vars(holder), name, value)
                try:
                    scout.generate(**{key: x.cpu() for key, x in inputs.items()}, **options)
                except Exception:  # Of any kind: many of these changes break the model.
                    continue
                print(type(holder).__name__, name, value)
                assert_same(*(generate(x, **inputs, **options) for x in (pair.fast, pair.stock)))
                compared += hfaccel.report(pair.fast).accelerated
    assert compared > 30
