"""Turns the errors of loading or running a user's model into one line that names the cause."""

import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from hfaccel.cli import CommandError
from hfaccel.quantization.weight_files import check_downloaded, read_tensors, weight_files

# Patterns for the files that each step reads, besides weights.
CONFIG_FILES = ("config.json", "generation_config.json", "*.index.json", "adapter_config.json")
TOKENIZER_FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*processor_config.json")


def first_line(error: Exception) -> str:
    """Shorten an error to its first line, with the list that the line introduces, if any."""
    line = str(error).strip().partition("\n")[0]
    line = textwrap.shorten(str(error), 400) if line.rstrip().endswith(":") else line
    is_a_sentence = line and not isinstance(error, LookupError | ArithmeticError)
    return line if is_a_sentence else f"{type(error).__name__} {line}".strip()


@contextmanager
def explained(
    failure: str, name: str = "", files: tuple[str, ...] = CONFIG_FILES, weights: str = ""
) -> Iterator[None]:
    """Raise any error as "`failure`: its cause".

    If `name` is a folder, what the error leaves out is sought in its `files` and, given the stem
    of their names, its `weights`.
    """
    try:
        yield
    except (CommandError, BrokenPipeError):
        raise
    except torch.OutOfMemoryError as error:
        advice = "a smaller model" if weights else "fewer or shorter inputs, or fewer new tokens"
        raise CommandError(f"out of memory; use {advice}") from error
    except Exception as error:
        is_folder = name and Path(name).is_dir()
        cause = _cause_in(Path(name), files, weights, error) if is_folder else first_line(error)
        raise CommandError(f"{failure}: {cause}") from error


@contextmanager
def explained_generation(
    failure: str, name: str, model: Any, inputs: dict[str, Any], new_tokens: int
) -> Iterator[None]:
    """As `explained`, and it says which of the model's tables an index was out of range for."""
    with explained(failure, name):
        try:
            yield
        except (IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error):
                raise  # The device may be of no further use.
            if "input_ids" not in inputs:
                raise
            if inputs["input_ids"].max() >= model.get_input_embeddings().num_embeddings:
                raise ValueError("the tokenizer has more tokens than the model") from error
            length = inputs["input_ids"].shape[1]
            limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            if limit and length + new_tokens > limit:
                raise ValueError(
                    f"{first_line(error)} ({length} prompt tokens and {new_tokens} new ones are"
                    f" more than the model's {limit} positions)"
                ) from error
            raise


def _cause_in(folder: Path, patterns: tuple[str, ...], weights: str, error: Exception) -> str:
    """Name the file or the field at fault, where the error does not."""
    matches = {file for pattern in patterns for file in folder.glob(pattern)}
    files = sorted(file for file in matches if not file.is_dir() and not file.name.startswith("."))
    try:
        for file in files:  # No library recognises a Git LFS pointer.
            check_downloaded(file)
        for file in weight_files(folder, weights) if weights else ():  # Nor names a damaged shard.
            read_tensors(file, lambda name: False)
        if not isinstance(error, OSError | StrictDataclassError):  # These name the file or field.
            for file in files:
                if file.suffix == ".json":
                    _check_json(file, error)
    except (OSError, ValueError) as fault:
        return str(fault)
    return first_line(error)


def _check_json(file: Path, error: Exception) -> None:
    """Raise ValueError if the file is no JSON object, or has the value that caused `error`."""
    try:
        settings = json.loads(file.read_text("utf-8"))  # As strictly as transformers reads it.
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"{file.name} is not valid JSON: {fault}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file.name} does not hold a JSON object")
    if "config" not in file.name:
        return
    message = first_line(error)
    mistook_text = isinstance(error, TypeError) and re.search(r"\bstr\b", message)
    for name, text in re.findall(r'"([a-z]\w*)(?<!version)": "([^"]+)"', json.dumps(settings)):
        is_number = re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", text)
        is_unknown = isinstance(error, KeyError) and error.args == (text,)  # As an activation.
        if is_unknown or (is_number and (mistook_text or f"`{name}`" in message)):
            raise ValueError(f'{message} ({file.name} has "{name}": "{text}")')
