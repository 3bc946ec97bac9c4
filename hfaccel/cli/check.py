"""`hfaccel check`."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import hfaccel
from hfaccel.bench.accuracy import logits_along
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.cli import CommandError
from hfaccel.cli.common import (
    add_dtype_argument,
    best_device,
    encode,
    load,
    load_model,
    positive,
    printable,
)
from hfaccel.kernels.runtime import triton_runs_on

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that returns the n-th Fibonacci number.",
    "A train leaves at 9:40 and arrives at 13:05. How long is the journey? Show each step.",
    "Summarise this in one sentence: Bees carry pollen from flower to flower as they gather nectar."
    " Many crops depend on them, and yields fall where their numbers have dropped.",
)
MAX_PROMPTS = 16  # Three sets of logits for every token have to fit beside the model.
ERROR_RATIO = 1.5  # A few prompts give a noisy estimate of stock's own error.
TIE_IN_ERRORS = 8  # Two logits this many mean errors apart may trade places.
# For reasons that do not name their own, by a word in them.
REMEDIES = {
    "architecture": "hfaccel cannot serve this model; leave it unpatched",
    "transformers 5": "install a transformers release that hfaccel is tested with",
    "was given": "remove that option from the model's generation_config",
    "cache": "remove the cache options from the model's generation_config",
}


class Run(NamedTuple):
    ids: Tensor
    seconds: float
    peak_bytes: int | None


class Comparison(NamedTuple):
    agrees: bool
    speed_up: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="NAME_OR_FOLDER")
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help=f"UTF-8, one per line; the first {MAX_PROMPTS} count; default: four built in",
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, metavar="N", help="default: 64 on a GPU, 16 on a CPU"
    )
    add_dtype_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    prompts, device = _read_prompts(arguments.prompts), best_device()
    model = load_model(arguments.model, device, arguments.dtype)
    tokenizer = load(transformers.AutoTokenizer, arguments.model)
    count = arguments.max_new_tokens or (64 if device.type == "cuda" else 16)
    facts = environment(device)
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    print(f"{type(model).__name__}, {model.dtype}, on {facts['device']}; {versions}")
    if len(prompts) > MAX_PROMPTS:
        print(f"Using the first {MAX_PROMPTS} of the {len(prompts)} prompts.")

    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hfaccel(:| is leaving)")
            _check(model, tokenizer, prompts[:MAX_PROMPTS], count)
    except torch.OutOfMemoryError as error:
        raise CommandError(
            "out of memory; use fewer or shorter prompts, or fewer new tokens"
        ) from error


def _check(model: Any, tokenizer: Any, prompts: list[str], count: int) -> None:
    for line in _fallbacks(model, tokenizer, prompts):
        print(printable(line))
    falls_back = not hfaccel.report(model).accelerated
    # Greedy, and always to the full length.
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    cases = {"One prompt": prompts[:1], f"{len(prompts)} prompts in a batch": prompts}
    comparisons = [
        _compare(title, model, encode(tokenizer, own, model.device), count)
        for title, own in list(cases.items())[: len(prompts)]
    ]
    if not all(comparison.agrees for comparison in comparisons):
        raise CommandError("patched and stock disagree by more than rounding; do not patch")
    print("\nSafe: patched and stock agree within rounding.")
    if falls_back:
        print("Not worth it as it is: with its own settings, this model runs on stock.")
    else:
        speeds = " and ".join(f"{comparison.speed_up:.1f}" for comparison in comparisons)
        print(f"Patched runs at {speeds} times stock's speed.")


def _read_prompts(path: Path | None) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").split("\n") if path else PROMPTS
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot read {str(path)!r}: {error}") from error
    if not (prompts := [line for line in lines if line.strip()]):
        raise CommandError(f"{str(path)!r} has no prompts")
    return prompts


def _fallbacks(model: Any, tokenizer: Any, prompts: list[str]) -> Iterator[str]:
    """Describe what falls back under the model's and the tokenizer's own settings."""
    hfaccel.patch(model).generate(**encode(tokenizer, prompts[:1], model.device), max_new_tokens=2)
    report = hfaccel.report(model)
    yield str(report)
    if reason := report.reason:
        remedies = (remedy for word, remedy in REMEDIES.items() if word in reason)
        own = reason.partition("; ")[2]
        yield f"  Remedy: {own or next(remedies, 'none; such calls give what stock gives')}"
    elif model.device.type == "cuda" and not triton_runs_on(model.device):
        yield "  The kernels need an NVIDIA card from Ampere on, Triton, a C compiler and Python.h."
    if tokenizer.padding_side == "right" and report.executor == "fused":
        yield "Batches from this tokenizer are not fused, because it pads on the right."
        yield '  Remedy: load it with padding_side="left"'


def _compare(title: str, model: Any, inputs: dict[str, Tensor], count: int) -> Comparison:
    own = _measure(hfaccel.patch(model), inputs, count)
    stock = _measure(hfaccel.unpatch(model), inputs, count)
    logits = logits_along(model, inputs, own.ids)
    errors = logits.mean_errors()
    # Where the exact logits are in the model's own precision, stock's error may be near 0.
    rounding = 4 * torch.finfo(model.dtype).eps if getattr(model, "is_quantized", False) else 0
    allowed = max(ERROR_RATIO * errors["stock"], max(rounding, 1e-4) * float(logits.exact.std()))
    chosen = logits.stock.gather(2, own.ids[:, -count:, None])[..., 0]
    shortfalls = logits.stock.amax(2) - chosen
    agrees = errors["hfaccel"] <= allowed and bool(shortfalls.max() <= TIE_IN_ERRORS * allowed)

    speed_up = stock.seconds / own.seconds
    same, tokens = int((own.ids == stock.ids).all(1).sum()), shortfalls.numel()
    print(f"\n{title}, {count} new tokens: {'agree' if agrees else 'DISAGREE'}")
    print(
        f"  Agreement    {same} of {len(own.ids)} answers identical;"
        f" stock would choose {int((shortfalls == 0).sum())} of the {tokens} tokens"
    )
    print(f"  Logit error  {errors['hfaccel']:.2g}; stock's own rounding {errors['stock']:.2g}")
    print(
        f"  Speed        {tokens / own.seconds:.1f} tokens/s; stock {tokens / stock.seconds:.1f}:"
        f" {speed_up:.1f}x"
    )
    if own.peak_bytes and stock.peak_bytes:
        peaks = f"{own.peak_bytes / 2**30:.2f} GiB; stock {stock.peak_bytes / 2**30:.2f}"
    else:
        peaks = f"{model.get_memory_footprint() / 2**30:.2f} GiB of weights; peaks need a GPU"
    print(f"  Memory       {peaks}")
    return Comparison(agrees, speed_up)


def _measure(model: Any, inputs: dict[str, Tensor], count: int) -> Run:
    device, outputs = model.device, []
    on_gpu = device.type == "cuda"
    model.generate(**inputs, max_new_tokens=2)  # Compiles and captures.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    seconds = timed(lambda: outputs.append(model.generate(**inputs, max_new_tokens=count)), device)
    return Run(outputs[0], seconds, torch.cuda.max_memory_allocated(device) if on_gpu else None)
