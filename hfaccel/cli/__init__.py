"""The `hfaccel` command."""

import argparse
import importlib
import io
import logging
import os
import sys
from importlib import metadata

import hfaccel

COMMANDS = {
    "generate": "Answer a prompt, then print the speed and hfaccel's report.",
    "check": "Compare a model with stock transformers: is patching it safe, and worth it?",
    "run": "Run an unedited script, module or command, with every supported model in it patched.",
    "image": "Make PNG images from classes or captions with LlamaGen.",
    "bench": "Time hfaccel, stock and compiled stock transformers against the device's floor.",
}


class CommandError(Exception):
    """An error that is printed as one line, with no traceback."""


def printable(text: str) -> str:
    """Remove control characters, so that text from a model or a file cannot steer the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def print_error(error: Exception) -> None:
    print("hfaccel:", *printable(str(error)).splitlines(), file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    runs_script = argv[:1] == ["run"]  # Its process has to stay as plain Python's would be.
    if not runs_script:
        # transformers imports torchao, which reports kernels that it lacks and we do not use.
        for name in ("torchao", "torch.utils._pytree"):
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
        if isinstance(sys.stdout, io.TextIOWrapper):  # An answer may not fit its encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="hfaccel", description="Fast generate(), same answers.")
    parser.add_argument("--version", action="version", version=f"hfaccel {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # Only this one is imported.
            command = importlib.import_module(f"hfaccel.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        if not runs_script:
            _check_encoding(arguments)
            hfaccel.register_models()
        command.run(arguments)
    except CommandError as error:
        print_error(error)
        return 1
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if runs_script:
            raise
        if isinstance(error, KeyboardInterrupt):
            return 130
        # The reader has gone, as `head` does, and Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _version() -> str:
    try:
        return metadata.version("hfaccel")
    except metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _check_encoding(arguments: argparse.Namespace) -> None:
    """Refuse text arguments with bytes that Python could not decode. A `Path` may have any."""
    for name, given in vars(arguments).items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, str) and any("\ud800" <= c <= "\udfff" for c in value):
                shown = value.encode(errors="replace").decode()
                raise CommandError(f"the {name} argument is not UTF-8: {shown!r}")
