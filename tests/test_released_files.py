"""What users stored with an earlier release still opens, and gives the same results."""

import json
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hfaccel
from hfaccel.cli import bench
from tests.helpers.models import needs_torchao
from tests.helpers.pairs import DEVICE, TOLERANCE, WITH_LOGITS
from tests.helpers.processes import ROOT

RELEASED = Path(__file__).parent / "released"
each_way = pytest.mark.parametrize("patched", [False, True], ids=["unpatched", "patched"])


def load(auto_class, name, patched=False, **options):
    hfaccel.register_models()
    model, info = auto_class.from_pretrained(
        RELEASED / name, device_map=DEVICE, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return hfaccel.patch(model, strict=True) if patched else model


def expected(name):
    return load_file(RELEASED / "expected.safetensors", str(DEVICE))[name]


@each_way
@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=needs_torchao) for name in ("fp8", "int8")),
        *("deepspeed-fp8", "deepspeed-fp6", "arctic", "solar"),
    ],
)
def test_text_models(name, patched):
    model = load(transformers.AutoModelForCausalLM, name, patched)
    ids = torch.arange(3, 15, device=DEVICE)[None]
    logits = torch.stack(model.generate(ids, max_new_tokens=6, **WITH_LOGITS).logits, 1)
    torch.testing.assert_close(logits, expected(name), **TOLERANCE)


@each_way
def test_llamagen(patched):
    codes = load(transformers.AutoModel, "llamagen", patched).generate(
        [1, 3], cfg_scale=2.0, do_sample=False
    )
    assert torch.equal(codes, expected("llamagen"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pixels = load(transformers.AutoModel, "llamagen-vq", dtype="float32").decode(codes)
    torch.testing.assert_close(pixels, expected("llamagen-vq"), **TOLERANCE)


@pytest.mark.parametrize("name", (RELEASED / "pickled_names.txt").read_text().split())
def test_a_pickled_models_class_is_found(name):
    assert isinstance(pkgutil.resolve_name(name), type)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "module, name, class_name",
    [
        ("hfaccel.models.llamagen_vq", "Level", "Level"),
        ("hfaccel.models.solar", "SolarModel", "SolarModel"),
        ("hfaccel.quantization.deepspeed", "GroupedLinear", "DeepSpeedFPLinear"),
    ],
)
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(module, name, class_name):
    stored = f"c{module}\n{name}\n.".encode()  # A pickle of the class alone.
    command = [sys.executable, "-c", f"import pickle; print(pickle.loads({stored}).__name__)"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split()[-1] == class_name


def test_benchmark_json(capsys):
    document = json.loads((RELEASED / "benchmark.json").read_text())
    assert document["format_version"] == bench.FORMAT_VERSION
    bench._print_table(document, sys.stdout)
    workloads = runpy.run_path(str(ROOT / "benchmarks" / "render.py"))["workloads"]
    workloads.__globals__["stored"] = lambda name: document
    for table in (capsys.readouterr().out, workloads("any")):
        assert all(f"{result['seconds']:.3f}" in table for result in document["results"])
