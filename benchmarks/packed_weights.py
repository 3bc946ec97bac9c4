"""`chat` and `batch` in each weight format: python benchmarks/packed_weights.py OUT.json [CASE ...]

A case is MODEL:FORMAT. To save time, as many as the card holds are built and compiled at once, in
processes of their own; then each has the card to itself for one timed call of each workload.
"nf4" needs bitsandbytes, and "gptq" and "awq" need GPTQModel. "int4" is compressed-tensors' W4A16.
"""

import json
import multiprocessing
import sys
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
# With the GiB that each needs while it runs.
CASES = {
    **{f"8b:{name}": 11 for name in ("int4", "gptq", "awq", "nf4")},
    **{"8b:fp8-dynamic": 14, "8b:fp8": 14, "oss:mxfp4": 9, "oss:bf16": 18},
    **{"8b:bf16": 20, "8b:int8": 14, "moe:bf16": 26, "moe:deepspeed-fp8": 16},
    "moe:deepspeed-fp6": 13,
}
BUILDING_GIB = 16  # What the model that is being converted needs besides.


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
    torch.cuda.empty_cache()
    return hfaccel.patch(model, strict=True)


def run(case: str, turn: Any, ready: Any, results: Any) -> None:
    shape, name = case.split(":")

    def seconds(workload: str) -> float:
        arguments = WORKLOADS[workload].arguments(model.config.vocab_size, DEVICE)
        return timed(lambda: model.generate(**arguments), DEVICE)

    try:
        with turn:
            model = build(shape, name)
        result = {"model": shape, "format": name, "bytes": torch.cuda.memory_allocated()}
        for workload in ("chat", "batch"):
            seconds(workload)
    finally:
        ready.wait()
    with turn:
        result["chat_tokens_per_second"] = WORKLOADS["chat"].output_tokens / seconds("chat")
        result |= {"batch_seconds": seconds("batch"), "report": vars(hfaccel.report(model))}
        print(result, flush=True)
        results.put(environment(DEVICE) | result)


def card_gib() -> float:
    return torch.cuda.get_device_properties(DEVICE).total_memory / 2**30


def main(target: str, *chosen: str) -> None:
    context, waiting, results = multiprocessing.get_context("fork"), list(chosen or CASES), []
    with context.Pool(1) as pool:  # This process may not start CUDA, or it could not fork.
        room = pool.apply(card_gib) - BUILDING_GIB
    while waiting:
        wave = [waiting.pop(0)]
        while waiting and sum(CASES.get(x, 26) for x in (*wave, waiting[0])) <= room:
            wave.append(waiting.pop(0))
        shared = (context.Lock(), context.Barrier(len(wave)), queue := context.SimpleQueue())
        processes = [context.Process(target=run, args=(case, *shared)) for case in wave]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        while not queue.empty():
            results.append(queue.get())
        Path(target).write_text(json.dumps(results, indent=1) + "\n")
    if len(results) < len(chosen or CASES):
        sys.exit("some cases failed; see above")


if __name__ == "__main__":
    main(*sys.argv[1:])
