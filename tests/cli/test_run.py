"""`hfaccel run`."""

import os
import subprocess
import sys

import pytest

from tests.helpers.processes import ROOT, cpu_only, launch

SCRIPT = """
import os, sys
assert "torch" not in sys.modules and "huggingface_hub" not in sys.modules
import copy, neighbour, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
twin = copy.deepcopy(model)
twin.generate(max_new_tokens=2), model.generate(max_new_tokens=2)

import hfaccel
first, second = (hfaccel.report(x).accelerated for x in (model, twin))
print(f"{__name__} {sys.argv[2:]} {first} {second}")  # One string, or ranks' words interleave.
sys.exit(0 if "RANK" in os.environ else 7)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "my script.py").write_text(SCRIPT)
    return tmp_path / "my script.py"


def python(*arguments, **options):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def hfaccel_run(*arguments, **options):
    return python("-m", "hfaccel", "run", *arguments, **options)


def assert_like_python(*arguments, **options):
    results = (run(*arguments, **options) for run in (hfaccel_run, python))
    own, plain = ((x.returncode, x.stdout, x.stderr) for x in results)
    assert own == plain


def test_run_patches_and_passes_arguments_and_the_status_through(script):
    result = hfaccel_run(script, ROOT / "tests" / "golden" / "solar", "--", "--help", "a b")
    assert result.stdout.endswith("__main__ ['--', '--help', 'a b'] True True\n"), result.stderr
    assert result.returncode == 7


LIKE_PYTHON = {
    "names": "import sys; print(sys.argv, sys.path[0], __file__, __spec__, __package__, __doc__)",
    "builtins": "print(__builtins__.len('ab'))",
    "at-exit": "import atexit, pickle\nclass A: ...\natexit.register(pickle.dumps, A())",
    "error": "def divide(): 1 / 0\ndivide()",
    "syntax-error": "print(1",
    "own-excepthook": "import sys; sys.excepthook = lambda *x: print(x[1]); 1 / 0",
    "interrupt": "import signal\nsignal.raise_signal(signal.SIGINT)",
    "interrupt-hook": "import sys; sys.excepthook = lambda *x: print(1)\nraise KeyboardInterrupt",
    "no-exception": "import asyncio\nraise asyncio.CancelledError('stopped')",
    "last-error": """
import atexit, sys
atexit.register(lambda: print(sys.last_value, sys.excepthook is sys.__excepthook__))
1 / 0
""",
    "globals": "print(sorted(set(globals()) - {'__annotations__'}), globals().get('__cached__'))",
    "message": "raise SystemExit('stopped')",
    "bom": "\ufeffprint(len('é'))\r\n",
    "imports": """
import sys, transformers
print("torch" in sys.modules)
from transformers import AutoModelForCausalLM, AutoTokenizer
print([name in sys.modules for name in ("torchao", "transformers.modeling_utils")])
""",
}


@pytest.mark.parametrize("case", LIKE_PYTHON)
def test_run_is_like_plain_python(case, script):
    script.write_bytes(LIKE_PYTHON[case].encode())
    assert_like_python(f"./{script.name}", "-h", cwd=script.parent)


def test_run_keeps_a_safe_path(script, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    script.write_text("import sys; print(sys.path)")
    assert_like_python(script)


def test_run_reads_a_script_from_a_pipe():
    assert hfaccel_run("/dev/stdin", input="print(6 * 7)").stdout == "42\n"


@pytest.mark.parametrize(
    "name, cause", [("nowhere.py", "there is no such file"), ("tests", "Is a directory")]
)
def test_run_refuses_what_it_cannot_read(name, cause):
    result = hfaccel_run("--", name, cwd=ROOT)
    assert (result.returncode, result.stderr) == (1, f"hfaccel: cannot run {name!r}: {cause}\n")


SPAWNING = """
import multiprocessing, sys
from transformers import LlamaForCausalLM

def work(folder):
    model = LlamaForCausalLM.from_pretrained(folder)
    model.generate(max_new_tokens=2)
    import hfaccel
    print(hfaccel.report(model).accelerated, flush=True)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work, args=sys.argv[1:]).start()
"""


FALLING_BACK = """
import sys, transformers, hfaccel
from hfaccel.models import LlamaGenConfig, LlamaGenForImageGeneration

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(custom_generate=lambda model, input_ids, **options: input_ids, max_new_tokens=2)
print(hfaccel.report(model).reason)
hfaccel.unpatch(model).generate(max_new_tokens=2)
print(hfaccel.report(model).reason)

config = LlamaGenConfig(dim=16, n_layer=1, n_head=2, vocab_size=8, block_size=4)
images = LlamaGenForImageGeneration(config)
images.generate([1])
print(hfaccel.report(images).accelerated)
"""


def test_run_reaches_spawned_processes(script, folder):
    script.write_text(SPAWNING)
    result = hfaccel_run(script, folder)
    assert result.stdout == "True\n", result.stderr


def test_run_reports_a_first_call_respects_unpatch_and_patches_llamagen(script, folder):
    script.write_text(FALLING_BACK)
    result = hfaccel_run(script, folder)
    assert result.returncode == 0, result.stderr
    first, unpatched, images = result.stdout.splitlines()
    assert "decoding method" in first and first in result.stderr
    assert (unpatched, images) == ("the model is not patched", "True")


@cpu_only
@pytest.mark.exhaustive
def test_run_under_accelerate_launch(script, folder):
    output = launch("-m", "hfaccel", "run", script, folder, launcher="accelerate")
    assert output.count("[] True True") == 2
