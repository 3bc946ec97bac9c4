"""The package as a stranger meets it: installed, imported, and beside another transformers."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import transformers

import hfaccel
from tests.helpers.pairs import check, prompts

ROOT = Path(__file__).parent.parent
IMPORT = """
import sys
import hfaccel
assert "torch" not in sys.modules and "transformers" not in sys.modules

# As without the `quantize` extra. transformers would import torchao, which starts CUDA.
sys.modules["torchao"] = None
import torch, transformers
from transformers.models.auto import configuration_auto
from transformers.quantizers import auto

def state():
    classes = (transformers.GenerationMixin, transformers.PreTrainedModel, transformers.LlamaModel)
    registries = (configuration_auto.CONFIG_MAPPING, auto.AUTO_QUANTIZER_MAPPING)
    return [dict(vars(cls)) for cls in classes], [list(x.keys()) for x in registries]

before = state()
from hfaccel import *
assert state() == before
assert not torch.cuda.is_initialized()
"""


def test_importing_changes_nothing_and_starts_no_cuda():
    run = subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_quantize_names_the_package_that_it_lacks(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ImportError, match="pip install.*torchao"):
        hfaccel.quantize(pair.fast, "fp8")
    check(pair, **prompts(9))


@pytest.mark.download
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the repository")
@pytest.mark.parametrize("route", [pytest.param("git", marks=pytest.mark.exhaustive), "wheel"])
def test_installed_elsewhere_it_generates(route, folder, tmp_path):
    pip, source, site = [sys.executable, "-m", "pip"], f"git+{ROOT.as_uri()}", tmp_path / "site"
    if route == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, source], check=True)
    assert (site / "hfaccel" / "py.typed").exists() and any(site.glob("*.dist-info/**/LICENSE"))
    assert {x.relative_to(site) for x in site.glob("hfaccel/**/__init__.py")} == {
        x.relative_to(ROOT) for x in ROOT.glob("hfaccel/**/__init__.py")
    }
    command = [site / "bin" / "hfaccel", "generate", "the", "--model", folder, "--max-new-tokens=3"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "hfaccel: accelerated" in output


@pytest.mark.parametrize("version", ["5.16.2", "5.99.0.dev0"])
def test_an_untested_transformers_gets_one_warning(version, pair, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        hfaccel.patch(hfaccel.patch(pair.fast))
    assert [version in str(warning.message) for warning in seen] == [True]
    check(pair, **prompts(9))


@pytest.mark.parametrize("name", ["_sample", "_prefill"])
@pytest.mark.parametrize("change", ["signature", "replaced"])
def test_a_changed_private_method_leaves_the_call_to_stock(name, change, pair, monkeypatch):
    stock, source = getattr(transformers.GenerationMixin, name), "transformers.generation.utils"
    scope = {"stock": stock, "__name__": source if change == "signature" else "another_library"}
    exec(
        "def changed(self, *args, novelty=None, **kwargs): return stock(self, *args, **kwargs)",
        scope,
    )
    if change == "replaced":
        scope["changed"].__wrapped__ = stock
    monkeypatch.setattr(transformers.GenerationMixin, name, scope["changed"])
    with pytest.warns(UserWarning, match=f"{name} has changed"):
        check(pair, **prompts(9), may_fall_back=True)
    assert name in hfaccel.report(pair.fast).reason
