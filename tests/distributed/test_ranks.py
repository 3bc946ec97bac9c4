"""Two real ranks over loopback, for each way of using several devices."""

import json

import pytest
import transformers

from tests.helpers.models import ON_GPU
from tests.helpers.pairs import build_model
from tests.helpers.processes import ROOT, cpu_only, launch

SCENARIOS = ROOT / "tests" / "distributed" / "scenarios.py"


def test_torchs_modes_in_one_launch(tmp_path):
    modes = ["tensor", "pipeline", "pipeline_in_graphs", "data"] + ["fsdp"] * (not ON_GPU)
    assert launch(SCENARIOS, tmp_path, *modes).count("passed") == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "mode",
    [
        *(pytest.param(mode, marks=cpu_only) for mode in ("data", "autotp", "zero3")),
        "tensor_on_other_families",
        pytest.param("captured", marks=pytest.mark.gpu),
    ],
)
def test_a_mode_that_needs_its_own_launch(mode, tmp_path):
    if mode in ("autotp", "zero3"):
        pytest.importorskip("deepspeed")
    ranks = 1 if mode == "captured" else 2
    launcher = "accelerate" if mode == "data" else "torchrun"
    assert (
        launch(SCENARIOS, tmp_path, mode, launcher=launcher, ranks=ranks).count("passed") == ranks
    )


@pytest.fixture
def folder(tmp_path, tokenizer):
    build_model(vocab_size=104).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def stock_answer(folder, tokenizer, prompt):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    answer = model.generate(ids, max_new_tokens=64)[0, ids.shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True)


@cpu_only
@pytest.mark.exhaustive
def test_batch_inference_example(folder, tokenizer, tmp_path):
    texts = ["the end", "a", "in the thin of it", "b c", "last"]
    (tmp_path / "prompts.txt").write_text("\r\n".join(texts) + "\r\n\r\n", encoding="utf-8-sig")
    files = (tmp_path / "prompts.txt", tmp_path / "answers.jsonl")
    output = launch(ROOT / "examples" / "batch_inference.py", *files, folder, launcher="accelerate")
    assert output.count("hfaccel: accelerated") == 2
    lines = (x for path in tmp_path.glob("answers-?.jsonl") for x in path.read_text().splitlines())
    assert sorted(map(json.loads, lines), key=lambda record: record["line"]) == [
        {"line": number, "prompt": text, "answer": stock_answer(folder, tokenizer, text)}
        for number, text in enumerate(texts, 1)
    ]


@cpu_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("example", ["tensor_parallel", "deepspeed_autotp"])
def test_sharded_examples(example, folder, tokenizer):
    if "deepspeed" in example:
        pytest.importorskip("deepspeed")
    output = launch(ROOT / "examples" / f"{example}.py", folder, "the end")
    assert f"{stock_answer(folder, tokenizer, 'the end')}\nhfaccel: accelerated" in output
