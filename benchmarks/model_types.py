"""Runs every causal-LM or encoder-decoder type of transformers at a tiny size, patched and stock.

    python -m benchmarks.model_types [--encoder-decoders] [--workers N] [--json FILE]

HFACCEL_TEST_DEVICE=cuda chooses the GPU. docs/models.md's tables are rendered from the results.
"""

import argparse
import json
import multiprocessing
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import hfaccel
from hfaccel.errors import NO_REMEDY
from tests.helpers.encoder_decoders import AUTO_CLASSES, encoder_decoder, sources
from tests.helpers.tiny_models import DEVICE, TEXT_TYPES, text_model, text_prompts

_has_run = False  # In this process.


def survey(kind: str, new_tokens: int, has_encoder: bool) -> dict[str, Any] | None:
    """Compare one type's sampled tokens with stock's. None if stock cannot run it repeatably."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)

    def generate(count: int) -> torch.Tensor:
        torch.manual_seed(0)
        inputs = sources(model, 22, 6) if has_encoder else text_prompts(22, 6)
        return model.generate(**inputs, max_new_tokens=count, do_sample=True, top_k=0)

    try:
        model = encoder_decoder(kind) if has_encoder else text_model(kind)
        first, expected = generate(4), generate(new_tokens)
    except Exception:  # noqa: BLE001 - stock itself cannot run this one
        return None
    if not torch.equal(first, expected[:, : first.shape[1]]):
        return None
    hfaccel.patch(model)
    is_same = torch.equal(generate(new_tokens), expected)
    report = hfaccel.report(model)
    notes = [note.removeprefix("no CUDA graphs: ") for note in report.notes if "no CUDA" in note]
    return {
        "type": kind,
        "same_tokens": is_same,
        "executor": report.executor,
        "graphs": report.cuda_graph and not notes,
        "reason": report.reason or "".join(notes).removesuffix(f"; {NO_REMEDY}"),
    }


def attempt(kind: str, **options: Any) -> tuple[str, bool, dict[str, Any] | None]:
    """Survey a type, unless a device-side assertion on stock has cost this process its GPU."""
    global _has_run
    try:
        torch.zeros(1, device=DEVICE).item()
    except RuntimeError:
        if not _has_run:
            raise
        time.sleep(5)  # So that the other workers get most of the types.
        return kind, False, None
    _has_run = True
    return kind, True, survey(kind, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--encoder-decoders", action="store_true")
    parser.add_argument("--new-tokens", type=int, default=300)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results/model_types.json"))
    arguments = parser.parse_args()
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    record = {"device": device, "versions": versions, "new_tokens": arguments.new_tokens}
    results = []
    kinds = list(AUTO_CLASSES if arguments.encoder_decoders else TEXT_TYPES)
    options = {"new_tokens": arguments.new_tokens, "has_encoder": arguments.encoder_decoders}
    while kinds:
        with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
            outcomes = pool.imap_unordered(partial(attempt, **options), kinds[:])
            for kind, has_run, result in outcomes:
                if has_run:
                    kinds.remove(kind)
                if result:
                    results = sorted([*results, result], key=lambda row: row["type"])
                    text = json.dumps(record | {"results": results}, indent=1)
                    arguments.json.write_text(text + "\n")
    print(len(results), "types;", sum(row["graphs"] for row in results), "with graphs")
    print("Other tokens than stock's:", [row["type"] for row in results if not row["same_tokens"]])


if __name__ == "__main__":
    main()
