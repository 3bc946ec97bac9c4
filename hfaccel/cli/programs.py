"""Finds a script, an installed command or a module, and starts it in this process as Python would.

Each `find` sets `sys.path[0]` and `sys.argv[0]`, and returns the function that runs the program.
"""

import builtins
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable
from importlib import metadata
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from hfaccel.cli import CommandError

Program = Callable[[], None]

# The second form is pip's, for an interpreter whose path is long or has a space.
_PYTHON_SHEBANG = re.compile(rb"#!(/bin/sh\n'''exec')?.*python")


def find(name: str) -> Program:
    """Find a file or, if a bare name is none, the installed command of that name."""
    if os.path.dirname(name) or os.path.isfile(name):
        return _script(name)
    own_commands = sysconfig.get_path("scripts")  # The environment may not be activated.
    path = shutil.which(name, path=own_commands) or shutil.which(name)
    if path and _is_python(path):
        sys.argv[0] = path
        return _script(path)
    # What is on PATH may be a wrapper, such as pyenv's.
    if entries := metadata.entry_points(group="console_scripts", name=name):
        _put_first_on_path(own_commands)
        return lambda: sys.exit(entries[name].load()())
    if path:
        raise CommandError(
            f"cannot run {name!r}: it is not written in Python; name the Python script itself"
        )
    return _script(name)


def find_module(name: str) -> Program:
    _put_first_on_path(os.getcwd())
    sys.argv[0], spec = "-m", None  # As Python has it while the module's packages are imported.
    try:
        if all(name.split(".")) and name != "__main__":
            spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # A package's own import has failed.
            raise
    if spec is None:
        raise CommandError(f"cannot run {name!r}: there is no such module")
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    loader: Any = spec and spec.loader
    if spec is None or (code := loader.get_code(spec.name)) is None:
        raise CommandError(f"cannot run {name!r}: it has no code to run as __main__")
    sys.argv[0] = spec.origin or name
    names = {"__file__": spec.origin, "__cached__": spec.cached, "__package__": spec.parent}
    return lambda: _run_as_main(code, __spec__=spec, __loader__=loader, **names)


def _script(name: str) -> Program:
    path = os.path.join(os.getcwd(), name)  # As Python spells it: pathlib would drop "./".
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise CommandError(f"cannot run {name!r}: {cause}") from error
    _put_first_on_path(str(Path(path).resolve().parent))
    names = {"__file__": path, "__cached__": None, "__loader__": SourceFileLoader("__main__", path)}
    return lambda: _run_as_main(compile(source, path, "exec"), **names)


def _is_python(path: str) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return bool(_PYTHON_SHEBANG.match(file.read(4096)))


def _put_first_on_path(folder: str) -> None:
    if not sys.flags.safe_path:  # With it, Python has put nothing in front of the user's entries.
        if Path(sys.path[0]) == Path(__file__).parents[2]:  # Not installed, but workers import it.
            sys.path.append(sys.path[0])
        sys.path[0] = folder


def _run_as_main(code: CodeType, **names: Any) -> None:
    """Run code as `__main__`. runpy would remove that module while threads still need it."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(names, __builtins__=builtins)
    exec(code, vars(module))
