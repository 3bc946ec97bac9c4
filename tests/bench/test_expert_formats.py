"""The benchmark of expert formats, on tiny models."""

import importlib
import json
from pathlib import Path
from unittest import mock

import pytest

from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import Workload
from tests.helpers.pairs import DEVICE
from tests.quantization import fp8_hub, mxfp4_hub

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
EXPERTS = {
    "qwen-moe": {"num_experts": 8, "moe_intermediate_size": 128},
    "oss": {"num_local_experts": 4},
}


@pytest.fixture
def script(monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = importlib.import_module("expert_formats")

    def tiny_model(name, device):
        return random_model(name, device, **SIZES, **EXPERTS[name])

    monkeypatch.setattr(script, "DEVICE", DEVICE)
    monkeypatch.setattr(script, "random_model", tiny_model)
    monkeypatch.setattr(script, "WORKLOADS", dict.fromkeys(("chat", "batch"), Workload((3,), 2)))
    return script


@pytest.mark.exhaustive
def test_every_case_is_fused_without_the_hubs_kernels(script, tmp_path, monkeypatch):
    fp8_hub.install(monkeypatch)  # On a CPU, FP8 linears run their own code.
    monkeypatch.setattr(mxfp4_hub, "matmul_ogs", hubs_product := mock.Mock())
    script.main(str(tmp_path / "out.json"))
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [f"{x['model']}:{x['format']}" for x in results] == list(script.CASES)
    assert {x["report"]["executor"] for x in results} == {"fused"}
    assert not hubs_product.called
