"""Times one engine on one workload."""

import gc
import statistics
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch

import hfaccel
from hfaccel.bench.callers import CALLERS
from hfaccel.bench.floor import timed
from hfaccel.bench.workloads import Workload

DEFAULT_ENGINES = ("hfaccel", "stock", "compiled")
ENGINES = {
    "hfaccel": "hfaccel without speculation, which random weights would flatter by repeating",
    "stock": "transformers without hfaccel",
    "compiled": "Stock with a static cache, which transformers compiles on a GPU",
    "generic": "As hfaccel, but on the generic executor, which runs the model's own layers",
    "speculating": "hfaccel with speculation",
}


@dataclass
class Timing:
    seconds: float  # The median of the calls after the first, if there are any.
    first_call_seconds: float
    peak_memory_bytes: int | None  # Weights included; on a GPU only.
    report: dict[str, Any] | None  # hfaccel's.
    workload: Workload  # As it turned out, where rows end at random.

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "workload"}


def measure(model: Any, workload: Workload, engine: str, repeats: int) -> Timing:
    device = model.device
    on_gpu = model.device.type == "cuda"
    options = {"cache_implementation": "static"} if engine == "compiled" else {}
    gc.collect()  # Or earlier garbage would count towards the peak.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    is_patched = engine in ("hfaccel", "generic", "speculating")
    if is_patched:
        hfaccel.patch(
            model,
            executor="generic" if engine == "generic" else None,
            batch_threads=workload.caller == "threads",
            speculate=engine == "speculating",  # Random weights soon repeat, which flatters it.
        )
    counts: list[list[int] | None] = []

    def call() -> float:
        if workload.eos_spacing:
            torch.manual_seed(0)  # So that every call has the same rows.
        arguments = workload.arguments(model.get_input_embeddings().weight.shape[0], device)
        prepared = CALLERS[workload.caller](model, arguments | options)
        return timed(lambda: counts.append(prepared()), device)

    try:
        first, *later = (call() for _ in range(1 + repeats))
        report = vars(hfaccel.report(model)) if is_patched else None
    finally:
        hfaccel.unpatch(model)
        if engine == "compiled":  # Or the next workload inherits these shapes and graphs.
            torch.compiler.reset()
            vars(model).pop("_previous_max_cache_length", None)
            vars(model).pop("_compiled_call", None)  # Its cycle would keep the model in memory.
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else None
    ran = replace(workload, stops=tuple(counts[-1])) if counts[-1] else workload
    return Timing(statistics.median(later or [first]), first, peak, report, ran)


def environment(device: torch.device) -> dict[str, Any]:
    versions: dict[str, str] = {}
    for package in ("torch", "triton", "transformers"):
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"device": name, "versions": versions}
