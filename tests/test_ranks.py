"""Two real ranks over loopback, for each way of using several devices."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from model_tools import ON_GPU
from test_dropin import build_model, tokenizer  # noqa: F401

ROOT = Path(__file__).parent.parent
cpu_only = pytest.mark.skipif(ON_GPU, reason="needs a card per rank")


def launch(*command, launcher="torchrun", ranks=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = {
        "torchrun": f"torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1"
        f" --master_port {port}",
        "accelerate": f"accelerate.commands.launch --multi_gpu --num_processes {ranks}"
        f" --main_process_ip 127.0.0.1 --main_process_port {port}",
    }[launcher]
    folders = [ROOT, ROOT / "tests", ROOT / "tests" / "contract", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        # DeepSpeed builds an operation with this environment's ninja, and needs LOCAL_SIZE.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LOCAL_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if not ON_GPU:
        environment |= {"ACCELERATE_USE_CPU": "1", "DS_ACCELERATOR": "cpu"}
    arguments = [sys.executable, "-m", *start.split(), *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=600)
        finally:
            process.send_signal(signal.SIGTERM)  # The launcher passes it on to its ranks.
    assert process.returncode == 0, errors[-6000:]
    return output


@pytest.mark.parametrize(
    "mode",
    [
        "tensor",
        "pipeline",
        "data",
        *(pytest.param(mode, marks=cpu_only) for mode in ("autotp", "fsdp", "zero3")),
        pytest.param("captured", marks=pytest.mark.gpu),
    ],
)
def test_mode(mode, tmp_path):
    if mode in ("autotp", "zero3"):
        pytest.importorskip("deepspeed")
    ranks = 1 if mode == "captured" else 2
    launcher = "accelerate" if mode == "data" and not ON_GPU else "torchrun"
    script = ROOT / "tests" / "ranks" / "scenarios.py"
    assert launch(script, mode, tmp_path, launcher=launcher, ranks=ranks).count("passed") == ranks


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
def test_batch_inference_example(folder, tokenizer, tmp_path):
    texts = ["the end", "a", "in the thin of it", "b c", "last"]
    (tmp_path / "prompts.txt").write_text("\r\n".join(texts) + "\r\n\r\n", encoding="utf-8-sig")
    files = (tmp_path / "prompts.txt", tmp_path / "answers.jsonl")
    output = launch(ROOT / "examples" / "batch_inference.py", *files, folder, launcher="accelerate")
    assert output.count("hfaccel: accelerated") == 2
    records = [json.loads(line) for line in files[1].read_text().splitlines()]
    assert records == [{"prompt": x, "answer": stock_answer(folder, tokenizer, x)} for x in texts]


@cpu_only
@pytest.mark.parametrize("example", ["tensor_parallel", "deepspeed_autotp"])
def test_sharded_examples(example, folder, tokenizer):
    if "deepspeed" in example:
        pytest.importorskip("deepspeed")
    output = launch(ROOT / "examples" / f"{example}.py", folder, "the end")
    assert f"{stock_answer(folder, tokenizer, 'the end')}\nhfaccel: accelerated" in output
