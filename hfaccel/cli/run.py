"""`hfaccel run`."""

import argparse
import builtins
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from hfaccel.cli import CommandError
from hfaccel.cli.auto_patch import patch_models_as_they_generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hfaccel run SCRIPT [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a Python file and its arguments")


def run(arguments: argparse.Namespace) -> None:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("name a script to run")
    script = Path(command[0]).absolute()
    if not script.is_file():
        raise CommandError(f"cannot run {command[0]!r}: there is no such file")
    if Path(sys.path[0]) == Path(__file__).parents[2]:  # Not installed, but workers import it.
        sys.path.append(sys.path[0])
    sys.argv, sys.path[0] = command, str(script.resolve().parent)
    patch_models_as_they_generate()
    _run_as_main(str(script))


def _run_as_main(path: str) -> None:
    """runpy would take `__main__` away again, while threads and exit handlers still need it."""
    module, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    try:
        exec(compile(loader.get_data(path), path, "exec"), vars(module))
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next  # Without hfaccel's frames.
        sys.excepthook(type(error), error.with_traceback(own), own)
        sys.exit(1)
