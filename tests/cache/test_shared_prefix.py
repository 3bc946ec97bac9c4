"""Which tokens of a step are found to share blocks."""

import pytest
import torch

from hfaccel.cache import shared_prefix
from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.spec import CacheGroup, CacheSpec
from tests.helpers.attention import metadata_for
from tests.helpers.cards import has_fast_dot
from tests.helpers.pairs import DEVICE

BLOCK_BYTES = 2 * 64 * 4 * 4  # In one layer.


@pytest.fixture(autouse=True)
def a_card_that_shares():
    if not has_fast_dot():
        pytest.skip("on Turing each token reads all its blocks")


def runs_of(rows, window=None, new=1):
    """A row is a string, with a letter for each full block. A run is (start, end, blocks)."""
    pool = BlockPool(CacheGroup(CacheSpec(1, 4, torch.float32, DEVICE, window), (0, 1)))
    pool.fit(64)
    blocks = {letter: pool.allocate(1)[0] for letter in sorted(set("".join(rows)))}
    tables, begins = [BlockTable(pool) for _ in rows], [64 * len(row) for row in rows]
    for table, row in zip(tables, rows, strict=True):
        table.share([blocks[letter] for letter in row])
    shared = metadata_for(tables, begins, [begin + new for begin in begins]).shared
    if shared is None:
        return None
    lens, starts, ends = (x[: new * len(rows)].tolist() for x in shared)
    return sorted(
        {(*run, count // 64) for count, *run in zip(lens, starts, ends, strict=True) if count}
    )


@pytest.mark.parametrize(
    ("rows", "runs"),
    [
        (["abc", "abd", "abe", "x", "", "yz", "yz"], [(0, 3, 2), (5, 7, 2)]),
        (["sabc", "sabc", "sdef", "sdef"], [(0, 2, 4), (2, 4, 4)]),
        (["stab", "stab", "stde", "st"], [(0, 4, 2)]),
        (["sa", "sd"], None),  # Less than a segment.
        (["abcdefghijk"] * 2, [(0, 2, 8)]),
        (["ab", "cd", "ab"], None),
        (["ab"], None),
    ],
)
def test_runs(rows, runs, monkeypatch):
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", 0)
    assert runs_of(rows) == runs


def test_a_draft_shares_its_context_if_that_saves_enough(monkeypatch):
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", 5 * BLOCK_BYTES)
    assert runs_of(["abcd"], new=2) is None
    assert runs_of(["abcd"], new=3) == [(0, 3, 4)]
    assert runs_of(["abcd"], new=3, window=1000) is None
