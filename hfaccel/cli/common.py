"""What the commands share: devices, loading, prompts and printing."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hfaccel.cli import CommandError


def first_line(error: Exception) -> str:
    """Shorten an error to its first line, with the list that the line introduces, if any."""
    line = str(error).strip().partition("\n")[0]
    return textwrap.shorten(str(error), 400) if line.rstrip().endswith(":") else line


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_dtype_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the model's own on a GPU, float32 on a CPU",
    )


def printable(text: str) -> str:
    """Remove control characters, so that a model's text cannot steer the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def load(auto_class: Any, name: str, **options: Any) -> Any:
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise CommandError(f"cannot load {name!r}: there is no such folder")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError, SafetensorError, torch.OutOfMemoryError) as error:
        raise CommandError(f"cannot load {name!r}: {first_line(error)}") from error


def load_model(name: str, device: torch.device, dtype: str | None = None) -> Any:
    """Load a text model. Most CPUs are far slower in half precision, so they default to fp32."""
    dtype = dtype or ("auto" if device.type == "cuda" else "float32")
    return load(transformers.AutoModelForCausalLM, name, dtype=dtype, device_map=device)


def encode(tokenizer: Any, prompts: list[str], device: torch.device) -> dict[str, Tensor]:
    """Tokenize prompts, through the chat template if there is one, and pad them on the left."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    else:
        encoded = tokenizer(prompts)
    if not all(encoded["input_ids"]):
        raise CommandError("the prompt has no tokens")
    rows = [torch.tensor(row, device=device) for row in encoded["input_ids"]]
    return {
        name: pad_sequence(own, batch_first=True, padding_side="left")
        for name, own in (("input_ids", rows), ("attention_mask", [*map(torch.ones_like, rows)]))
    }
