"""The CPU benchmark, on a tiny case, and its stored result."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from hfaccel.bench.workloads import Workload

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
cpu = runpy.run_path(str(BENCHMARKS / "cpu.py"))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_case_is_measured_on_both_engines():
    case = cpu["Case"]("llama", cpu["SMALL"] | {"num_hidden_layers": 1}, Workload((5, 3), 2), "1MB")
    result = cpu["times"](case, repeats=1)
    assert result["same_tokens"] and result["report"]["prefill_tokens"] == 8
    assert cpu["peak_bytes"](case, "hfaccel") >= cpu["stock_model"](case).get_memory_footprint()


def test_the_stored_result_has_every_case():
    results = json.loads((BENCHMARKS / "results" / "cpu.json").read_text())["results"]
    assert [result["case"] for result in results] == list(cpu["CASES"])
    assert all(result["same_tokens"] and result["report"]["accelerated"] for result in results)
