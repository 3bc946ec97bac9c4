"""Captures a function's GPU work in a CUDA graph, while other threads go on with theirs.

It calls the GPU runtime directly. During a capture by `torch.cuda.CUDAGraph`, no thread can draw
random numbers on the card, and after a failed one none can ever again.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from hfaccel.engine import graph_api
from hfaccel.engine.capture_gate import GATE
from hfaccel.errors import Uncapturable

Output = TypeVar("Output")
PoolId = tuple[int, int]

MAX_ATTEMPTS = 3


def works_on(device: torch.device) -> bool:
    return device.type == "cuda" and graph_api.is_available()


def obstacle_on(device: torch.device) -> str | None:
    """Say why a GPU has no graphs, with the remedy. A CPU needs none."""
    if device.type == "cpu" or works_on(device):
        return None
    if device.type == "cuda":
        return "this build of torch hides its GPU runtime; install an official one"
    return f"hfaccel captures none on {device.type}; use an NVIDIA or an AMD card"


def is_expected(device: torch.device) -> bool:
    """Whether a step without a graph leaves the device waiting for the host, as any GPU does."""
    return device.type != "cpu" or works_on(device)


class CaptureStream:
    """The use of a stream that torch never hands out, and of the cuBLAS workspace that it has.

    Graphs that were captured on one stream share that workspace, so they must not run at once.
    torch never frees it, so the next owner takes the stream over.
    """

    def __init__(self, device: torch.device) -> None:
        idle = _IDLE_STREAMS[device]
        try:
            self.stream, self._workspaces = idle.pop()
        except IndexError:
            self.stream = torch.cuda.ExternalStream(graph_api.new_stream(), device)
            self._workspaces = torch.cuda.graph_pool_handle()
        weakref.finalize(self, idle.append, (self.stream, self._workspaces)).atexit = False

    def make_workspaces(self) -> None:
        """Make this thread's, in a pool of their own: torch.compile frees everybody's."""
        with _allocating_in(self._workspaces, self.stream.device):
            x = torch.zeros(8, 8, dtype=torch.float16, device=self.stream.device)
            torch.addmm(x[0], x @ x, x)


CaptureStreams = dict[torch.device, CaptureStream]
_IDLE_STREAMS: dict[torch.device, list[tuple[torch.cuda.Stream, Any]]] = defaultdict(list)


class Graph:
    """A captured function. Its scratch memory is a private pool of torch's allocator."""

    def __init__(self, pool: PoolId, stream: CaptureStream) -> None:
        self.pool = pool
        self._stream = stream
        self._device = stream.stream.device

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Record the current stream's work. Raises RuntimeError if CUDA has spoilt the capture."""
        handle = self._stream.stream.cuda_stream
        with _allocating_in(self.pool, self._device):
            release = weakref.finalize(
                self, torch._C._cuda_releasePool, self._device.index, self.pool
            )
            release.atexit = False
            graph_api.begin_capture(handle)
            try:
                yield
            except BaseException:
                graph_api.abandon_capture(handle)
                raise
            self._executable = graph_api.end_capture(handle)
        weakref.finalize(self, graph_api.destroy, self._executable).atexit = False

    def replay(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        with torch.cuda.device(self._device.index):  # The default stream is the current device's.
            graph_api.launch(self._executable, stream)


def capture(
    forward: Callable[[bool], Output],
    sibling: Graph | None,
    streams: CaptureStreams,
    device: torch.device,
) -> tuple[Graph, Output]:
    """Warm up with `forward(True)`, then capture `forward(False)`. Returns it and its output.

    The graph shares scratch memory with `sibling`, so the two must not run at once. Nor must those
    that share `streams`. Raises Uncapturable if only the capture fails.
    """
    with torch.cuda.device(device):
        if device not in streams:
            streams[device] = CaptureStream(device)
        own_stream = torch.cuda.current_stream(device)
        stream = streams[device]
        stream.stream.wait_stream(own_stream)
        try:
            with torch.cuda.stream(stream.stream), GATE.standing():
                stream.make_workspaces()
                forward(True)  # Compiles the kernels.
                return _capture(forward, sibling, stream)
        finally:
            own_stream.wait_stream(stream.stream)


def _capture(
    forward: Callable[[bool], Output], sibling: Graph | None, stream: CaptureStream
) -> tuple[Graph, Output]:
    for attempt in range(1, MAX_ATTEMPTS + 1):
        graph = Graph(sibling.pool if sibling else torch.cuda.graph_pool_handle(), stream)
        try:
            with GATE.turn(), graph.capturing():
                output = forward(False)
            return graph, output
        except torch.OutOfMemoryError:
            if attempt == MAX_ATTEMPTS:
                raise
            torch.cuda.empty_cache()  # A capture can neither use nor free what torch has cached.
        except RuntimeError:
            _clear_error(stream.stream.device)
    raise Uncapturable(
        "CUDA kept refusing the capture; stop other threads from synchronising the card"
    )


@contextmanager
def _allocating_in(pool: Any, device: torch.device) -> Iterator[None]:
    """Send the current stream's allocations to a pool. Each use keeps it until it is released."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


def _clear_error(device: torch.device) -> None:
    """Let a launch report the spoilt capture's error, which torch would blame on the next one."""
    with suppress(RuntimeError):
        torch.zeros(1, device=device).add_(1)
