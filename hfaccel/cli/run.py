"""`hfaccel run`."""

import argparse
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from hfaccel.cli import CommandError
from hfaccel.cli.auto_patch import patch_models_as_they_generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hfaccel run SCRIPT [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a Python file and its arguments")


def run(arguments: argparse.Namespace) -> None:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("name a script to run")
    path = os.path.join(os.getcwd(), command[0])  # As Python spells it: pathlib would drop "./".
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise CommandError(f"cannot run {command[0]!r}: {cause}") from error
    if not sys.flags.safe_path:  # With it, Python has put nothing in front of the user's entries.
        if Path(sys.path[0]) == Path(__file__).parents[2]:  # Not installed, but workers import it.
            sys.path.append(sys.path[0])
        sys.path[0] = str(Path(path).resolve().parent)
    sys.argv = command
    patch_models_as_they_generate()
    _run_as_main(source, path)


def _run_as_main(source: bytes, path: str) -> None:
    """Run source as `__main__`. runpy would remove that module while threads still need it."""
    module, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        # Python itself ends the process: after Ctrl-C by the signal, which stops a shell's loop.
        _report_from(error.__traceback__ and error.__traceback__.tb_next)
        raise


def _report_from(frames: TracebackType | None) -> None:
    """Leave hfaccel's frames out of the error that is about to end the process."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = report
