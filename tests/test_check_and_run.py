"""`hfaccel check` and `hfaccel run`."""

import os
import subprocess
import sys

import pytest
import transformers
from test_cli import folder  # noqa: F401
from test_dropin import tokenizer  # noqa: F401
from test_ranks import ROOT, cpu_only, launch

from hfaccel.cli import main
from hfaccel.patches import decoder, sampling

SHORT = ["--max-new-tokens", "6"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_prints_every_finding(folder, dtype, capsys):
    assert main(["check", folder, "--dtype", dtype, *SHORT]) == 0
    output = capsys.readouterr().out
    assert "hfaccel: accelerated" in output and "Remedy" not in output and "Safe" in output
    for heading in ("Agreement", "Logit error", "stock's own rounding", "Speed", "Memory"):
        assert output.count(heading) == 2
    assert dtype != "float32" or "4 of 4 answers identical" in output


@pytest.mark.parametrize("fault", ["logits", "nan", "choice"])
def test_check_fails_on_disagreement(folder, fault, capsys, monkeypatch):
    if fault == "choice":
        choose = sampling.Sampler.__call__
        monkeypatch.setattr(
            sampling.Sampler, "__call__", lambda self, ids, x, *rest: choose(self, ids, -x, *rest)
        )
    else:
        factor = 1.01 if fault == "logits" else float("nan")
        monkeypatch.setattr(decoder, "scaled", lambda weights, logits: logits * factor)
    assert main(["check", folder, *SHORT]) == 1
    output, errors = capsys.readouterr()
    assert "DISAGREE" in output and "Safe" not in output and "disagree" in errors


def test_check_names_fallbacks_and_their_remedies(tmp_path, tokenizer, capsys):
    config = transformers.GPT2Config(vocab_size=101, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="right").save_pretrained(
        tmp_path
    )
    (tmp_path / "prompts").write_text("the end\r\n\r\nin a\r\n", encoding="utf-8-sig")
    assert main(["check", str(tmp_path), "--prompts", str(tmp_path / "prompts"), *SHORT]) == 0
    output = capsys.readouterr().out
    assert "not a supported architecture" in output and "2 prompts in a batch" in output
    assert "leave it unpatched" in output and 'padding_side="left"' in output


@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe"])
def test_check_refuses_a_bad_prompts_file_in_one_line(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "prompts").write_bytes(content)
    assert main(["check", "any", "--prompts", str(tmp_path / "prompts")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "prompts" in line


SCRIPT = """
import os, sys
assert "torch" not in sys.modules and "huggingface_hub" not in sys.modules
import copy, neighbour, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
twin = copy.deepcopy(model)
twin.generate(max_new_tokens=2), model.generate(max_new_tokens=2)

import hfaccel
print(__name__, sys.argv[2:], hfaccel.report(model).accelerated, hfaccel.report(twin).accelerated)
sys.exit(0 if "RANK" in os.environ else 7)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "my script.py").write_text(SCRIPT)
    return tmp_path / "my script.py"


def hfaccel_run(*arguments):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "hfaccel", "run", *arguments]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )


def test_run_patches_and_passes_arguments_and_the_status_through(script):
    result = hfaccel_run(script, ROOT / "tests" / "golden" / "solar", "--", "--help", "a b")
    assert result.stdout.endswith("__main__ ['--', '--help', 'a b'] True True\n"), result.stderr
    assert result.returncode == 7


def test_run_shows_a_scripts_error_and_refuses_a_missing_script(script):
    script.write_text("1 / 0")
    failed, missing = hfaccel_run(script), hfaccel_run("nowhere.py")
    assert failed.returncode == 1 and "ZeroDivisionError" in failed.stderr
    assert (missing.returncode, missing.stderr.count("\n")) == (1, 1)


@cpu_only
def test_run_under_accelerate_launch(script, folder):
    output = launch("-m", "hfaccel", "run", script, folder, launcher="accelerate")
    assert output.count("[] True True") == 2
