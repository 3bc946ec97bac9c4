"""Whether Triton can be used."""

import sysconfig

import pytest
import torch

import hfaccel
from hfaccel.kernels import runtime
from tests.helpers.pairs import check, prompts

pytest.importorskip("triton")


@pytest.fixture
def no_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    runtime.missing_build_tools.cache_clear()
    yield
    runtime.missing_build_tools.cache_clear()


def test_triton_is_not_chosen_without_pythons_headers(no_headers, monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "gpu_properties", lambda device: runtime.GPUProperties(90, 132, 0))
    assert not runtime.triton_runs_on(torch.device("cuda"))
    assert "install python3-dev" in runtime.missing_build_tools()
    (tmp_path / "Python.h").touch()
    runtime.missing_build_tools.cache_clear()
    assert runtime.triton_runs_on(torch.device("cuda"))


@pytest.mark.gpu
def test_a_call_then_runs_on_torch_and_says_what_to_install(pair, no_headers):
    check(pair, **prompts(9, 4), do_sample=True)
    report = hfaccel.report(pair.fast)
    assert (report.backend, report.cuda_graph) == ("torch", True)
    assert "install python3-dev" in str(report)
