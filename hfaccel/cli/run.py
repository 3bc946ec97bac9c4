"""`hfaccel run`."""

import argparse
import atexit
import os
import subprocess
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from hfaccel.cli import CommandError, programs
from hfaccel.cli.auto_patch import AutoPatch
from hfaccel.cli.tally import Tally

_SWITCH = {"action": argparse.BooleanOptionalAction}
# The options of `hfaccel.patch`. One whose flag is not given keeps its default there.
PATCH_OPTIONS: dict[str, dict[str, Any]] = {
    "prefix_cache": {"metavar": "SIZE", "help": "keep this much KV between calls, such as 4GiB"},
    "kv_memory": {"metavar": "SIZE", "help": "the most memory that KV may take, such as 20GiB"},
    "kv_cache": {"choices": ["fp8"], "help": "store KV in 8 bits, which is lossy"},
    "kv_scales": {"metavar": "PATH", "help": "a JSON file or a checkpoint folder with its scales"},
    "batch_threads": _SWITCH | {"help": "batch together the calls of several threads"},
    "speculate": _SWITCH | {"help": "guess tokens ahead and verify them; on unless switched off"},
    "forward": _SWITCH | {"help": "also speed up calls under no_grad, such as scoring"},
    "executor": {"choices": ["fused", "generic"], "help": "insist on this executor"},
    "strict": {"action": "store_true", "help": "raise an error where a call would fall back"},
}
SERVING_HINT = (
    "hfaccel: `transformers serve` answers one request at a time, even with --batch-threads;"
    " add --continuous-batching after `serve` to batch them"
)
# Prints a size's bytes as `hfaccel.patch` counts them, or -1 if it is no size.
_PARSE_SIZE = """
import sys
from accelerate.utils import convert_file_size_to_int
size = sys.argv[1].upper()
try:
    print(convert_file_size_to_int(int(size) if size.isdecimal() else size))
except (ValueError, OverflowError):
    print(-1)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hfaccel run [OPTION ...] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    parser.allow_abbrev = False  # Or the program's own `--kv` would be refused as ambiguous.
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    for name, settings in PATCH_OPTIONS.items():
        parser.add_argument(_flag(name), default=argparse.SUPPRESS, **settings)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="a Python file, an installed command or a module, and its arguments",
    )


def run(arguments: argparse.Namespace) -> None:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("name a script, a command or a module to run")
    tally = Tally(is_wanted=False)  # Until the program has been found.
    # Handlers run last first, so this follows multiprocessing's, which waits for the workers.
    atexit.register(tally.finish)
    AutoPatch(_patch_options(arguments), tally).install()
    sys.argv = command
    try:
        program = programs.find_module(command[0]) if arguments.m else programs.find(command[0])
        tally.is_wanted = True
        if _serves_one_at_a_time(command):
            print(SERVING_HINT, file=sys.stderr)
        program()
    except (SystemExit, CommandError):
        raise
    except BaseException as error:
        # Python itself ends the process: after Ctrl-C by the signal, which stops a shell's loop.
        _report_from(error.__traceback__)
        raise


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _serves_one_at_a_time(command: list[str]) -> bool:
    """Whether it starts transformers' server in the mode where one thread makes every call."""
    program, *arguments = command
    is_transformers = Path(program).name in ("transformers", "transformers.cli.transformers")
    is_excused = {"--continuous-batching", "--help", "-h"}.intersection(arguments)
    return is_transformers and arguments[:1] == ["serve"] and not is_excused


def _patch_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Collect the options that were given, and check what can be checked without a model."""
    options = {name: value for name, value in vars(arguments).items() if name in PATCH_OPTIONS}
    for name, least in {"prefix_cache": 0, "kv_memory": 1}.items():
        if name in options and _byte_count(options[name]) < least:
            raise CommandError(f"{_flag(name)} is {options[name]!r}, not a size such as 4GiB")
    if (scales := options.get("kv_scales")) is not None:
        if "kv_cache" not in options:
            raise CommandError("--kv-scales needs --kv-cache fp8")
        if not os.path.exists(os.path.expanduser(scales)):
            raise CommandError(f"cannot take KV scales from {scales!r}: there is no such file")
        # The program may change its directory before it generates.
        options["kv_scales"] = str(Path(scales).expanduser().absolute())
    return options


def _byte_count(size: str) -> int:
    """Parse a size in a child process, because accelerate's parser imports torch."""
    command = [sys.executable, "-P", "-c", _PARSE_SIZE, size]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise CommandError(f"cannot check {size!r}: {cause}")
    return int(child.stdout.split()[-1])


def _report_from(frames: TracebackType | None) -> None:
    """Leave the frames that started the program out of the error that is about to end it."""
    hook = sys.excepthook
    while frames and frames.tb_frame.f_code.co_filename in (__file__, programs.__file__):
        frames = frames.tb_next

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = report
