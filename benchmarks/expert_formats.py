"""Quantised experts against bf16: python benchmarks/expert_formats.py OUT.json [MODEL:FORMAT ...]

Each workload is timed on one call, after a first one. "fp8-block" is transformers' fine-grained
FP8. "mxfp4-hub" is gpt-oss as plain `from_pretrained` loads it on a Hopper. A stand-in for the
Hub's kernels lays its weights out, and no call runs that stand-in's code.
"""

import gc
import json
import sys
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import hfaccel
from hfaccel.bench.measure import environment, measure
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS
from hfaccel.kernels.eight_bit import FP8, FP8_MAX

sys.path.append(str(Path(__file__).parents[1]))
from tests.quantization import mxfp4_hub  # noqa: E402

DEVICE = torch.device("cuda", 0)
CASES = (
    *(f"qwen-moe:{x}" for x in ("bf16", "fp8", "fp8-block", "int4")),
    *(f"oss:{x}" for x in ("bf16", "mxfp4", "mxfp4-hub")),
)


def in_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / FP8_MAX
    return (blocks / scales).view_as(weight).to(FP8), scales[..., 0, :, 0]


@torch.no_grad()
def to_fp8_blocks(model: Any) -> Any:
    state = model.state_dict()
    replace_with_fp8_linear(model, ["lm_head"], FineGrainedFP8Config(), pre_quantized=True)
    for key in model.state_dict().keys() - state.keys():
        name = key.removesuffix("_scale_inv")
        state[name], state[key] = in_blocks(state[name])
    model.load_state_dict(state, assign=True)
    return model.eval()


def build(shape: str, name: str, **overrides: Any) -> Any:
    model = random_model(shape, DEVICE, **overrides)
    if name == "fp8-block":
        return to_fp8_blocks(model)
    if name == "mxfp4-hub":
        state = hfaccel.quantize(model, "mxfp4").state_dict()
        model.config.quantization_config = {"quant_method": "mxfp4"}
        options = {"dtype": model.dtype, "device_map": DEVICE}
        with pytest.MonkeyPatch.context() as monkeypatch:
            kernels = mxfp4_hub.stand_in(mxfp4_hub.LAYOUTS["hopper"])
            load = mxfp4_hub.install(monkeypatch, kernels, type(model).from_pretrained)
            return load(None, config=model.config, state_dict=state, **options)
    return model if name == "bf16" else hfaccel.quantize(model, name)


def run(case: str) -> dict[str, Any]:
    shape, name = case.split(":")
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = build(shape, name)
    gc.collect()
    result = {"model": shape, "format": name, "bytes": torch.cuda.memory_allocated() - before}
    for workload in ("chat", "batch"):
        timing = measure(model, WORKLOADS[workload], "hfaccel", repeats=1)
        assert timing.report["executor"] == "fused", timing.report
        result[f"{workload}_seconds"] = timing.seconds
    return result | {"report": timing.report}


def main(target: str, *chosen: str) -> None:
    results = []
    for case in chosen or CASES:
        results.append(run(case))
        print({key: x for key, x in results[-1].items() if key != "report"}, flush=True)
        record = environment(DEVICE) | {"results": results}
        Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
