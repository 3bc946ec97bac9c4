"""Every kernel compiles for Ampere and Hopper, and fits their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers.processes import ROOT

pytest.importorskip("triton")

KERNELS = {
    "_add_rms_norm",
    "_attend_to_split",
    "_checksums",
    "_choose_token",
    "_dequantize",
    "_decode_attention",
    "_generated",
    "_grouped_gemm",
    "_group_by_expert",
    "_merge_masked_splits",
    "_multiply_by_expert",
    "_route",
    "_prefill_attention",
    "_skinny_gemm",
    "_rope_and_write_kv",
    "_summarize_groups",
    "_swiglu",
}


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.exhaustive), 86, 90])
def test_kernels_compile_and_fit(capability, request):
    options = ["--all"] if request.config.getoption("--all") else []
    # Another process, because this one's kernels may be defined for the interpreter.
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_offline", str(capability), *options],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])
    assert {name for name, _ in result["kernels"]} == KERNELS
    assert [kernel for kernel in result["kernels"] if kernel[1] > result["limit"]] == []
