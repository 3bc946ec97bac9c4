"""vLLM and hfaccel on one card, in turn: python benchmarks/against_vllm.py OUT.json [MODEL ...]

vLLM has its defaults, dummy weights and no tokenizer. It runs in a process of its own, so
VLLM_PYTHON may name the interpreter of another environment, which needs only vLLM.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NAMES = ("chat", "sampled", "batch", "ragged", "long", "rollouts")
REPEATS = 3


def time_vllm(folder: Path) -> None:
    """Run the workloads that `main` has left in the folder, and leave their times there."""
    import random

    import vllm

    workloads, seconds = json.loads((folder / "workloads.json").read_text()), {}
    longest = max(max(x["prompt_lengths"]) + max(x["row_tokens"]) for x in workloads.values())
    llm = vllm.LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=longest
    )
    for name, workload in workloads.items():
        options, times = workload["options"], []
        settings = {
            "n": options.get("num_return_sequences", 1),
            "temperature": options.get("temperature", 0.0),
            "top_p": options.get("top_p", 1.0),
        }
        params = [
            vllm.SamplingParams(**settings, max_tokens=count, ignore_eos=True, detokenize=False)
            for count in workload["row_tokens"]
        ]
        for _ in range(1 + REPEATS):  # Fresh prompts, so that its prefix cache finds nothing.
            prompts = [
                {"prompt_token_ids": random.choices(range(1, 30_000), k=length)}
                for length in workload["prompt_lengths"]
            ]
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            times.append(time.perf_counter() - start)
        seconds[name] = statistics.median(times[1:])
    (folder / "seconds.json").write_text(json.dumps({"version": vllm.__version__, **seconds}))


def compare(name: str, folder: Path, ceilings: Any) -> list[dict[str, Any]]:
    import torch
    from transformers import GenerationConfig

    from hfaccel.bench.floor import floor_seconds
    from hfaccel.bench.measure import measure
    from hfaccel.bench.models import random_model
    from hfaccel.bench.workloads import WORKLOADS

    model, workloads = random_model(name, torch.device("cuda", 0)), {x: WORKLOADS[x] for x in NAMES}
    model.generation_config, model.config.architectures = GenerationConfig(), [type(model).__name__]
    model.config.save_pretrained(folder)
    results = [
        {"model": name, "workload": key, "floor_seconds": floor_seconds(model, workload, ceilings)}
        | {"hfaccel_seconds": measure(model, workload, "hfaccel", REPEATS).seconds}
        for key, workload in workloads.items()
    ]
    del model
    torch.cuda.empty_cache()
    described = {key: vars(x) | {"row_tokens": x.row_tokens} for key, x in workloads.items()}
    (folder / "workloads.json").write_text(json.dumps(described))
    python = os.environ.get("VLLM_PYTHON", sys.executable)
    subprocess.run([python, __file__, "--vllm", folder], check=True)
    peer = json.loads((folder / "seconds.json").read_text())
    return [x | {"vllm_seconds": peer[x["workload"]], "vllm": peer["version"]} for x in results]


def main(target: str, *names: str) -> None:
    import torch

    from hfaccel.bench.floor import measure_ceilings
    from hfaccel.bench.measure import environment

    device, results = torch.device("cuda", 0), []
    ceilings = measure_ceilings(device)
    for name in names or ("8b", "1b"):
        with tempfile.TemporaryDirectory() as folder:
            results += compare(name, Path(folder), ceilings)
        record = environment(device) | {"ceilings": ceilings._asdict(), "results": results}
        Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--vllm"]:
        time_vllm(Path(sys.argv[2]))
    else:
        main(*sys.argv[1:])
