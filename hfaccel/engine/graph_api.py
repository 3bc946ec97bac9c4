"""The graph functions of the runtime that torch has loaded: CUDA's, or HIP's on ROCm.

The two differ only in the prefix of their names. Handles are ints, and a failure is a RuntimeError.
"""

import ctypes
import functools
import sys
from ctypes import byref, c_int, c_uint, c_ulonglong, c_void_p
from typing import Any

import torch

_NON_BLOCKING = c_uint(1)
_RELAXED = c_int(2)  # Other threads may do what they like during the capture.
_AUTO_FREE_ON_LAUNCH = c_ulonglong(1)  # With torch's cudaMallocAsync backend, a graph allocates.


@functools.cache
def is_available() -> bool:
    try:
        _function("GraphInstantiateWithFlags")
    except (OSError, AttributeError):
        return False
    return True


def new_stream() -> int:
    """Make one on the current device."""
    return _created("StreamCreateWithFlags", _NON_BLOCKING)


def begin_capture(stream: int) -> None:
    _call("StreamBeginCapture", c_void_p(stream), _RELAXED)


def end_capture(stream: int) -> int:
    """Return a graph that can be launched."""
    recorded = c_void_p()
    _call("StreamEndCapture", c_void_p(stream), byref(recorded))
    try:
        return _created("GraphInstantiateWithFlags", recorded, _AUTO_FREE_ON_LAUNCH)
    finally:
        _function("GraphDestroy")(recorded)


def abandon_capture(stream: int) -> None:
    recorded = c_void_p()
    if _function("StreamEndCapture")(c_void_p(stream), byref(recorded)):
        _function("GetLastError")()
    else:
        _function("GraphDestroy")(recorded)


def launch(graph: int, stream: int) -> None:
    _call("GraphLaunch", c_void_p(graph), c_void_p(stream))


def destroy(graph: int) -> None:
    _function("GraphExecDestroy")(c_void_p(graph))


def _created(name: str, *arguments: Any) -> int:
    """Call a function whose first argument takes a new handle."""
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle.value or 0


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        _function("GetLastError")()  # Or torch would blame it on its next launch.
        error_name = _function("GetErrorName")
        error_name.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA error: {error_name(status).decode()}")


@functools.cache
def _function(name: str) -> Any:
    return getattr(_library(), ("hip" if torch.version.hip else "cuda") + name)


@functools.cache
def _library() -> ctypes.CDLL:
    if sys.platform != "win32":  # A name is also looked up in the libraries that this one needs.
        return ctypes.CDLL(torch._C.__file__)
    major = (torch.version.hip or torch.version.cuda or "").partition(".")[0]
    return ctypes.CDLL(f"amdhip64_{major}.dll" if torch.version.hip else f"cudart64_{major}.dll")
