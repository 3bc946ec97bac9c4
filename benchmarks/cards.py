"""Smaller cards' paths, and two stages, on one Hopper: python benchmarks/cards.py OUT.json

Each path has a process of its own, since Triton keeps what it has compiled. They compile side by
side, on models of two layers, and are then timed one at a time.
"""

import gc
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from hfaccel.bench.measure import environment, measure
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS
from hfaccel.kernels import runtime

sys.path.append(str(Path(__file__).parents[1]))
from tests.helpers.cards import as_card  # noqa: E402
from tests.helpers.stages import in_stages  # noqa: E402

DEVICE = torch.device("cuda", 0)
TIMEOUT_SECONDS = 600


class Case(NamedTuple):
    model: str
    dtype: str
    workloads: tuple[str, ...] = ("chat", "batch")
    engine: str = "hfaccel"


def without_kernels() -> AbstractContextManager[Any]:
    return mock.patch.object(runtime, "missing_build_tools", lambda: "the kernels are switched off")


EIGHT_B = Case("8b", "bfloat16")
ONE_B = Case("1b", "float16", ("chat",))
PATHS: dict[str, tuple[Callable[[], AbstractContextManager[Any]], list[Case]]] = {
    "sm_90": (nullcontext, [EIGHT_B]),
    "sm_90, two stages": (nullcontext, [EIGHT_B]),
    "sm_89": (partial(as_card, 89), [EIGHT_B]),
    "sm_80": (partial(as_card, 80), [EIGHT_B]),
    "sm_75": (
        partial(as_card, 75),
        [
            EIGHT_B._replace(dtype="float16"),
            ONE_B,
            ONE_B._replace(dtype="bfloat16"),
            ONE_B._replace(engine="stock"),
        ],
    ),
    "No kernels": (without_kernels, [ONE_B]),
}


def time_case(path: str, case: Case, is_warm_up: bool) -> list[dict[str, Any]]:
    depth = {"num_hidden_layers": 2} if is_warm_up else {}
    model = random_model(case.model, DEVICE, **depth).to(getattr(torch, case.dtype))
    results = []
    with in_stages(model.config.num_hidden_layers // 2) if "stages" in path else nullcontext():
        for name in case.workloads:
            workload = replace(WORKLOADS[name], new_tokens=4) if is_warm_up else WORKLOADS[name]
            timing = measure(model, workload, case.engine, 0 if is_warm_up else 1)
            described = {"path": path, "model": case.model, "dtype": case.dtype, "workload": name}
            results.append(described | {"engine": case.engine} | timing.record())
    return results


def time_path(path: str, all_are_warm: Any, turn: Any) -> list[dict[str, Any]]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    taking_path, cases = PATHS[path]
    results = []
    with taking_path():
        try:
            for case in cases:
                time_case(path, case, is_warm_up=True)
        finally:
            torch.cuda.empty_cache()
            all_are_warm.wait(TIMEOUT_SECONDS)
        with turn:
            for case in cases:
                results += time_case(path, case, is_warm_up=False)
            print(path, [round(x["seconds"], 3) for x in results], flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    return results


def main(target: str) -> None:
    spawn = multiprocessing.get_context("spawn")
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(len(PATHS), spawn) as pool:
        run = partial(time_path, all_are_warm=manager.Barrier(len(PATHS)), turn=manager.Lock())
        results = [result for own in pool.map(run, PATHS) for result in own]
    Path(target).write_text(json.dumps(environment(DEVICE) | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
