"""`hfaccel generate` and `hfaccel --version`."""

import re
import tomllib
from importlib import metadata

import pytest
import transformers

from hfaccel.cli import generate, main
from tests.helpers.pairs import build_model
from tests.helpers.processes import ROOT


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


def test_generate_streams_whatever_the_models_own_settings(folder, capsys):
    settings = {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": True}
    transformers.GenerationConfig(**settings).save_pretrained(folder)
    assert main(["generate", "the end", "--model", folder, "--max-new-tokens", "3"]) == 0
    assert "3 tokens in" in capsys.readouterr().out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    is_installed = any(metadata.distributions(name="hfaccel"))
    version = project["version"] if is_installed else "(a checkout that is not installed)"
    assert capsys.readouterr().out == f"hfaccel {version}\n"
