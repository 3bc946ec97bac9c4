"""`hfaccel run`."""

import argparse
import inspect
import os
import subprocess
import sys
from collections import Counter

import pytest

import hfaccel
from hfaccel.cli import run
from hfaccel.cli.tally import ACCELERATED, Tally, outcome_of, summary
from hfaccel.patches.model.report import Report
from tests.helpers.pairs import build_model
from tests.helpers.processes import ROOT, cpu_only, launch

NO_CALLS = summary(Counter()) + "\n"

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
    results = (start(*arguments, **options) for start in (hfaccel_run, python))
    own, plain = ((x.returncode, x.stdout, x.stderr) for x in results)
    assert own == (*plain[:2], plain[2] + NO_CALLS)


def test_run_patches_and_passes_arguments_and_the_status_through(script):
    result = hfaccel_run(script, ROOT / "tests" / "golden" / "solar", "--", "--help", "a b")
    assert result.stdout.endswith("__main__ ['--', '--help', 'a b'] True True\n"), result.stderr
    assert result.returncode == 7
    assert result.stderr.endswith("hfaccel: 2 calls accelerated, 0 fell back\n")


@pytest.mark.exhaustive
def test_run_patches_whisper_and_counts_a_long_call_once(script):
    script.write_text(
        "from tests.contract.test_encoder_decoders import audio, whisper\n"
        "whisper().generate(**audio(310), return_timestamps=True, max_new_tokens=6)"
    )
    assert hfaccel_run(script).stderr.endswith("hfaccel: 1 call accelerated, 0 fell back\n")


SCORING = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = torch.ones(1, 9, dtype=torch.long)
model(ids, labels=ids).loss.backward()
with torch.no_grad():
    model(ids), model(ids), model.generate(ids, max_new_tokens=3)
"""


@pytest.mark.exhaustive
def test_run_counts_plain_calls_with_forward(script, folder):
    script.write_text(SCORING)
    for flags, count in (["--forward"], "3 calls"), ([], "1 call"):
        result = hfaccel_run(*flags, script, folder)
        assert f"hfaccel: {count} accelerated, 0 fell back\n" in result.stderr


def test_the_summary_suggests_forward_after_long_scoring(capfd):
    for seconds in (1, 60):
        tally = Tally()
        tally.add_plain_time(seconds)
        tally.finish()
        assert ("add --forward" in capfd.readouterr().err) == (seconds == 60)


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
    "own-finder": """
import importlib.util, sys
NAME, asked = "transformers.models.auto.configuration_auto", set()
class Finder:
    def find_spec(name, path, target=None): asked.add(name)
sys.meta_path.insert(1, Finder)
print(importlib.util.find_spec(NAME).origin, NAME in sys.modules, NAME in asked)
loader = importlib.import_module(NAME).__loader__
print(type(loader), sorted(vars(loader)))
""",
}


@pytest.mark.parametrize("case", LIKE_PYTHON)
def test_run_is_like_plain_python(case, script):
    script.write_bytes(LIKE_PYTHON[case].encode())
    assert_like_python(f"./{script.name}", "-h", "--kv", "--strict", cwd=script.parent)


MODULE = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, __spec__.name, __package__, __cached__)
sys.exit(3)
"""


@pytest.mark.parametrize("name", ["package", "package.module"])
def test_run_starts_a_module_as_python_does(name, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").write_text("import sys; print(sys.argv)")
    for file in ("__main__.py", "module.py"):
        (tmp_path / "package" / file).write_text(MODULE)
    assert_like_python("-m", name, "-m", "--", "--strict", cwd=tmp_path)


@pytest.mark.parametrize("kind", ["script", "long path", "entry point"])
def test_run_starts_an_installed_command(kind, tmp_path, monkeypatch):
    (tmp_path / "tool.py").write_text("import sys\ndef main(): print(sys.argv[1:]); return 3")
    source = "import sys, tool; sys.exit(tool.main())"
    (tmp_path / "my-tool").write_text(
        {
            "script": f"#!/usr/bin/env python\n{source}",
            "long path": f"#!/bin/sh\n'''exec' '/a b/python' \"$0\" \"$@\"\n' '''\n{source}",
            "entry point": "#!/bin/sh\nexit 9",
        }[kind]
    )
    (tmp_path / "my-tool").chmod(0o755)
    if kind == "entry point":
        (record := tmp_path / "tool-1.dist-info").mkdir()
        (record / "METADATA").write_text("Name: tool\nVersion: 1")
        (record / "entry_points.txt").write_text("[console_scripts]\nmy-tool = tool:main")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "project" / "my-tool").mkdir(parents=True)  # As in the tool's own checkout.
    result = hfaccel_run("--strict", "my-tool", "serve", "-m", cwd=tmp_path / "project")
    assert (result.returncode, result.stdout, result.stderr) == (3, "['serve', '-m']\n", NO_CALLS)


