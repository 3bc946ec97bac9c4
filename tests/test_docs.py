"""The documents agree with the stored results and the code."""

import re
import runpy
from pathlib import Path

import hfaccel

ROOT = Path(__file__).parent.parent


def test_performance_page_is_rendered_from_the_stored_results():
    render = runpy.run_path(str(ROOT / "benchmarks" / "render.py"))
    assert render["rendered_page"]() == render["PAGE"].read_text(encoding="utf-8")


def test_loading_snippet_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    page, names = (ROOT / "docs" / "models.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    names["model"].generate(max_new_tokens=2)
    assert hfaccel.report(names["model"]).accelerated


def test_imports_point_one_way():
    order = ["cli", "bench", "patches", "models", "quantization", "cache", "kernels"]
    for place, package in enumerate(order):
        text = "".join(x.read_text("utf-8") for x in (ROOT / "hfaccel" / package).glob("*.py"))
        assert not set(re.findall(r"from hfaccel\.(\w+)", text)) & set(order[:place]), package
