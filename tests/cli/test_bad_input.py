"""Bad models, files and arguments: each gets one line that names the cause."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

import hfaccel
from hfaccel.bench.floor import Ceilings
from hfaccel.cli import main
from tests.helpers.pairs import build_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4000\n"
COMMANDS = {
    "generate": ["generate", "the end", "--max-new-tokens", "2", "--model"],
    "check": ["check", "--max-new-tokens", "2", "--repeats", "1"],
    "bench": ["bench", "--model"],
}


def error_line(arguments, capsys):
    capsys.readouterr()
    assert main([*map(str, arguments)]) == 1
    lines = capsys.readouterr().err.splitlines()
    (line,) = (line for line in lines if not line.startswith("Preparing kernels"))
    return line


def cut_short(data):
    return data[: len(data) // 2]


def changed(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def with_fields(name, **fields):
    return changed(name, lambda data: json.dumps(json.loads(data) | fields).encode())


def as_bin(change, **options):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        torch.save(build_model().state_dict(), folder / "pytorch_model.bin", **options)
        changed("pytorch_model.bin", change)(folder)

    return damage


def with_template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


WEIGHT_FAULTS = {
    "truncated": (changed("model.safetensors", cut_short), "model.safetensors is truncated"),
    "pointer": (changed("model.safetensors", lambda _: LFS_POINTER), "safetensors is a Git LFS"),
    "truncated bin": (as_bin(cut_short), "pytorch_model.bin is truncated"),
    "empty bin": (as_bin(lambda _: b""), "pytorch_model.bin is truncated"),
    "pointer bin": (as_bin(lambda _: LFS_POINTER), "pytorch_model.bin is a Git LFS pointer"),
    "web page bin": (as_bin(lambda _: b"<html>Sign in</html>"), "pytorch_model.bin is .*damaged"),
    "truncated old bin": (
        as_bin(cut_short, _use_new_zipfile_serialization=False),
        "pytorch_model.bin is truncated",
    ),
}
FAULTS = WEIGHT_FAULTS | {
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
    "shape": (
        with_fields("config.json", intermediate_size=96),
        r"down_proj.weight is \[64, 112\] in the checkpoint.* \[64, 96\]",
    ),
    "quoted number": (with_fields("config.json", hidden_size="64"), r"hidden_size.*'64'\)$"),
    "null": (with_fields("config.json", num_hidden_layers=None), "num_hidden_layers"),
    "activation": (with_fields("config.json", hidden_act="sillu"), '"hidden_act": "sillu"'),
    "dtype": (with_fields("config.json", dtype="float33"), "no attribute 'float33'$"),
    "model type": (with_fields("config.json", model_type="lama"), "lama"),
    "nested field": (
        with_fields("config.json", rope_parameters={"rope_type": "default", "rope_theta": "1e4"}),
        '"rope_theta": "1e4"',
    ),
    "generation field": (
        with_fields("generation_config.json", do_sample=True, top_p="0.9"),
        'generation_config.json has "top_p": "0.9"',
    ),
    "temperature": (  # transformers says that 0.9 is no positive float.
        with_fields("generation_config.json", do_sample=True, temperature="0.9"),
        'generation_config.json has "temperature": "0.9"',
    ),
    "cut config": (changed("config.json", cut_short), "config.json' is not a valid JSON"),
    "config pointer": (changed("config.json", lambda _: LFS_POINTER), "config.json is a Git LFS"),
    "config list": (changed("config.json", lambda _: b"[]"), "config.json does not hold"),
    "tokenizer list": (changed("tokenizer_config.json", lambda _: b"[]"), "json does not hold"),
    "cut tokenizer": (changed("tokenizer.json", cut_short), "tokenizer.json is not valid JSON"),
    "tokenizer pointer": (changed("tokenizer.json", lambda _: LFS_POINTER), "json is a Git LFS"),
    "raising template": (
        with_template("{{ raise_exception('Start with a \x1b[2Jsystem turn') }}"),
        r"chat template failed: Start with a \[2Jsystem turn",
    ),
    "template syntax": (with_template("{% for %}"), "chat template failed"),
    "template type": (with_template("{{ messages + 1 }}"), "chat template failed"),
    "small vocabulary": (
        lambda folder: build_model(vocab_size=20).save_pretrained(folder),
        "tokenizer has more tokens",
    ),
}


@pytest.mark.parametrize("command", ["generate", "check"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_model(command, fault, folder, capsys, caplog, monkeypatch):
    if fault == "small vocabulary" and torch.cuda.is_available():
        pytest.skip("stock's device-side assertion would end the process's use of the GPU")
    damage, cause = FAULTS[fault]
    damage(Path(folder))
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    assert re.search(cause, error_line([*COMMANDS[command], folder], capsys))
    assert "LOAD REPORT" not in caplog.text


def test_a_file_that_transformers_does_without_is_not_blamed(folder, capsys):
    changed("generation_config.json", cut_short)(Path(folder))
    Path(folder, "model.safetensors").unlink()
    assert "no file named model.safetensors" in error_line(["check", folder], capsys)


def test_a_number_in_quotes_is_not_blamed_for_another_error(folder, capsys):
    with_fields("config.json", revision="2", hidden_act="sillu")(Path(folder))
    line = error_line(["check", folder], capsys)
    assert line.endswith("""KeyError 'sillu' (config.json has "hidden_act": "sillu")""")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion would follow")
def test_more_tokens_than_positions(folder, capsys):
    config = transformers.GPT2Config(vocab_size=101, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    line = error_line([*COMMANDS["generate"], folder], capsys)
    assert "2 new ones are more than the model's 4 positions" in line


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion would follow")
def test_sampling_from_weights_that_are_not_finite(folder, capsys):
    model = build_model()
    model.generation_config.do_sample = True
    model.lm_head.weight.data[0, 0] = torch.nan
    model.save_pretrained(folder)
    assert "`nan`" in error_line([*COMMANDS["generate"], folder], capsys)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["./missing", ".", "a/b/c", "file"])
def test_a_name_that_is_no_model(command, name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hfaccel.cli.bench.measure_ceilings", lambda device: Ceilings(1, 1))
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    line = error_line([*COMMANDS[command], name], capsys)
    assert line.startswith(f"hfaccel: cannot load {name!r}: ")


def test_missing_weights_are_still_reported(folder, caplog, monkeypatch):
    with_fields("config.json", num_hidden_layers=3)(Path(folder))
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    assert main([*COMMANDS["generate"], folder]) == 0
    assert "MISSING" in caplog.text


@pytest.mark.parametrize(
    "arguments, name",
    [(["generate"], "prompt"), (["check"], "model"), (["image", "--caption", "ok"], "caption")],
)
def test_an_argument_that_is_not_utf8(arguments, name, capsys):
    line = error_line([*arguments, os.fsdecode(b"caf\xe9")], capsys)
    assert line == f"hfaccel: the {name} argument is not UTF-8: 'caf?'"


@pytest.mark.parametrize(
    "arguments",
    [
        *(["bench", "--json", path] for path in ("file/out.json", ".", "missing/out.json")),
        *(["image", "--class-ids", "1", "--output", path] for path in ("file", "file/new")),
    ],
    ids=" ".join,
)
def test_an_output_path_is_checked_before_the_work(arguments, tmp_path, capsys, monkeypatch):
    for work in ("bench.measure_ceilings", "image._make_images"):
        monkeypatch.setattr(f"hfaccel.cli.{work}", lambda _: pytest.fail("the work has started"))
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    assert error_line(arguments, capsys).startswith(f"hfaccel: cannot write {arguments[-1]!r}: ")
    assert os.listdir() == ["file"] and Path("file").read_text() == "mine"


def test_image_names_a_pointer_and_leaves_no_folder(tmp_path, capsys):
    (tmp_path / "gpt.pt").write_bytes(LFS_POINTER)
    files = ["--gpt", tmp_path / "gpt.pt", "--output", tmp_path / "new"]
    assert "gpt.pt is a Git LFS" in error_line(["image", "--class-ids", 1, *files], capsys)
    assert not (tmp_path / "new").exists()


def scales_error(source):
    model = build_model()
    with pytest.raises(ValueError, match="^cannot take KV scales from .*$") as raised:
        hfaccel.patch(model, kv_cache="fp8", kv_scales=source)
    assert hfaccel.report(model).reason == "the model is not patched"
    return str(raised.value)


@pytest.mark.parametrize("fault", WEIGHT_FAULTS)
def test_scales_in_a_damaged_checkpoint(fault, folder):
    damage, cause = WEIGHT_FAULTS[fault]
    damage(Path(folder))
    assert re.search(cause, scales_error(folder))


@pytest.mark.parametrize(
    "content, cause",
    [
        (LFS_POINTER, "Git LFS pointer"),
        (b'{"kv_cache": {"scaling', "nor valid JSON"),
        (b"\x80\x02\xff", "nor valid JSON"),
        (b"[" * 100_000, "nor valid JSON"),
        (
            b'{"kv_cache": {"scaling_factor": {"0": {"0": 1, "0": 2, "1": 1}}}}',
            "'0' is listed twice",
        ),
    ],
    ids=["pointer", "truncated", "binary", "nested", "repeated"],
)
def test_a_damaged_scales_file(content, cause, tmp_path):
    (tmp_path / "scales.json").write_bytes(content)
    assert cause in scales_error(tmp_path / "scales.json")