def test_run_keeps_a_safe_path(script, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    script.write_text("import sys; print(sys.path)")
    assert_like_python(script)


def test_run_reads_a_script_from_a_pipe():
    assert hfaccel_run("/dev/stdin", input="print(6 * 7)").stdout == "42\n"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("-- nowhere.py", "cannot run 'nowhere.py': there is no such file"),
        ("tests", "cannot run 'tests': Is a directory"),
        ("sh -c true", "cannot run 'sh': it is not written in Python"),
        ("-m nowhere.near", "cannot run 'nowhere.near': there is no such module"),
        ("-m json", "cannot run 'json': it has no code to run as __main__"),
        ("--strict", "name a script"),
        ("--prefix-cache lots x.py", "--prefix-cache is 'lots', not a size"),
        ("--kv-scales README.md x.py", "--kv-scales needs --kv-cache fp8"),
        ("--kv-cache fp8 --kv-scales nowhere x.py", "cannot take KV scales from 'nowhere'"),
    ],
)
def test_run_refuses_in_one_line(arguments, cause):
    result = hfaccel_run(*arguments.split(), cwd=ROOT)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(f"hfaccel: {cause}")


@pytest.mark.parametrize(
    "name, size",
    [
        ("kv_memory", "1e3MB"),
        ("kv_memory", "0GiB"),
        ("prefix_cache", "1TiB"),
        *(
            pytest.param(name, size, marks=pytest.mark.exhaustive)
            for name in ("prefix_cache", "kv_memory")
            for size in ("0", "4096", "1.5 gib", "1.2.3GB", "-1GiB", "infGB", "")
        ),
    ],
)
def test_run_takes_the_sizes_that_patch_takes(name, size, script):
    try:
        hfaccel.patch(build_model(), **{name: size})
        expected = (0, "started False\n")
    except ValueError:
        expected = (1, "")
    script.write_text("import sys; print('started', 'torch' in sys.modules)")
    flag = f"--{name.replace('_', '-')}"
    result = hfaccel_run(f"{flag}={size}", script)
    assert (result.returncode, result.stdout) == expected
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"hfaccel: {flag} is {size!r}") == bool(result.returncode)


