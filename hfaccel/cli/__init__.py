"""The `hfaccel` command."""

import argparse
import importlib
import logging
import sys

import hfaccel

COMMANDS = {
    "generate": "Answer a prompt, then print the speed and hfaccel's report.",
    "check": "Compare a model with stock transformers: is patching it safe, and worth it?",
    "run": "Run an unedited script, with every supported model in it patched.",
    "image": "Make PNG images from classes or captions with LlamaGen.",
    "bench": "Time hfaccel, stock and compiled stock transformers against the device's floor.",
}


class CommandError(Exception):
    """An error that is printed as one line, with no traceback."""


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    runs_script = argv[:1] == ["run"]  # Its process has to stay as plain Python's would be.
    if not runs_script:
        # transformers imports torchao, which reports kernels that it lacks and we do not use.
        for name in ("torchao", "torch.utils._pytree"):
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    parser = argparse.ArgumentParser(prog="hfaccel", description="Fast generate(), same answers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # Only this one is imported.
            command = importlib.import_module(f"hfaccel.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if not runs_script:
        hfaccel.register_models()
    try:
        command.run(arguments)
    except CommandError as error:
        print(f"hfaccel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if runs_script:
            raise
        return 130
    return 0
