"""What the commands share: arguments, the device and output paths."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from hfaccel.cli import CommandError
from hfaccel.cli.loading import load_model as load_model


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_dtype_argument(
    parser: argparse.ArgumentParser, default: str = "the model's own on a GPU, float32 on a CPU"
) -> None:
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help=f"default: {default}",
    )


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def check_writable(path: Path, is_folder: bool = False) -> None:
    """Refuse an output path before the work starts, and create nothing.

    A folder may be new, along with its parents. A file's own folder has to exist.
    """
    try:
        if is_folder:
            folder = next(x for x in (path, *path.parents) if x.is_symlink() or x.exists())
            tempfile.TemporaryFile(dir=folder).close()
        elif path.is_file() or path.is_dir():  # Opening a pipe would end it for its reader.
            os.close(os.open(path, os.O_WRONLY))
        elif not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise CommandError(f"cannot write {str(path)!r}: {error.strerror}") from error
