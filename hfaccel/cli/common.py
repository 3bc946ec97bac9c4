"""What the commands share: devices, loading and one-line errors."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError


class CommandError(Exception):
    """Printed as one line, with no traceback."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def load(auto_class: Any, name: str, **options: Any) -> Any:
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise CommandError(f"cannot load {name!r}: there is no such folder")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise CommandError(f"cannot load {name!r}: {first_line(error)}") from error


def load_model(name: str, device: torch.device, dtype: str | None = None) -> Any:
    """Most CPUs are far slower in half precision, so there the default is fp32."""
    dtype = dtype or ("auto" if device.type == "cuda" else "float32")
    return load(transformers.AutoModelForCausalLM, name, dtype=dtype, device_map=device)
