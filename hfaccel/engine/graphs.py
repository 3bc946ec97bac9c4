"""One model's CUDA graphs. They share scratch memory, so threads take turns, a replay at a time."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from hfaccel.engine import graph_capture
from hfaccel.engine.graph_capture import CaptureStreams, Graph
from hfaccel.forks import free_in_child
from hfaccel.kernels.runtime import launching_on

Key = TypeVar("Key")
Value = TypeVar("Value")

MAX_GRAPH_KEYS = 4  # So that switching adapters back and forth captures nothing.


class Graphs:
    def __init__(self) -> None:
        self.plans: dict[Any, Any] = {}  # The generic executor's, by trace.
        self._lock = free_in_child(threading.Lock())
        self._by_key: dict[Hashable, dict[Any, Any]] = {}
        self._capture_streams: CaptureStreams = {}
        # The next graph joins its scratch memory, which torch would otherwise never reuse.
        self._latest: dict[torch.device, Graph] = {}
        self._last_streams: dict[torch.device, torch.Stream] = {}

    @contextmanager
    def turn(self, *devices: torch.device) -> Iterator[None]:
        """Hold it to capture or replay, and until a graph's outputs have been copied."""
        with self._lock, launching_on(devices[0]):
            for device in devices:
                if device.type == "cuda":  # Its last turn may have been on another stream.
                    stream = torch.accelerator.current_stream(device.index)
                    if (last := self._last_streams.get(device, stream)) != stream:
                        stream.wait_stream(last)
                    self._last_streams[device] = stream
            yield

    def capture(
        self, forward: Callable[[bool], Value], device: torch.device
    ) -> tuple[Graph, Value]:
        """See `graph_capture.capture`. The caller has the turn."""
        sibling = self._latest.get(device)
        graph, output = graph_capture.capture(forward, sibling, self._capture_streams, device)
        self._latest[device] = graph
        return graph, output

    def of(self, key: Hashable) -> dict[Any, Any]:
        """Return the place for graphs that have this key built in. The latest few keys have one."""
        with self._lock:
            return remember(self._by_key, key, self._by_key.pop(key, {}), MAX_GRAPH_KEYS)

    def clear(self) -> None:
        with self._lock:
            for kept in (self.plans, self._by_key, self._capture_streams, self._latest):
                kept.clear()


def remember(entries: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Add an entry as the newest, and drop the oldest if there are more than `limit`."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]
    return value
