"""`hfaccel run`. It imports neither torch nor transformers before the script does."""

import argparse
import builtins
import functools
import runpy
import sys
import traceback
import weakref
from pathlib import Path
from typing import Any

import hfaccel
from hfaccel.cli import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hfaccel run SCRIPT [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a Python file and its arguments")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.command:
        raise CommandError("name a script to run")
    script = Path(arguments.command[0])
    if not script.is_file():
        raise CommandError(f"cannot run {str(script)!r}: there is no such file")
    sys.argv, sys.path[0] = arguments.command, str(script.resolve().parent)
    _wait_for_transformers()
    runpy.run_path(arguments.command[0], run_name="__main__")


def _wait_for_transformers() -> None:
    """A script may first set variables, such as HF_HOME, that are read on import."""
    stock_import, waiting = builtins.__import__, True

    def watching_import(*args: Any, **kwargs: Any) -> Any:
        nonlocal waiting
        module = stock_import(*args, **kwargs)
        if waiting and "transformers" in sys.modules and not _is_importing():
            waiting = False
            if builtins.__import__ is watching_import:
                builtins.__import__ = stock_import
            _patch_models_as_they_generate()
        return module

    builtins.__import__ = watching_import


def _is_importing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in frames)


def _patch_models_as_they_generate() -> None:
    """That is late enough for every way of loading, building or copying a model."""
    from transformers import GenerationMixin, PreTrainedModel

    from hfaccel.models import LlamaGenForImageGeneration
    from hfaccel.patches.attachment import ATTACHMENTS

    hfaccel.register_models()
    met: weakref.WeakSet[Any] = weakref.WeakSet()

    def patching(generate: Any) -> Any:
        @functools.wraps(generate)
        def patch_then_generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(self, PreTrainedModel) and self not in met and self not in ATTACHMENTS:
                hfaccel.patch(self)
            met.add(self)
            return generate(self, *args, **kwargs)

        return patch_then_generate

    generators: list[Any] = [GenerationMixin, LlamaGenForImageGeneration]
    for cls in generators:
        cls.generate = patching(cls.generate)
