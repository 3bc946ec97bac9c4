"""`hfaccel generate`."""

import argparse
import sys
import time
from typing import Any

import transformers

import hfaccel
from hfaccel.cli import printable
from hfaccel.cli.common import add_dtype_argument, best_device, positive
from hfaccel.cli.diagnosis import explained_generation
from hfaccel.cli.loading import load_model, load_processor
from hfaccel.cli.prompts import add_image_argument, encode, read_images, tokenizer_of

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
    add_image_argument(parser)


class PrintingStreamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


def run(arguments: argparse.Namespace) -> None:
    name = arguments.model
    count = arguments.max_new_tokens
    images = read_images(arguments.image)
    model = hfaccel.patch(load_model(name, best_device(), arguments.dtype, bool(images)))
    processor = load_processor(name, model, bool(images))
    inputs: dict[str, Any] = encode(processor, [arguments.prompt], model, images)
    streamer = PrintingStreamer(tokenizer_of(processor), skip_prompt=True, skip_special_tokens=True)
    # A streamer takes one sequence, whatever the model's own settings ask for.
    inputs |= {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
    with explained_generation("cannot generate", name, model, inputs, count):
        if model.device.type == "cuda":
            print("Preparing kernels (slow only the first time)...", file=sys.stderr)
            model.generate(**inputs, max_new_tokens=2)
        start = time.perf_counter()
        output = model.generate(**inputs, max_new_tokens=count, streamer=streamer)
    seconds = time.perf_counter() - start
    # An encoder-decoder's output has a start token in place of the prompt.
    num_given = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    tokens = output.shape[1] - num_given
    print(f"\n{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s")
    print(printable(str(hfaccel.report(model))))
