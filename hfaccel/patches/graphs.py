"""CUDA graphs of the decoder's layers, one per bucket of token counts.

A graph holds the weights' addresses and its own buffers. Lengths and block tables are data
in those buffers, so it serves every cache and context length.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase, Placement, pages_in
from hfaccel.kernels.runtime import ceil_div, power_of_two
from hfaccel.patches.decoder import Decoder

KEPT_MODEL_STATES = 4  # So that switching adapters back and forth captures nothing.

# torch allows one capture at a time, and no CUDA random numbers during it.
CAPTURE_LOCK = threading.Lock()


def bucket_of(tokens: int) -> int:
    if tokens <= 16:
        return power_of_two(tokens)
    step = max(power_of_two(tokens) // 8, 16)
    return ceil_div(tokens, step) * step


class StepGraph:
    def __init__(
        self,
        decoder: Decoder,
        phase: Phase,
        like: tuple[Tensor, Tensor],
        tokens: int,
        buffer_size: int,
        capture_stream: torch.cuda.Stream,
        memory_pool: Any,
    ) -> None:
        self.embedded, angles = (x.new_zeros(tokens, *x.shape[1:]) for x in like)
        self.buffer = angles.new_zeros(buffer_size, dtype=torch.int64)
        pages = pages_in(self.buffer, tokens, tokens, decoder.weights.block)
        self.batch = BatchInfo(phase, angles, pages)
        self.graph = torch.cuda.CUDAGraph()

        own_stream = torch.cuda.current_stream()
        capture_stream.wait_stream(own_stream)
        with torch.cuda.stream(capture_stream):
            # Every token is filler yet, so this compiles the kernels and touches no cache.
            decoder.forward(self.embedded, self.batch)
            # Not `torch.cuda.graph`, which would empty the allocator's cache and collect garbage.
            with CAPTURE_LOCK:
                self.graph.capture_begin(memory_pool, capture_error_mode="relaxed")
                try:
                    self.hidden = decoder.forward(self.embedded, self.batch)
                finally:
                    self.graph.capture_end()
        own_stream.wait_stream(capture_stream)


class Graphs:
    """One model's graphs. Threads take turns, a step at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_fingerprint: dict[Any, dict[tuple[Phase, int], StepGraph]] = {}
        self._capture_streams: dict[torch.device, torch.cuda.Stream] = {}
        self._last_stream: torch.cuda.Stream | None = None

    def matching(self, decoder: Decoder) -> dict[tuple[Phase, int], StepGraph]:
        """The graphs captured for the model as it is now."""
        key = (decoder.weights.fingerprint, torch.backends.cuda.matmul.fp32_precision)
        with self._lock:
            graphs = self._by_fingerprint[key] = self._by_fingerprint.pop(key, {})
            if len(self._by_fingerprint) > KEPT_MODEL_STATES:
                del self._by_fingerprint[next(iter(self._by_fingerprint))]
        return graphs

    def clear(self) -> None:
        with self._lock:
            self._by_fingerprint.clear()

    def replay(
        self,
        graphs: dict[tuple[Phase, int], StepGraph],
        decoder: Decoder,
        phase: Phase,
        placement: Placement,
        inputs: tuple[Tensor, Tensor],
        consume: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Run a step on embeddings and angles. `consume` may not keep the hidden states."""
        count = len(inputs[0])
        tokens = bucket_of(count)
        buffer = torch.from_numpy(placement.packed(tokens)).pin_memory()
        with self._lock:
            stream = torch.cuda.current_stream()
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream

            step = graphs.get((phase, tokens))
            if step is None or len(step.buffer) < len(buffer):
                size = max(4 * len(buffer), 512 * tokens, 16384)
                step = self._capture(graphs, decoder, phase, inputs, tokens, size)
                graphs[phase, tokens] = step
            step.buffer[: len(buffer)].copy_(buffer, non_blocking=True)
            torch._foreach_copy_([step.embedded[:count], step.batch.angles[:count]], list(inputs))
            step.graph.replay()
            return consume(step.hidden[:count])

    def _capture(
        self,
        graphs: dict[tuple[Phase, int], StepGraph],
        decoder: Decoder,
        phase: Phase,
        like: tuple[Tensor, Tensor],
        tokens: int,
        buffer_size: int,
    ) -> StepGraph:
        device = decoder.weights.block.device
        if device not in self._capture_streams:
            self._capture_streams[device] = torch.cuda.Stream(device)
        # Only one of them runs at a time, so they share their scratch memory.
        pool = next((other.graph.pool() for other in graphs.values()), None)
        stream = self._capture_streams[device]
        with torch.inference_mode(False), torch.no_grad():
            return StepGraph(decoder, phase, like, tokens, buffer_size, stream, pool)
