"""The gated delta rule's kernels compile for Ampere and Hopper, and fit their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers.processes import ROOT

pytest.importorskip("triton")

KERNELS = {"_decode_delta_rule", "_gated_rms_norm", "_prepare_chunks", "_scan_chunks"}


@pytest.mark.parametrize(
    "capability", [*(pytest.param(n, marks=pytest.mark.exhaustive) for n in (80, 90)), 86]
)
def test_kernels_compile_and_fit(capability, request):
    options = ["--all"] if request.config.getoption("--all") else []
    # Another process, because this one's kernels may be defined for the interpreter.
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_delta_rule", str(capability), *options],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])
    assert {name for name, _ in result["kernels"]} == KERNELS
    assert [kernel for kernel in result["kernels"] if kernel[1] > result["limit"]] == []
