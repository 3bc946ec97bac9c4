"""Answer a prompt, then print the speed and hfaccel's report."""

import argparse
import sys
import time
from typing import Any

import transformers
from torch import Tensor

import hfaccel
from hfaccel.cli.common import CommandError, best_device, load, load_model, positive

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="default: %(default)s"
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, default=256, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the model's own on a GPU, float32 on a CPU",
    )


class PrintingStreamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """A model's text must not be able to steer the terminal."""
        shown = "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
        super().on_finalized_text(shown, stream_end)


def run(arguments: argparse.Namespace) -> None:
    model = hfaccel.patch(load_model(arguments.model, best_device(), arguments.dtype))
    tokenizer = load(transformers.AutoTokenizer, arguments.model)
    inputs = _encode(tokenizer, arguments.prompt, model.device)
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


def _encode(tokenizer: Any, prompt: str, device: Any) -> dict[str, Tensor]:
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    if not encoded["input_ids"].numel():
        raise CommandError("the prompt has no tokens")
    return {name: encoded[name].to(device) for name in ("input_ids", "attention_mask")}
