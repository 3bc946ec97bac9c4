"""Every kernel compiles for each card from Turing to Blackwell, and fits its shared memory."""

import importlib
import json
import os
import subprocess
import sys

import pytest

from tests.helpers.cards import CARDS
from tests.helpers.processes import ROOT

pytest.importorskip("triton")

# By part, the cards that the quick run compiles for.
QUICK = {
    "common_kernels": (90,),
    "delta_rule": (),
    "experts": (),
    "latent_attention": (),
    "packed": (),
}
NEED_TENSOR_CORES = {"_attend_to_shared", "_eight_bit_gemm"}
CASES = [
    pytest.param(part, card, marks=() if card in cards else pytest.mark.exhaustive)
    for part, cards in QUICK.items()
    for card in CARDS
]


@pytest.mark.parametrize(("part", "capability"), CASES)
def test_kernels_compile_and_fit(part, capability, request):
    options = ["--all"] if request.config.getoption("--all") else []
    # Another process, because this one's kernels may be defined for the interpreter.
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline", part, str(capability), *options],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])
    kernels = importlib.import_module(f"tests.kernels.offline.{part}").KERNELS
    unused = NEED_TENSOR_CORES if capability == 75 else set()
    assert kernels - {name for name, _ in result["kernels"]} == kernels & unused
    assert [kernel for kernel in result["kernels"] if kernel[1] > result["limit"]] == []
