"""`chat` and `batch` in each weight format: python benchmarks/packed_weights.py OUT.json [CASE ...]

A case is MODEL:FORMAT, and each workload is timed on one call, after a first one. "nf4" needs
bitsandbytes, and "gptq" and "awq" need GPTQModel. "int4" is compressed-tensors' W4A16.
"""

import gc
import importlib
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS

DEVICE = torch.device("cuda", 0)
CASES = (
    *(f"8b:{x}" for x in ("bf16", "fp8", "int8", "fp8-dynamic", "int4", "nf4", "gptq", "awq")),
    *(f"moe:{x}" for x in ("bf16", "fp8", "deepspeed-fp8", "deepspeed-fp6")),
)


def gptqmodel_layer(linear: nn.Linear, name: str) -> nn.Module:
    """Make a layer of random codes, in groups of 128."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

    sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
    with DEVICE:
        cls = TorchLinear if name == "gptq" else AwqTorchLinear
        layer = cls(4, 128, sym=False, desc_act=False, bias=False, register_buffers=True, **sizes)
    for words in (layer.qweight, layer.qzeros):
        words.random_(-(2**31), 2**31)
    layer.scales = layer.scales.bfloat16().fill_(0.003)
    return layer.to(DEVICE).eval()


def nf4_layer(linear: nn.Linear, name: str) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    with torch.device("meta"):
        layer = Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16)
    layer.weight = Params4bit(linear.weight.data, quant_type="nf4", module=layer).to(DEVICE)
    return layer.eval()


def build(shape: str, name: str) -> Any:
    model = random_model(shape, DEVICE)
    if convert := {"gptq": gptqmodel_layer, "awq": gptqmodel_layer, "nf4": nf4_layer}.get(name):
        layers = model.model.layers
        for path in [path for path, x in layers.named_modules() if type(x) is nn.Linear]:
            layers.set_submodule(path, convert(layers.get_submodule(path), name))
    elif name != "bf16":
        hfaccel.quantize(model, name)
    return hfaccel.patch(model, strict=True, speculate=False)


def run(case: str) -> dict[str, Any]:
    gc.collect()
    shape, name = case.split(":")
    before = torch.cuda.memory_allocated()
    model = build(shape, name)
    result = {"model": shape, "format": name, "bytes": torch.cuda.memory_allocated() - before}
    for workload in ("chat", "batch"):
        arguments = WORKLOADS[workload].arguments(model.config.vocab_size, DEVICE)
        model.generate(**arguments)
        result[f"{workload}_seconds"] = timed(partial(model.generate, **arguments), DEVICE)
    return result | {"report": vars(hfaccel.report(model))}


def main(target: str, *chosen: str) -> None:
    cases = chosen or CASES
    results = []
    if any(case.endswith(("gptq", "awq")) for case in cases):
        # Before any model exists: it keeps an ImportError, and with that its importer's locals.
        importlib.import_module("gptqmodel")
    for case in cases:
        results.append(run(case))
        print({key: x for key, x in results[-1].items() if key != "report"}, flush=True)
        record = environment(DEVICE) | {"results": results}
        Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
