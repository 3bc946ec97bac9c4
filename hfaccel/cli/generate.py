"""`hfaccel generate`."""

import argparse
import sys
import time

import transformers

import hfaccel
from hfaccel.cli.common import (
    add_dtype_argument,
    best_device,
    encode,
    load,
    load_model,
    positive,
    printable,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="default: %(default)s"
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, default=256, metavar="N", help="default: %(default)s"
    )
    add_dtype_argument(parser)


class PrintingStreamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


def run(arguments: argparse.Namespace) -> None:
    model = hfaccel.patch(load_model(arguments.model, best_device(), arguments.dtype))
    tokenizer = load(transformers.AutoTokenizer, arguments.model)
    inputs = encode(tokenizer, [arguments.prompt], model.device)
    if model.device.type == "cuda":
        print("Preparing kernels (slow only the first time)...", file=sys.stderr)
        model.generate(**inputs, max_new_tokens=2)

    streamer = PrintingStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, streamer=streamer)
    seconds = time.perf_counter() - start
    tokens = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"\n{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s")
    print(hfaccel.report(model))
