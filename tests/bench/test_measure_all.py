"""The command that measures the manual's figures again, with its processes left unstarted."""

import importlib
import json
import runpy
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest

from hfaccel import cli

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SCRIPT = runpy.run_path(str(BENCHMARKS / "measure_all.py"))
measure_all = SCRIPT["main"]


@pytest.fixture
def started(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("subprocess.call", spy := mock.Mock(return_value=0))
    return spy


def test_every_stored_result_has_a_command(started, tmp_path, monkeypatch):
    measure_all([str(tmp_path)])
    against_vllm, *others = (call.args[0] for call in started.call_args_list)
    scripts = [command[1] for command in others if command[1] != "-m"]
    assert all(Path(script).is_file() for script in scripts)

    monkeypatch.setattr("hfaccel.cli.bench.run", bench := mock.Mock())
    monkeypatch.setattr("torch.backends.cuda.enable_cudnn_sdp", mock.Mock())
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "a card")
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = importlib.import_module(Path(against_vllm[1]).stem)
    monkeypatch.setattr(script, "vllm_for", lambda name: nullcontext(("0", lambda *args: 1)))
    monkeypatch.setattr(script, "bulk_as_it_ends", mock.Mock())
    script.main(against_vllm[2])
    targets = [call.args[0].json for call in bench.call_args_list] + [x[-1] for x in others]
    targets += map(str, tmp_path.iterdir())
    stored = (BENCHMARKS / "results").glob("*_h100.json")
    assert sorted(targets) == sorted(str(tmp_path / path.name) for path in stored)


@pytest.mark.parametrize("name", SCRIPT["BENCH_OPTIONS"])
def test_a_bench_command_asks_for_the_stored_rows(name, started, tmp_path, monkeypatch):
    measure_all([str(tmp_path), name])
    monkeypatch.setattr("hfaccel.cli.bench.run", bench := mock.Mock())
    assert cli.main(started.call_args.args[0][3:]) == 0
    asked = bench.call_args.args[0]
    stored = json.loads((BENCHMARKS / "results" / f"{name}_h100.json").read_text())
    rows = [(row["model"], row["workload"], [row["engine"]]) for row in stored["results"]]
    workloads = asked.workload or ["image"]
    assert [(model, x, asked.engine) for model in asked.model for x in workloads] == rows
    assert asked.repeats == stored["repeats"]


def test_a_failure_is_named_and_the_rest_still_run(started, tmp_path):
    started.side_effect = [1, 0]
    with pytest.raises(SystemExit, match="^failed: moe$"):
        measure_all([str(tmp_path), "moe", "large"])
    assert started.call_count == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([".", "moe", "mo"], "no benchmark is named 'mo'"),
        (["missing"], "'missing' is not a folder"),
        (["."], "need a GPU"),
    ],
)
def test_refusals_come_before_any_work(arguments, cause, started, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit):
        measure_all(arguments)
    assert cause in capsys.readouterr().err
    assert not started.called
