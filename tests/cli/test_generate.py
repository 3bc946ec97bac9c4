"""`hfaccel generate`, and the loading of models for any command."""

import re

import pytest
import transformers

from hfaccel.cli import generate, main
from tests.helpers.pairs import build_model


def test_generate_prints_stocks_answer_the_speed_and_the_report(folder, tokenizer, capsys):
    assert main(["generate", "the end", "--model", folder, "--max-new-tokens", "9"]) == 0
    model = build_model()
    ids = tokenizer("the end", return_tensors="pt").input_ids.to(model.device)
    answer = model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :]
    text, _, speed, report = capsys.readouterr().out.splitlines()
    assert text == tokenizer.decode(answer, skip_special_tokens=True)
    assert re.fullmatch(r"9 tokens in [\d.]+ s: [\d.]+ tokens/s", speed)
    assert report.startswith("hfaccel: accelerated")


@pytest.mark.download
def test_generate_answers_with_the_default_model(capsys):
    assert main(["generate", "What is the capital of France?", "--max-new-tokens", "12"]) == 0
    assert "Paris" in capsys.readouterr().out


def test_control_characters_do_not_reach_the_terminal(capsys):
    generate.PrintingStreamer(None).on_finalized_text("a\x1b[2Jé\x07\x9b\tb\n")
    assert capsys.readouterr().out == "a[2Jé\tb\n"


@pytest.mark.parametrize(
    "command",
    [["generate", "hello"], pytest.param(["bench"], marks=pytest.mark.large)],
    ids=["generate", "bench"],
)
@pytest.mark.parametrize("fault", ["no folder", "empty", "no weights", "truncated", "bad name"])
def test_a_model_that_cannot_be_loaded_is_one_line(command, fault, tmp_path, capsys):
    name = {"no folder": str(tmp_path / "missing"), "bad name": "a/b/c"}.get(fault, str(tmp_path))
    if fault in ("no weights", "truncated"):
        transformers.LlamaConfig().save_pretrained(tmp_path)
    if fault == "truncated":
        (tmp_path / "model.safetensors").write_bytes(b"\x10\0\0")
    assert main([*command, "--model", name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"hfaccel: cannot load {name!r}: ")
