"""Latent attention compiles for Ampere and Hopper, and fits their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers.processes import ROOT

pytest.importorskip("triton")

KERNELS = {
    "_absorb_queries",
    "_attend_to_entries",
    "_attend_to_expanded",
    "_gather_entries",
    "_project_and_merge",
    "rope_and_write_entry",
}


@pytest.mark.parametrize(
    "capability", [86, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (80, 90))]
)
def test_kernels_compile_and_fit(capability, request):
    options = ["--all"] if request.config.getoption("--all") else []
    # Another process, because this one's kernels may be defined for the interpreter.
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_latent_attention", str(capability), *options],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])
    assert {name for name, _ in result["kernels"]} == KERNELS
    assert [kernel for kernel in result["kernels"] if kernel[1] > result["limit"]] == []
