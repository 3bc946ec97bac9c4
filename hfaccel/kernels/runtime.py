"""Triton where it is installed, and the facts about a card that launches depend on."""

from __future__ import annotations

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hfaccel.kernels.compiling import Kernel

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    triton = tl = gdc_launch_dependents = gdc_wait = TensorDescriptor = None

LOG2_E = 1.4426950408889634


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a kernel, which a new value of the `varying` arguments will not recompile."""
    if triton is None:
        return lambda function: function
    decorator = triton.jit if triton.knobs.runtime.interpret else Kernel
    return functools.partial(decorator, do_not_specialize=varying)


def constant(value: int) -> Any:
    """Wrap a module's number so that kernels can read it. It indexes as the number does."""
    return value if triton is None else tl.constexpr(value)


def at_compile_time(function: Callable[..., Any]) -> Any:
    """Decorate plain Python that a kernel calls with constants."""
    return function if triton is None else triton.constexpr_function(function)


def triton_runs_on(device: torch.device) -> bool:
    return why_no_triton(device) is None


def why_no_triton(device: torch.device) -> str | None:
    """Say why hfaccel's kernels cannot run on the device, with the remedy."""
    if device.type != "cuda":
        return f"hfaccel has no kernels for {device.type}; use an NVIDIA card from Turing on"
    if torch.version.hip:
        return "hfaccel has no kernels for ROCm; use an NVIDIA card from Turing on"
    if gpu_properties(device).capability < 75:
        return "the card is too old for hfaccel's kernels; use one from Turing on"
    if triton is None:
        return "hfaccel's kernels need Triton; install the release that your torch asks for"
    return missing_build_tools()


@functools.cache
def missing_build_tools() -> str | None:
    """Say what to install, if Triton lacks something that it builds its launchers with."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "hfaccel's kernels need a C compiler; install gcc or clang"
    scheme = sysconfig.get_default_scheme()
    # Where Triton looks. Debian's own scheme names a folder that is not there.
    headers = sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme)
    if not Path(headers, "Python.h").is_file():
        return "hfaccel's kernels need Python's C headers; install python3-dev or python3-devel"
    return None


class GPUProperties(NamedTuple):
    capability: int  # 75 for sm_75.
    num_sms: int
    shared_memory: int  # The most that one program may use.

    @property
    def supports_pdl(self) -> bool:
        """Whether it has programmatic dependent launch (PDL), which overlaps two kernels."""
        return self.capability >= 90

    @property
    def has_tma(self) -> bool:
        """Whether it has the copy engine that brings whole tiles into shared memory."""
        return self.capability >= 90

    @property
    def has_fast_dot(self) -> bool:
        """Whether `tl.dot` uses tensor cores. On Turing it is multiply-add, and only torch does."""
        return self.capability >= 80

    def dot_itemsize(self, itemsize: int) -> int:
        """Return the size of a `tl.dot` operand in shared memory. Multiply-add takes fp32."""
        return itemsize if self.has_fast_dot else 4

    def dot_depth(self, tile_k: int) -> int:
        """Limit a `tl.dot`'s inputs. Multiply-add holds them all in registers."""
        return tile_k if self.has_fast_dot else min(tile_k, 32)

    @property
    def min_dot_rows(self) -> int:
        """Tensor cores take 16 rows anyway. Without them, each row of padding costs its time."""
        return 16 if self.has_fast_dot else 2

    def sums_in_order(self, dtype: torch.dtype) -> bool:
        """Whether every product in `dtype` is hfaccel's own, which sums in a fixed order.

        Without tensor cores those would be slow, so prefill uses torch's.
        """
        return self.has_fast_dot and dtype.itemsize == 2


@functools.cache
def gpu_properties(device: torch.device) -> GPUProperties:
    if device.type != "cuda":  # Triton's interpreter.
        return GPUProperties(capability=80, num_sms=8, shared_memory=99 * 1024)
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    return GPUProperties(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` current, since Triton launches there wherever the tensors are."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for the work queued on it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def start_reading(tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The result waits for that copy, not for later work."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy().copy()
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return host.numpy().copy()

    return wait


@jit()
def pdl_wait(USE_PDL: tl.constexpr, is_eager: tl.tensor = True) -> None:
    """Wait until the earlier kernels have finished, and let the next one start.

    Before this point a kernel may only read what no kernel of the step writes. Unless it
    `is_eager`, the next one starts after the wait, and so spreads evenly over an empty card.
    """
    if USE_PDL:
        if is_eager:
            gdc_launch_dependents()
        gdc_wait()
        if not is_eager:
            gdc_launch_dependents()


@jit()
def prefetch(pointers: tl.tensor) -> None:
    """Start bringing these 128-byte lines into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
    )


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def joined_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate arange(start, start + count) for each pair."""
    ends = counts.cumsum()
    return (starts - ends + counts).repeat(counts) + np.arange(ends[-1])
