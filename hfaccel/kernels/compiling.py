"""Compiles the kernels of a pass side by side. Triton alone would compile each at its launch."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

import torch

try:
    import triton
except ImportError:
    triton = None

Output = TypeVar("Output")

_IS_REHEARSAL = ContextVar("is_rehearsal", default=False)


class Kernel(triton.JITFunction if triton else object):  # type: ignore[misc]
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=_IS_REHEARSAL.get())


class _Compilers(ThreadPoolExecutor):
    """They load each kernel too, which takes a run of the C compiler for its launcher."""

    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        device = torch.cuda.current_device()

        def compile_and_load() -> Any:
            with torch.cuda.device(device):
                kernel = compile_kernel(*args, **kwargs)
                kernel[1, 1, 1]  # Preparing a launch loads it.
                return kernel

        try:
            return super().submit(compile_and_load)
        except RuntimeError as error:  # The main thread has ended. The launch will compile it.
            refused: Future = Future()
            refused.set_exception(error)
            return refused


def rehearse(function: Callable[[], Output]) -> Output:
    """Run a function with hfaccel's kernels compiled but not launched, so they write nothing.

    A kernel that fails to compile raises its error when it is launched.
    """
    if triton is None or _IS_REHEARSAL.get():
        return function()

    def compile_all() -> Output:
        _IS_REHEARSAL.set(True)
        with _Compilers() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            return function()

    return copy_context().run(compile_all)  # Ctrl-C would leave Triton 3.6 in its mode.
