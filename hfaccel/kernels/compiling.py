"""Compiles the kernels of a pass side by side. Triton alone would compile each at its launch."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch

from hfaccel.forks import free_in_child

try:
    import triton
    import triton.runtime.build
except ImportError:
    triton = None

Output = TypeVar("Output")

# During a rehearsal, a context with Triton's asynchronous mode. Only hfaccel's kernels enter it,
# since another library's launches would get futures in place of kernels.
_REHEARSAL = ContextVar[Context | None]("rehearsal", default=None)
_IMPORT_LOCK = free_in_child(threading.Lock())


def _import_apart(load: Callable[[str, str], ModuleType], name: str, path: str) -> ModuleType:
    """Import a kernel's launcher as a module of its own.

    Triton 3.6 gives them all one name, and Python imports a known file into the latest module of
    that name. So while threads load kernels, one could get another kernel's launcher.
    """
    module = ModuleType(name)
    with _IMPORT_LOCK:
        vars(module).update(vars(load(name, path)))
    return module


if triton and triton.__version__.startswith("3.6."):  # Later ones have one launcher for all.
    _build = triton.runtime.build
    _build._load_module_from_path = partial(_import_apart, _build._load_module_from_path)


class _FinishedKernels(dict):
    """One card's variants of a kernel, without the futures that Triton keeps from 3.7 on.

    A future may hold an error that has passed, or a kernel that another card has loaded.
    """

    def __setitem__(self, key: Any, kernel: Any) -> None:
        if not isinstance(kernel, triton.FutureKernel):
            super().__setitem__(key, kernel)


class Kernel(triton.JITFunction if triton else object):  # type: ignore[misc]
    def create_binder(self) -> tuple[Any, ...]:
        return _FinishedKernels(), *super().create_binder()[1:]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        if (rehearsal := _REHEARSAL.get()) is None:
            return partial(self.run, grid=grid, warmup=False)
        return partial(rehearsal.run, self.run, grid=grid, warmup=True)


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
    if triton is None or _REHEARSAL.get() is not None:
        return function()
    with _Compilers() as pool:
        mode = triton.AsyncCompileMode(pool, ignore_errors=True)
        rehearsal = Context()
        rehearsal.run(mode.__enter__)
        token = _REHEARSAL.set(rehearsal)
        try:
            return function()
        finally:
            _REHEARSAL.reset(token)
            rehearsal.run(mode.__exit__, None, None, None)  # Waits for the kernels.
