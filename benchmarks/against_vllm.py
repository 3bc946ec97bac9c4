"""vLLM, then hfaccel and stock, on one card: python benchmarks/against_vllm.py FOLDER

vLLM has dummy weights, no tokenizer, and a KV cache that just holds the largest workload. Its other
settings are its defaults. It runs in processes of its own, so VLLM_PYTHON may name the interpreter
of another environment, which needs only vLLM. They start together, since that takes minutes.
"""

import json
import multiprocessing.connection
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

MODELS = ("8b", "1b")
NAMES = ("chat", "sampled", "batch", "ragged", "long", "rollouts")
REPEATS = 3


def serve_vllm(descriptor: int) -> None:
    """Start vLLM with the options that arrive first, and then time each workload that arrives."""
    import vllm

    connection = multiprocessing.connection.Connection(descriptor)
    llm = vllm.LLM(**connection.recv(), load_format="dummy", skip_tokenizer_init=True)
    connection.send(vllm.__version__)
    while request := connection.recv():
        prompt_lengths, row_tokens, options = request
        settings = {
            "n": options.get("num_return_sequences", 1),
            "temperature": options.get("temperature", 0.0),
            "top_p": options.get("top_p", 1.0),
        }
        params = [
            vllm.SamplingParams(**settings, max_tokens=count, ignore_eos=True, detokenize=False)
            for count in row_tokens
        ]
        times = []
        for _ in range(1 + REPEATS):  # Fresh prompts, so that its prefix cache finds nothing.
            ids = (random.choices(range(1, 30_000), k=length) for length in prompt_lengths)
            prompts = [{"prompt_token_ids": own} for own in ids]
            start = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            times.append(time.perf_counter() - start)
        made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
        assert made == sum(row_tokens) * settings["n"], made
        connection.send(statistics.median(times[1:]))


def start_vllm(name: str, stack: ExitStack) -> multiprocessing.connection.Connection:
    import torch
    from transformers import GenerationConfig

    from hfaccel.bench.models import random_model
    from hfaccel.bench.workloads import WORKLOADS

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    model = random_model(name, torch.device("meta"))
    config = model.config
    workloads = [WORKLOADS[key] for key in NAMES]
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    GenerationConfig().save_pretrained(folder)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    most_tokens = max(sum(x.prompt_lengths) + sum(x.row_tokens) for x in workloads)

    own, others = multiprocessing.Pipe()
    python = os.environ.get("VLLM_PYTHON", sys.executable)
    command = [python, __file__, "--vllm", str(others.fileno())]
    with others:
        stack.enter_context(subprocess.Popen(command, pass_fds=[others.fileno()]))
    stack.enter_context(own)
    own.send(
        {
            "model": folder,
            "max_model_len": max(max(x.prompt_lengths) + max(x.row_tokens) for x in workloads),
            "kv_cache_memory_bytes": int(1.1 * most_tokens * token_bytes),
            "gpu_memory_utilization": 0.1,  # With the above, only its check for free memory.
        }
    )
    return own


def time_vllm(folder: str) -> None:
    import torch

    from hfaccel.bench.workloads import WORKLOADS

    results = []
    with ExitStack() as stack:
        peers = {name: start_vllm(name, stack) for name in MODELS}
        (version,) = {connection.recv() for connection in peers.values()}
        for name, connection in peers.items():
            for key in NAMES:
                workload = WORKLOADS[key]
                connection.send((workload.prompt_lengths, workload.row_tokens, workload.options))
                results.append({"model": name, "workload": key, "seconds": connection.recv()})
                print(results[-1], flush=True)
        record = {"device": torch.cuda.get_device_name(), "vllm": version, "results": results}
        Path(folder, "vllm_h100.json").write_text(json.dumps(record, indent=1) + "\n")
        for connection in peers.values():
            connection.send(None)


def main(folder: str) -> None:
    import against_stock

    time_vllm(folder)
    against_stock.main(folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--vllm"]:
        serve_vllm(int(sys.argv[2]))
    else:
        main(*sys.argv[1:])
