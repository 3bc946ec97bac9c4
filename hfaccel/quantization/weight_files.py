"""Reads a checkpoint's files safely, and says what is wrong with one that cannot be read."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor


def weight_files(folder: Path, stem: str = "pytorch_model") -> list[Path]:
    """List the files that transformers would read: safetensors, or else `.bin` files."""
    for pattern in ("*.safetensors", f"{stem}*.bin"):
        # macOS leaves a hidden "._" file beside each one that it copies.
        if files := sorted(x for x in folder.glob(pattern) if not x.name.startswith(".")):
            return files
    return []


def check_downloaded(file: Path) -> None:
    """Raise ValueError for the small pointer that a clone made without Git LFS has for a file."""
    with file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{file.name} is a Git LFS pointer; fetch it with `git lfs pull`")


def read_tensors(file: Path, is_wanted: Callable[[str], Any]) -> dict[str, Tensor]:
    """Return the tensors whose names are wanted. Raises ValueError if the file is damaged."""
    check_downloaded(file)
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as stored:
                return {key: stored.get_tensor(key) for key in filter(is_wanted, stored.keys())}
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {key: torch.as_tensor(tensors[key]) for key in filter(is_wanted, tensors.keys())}
    except Exception as error:  # The unpickler raises whatever the bytes lead it to.
        # torch's own message would advise loading it unsafely.
        raise ValueError(
            f"{file.name} is truncated or damaged, or holds more than tensors; get it again"
        ) from error
