"""Time and memory against stock, where a CPU has least to gain: python benchmarks/cpu.py OUT.json

Times are the process's CPU seconds on one thread, which other load disturbs little. Memory is the
weights plus the most that one call adds to the resident size of a new process. Linux only.
"""

import argparse
import copy
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from hfaccel import patch, report
from hfaccel.bench.measure import environment
from hfaccel.bench.workloads import Workload
from hfaccel.cli import CommandError
from hfaccel.cli.common import check_writable

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
EXPERTS = SMALL | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 64}
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49_152,
    "tie_word_embeddings": True,
}


class Case(NamedTuple):
    model_type: str
    shape: dict[str, Any]
    workload: Workload
    prefix_cache: str | None = None


CASES = {
    "long-prompt": Case("llama", SMALL, Workload((16_384,), 4)),
    "short-rows": Case("llama", SMALL, Workload((4,) * 2000, 4)),
    "small-experts": Case("qwen3_moe", EXPERTS, Workload((32,) * 4, 32)),
    "prefix-miss": Case("llama", SMOLLM2_135M, Workload((32,), 12), prefix_cache="1GiB"),
}


def stock_model(case: Case) -> Any:
    fixed = {"max_position_embeddings": 32_768, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(case.model_type, **case.shape | fixed)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def patched(model: Any, case: Case) -> Any:
    return patch(model, prefix_cache=case.prefix_cache, strict=True, speculate=False)


def warm_up(model: Any) -> None:
    model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)


def times(case: Case, repeats: int) -> dict[str, Any]:
    """Return each engine's median. The two take turns, on new prompts each time."""
    stock = stock_model(case)
    models = {"stock": stock, "hfaccel": patched(copy.deepcopy(stock), case)}
    seconds: dict[str, list[float]] = {engine: [] for engine in models}
    for model in models.values():
        warm_up(model)
    same_tokens = True
    for _ in range(repeats):
        arguments = case.workload.arguments(stock.config.vocab_size, stock.device)
        outputs = []
        for engine, model in models.items():
            start = time.process_time()
            outputs.append(model.generate(**arguments))
            seconds[engine].append(time.process_time() - start)
        same_tokens &= torch.equal(*outputs)
    medians = {f"{engine}_seconds": statistics.median(own) for engine, own in seconds.items()}
    return medians | {"same_tokens": same_tokens, "report": vars(report(models["hfaccel"]))}


def peak_bytes(case: Case, engine: str) -> int:
    model = stock_model(case)
    warm_up(patched(model, case) if engine == "hfaccel" else model)
    arguments = case.workload.arguments(model.config.vocab_size, model.device)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak from building the model.
    before = resident_peak()
    model.generate(**arguments)
    return model.get_memory_footprint() + resident_peak() - before


def resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str, repeats: int) -> dict[str, Any]:
    case = CASES[name]
    result = {"case": name} | in_new_process(times, case, repeats)
    for engine in ("stock", "hfaccel"):
        result[f"{engine}_peak_bytes"] = in_new_process(peak_bytes, case, engine)
    result["time_ratio"] = result["hfaccel_seconds"] / result["stock_seconds"]
    result["memory_ratio"] = result["hfaccel_peak_bytes"] / result["stock_peak_bytes"]
    print(
        f"{name}: {result['time_ratio']:.2f} times stock's {result['stock_seconds']:.2f} s, and"
        f" {result['memory_ratio']:.2f} times its {result['stock_peak_bytes'] / 2**20:.0f} MiB",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, metavar="OUT.json")
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    try:
        check_writable(arguments.target)
    except CommandError as error:
        parser.error(str(error))
    torch.set_num_threads(1)
    document = environment(torch.device("cpu")) | {"threads": 1, "repeats": arguments.repeats}
    document["results"] = [measure(name, arguments.repeats) for name in arguments.case]
    arguments.target.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
