"""CUDA graphs of a decode step, one per bucket of token counts.

A graph holds the weights' addresses and its own buffers. Lengths and block tables are data
in those buffers, so it serves every cache and context length.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase, Steps, pages_in
from hfaccel.executors.fused import decoder
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import Experts
from hfaccel.kernels.runtime import ceil_div, next_power_of_two

MAX_GRAPH_KEYS = 4  # So that switching adapters back and forth captures nothing.
MAX_CAPTURED_LOGIT_ROWS = 64  # A graph keeps its result, so larger ones stop before the head.

# torch allows one capture at a time, and no CUDA random numbers during it.
CAPTURE_LOCK = threading.Lock()


def bucket_of(tokens: int) -> int:
    if tokens <= 16:
        return next_power_of_two(tokens)
    step = max(next_power_of_two(tokens) // 8, 16)
    return ceil_div(tokens, step) * step


class StepGraph:
    def __init__(
        self,
        weights: ModelSpec,
        steps: Steps,
        capture_stream: torch.cuda.Stream,
        memory_pool: Any,
    ) -> None:
        (block,), (buffers,), tokens = weights.blocks, steps.buffers, steps.bucket
        self.embedded = buffers.new_zeros(tokens, weights.width, dtype=weights.dtype)
        self.buffer = buffers.new_zeros(max(4 * buffers.shape[1], 512 * tokens, 16384))
        cos_sin = steps.cos_sin.new_zeros(tokens, *steps.cos_sin.shape[2:])
        self.batch = BatchInfo(steps.phase, cos_sin, pages_in(self.buffer, tokens, tokens, block))
        head_is_read = weights.head is not None and not isinstance(
            weights.head.weight, OpaqueModule
        )
        self.has_head = head_is_read and tokens <= MAX_CAPTURED_LOGIT_ROWS
        # Made for this call, but read by every replay.
        experts = (layer.mixture.experts for layer in weights.layers if layer.mixture)
        self.tables = [own.addresses for own in experts if isinstance(own, Experts)]

        def forward(is_warm_up: bool) -> Tensor:
            hidden = decoder.forward(weights, self.embedded, [self.batch], is_warm_up=is_warm_up)
            return decoder.logits(weights, hidden) if self.has_head else hidden

        own_stream = torch.cuda.current_stream()
        capture_stream.wait_stream(own_stream)
        with torch.cuda.stream(capture_stream):
            # Every token is filler yet: this compiles the kernels and stores nothing. The other
            # ranks may have their graph already, so it runs without them.
            forward(is_warm_up=True)
            with CAPTURE_LOCK:
                try:
                    self._capture(forward, memory_pool)
                except torch.OutOfMemoryError:
                    # A capture can neither use nor free the memory that torch has cached.
                    torch.cuda.empty_cache()
                    self._capture(forward, memory_pool)
        own_stream.wait_stream(capture_stream)

    def _capture(self, forward: Callable[[bool], Tensor], memory_pool: Any) -> None:
        """Not by `torch.cuda.graph`, which would always empty the allocator's cache."""
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(memory_pool, capture_error_mode="relaxed")
        try:
            self.result = forward(False)
        finally:
            self.graph.capture_end()


Captured = dict[tuple[Phase, int], StepGraph]


class Graphs:
    """One model's graphs. Threads take turns, a step at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_fingerprint: dict[Any, Captured] = {}
        self._capture_streams: dict[torch.device, torch.cuda.Stream] = {}
        self._last_stream: torch.Stream | None = None

    def matching(self, weights: ModelSpec) -> Captured:
        """The graphs captured for the model as it is now."""
        key = (weights.fingerprint, torch.backends.cuda.matmul.fp32_precision)
        with self._lock:
            graphs = self._by_fingerprint[key] = self._by_fingerprint.pop(key, {})
            if len(self._by_fingerprint) > MAX_GRAPH_KEYS:
                del self._by_fingerprint[next(iter(self._by_fingerprint))]
        return graphs

    def clear(self) -> None:
        with self._lock:
            self._by_fingerprint.clear()

    def replay(
        self, captured: Captured, weights: ModelSpec, steps: Steps, index: int, inputs: Tensor
    ) -> Tensor:
        """Run one step on packed ids or embeddings.

        Returns the logits, or the hidden states if the head's module has to be called.
        """
        (buffers,), count = steps.buffers, inputs.shape[0]
        size = buffers.shape[1]
        with self._lock:
            stream = torch.accelerator.current_stream(inputs.device.index)
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream

            step = captured.get((steps.phase, steps.bucket))
            if step is None or step.buffer.shape[0] < size:
                step = captured[steps.phase, steps.bucket] = self._capture(captured, weights, steps)
            step.buffer[:size] = buffers[index]
            step.batch.cos_sin[:count] = steps.cos_sin[index]
            if inputs.ndim == 1 and isinstance(weights.embedding, Tensor):
                torch.index_select(weights.embedding, 0, inputs, out=step.embedded[:count])
            else:
                step.embedded[:count] = inputs
            step.graph.replay()
            result = step.result[:count]
            if step.has_head or not weights.head:
                return result.clone()
            return decoder.logits(weights, result)

    def _capture(self, captured: Captured, weights: ModelSpec, steps: Steps) -> StepGraph:
        device = steps.cos_sin.device
        if device not in self._capture_streams:
            self._capture_streams[device] = torch.cuda.Stream(device)
        # Only one of them runs at a time, so they share their scratch memory.
        pool = next((other.graph.pool() for other in captured.values()), None)
        with torch.inference_mode(False), torch.no_grad():
            return StepGraph(weights, steps, self._capture_streams[device], pool)
