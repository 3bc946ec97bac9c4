"""Captures a function's GPU work in a CUDA graph."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

# torch allows one capture at a time, and no CUDA random numbers during it.
CAPTURE_LOCK = threading.Lock()


def works_on(device: torch.device) -> bool:
    return device.type == "cuda"


def is_expected(device: torch.device) -> bool:
    """Whether a step without a graph leaves the device waiting for the host, as any GPU does."""
    return device.type != "cpu" or works_on(device)


def capture(
    forward: Callable[[bool], Tensor],
    sibling: torch.cuda.CUDAGraph | None,
    streams: dict[torch.device, torch.cuda.Stream],
    device: torch.device,
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Warm up with `forward(True)`, then capture `forward(False)`. Returns it and its output.

    The graph shares scratch memory with `sibling`, so the two must not run at once. `streams`
    keeps each device's capture stream.
    """
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    own_stream, capture_stream = torch.cuda.current_stream(device), streams[device]
    capture_stream.wait_stream(own_stream)
    with torch.cuda.stream(capture_stream):
        forward(True)  # Compiles the kernels.
        with CAPTURE_LOCK:
            try:
                captured = _capture(forward, sibling)
            except torch.OutOfMemoryError:
                # A capture can neither use nor free the memory that torch has cached.
                torch.cuda.empty_cache()
                captured = _capture(forward, sibling)
    own_stream.wait_stream(capture_stream)
    return captured


def _capture(
    forward: Callable[[bool], Tensor], sibling: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Capture without `torch.cuda.graph`, which would always empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(None if sibling is None else sibling.pool(), capture_error_mode="relaxed")
    try:
        return graph, forward(False)
    finally:
        graph.capture_end()
