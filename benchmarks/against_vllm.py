"""hfaccel and stock, and then vLLM, on one card: python benchmarks/against_vllm.py FOLDER

vLLM has dummy weights and no tokenizer, and otherwise its defaults. It runs in a process of its
own, so VLLM_PYTHON may name the interpreter of another environment, which needs only vLLM.
"""

import gc
import json
import multiprocessing.connection
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MODELS = ("8b", "1b")
REPEATS = dict.fromkeys(("chat", "sampled", "batch", "ragged", "long", "rollouts"), 3) | {"bulk": 0}
MAX_MODEL_LEN = 16_384 + 128  # That of `long`.


def serve_vllm(descriptor: int) -> None:
    """Start vLLM with the options that arrive first, and then time each workload that arrives."""
    import vllm

    connection = multiprocessing.connection.Connection(descriptor)
    llm = vllm.LLM(**connection.recv(), load_format="dummy", skip_tokenizer_init=True)
    connection.send(vllm.__version__)
    while request := connection.recv():
        prompt_lengths, row_tokens, options, repeats = request
        settings = {
            "n": options.get("num_return_sequences", 1),
            "temperature": options.get("temperature", float(options.get("do_sample", False))),
            "top_p": options.get("top_p", 1.0),
        }
        params = [
            vllm.SamplingParams(**settings, max_tokens=count, ignore_eos=True, detokenize=False)
            for count in row_tokens
        ]
        times = []
        for _ in range(1 + repeats):  # Fresh prompts, so that its prefix cache finds nothing.
            ids = (random.choices(range(1, 30_000), k=length) for length in prompt_lengths)
            prompts = [{"prompt_token_ids": own} for own in ids]
            start = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            times.append(time.perf_counter() - start)
        made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
        assert made == sum(row_tokens) * settings["n"], made
        connection.send(statistics.median(times[1:] or times))


@contextmanager
def vllm_for(name: str) -> Iterator[tuple[str, Callable[[Any, int], float]]]:
    """Yield vLLM's version, and what times a workload with so many repeats."""
    from transformers import GenerationConfig

    from hfaccel.bench.models import config_of

    own, others = multiprocessing.Pipe()
    python = os.environ.get("VLLM_PYTHON", sys.executable)
    command = [python, __file__, "--vllm", str(others.fileno())]

    def seconds(workload: Any, repeats: int) -> float:
        own.send((workload.prompt_lengths, workload.row_tokens, workload.options, repeats))
        return own.recv()

    with tempfile.TemporaryDirectory() as folder:
        config = config_of(name, architectures=["LlamaForCausalLM"], dtype="bfloat16")
        config.save_pretrained(folder)
        GenerationConfig().save_pretrained(folder)
        with subprocess.Popen(command, pass_fds=[others.fileno()]), own:
            others.close()
            own.send({"model": folder, "max_model_len": MAX_MODEL_LEN})
            yield own.recv(), seconds
            own.send(None)


def bulk_as_it_ends(name: str) -> Any:
    """Its rows end at random, so vLLM is given the lengths that hfaccel's had."""
    import torch

    from hfaccel.bench.measure import measure
    from hfaccel.bench.models import random_model
    from hfaccel.bench.workloads import LARGE_WORKLOADS

    model = random_model(name, torch.device("cuda", 0))
    return measure(model, LARGE_WORKLOADS["bulk"], "hfaccel", 0).workload


def main(folder: str) -> None:
    import against_stock
    import torch

    from hfaccel.bench.workloads import WORKLOADS

    against_stock.main(folder)
    results = []
    for name in MODELS:
        workloads = WORKLOADS | {"bulk": bulk_as_it_ends(name)}
        gc.collect()
        torch.cuda.empty_cache()  # By default vLLM needs nearly the whole card.
        with vllm_for(name) as (version, seconds):
            for key, repeats in REPEATS.items():
                taken = seconds(workloads[key], repeats)
                results.append({"model": name, "workload": key, "seconds": taken})
                print(results[-1], flush=True)
    record = {"device": torch.cuda.get_device_name(), "vllm": version, "results": results}
    Path(folder, "vllm_h100.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--vllm"]:
        serve_vllm(int(sys.argv[2]))
    else:
        main(*sys.argv[1:])
