"""`hfaccel check`."""

import pytest
import torch
import transformers

from hfaccel.cli import main
from hfaccel.engine.sampler import Sampler
from hfaccel.executors.fused import decoder
from hfaccel.executors.fused.executor import FusedExecutor
from tests.helpers.processes import ROOT

SHORT = ["--max-new-tokens", "6"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_prints_every_finding(folder, dtype, capsys):
    assert main(["check", folder, "--dtype", dtype, *SHORT]) == 0
    output = capsys.readouterr().out
    assert "hfaccel: accelerated" in output and "Remedy" not in output and "Safe" in output
    for heading in ("Agreement", "Logit error", "stock's own rounding", "Speed", "Memory"):
        assert output.count(heading) == 2
    assert "stock's speed" in output and "Not worth it" not in output
    assert dtype != "float32" or "4 of 4 answers identical" in output


@pytest.mark.parametrize("fault", ["logits", "nan", "choice"])
def test_check_fails_on_disagreement(folder, fault, capsys, monkeypatch):
    if fault == "choice":
        sample = Sampler.sample
        monkeypatch.setattr(
            Sampler, "sample", lambda self, x: sample(self, x._replace(values=-x.values))
        )
    else:
        factor = 1.01 if fault == "logits" else float("nan")
        compute = FusedExecutor.compute_logits
        monkeypatch.setattr(FusedExecutor, "compute_logits", lambda *args: compute(*args) * factor)
    assert main(["check", folder, *SHORT]) == 1
    output, errors = capsys.readouterr()
    assert "DISAGREE" in output and "Safe" not in output and "disagree" in errors


def test_check_names_fallbacks_and_their_remedies(tmp_path, tokenizer, capsys):
    config = transformers.MptConfig(vocab_size=101, d_model=16, n_layers=1, n_heads=2)
    transformers.MptForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="right").save_pretrained(
        tmp_path
    )
    (tmp_path / "prompts").write_text("the end\r\n\r\nin a\r\n", encoding="utf-8-sig")
    assert main(["check", str(tmp_path), "--prompts", str(tmp_path / "prompts"), *SHORT]) == 0
    output = capsys.readouterr().out
    assert "Remedy: set use_cache=True" in output and "2 prompts in a batch" in output
    assert "Not worth it" in output and "stock's speed" not in output


def test_check_names_right_padding(folder, capsys):
    transformers.AutoTokenizer.from_pretrained(folder, padding_side="right").save_pretrained(folder)
    assert main(["check", folder, *SHORT]) == 0
    assert 'padding_side="left"' in capsys.readouterr().out


def test_check_takes_the_first_prompts_of_a_long_file(folder, tmp_path, capsys):
    (tmp_path / "prompts").write_text("the end\n" * 5000)
    assert main(["check", folder, "--prompts", str(tmp_path / "prompts"), *SHORT]) == 0
    output = capsys.readouterr().out
    assert "first 16 of the 5000" in output and "16 of 16 answers identical" in output


def test_check_out_of_memory_is_one_line(folder, capsys, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decoder, "forward", exhausted)
    assert main(["check", folder, *SHORT]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("hfaccel: out of memory; use fewer")


def test_check_says_what_a_folder_without_a_tokenizer_lacks(capsys):
    assert main(["check", str(ROOT / "tests" / "golden" / "solar")]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("hfaccel: cannot load") and "tokenizer" in line
    assert not line.rstrip().endswith(":")


@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe"])
def test_check_refuses_a_bad_prompts_file_in_one_line(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "prompts").write_bytes(content)
    assert main(["check", "any", "--prompts", str(tmp_path / "prompts")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "prompts" in line