def test_run_does_not_blame_a_size_for_a_broken_installation(tmp_path, monkeypatch):
    (tmp_path / "accelerate.py").write_text("raise ValueError('built for another numpy')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = hfaccel_run("--kv-memory", "1GiB", "x.py")
    assert result.stderr == "hfaccel: cannot check '1GiB': ValueError: built for another numpy\n"


def test_run_has_a_flag_for_each_of_patchs_options():
    assert inspect.signature(hfaccel.patch).parameters.keys() <= {"model", *run.PATCH_OPTIONS}


@pytest.mark.parametrize(
    "flags, options",
    [
        ("", {}),
        ("--no-speculate --kv-memory 20GiB", {"speculate": False, "kv_memory": "20GiB"}),
        ("--batch-threads --strict", {"batch_threads": True, "strict": True}),
    ],
)
def test_run_passes_on_only_the_options_that_were_given(flags, options):
    run.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([*flags.split(), "script.py", "--executor", "fused"])
    assert run._patch_options(arguments) == options


def test_the_summary_is_short():
    counts = Counter({ACCELERATED: 1} | {f"reason {count}": count for count in range(1, 8)})
    first, most, *_, last = lines = summary(counts).splitlines()
    assert first == "hfaccel: 1 call accelerated, 28 fell back" and len(lines) == 7
    assert (most, last) == ("  7 calls: reason 7", "  3 calls: other reasons")


def test_the_summary_counts_calls_without_graphs_apart():
    slow = Report(True, graph_obstacle="a hook; remove it")
    counts = Counter(map(outcome_of, [Report(True), slow, slow, Report(False, "offloaded")]))
    assert summary(counts).splitlines() == [
        "hfaccel: 1 call accelerated, 2 slow without CUDA graphs, 1 fell back",
        "  2 calls: no CUDA graphs: a hook; remove it",
        "  1 call: offloaded",
    ]


@pytest.mark.parametrize(
    "arguments, has_hint",
    [("serve my-model", True), ("serve --continuous-batching", False), ("chat serve", False)],
)
def test_run_says_that_serve_needs_continuous_batching(arguments, has_hint, tmp_path):
    (tmp_path / "transformers").touch()
    result = hfaccel_run("--batch-threads", tmp_path / "transformers", *arguments.split())
    assert ("add --continuous-batching" in result.stderr) == has_hint


WORKERS = """
import multiprocessing, os, signal, sys

def work(folder):
    from transformers import LlamaForCausalLM
    model = LlamaForCausalLM.from_pretrained(folder)
    prompt = model.dummy_inputs["input_ids"][:1, :2].repeat(1, 5)
    model.generate(prompt, max_new_tokens=2), model.generate(prompt, max_new_tokens=2)
    import hfaccel
    print(hfaccel.report(model).prefill_tokens, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)  # As a server or a pool ends its workers.

if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[2]).Process(target=work, args=sys.argv[1:2]).start()
"""


FALLING_BACK = """
import sys, transformers, hfaccel
from hfaccel.models import LlamaGenConfig, LlamaGenForImageGeneration

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(custom_generate=lambda model, input_ids, **options: input_ids, max_new_tokens=2)
print(hfaccel.report(model).reason)
hfaccel.unpatch(model).generate(max_new_tokens=2)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
hfaccel.unpatch(model).generate(max_new_tokens=2)  # Before it was ever patched.
print(hfaccel.report(model).reason)

config = LlamaGenConfig(dim=16, n_layer=1, n_head=2, vocab_size=8, block_size=4)
images = LlamaGenForImageGeneration(config)
images.generate([1])
print(hfaccel.report(images).accelerated)
"""


@pytest.mark.parametrize(
    "method",
    ["spawn", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("fork", "forkserver"))],
)
def test_options_reach_workers_and_their_calls_are_counted(method, script, folder, monkeypatch):
    script.write_text(WORKERS)
    monkeypatch.setenv("TMPDIR", str(script.parent))
    result = hfaccel_run("--prefix-cache", "1MiB", script, folder, method)
    assert result.stdout == "1\n", result.stderr  # The rest of the prompt was in the prefix cache.
    assert "hfaccel: 2 calls accelerated, 0 fell back\n" in result.stderr
    assert not list(script.parent.glob("hfaccel-run-*"))


BATCHING = """
import sys, transformers, hfaccel

def load():
    return transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])

settings = {"generation_config": transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1)}
settings["continuous_batching_config"] = transformers.ContinuousBatchingConfig(
    num_blocks=8, max_batch_tokens=32
)
first, second, third, assistant = load(), load(), load(), load()
for _ in range(2):
    assert len(first.generate_batch([[5, 6], [7]], **settings)) == 2
second.init_continuous_batching(**settings).destroy()
third.generate(third.dummy_inputs["input_ids"][:1, :2], max_new_tokens=9, assistant_model=assistant)
reports = [hfaccel.report(model) for model in (first, first, second, third)]
assert not any("not patched" in str(report) for report in reports)
print(sum(report.accelerated for report in reports))
"""


@pytest.mark.exhaustive
def test_run_patches_at_continuous_batching_and_counts_outermost_calls(script, folder):
    script.write_text(BATCHING)
    result = hfaccel_run(script, folder)
    assert result.returncode == 0, result.stderr
    count = int(result.stdout)
    assert f" accelerated, {4 - count} fell back" in result.stderr
    assert f"hfaccel: {count} call" in result.stderr


@pytest.mark.exhaustive
def test_run_names_a_damaged_scales_file_in_one_line(script, folder):
    (scales := script.parent / "scales.json").write_text('{"kv_cache": ')
    result = hfaccel_run("--kv-cache", "fp8", "--kv-scales", scales, script, folder)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(
        f"hfaccel: cannot take KV scales from {scales}"
    )


def test_run_reports_a_first_call_respects_unpatch_and_patches_llamagen(script, folder):
    script.write_text(FALLING_BACK)
    result = hfaccel_run(script, folder)
    assert result.returncode == 0, result.stderr
    first, unpatched, images = result.stdout.splitlines()
    assert "decoding method" in first and first in result.stderr
    assert (unpatched, images) == ("the model is not patched", "True")
    assert result.stderr.splitlines()[-3:] == [
        "hfaccel: 1 call accelerated, 3 fell back",
        f"  2 calls: {unpatched}",
        f"  1 call: {first}",
    ]


@cpu_only
@pytest.mark.exhaustive
def test_run_under_accelerate_launch(script, folder):
    output = launch("-m", "hfaccel", "run", script, folder, launcher="accelerate")
    assert output.count("[] True True") == 2
