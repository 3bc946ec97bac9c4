"""Trainers, pipelines and the server, set up as their own documents say."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import warnings

import pytest
import torch
import transformers

import hfaccel
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from tests.helpers.encoder_decoders import encoder_decoder
from tests.helpers.pairs import DEVICE, TIMEOUT_S, build_model, generate, in_thread, prompts
from tests.helpers.processes import ROOT

ON_CPU = {"use_cpu": DEVICE.type == "cpu", "bf16": False, "report_to": "none"}


def test_a_seq2seq_trainer_predicts_with_generate(pair, tmp_path):
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, generation_max_length=16, **ON_CPU
    )
    rows = [{"input_ids": x, "labels": x[::-1]} for x in prompts(9, 9)["input_ids"].tolist()]
    trainers = [transformers.Seq2SeqTrainer(model, arguments) for model in pair]
    stock, own = (trainer.predict(rows).predictions for trainer in trainers)
    assert (stock == own).all() and hfaccel.report(pair.fast).executor == "fused"


def test_a_seq2seq_trainer_evaluates_an_encoder_decoder(graphs, tmp_path):
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, generation_num_beams=2, **ON_CPU
    )
    models = [encoder_decoder("bart"), hfaccel.patch(encoder_decoder("bart"), strict=True)]
    rows = [{"input_ids": x, "labels": x[::-1]} for x in prompts(9, 9)["input_ids"].tolist()]
    stock, own = (transformers.Seq2SeqTrainer(x, arguments).predict(rows) for x in models)
    assert (stock.predictions == own.predictions).all()
    assert own.metrics["test_loss"] == stock.metrics["test_loss"]
    assert hfaccel.report(models[1]).accelerated and hfaccel.report(models[1]).steps


def grpo_rollouts(model, tokenizer, folder, lora_dropout=None, **options):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"prompt": ["the end", "a thin"]})
    rollouts, sizes = [], {"per_device_train_batch_size": 4, "num_generations": 2}

    def reward(completions, **columns):
        rollouts.extend(completions)
        return [float(len(set(text))) for text in completions]

    config = trl.GRPOConfig(
        folder, max_steps=2, max_completion_length=6, save_strategy="no", **sizes | ON_CPU | options
    )
    lora = None if lora_dropout is None else peft.LoraConfig(lora_dropout=lora_dropout)
    torch.manual_seed(0)
    trl.GRPOTrainer(
        model, reward, config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora
    ).train()
    return rollouts


@pytest.mark.parametrize("disable_dropout", [False, True])
def test_grpo_with_lora_dropout_and_with_its_remedy(disable_dropout, pair, tokenizer, tmp_path):
    options = {"lora_dropout": 0.05, "disable_dropout": disable_dropout}
    stock, own = (grpo_rollouts(model, tokenizer, tmp_path, **options) for model in pair)
    report = hfaccel.report(pair.fast)
    assert stock == own and report.executor == ("fused" if disable_dropout else "generic")
    assert disable_dropout or "disable_dropout=True" in report.notes[0]


def test_grpo_with_continuous_batching(tokenizer, tmp_path):
    """With `top_k=1`, its rollouts are those of its ordinary generation."""
    stock, model = build_model(), hfaccel.patch(build_model(), strict=True)
    option = {"use_transformers_continuous_batching": True}
    expected = grpo_rollouts(stock, tokenizer, tmp_path, top_k=1)
    assert grpo_rollouts(model, tokenizer, tmp_path, top_k=1, **option) == expected
    assert hfaccel.report(model).peak_rows == 4


def test_every_function_takes_a_pipeline(tokenizer):
    pipe = transformers.pipeline(
        "text-generation", build_model(), tokenizer=tokenizer, device=DEVICE
    )
    assert hfaccel.patch(pipe) is pipe
    pipe("the", max_new_tokens=2)
    assert hfaccel.report(pipe).accelerated
    hfaccel.release(pipe)
    assert hfaccel.unpatch(pipe) is pipe and type(pipe.model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("executor", ["fused", "generic"])
def test_the_report_just_after_a_stream_from_another_thread(executor, tokenizer):
    model = hfaccel.patch(build_model(), executor=executor)
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=TIMEOUT_S)
    producer = in_thread(lambda: generate(model, **prompts(9), streamer=streamer))
    assert list(streamer) and hfaccel.report(model).executor == executor
    producer.result(TIMEOUT_S)
    assert hfaccel.report(model).prefill_tokens == 9


def test_the_report_after_a_call_that_raised(pair):
    generate(pair.fast, **prompts(9))
    with pytest.raises(ValueError):
        generate(pair.fast, **prompts(9), max_new_tokens=0)
    for report in (
        hfaccel.report(pair.fast),
        in_thread(lambda: hfaccel.report(pair.fast)).result(),
    ):
        assert report.reason == "the call raised ValueError"


@pytest.mark.skipif(CACHE_KEYWORD == "past_key_values", reason="this release has not renamed it")
def test_transformers_warnings_point_where_they_do_on_stock(pair):
    def warned(model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.generate(
                **prompts(4), max_new_tokens=1, past_key_values=transformers.DynamicCache()
            )
        return [(x.filename, x.lineno, str(x.message)) for x in caught]

    assert warned(pair.fast) == warned(pair.stock) and warned(pair.stock)[0][0] == __file__


@pytest.mark.exhaustive
def test_transformers_serve_with_continuous_batching(tokenizer, tmp_path):
    for package in ("fastapi", "openai", "uvicorn"):
        pytest.importorskip(package)
    model, folder = build_model(eos_token_id=2), tmp_path / "model"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]

    def ask(text, stream):
        body = {"model": str(folder), "messages": [{"role": "user", "content": text}]}
        body |= {"max_tokens": 8, "temperature": 0, "stream": stream}
        url, headers = (
            f"http://127.0.0.1:{port}/v1/chat/completions",
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            content = reply.read().decode()
        if not stream:
            return json.loads(content)["choices"][0]["message"]["content"]
        chunks = (json.loads(x[6:]) for x in content.splitlines() if x.startswith("data: {"))
        return "".join(y["delta"].get("content") or "" for x in chunks for y in x["choices"])

    command = [
        sys.executable,
        "-m",
        "hfaccel",
        "run",
        "--strict",
        "-m",
        "transformers.cli.transformers",
    ]
    command += [
        "serve",
        str(folder),
        "--continuous-batching",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with (tmp_path / "log").open("w") as log:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        server = subprocess.Popen(
            command, cwd=ROOT, env=environment, stderr=log, start_new_session=True
        )
    try:
        for _ in range(TIMEOUT_S):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            assert server.poll() is None, (tmp_path / "log").read_text()
            time.sleep(1)
        texts = {"the end": False, "a thin one": True, "in": True}
        asked = {x: in_thread(lambda x=x: ask(x, texts[x])) for x in texts}
        for text, answer in asked.items():
            ids = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
            expected = model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :]
            assert answer.result(TIMEOUT_S) == tokenizer.decode(expected, skip_special_tokens=True)
        server.send_signal(signal.SIGINT)
        server.wait(TIMEOUT_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
    assert "1 call accelerated" in (tmp_path / "log").read_text()
