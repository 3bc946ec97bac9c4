"""`hfaccel check`."""

import argparse
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import hfaccel
from hfaccel.bench.measure import environment
from hfaccel.cli import CommandError, printable
from hfaccel.cli.common import add_dtype_argument, best_device, positive
from hfaccel.cli.comparison import Comparison, check_stock, compare
from hfaccel.cli.diagnosis import explained, explained_generation
from hfaccel.cli.loading import load_model, load_processor
from hfaccel.cli.prompts import add_image_argument, encode, read_images, read_prompts, tokenizer_of
from hfaccel.cli.sameness import print_sameness
from hfaccel.cli.sources import made_up_inputs, reads_text
from hfaccel.patches.compat.wrappers import unwrap_model

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that returns the n-th Fibonacci number.",
    "A train leaves at 9:40 and arrives at 13:05. How long is the journey? Show each step.",
    "Summarise this in one sentence: Bees carry pollen from flower to flower as they gather nectar."
    " Many crops depend on them, and yields fall where their numbers have dropped.",
)
MAX_PROMPTS = 16  # Three sets of logits for every token have to fit beside the model.
NOTICEABLE = 1.05  # A smaller ratio of speeds counts as none.
MIN_REPEATS = 3  # Fewer timings agree too often by chance.
TOKENS_FOR_GRAPHS = 8  # The generic executor makes no graph for a shorter call.
# For reasons that do not name their own, by a word in them.
REMEDIES = {
    "architecture": "hfaccel cannot serve this model; leave it unpatched",
    "transformers 5": "install a transformers release that hfaccel is tested with",
    "was given": "remove that option from the model's generation_config",
    "on a CPU": "use a GPU, or leave it unpatched",
    "cache": "remove the cache options from the model's generation_config",
}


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
    parser.add_argument(
        "--repeats", type=positive, default=3, metavar="N", help="timings of each; default: 3"
    )
    add_dtype_argument(parser, "the model's own")
    add_image_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    prompts = read_prompts(arguments.prompts) if arguments.prompts else list(PROMPTS)
    name = arguments.model
    images = read_images(arguments.image)
    device = best_device()
    model = load_model(name, device, arguments.dtype, bool(images), for_judging=True)
    inner = unwrap_model(model)
    facts = environment(device)
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    print(f"{type(inner).__name__}, {model.dtype}, on {facts['device']}; {versions}")
    batch = prompts[:MAX_PROMPTS]
    pads_right = False
    if reads_text(inner):
        processor = load_processor(name, model, bool(images))
        pads_right = tokenizer_of(processor).padding_side == "right"
        inputs_for = functools.partial(encode, processor, model=model, images=images)
        cases = {"One prompt": inputs_for(batch[:1])}
        cases |= {f"{len(batch)} prompts in a batch": inputs_for(batch)} if batch[1:] else {}
    else:
        whole = made_up_inputs(name, inner, batch, images)
        size = len(next(iter(whole.values())))
        cases = {"One input": {key: x[:1] for key, x in whole.items()}}
        cases |= {f"{size} inputs in a batch": whole} if size > 1 else {}
    first = next(iter(cases.values()))
    count = arguments.max_new_tokens or (64 if device.type == "cuda" else 16)
    if len(prompts) > MAX_PROMPTS:
        print(f"Using the first {MAX_PROMPTS} of the {len(prompts)} prompts.")

    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    own_settings = inner.generation_config
    greedy = inner.generation_config = transformers.GenerationConfig(pad_token_id=0)  # No EOS.
    if inner.config.is_encoder_decoder:
        start = own_settings.decoder_start_token_id
        greedy.decoder_start_token_id = own_settings.bos_token_id if start is None else start
    stock_fails = "this model fails without hfaccel too"
    stock_ids = {}
    for title, inputs in cases.items():
        with explained_generation(stock_fails, name, model, inputs, count):
            stock_ids[title] = check_stock(model, inputs, count)
    inner.generation_config = own_settings
    with explained(stock_fails, name):
        _generate_a_few(model, first)

    with warnings.catch_warnings(), explained("stock works, but the comparison with it failed"):
        warnings.filterwarnings("ignore", "hfaccel(:| is leaving| is slow)")
        for line in _fallbacks(model, first, pads_right):
            print(printable(line))
        comparisons = {}
        if hfaccel.report(model).accelerated:
            inner.generation_config = greedy
            for title, inputs in cases.items():
                print(f"\n{title}, {count} new tokens: ", end="", flush=True)
                # A made-up sound may be answered with nothing, and an encoder-decoder never drafts.
                eos = None if inner.config.is_encoder_decoder else own_settings.eos_token_id
                answers = stock_ids[title][:, -count:]
                if comparison := compare(model, inputs, answers, arguments.repeats, eos):
                    comparisons[title] = comparison
            if comparisons:
                print_sameness(model, inputs, count)
    _print_verdict(comparisons)


def _generate_a_few(model: Any, inputs: dict[str, Tensor]) -> None:
    model.generate(**inputs, min_new_tokens=TOKENS_FOR_GRAPHS, max_new_tokens=TOKENS_FOR_GRAPHS)


def _fallbacks(model: Any, inputs: dict[str, Tensor], pads_right: bool) -> Iterator[str]:
    """Describe what falls back under the model's and the tokenizer's own settings."""
    _generate_a_few(hfaccel.patch(model), inputs)
    report = hfaccel.report(model)
    yield str(report)
    if reason := report.reason:
        remedies = (remedy for word, remedy in REMEDIES.items() if word in reason)
        own = reason.partition("; ")[2]
        yield f"  Remedy: {own or next(remedies, 'none; such calls give what stock gives')}"
    if pads_right and report.executor == "fused":
        yield "Batches from this tokenizer are not fused, because it pads on the right."
        yield '  Remedy: load it with padding_side="left"'


def _print_verdict(comparisons: dict[str, Comparison]) -> None:
    if not comparisons:
        print("\nNot worth it as it is: this model falls back, so there is nothing to compare.")
        return
    if not all(comparison.agrees for comparison in comparisons.values()):
        raise CommandError("patched and stock disagree by more than rounding; do not patch")
    print("\nSafe: patched and stock agree within rounding.")
    gains = False
    is_timed = all(len(x.speed_ups) >= MIN_REPEATS for x in comparisons.values())
    for title, (_, speed_up, speed_ups) in comparisons.items():
        if not is_timed:
            finding = f"too few timings to compare with stock's speed; use --repeats {MIN_REPEATS}"
        elif min(speed_ups) > 1 and speed_up > NOTICEABLE:  # Every repeat has to show it.
            gains = True
            finding = f"faster, at {speed_up:.2f} times stock's speed"
        elif max(speed_ups) < 1 and speed_up < 1 / NOTICEABLE:
            finding = f"slower, at {speed_up:.2f} times stock's speed"
        else:
            finding = "no clear difference from stock's speed"
        print(f"{title}: {finding}.")
    if is_timed and not gains:
        print("Not worth it on this device, for prompts like these.")
