"""The benchmark of whole jobs, at the smallest sizes."""

import importlib
import json

import pytest

from tests.helpers.processes import ROOT


@pytest.mark.download
@pytest.mark.exhaustive
def test_both_jobs_are_timed_and_the_scores_are_stocks(tmp_path, monkeypatch):
    for client in ("trl", "lm_eval"):
        pytest.importorskip(client)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    whole_jobs = importlib.import_module("whole_jobs")
    sizes = whole_jobs.Sizes(rows=8, new_tokens=4, steps=1, questions=4, shots=3)
    monkeypatch.setattr(whole_jobs, "SIZES", sizes)
    whole_jobs.main(str(tmp_path / "jobs.json"))
    grpo, evaluation = json.loads((tmp_path / "jobs.json").read_text())["results"]
    assert all(
        x[engine]["seconds"] > 0 for x in (grpo, evaluation) for engine in ("stock", "hfaccel")
    )
    assert evaluation["hfaccel"]["scores"] == evaluation["stock"]["scores"]
    assert evaluation["stock"]["scores"]["scored"] > 0
