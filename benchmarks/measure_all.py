"""Every stored H100 result: python benchmarks/measure_all.py FOLDER [NAME...]

Each benchmark has a process of its own, and one that fails does not stop the rest.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
BENCH_OPTIONS = {
    "other_shapes": "--model mistral-7b qwen2.5-7b solar-64l arctic-2l --workload chat --repeats 1",
    "moe": "--model moe --workload chat batch --repeats 1",
    "large": "--model 1b --workload batch-320 long-120k --repeats 1",
    "llamagen": "--model llamagen-xl llamagen-3b --repeats 1",
    "families": "--model gemma hybrid oss mla olmo --workload chat batch --repeats 1",
    "more_families": (
        "--model ministral granite gemma-12b gemma-26b glm-air glm-flash"
        " --workload chat --repeats 1"
    ),
    "batching": "--model 1b --workload bulk-batching --repeats 1",
    "threads": "--model 8b --workload threads-as-batch threads",
}
NAMES = (
    "against_vllm",  # Before scenarios, which needs Triton's cache filled.
    *BENCH_OPTIONS,
    *("scenarios", "fewer_bytes", "shard_times", "arctic_accuracy"),
    *("family_accuracy", "packed_weights", "generic", "loaded", "short"),
    *("encoder_decoders", "plain_calls", "vision", "agent", "expert_formats"),
    *("real_model", "perplexity", "same", "speculation", "whole_jobs"),  # These download models.
)
CHOICES = (*NAMES, "against_stock")  # That is `against_vllm` without vLLM.


def command(name: str, folder: Path) -> list[str]:
    target = folder if name.startswith("against_") else folder / f"{name}_h100.json"
    if name in BENCH_OPTIONS:
        bench = f"-m hfaccel bench --engine hfaccel {BENCH_OPTIONS[name]} --json"
        return [sys.executable, *bench.split(), str(target)]
    return [sys.executable, str(HERE / f"{name}.py"), str(target)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(NAMES)}")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.names if name not in CHOICES]:
        parser.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(CHOICES)}")
    if not arguments.folder.is_dir():
        parser.error(f"{str(arguments.folder)!r} is not a folder")
    if not torch.cuda.is_available():
        parser.error("these benchmarks need a GPU")

    failed = []
    for name in arguments.names or NAMES:
        print(f"== {name}", flush=True)
        if subprocess.call(command(name, arguments.folder.resolve())):
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
