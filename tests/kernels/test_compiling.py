"""A rehearsal compiles kernels side by side, and launches none."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hfaccel
from hfaccel.kernels.compiling import rehearse
from hfaccel.kernels.runtime import jit, missing_build_tools, tl
from tests.helpers.pairs import DEVICE, build_model, generate, prompts
from tests.helpers.processes import ROOT

triton = pytest.importorskip("triton")


LAUNCHER = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1};
PyMODINIT_FUNC PyInit_launcher(void) {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "number", NUMBER);
  return module;
}
"""


@jit()
def _store(target, VALUE: tl.constexpr):
    tl.static_assert(VALUE > 0)
    tl.store(target, VALUE)


@pytest.fixture
def compilers(monkeypatch):
    """Each kernel that is compiled or fetched from the disk, with the thread that does so."""
    seen = []

    def note(src, **details):
        seen.append((src.name, threading.current_thread()))

    monkeypatch.setattr(triton.knobs.compilation, "listener", note)
    return seen


@pytest.mark.gpu
def test_other_threads_compile_each_variant_once_and_nothing_is_written(compilers):
    target = torch.zeros(1, device=DEVICE)
    rehearse(lambda: [_store[(1,)](target, value) for value in (1, 2, 1)])
    assert target.item() == 0
    _store[(1,)](target, 2)
    assert target.item() == 2
    assert len(compilers) == 2
    assert threading.current_thread() not in dict(compilers).values()


@pytest.mark.gpu
def test_an_error_is_left_to_the_launch():
    target = torch.zeros(1, device=DEVICE)
    rehearse(lambda: _store[(1,)](target, -1))
    with pytest.raises(triton.CompilationError):
        _store[(1,)](target, -1)


@pytest.mark.gpu
def test_the_launch_compiles_once_python_starts_no_more_threads(monkeypatch):
    def refuse(*args):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    target = torch.zeros(1, device=DEVICE)
    rehearse(lambda: _store[(1,)](target, 3))
    _store[(1,)](target, 3)
    assert target.item() == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_dim", "prompt_len", "options"),  # No other test has these shapes.
    [(48, 9, {}), (40, 9, {"do_sample": True}), (56, 1100, {})],
)
def test_a_first_call_compiles_its_answers_kernels_beside_its_prompts(
    head_dim, prompt_len, options, compilers, free_drafts
):
    model = build_model(head_dim=head_dim, vocab_size=500 + head_dim, max_position_embeddings=2048)
    generate(hfaccel.patch(model), **prompts(prompt_len), max_new_tokens=40, **options)
    in_this_thread = {name for name, thread in compilers if thread is threading.current_thread()}
    expected = {"_prefill_attention", "_decode_attention", "_choose_token", "_learn_candidates"}
    assert expected <= dict(compilers).keys() - in_this_thread


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="has one launcher for all")
@pytest.mark.skipif(bool(missing_build_tools()), reason="needs a C compiler")
def test_a_launcher_stays_itself_while_others_are_imported():
    """Another thread may import one before Triton has taken the function from the last."""
    from triton.runtime.build import compile_module_from_src

    numbers = [1, 2, 1, 2, 1]
    sources = [LAUNCHER.replace("NUMBER", str(number)) for number in numbers]
    launchers = [compile_module_from_src(source, "launcher") for source in sources]
    assert [launcher.number for launcher in launchers] == numbers


def test_an_interrupted_wait_leaves_the_next_rehearsal_working(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(triton.AsyncCompileMode, "__exit__", interrupt)
        rehearse(list)
    assert rehearse(lambda: rehearse(lambda: 5)) == 5


def test_rehearsals_with_a_stand_in_for_the_driver():
    command = [sys.executable, "-m", "tests.kernels.offline.rehearsal"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
