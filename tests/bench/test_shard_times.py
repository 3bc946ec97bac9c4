"""The shard benchmark's stand-in for a kernel call, which otherwise runs only on a GPU."""

import importlib
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch

from hfaccel.kernels.operands import Linear

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_stand_in_changes_only_the_all_reduce(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = importlib.import_module("shard_times")
    linear = Linear(torch.ones(2, 2), None, torch.float32)
    names = list(inspect.signature(script.LayerOps.add_linear).parameters)

    def step_seconds(ranks, layers):
        script.LayerOps.add_linear(*(linear if name == "linear" else name for name in names))
        return 1.0

    monkeypatch.setattr(script.LayerOps, "add_linear", kernel := mock.Mock())
    monkeypatch.setattr(script, "step_seconds", step_seconds)
    monkeypatch.setattr(script, "environment", lambda device: {})
    script.main(str(tmp_path / "out.json"))
    sharded = linear._replace(all_reduce=id)
    kernel.assert_called_with(*(sharded if name == "linear" else name for name in names))
