"""The `loaded` workload, with each set of kernels: python benchmarks/loaded.py OUT.json

It needs Liger. The Hub is a stand-in, which serves Liger's RMSNorm as the Hub itself does.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from liger_kernel.ops import LigerRMSNormFunction

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment, measure
from hfaccel.bench.models import random_model, saved_and_loaded
from hfaccel.bench.workloads import LARGE_WORKLOADS
from hfaccel.cli.common import best_device

sys.path.append(str(Path(__file__).parents[1]))
from tests.helpers.hub import DownloadedLayer, count_kernels, hub_is_reachable  # noqa: E402
from tests.helpers.liger import liger_applied  # noqa: E402

WORKLOAD = LARGE_WORKLOADS["loaded"]
ROUNDS = 9


class LigerRMSNorm(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return LigerRMSNormFunction.apply(x, self.weight, self.variance_epsilon, 0.0, "llama")


def layer_for(repository: Any) -> type:
    return LigerRMSNorm if repository.layer_name == "LigerRMSNorm" else DownloadedLayer


def time_call(model: Any) -> float:
    arguments = WORKLOAD.arguments(model.config.vocab_size, model.device)
    return timed(lambda: model.generate(**arguments), model.device)


def compare(name: str, model: Any, plain: Any) -> dict[str, Any]:
    """Time the model on stock, and then patched, in turn with one that has no kernels."""
    stock = measure(model, WORKLOAD, "stock", repeats=1).seconds
    hfaccel.patch(model, speculate=False)
    rounds = [(time_call(model), time_call(plain)) for _ in range(1 + ROUNDS)]
    seconds, plain_seconds = map(statistics.median, zip(*rounds[1:], strict=True))
    result = {"kernels": name, "stock_seconds": stock, "seconds": seconds}
    result |= {"plain_seconds": plain_seconds, "report": vars(hfaccel.report(model))}
    print(result, flush=True)
    hfaccel.unpatch(model)
    return result


def main(target: str) -> None:
    device = best_device()
    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    with hub_is_reachable(layer_for):
        source = random_model("1b", device)
        plain = hfaccel.patch(saved_and_loaded(source, use_kernels=False), speculate=False)
        loaded = saved_and_loaded(source)
        assert count_kernels(loaded) and not count_kernels(plain)
        results = [compare("The Hub's, by default", loaded, plain)]
        with liger_applied("llama", loaded):
            results.append(compare("Liger's, on the instance", loaded, plain))
        with liger_applied("llama"):
            results.append(compare("Liger's, on the classes", saved_and_loaded(source), plain))
    record = environment(device) | {"results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
