"""Turns the errors of loading or running a user's model into one line that names the cause."""

import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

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

    If `name` is a folder, the cause is first sought in its `files` and, given the stem of their
    names, its `weights`. The libraries raise errors of every type for those, and name no file.
    """
    try:
        yield
    except (CommandError, BrokenPipeError):
        raise
    except torch.OutOfMemoryError as error:
        advice = "a smaller model" if weights else "fewer or shorter inputs, or fewer new tokens"
        raise CommandError(f"out of memory; use {advice}") from error
    except Exception as error:
        cause = first_line(error)
        if name and Path(name).is_dir():
            cause = _cause_in_folder(Path(name), files, weights, cause)
        raise CommandError(f"{failure}: {cause}") from error


@contextmanager
def explained_generation(
    failure: str, name: str, model: Any, inputs: dict[str, Any], new_tokens: int
) -> Iterator[None]:
    """As `explained`, and it also looks for the cause in the model and its inputs."""
    with explained(failure, name):
        try:
            yield
        except (IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error):
                raise  # The device may be of no further use.
            config, length = model.config.get_text_config(), inputs["input_ids"].shape[1]
            limit = getattr(config, "max_position_embeddings", None)
            if weight := weight_that_is_not_finite(model):
                raise ValueError(f"{weight} holds NaN or infinity") from error
            if inputs["input_ids"].max() >= model.get_input_embeddings().num_embeddings:
                raise ValueError("the tokenizer has more tokens than the model") from error
            if limit and length + new_tokens > limit:
                raise ValueError(
                    f"{first_line(error)} ({length} prompt tokens and {new_tokens} new ones are"
                    f" more than the model's {limit} positions)"
                ) from error
            raise


def weight_that_is_not_finite(model: Any) -> str | None:
    for name, weight in model.named_parameters():
        is_plain = type(weight.data) is torch.Tensor and weight.itemsize > 1  # Not quantised.
        if is_plain and not weight.is_meta and not weight.isfinite().all():
            return name
    return None


def _cause_in_folder(folder: Path, patterns: tuple[str, ...], weights: str, message: str) -> str:
    suspects: list[str] = []
    try:
        for file in sorted({x for pattern in patterns for x in folder.glob(pattern)}):
            if file.is_dir() or file.name.startswith("."):
                continue
            check_downloaded(file)
            if file.suffix == ".json":
                settings = _read_json(file)
                fields = _odd_fields(settings, message) if "config" in file.name else ()
                suspects += (f"{file.name} has {field}" for field in fields)
        for file in weight_files(folder, weights) if weights else ():
            read_tensors(file, lambda name: False)
    except (OSError, ValueError) as damage:
        return str(damage)
    return f"{message} ({'; '.join(suspects[:3])})" if suspects else message


def _read_json(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_text("utf-8"))  # As strictly as transformers reads it.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file.name} does not hold a JSON object")
    return settings


def _odd_fields(settings: dict[str, Any], message: str) -> Iterator[str]:
    """List the fields that are numbers in quotes, or whose text the error's message quotes."""
    for name, value in settings.items():
        if isinstance(value, dict) and name != "id2label":
            yield from _odd_fields(value, message)
        elif isinstance(value, str) and not name.endswith("version"):
            is_quoted = re.fullmatch(r"-?[\d.]+(e-?\d+)?|true|false|null", value, re.IGNORECASE)
            if is_quoted or repr(value) in message:
                yield f"{json.dumps(name)}: {json.dumps(value)}"
