"""Chooses the quick run's cases. With `--all`, every case runs."""

import itertools
from collections import defaultdict

import pytest

from tests.helpers.pairs import DEVICE


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case, not the quick selection")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    left_out, by_test = set(), defaultdict(list)
    for item in items:
        can_run = DEVICE.type == "cuda" or not item.get_closest_marker("gpu")
        if item.get_closest_marker("exhaustive") or _repeats_without_graphs(item):
            left_out.add(item)
        elif item.get_closest_marker("pairwise") and hasattr(item, "callspec") and can_run:
            by_test[item.path, item.originalname].append(item)
    for cases in by_test.values():
        options = cases[0].get_closest_marker("pairwise").kwargs
        chosen = pairwise([_values(item) for item in cases], **options)
        left_out.update(item for index, item in enumerate(cases) if index not in chosen)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pairwise(cases, strength=2):
    """Return the indices of a few cases that have every pair of values that any case has.

    With a `strength` of 1, they only have every value.
    """
    pairs = [set(itertools.combinations_with_replacement(enumerate(x), strength)) for x in cases]
    missing, chosen = set().union(*pairs), set()
    while missing:
        best = max(range(len(cases)), key=lambda index: len(pairs[index] & missing))
        chosen.add(best)
        missing -= pairs[best]
    return chosen


def _repeats_without_graphs(item):
    """Only the contract on Llama runs both ways. The rest take the way that a GPU takes."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("graphs_or_not") == "eager" and item.path.name != "test_dropin.py"


def _values(item):
    return [repr(value) for value in item.callspec.params.values()]
