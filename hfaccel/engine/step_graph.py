"""CUDA graphs of a decode step, a verify step or a short prefill, one for each `GraphShape`.

A graph holds the weights' addresses and its own buffers. Lengths and block tables are data
in those buffers, so it serves every cache and context length.
"""

import functools
import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase, view_metadata, view_states
from hfaccel.engine import graph_capture
from hfaccel.engine.graph_capture import CaptureStreams, Graph
from hfaccel.errors import Uncapturable
from hfaccel.executors.base import Executor
from hfaccel.forks import free_in_child
from hfaccel.kernels.runtime import ceil_div, launching_on, next_power_of_two

MAX_GRAPH_KEYS = 4  # So that switching adapters back and forth captures nothing.
MAX_CAPTURED_LOGIT_ROWS = 64  # A graph keeps its output, so larger ones stop before the head.
# Below this, launching a prefill's kernels takes longer than running them.
MAX_CAPTURED_PREFILL_TOKENS, PREFILL_MULTIPLE = 512, 64


def graph_key(executor: Executor) -> Hashable:
    """Return everything that a graph builds in. It is replayed only while this stays equal."""
    return executor.graph_key, torch.backends.cuda.matmul.fp32_precision


def padded_size(num_tokens: int) -> int:
    """Round up to a size that has a graph. The rest of its tokens are padding rows."""
    if num_tokens <= 16:
        return next_power_of_two(num_tokens)
    multiple = max(next_power_of_two(num_tokens) // 8, 16)
    return ceil_div(num_tokens, multiple) * multiple


class GraphShape(NamedTuple):
    phase: Phase
    num_padded: int  # Tokens, with the padding rows.
    shares_prefixes: bool = False  # See `shared_prefix`.


class StepInputs(NamedTuple):
    shape: GraphShape
    tokens: Tensor  # Packed ids or embeddings.
    cos_sin: Tensor
    metadata: list[Tensor]  # Per cache group, then per state group. See `batch_info`.


class StepGraph:
    """A captured step, with the buffers that it reads and writes."""

    def __init__(self, executor: Executor, inputs: StepInputs) -> None:
        phase, size, shares = inputs.shape
        num_seqs = 1 if phase is Phase.PREFILL else size
        self.embeds = inputs.cos_sin.new_zeros(size, executor.embedding_size, dtype=executor.dtype)
        self.cos_sin = inputs.cos_sin.new_zeros(size, *inputs.cos_sin.shape[1:])
        # With room for the block tables to grow.
        self.metadata = [
            x.new_zeros(max(4 * len(x), 512 * num_seqs, 16384)) for x in inputs.metadata
        ]
        attention = [
            view_metadata(buffer, group, size, num_seqs, shares_prefixes=shares)
            for buffer, group in zip(self.metadata, executor.cache_groups, strict=False)
        ]
        state_buffers = zip(self.metadata[len(attention) :], executor.state_groups, strict=True)
        states = [view_states(buffer, group, num_seqs) for buffer, group in state_buffers]
        is_small = phase is not Phase.PREFILL and size <= MAX_CAPTURED_LOGIT_ROWS
        self.has_head = executor.head_is_capturable and is_small
        self._batch_info = BatchInfo(phase, self.cos_sin, attention, states)
        self._kept_alive = executor.graph_inputs
        self.graph: Graph | None = None  # Without one, each kernel is launched as usual.

    def capture(self, executor: Executor, sibling: Graph | None, streams: CaptureStreams) -> None:
        """Raises Uncapturable. Every token is still a padding row, so nothing is stored."""
        forward = functools.partial(self._forward, executor)
        self.graph, self._output = graph_capture.capture(forward, sibling, streams, executor.device)

    def fits(self, inputs: StepInputs) -> bool:
        pairs = zip(inputs.metadata, self.metadata, strict=True)
        return all(given.shape[0] <= buffer.shape[0] for given, buffer in pairs)

    def replay(self, executor: Executor, inputs: StepInputs) -> Tensor:
        count = inputs.tokens.shape[0]
        for given, buffer in zip(inputs.metadata, self.metadata, strict=True):
            buffer[: given.shape[0]] = given
        self.cos_sin[:count] = inputs.cos_sin
        if inputs.tokens.ndim == 1:
            executor.look_up(inputs.tokens, out=self.embeds[:count])
        else:
            self.embeds[:count] = inputs.tokens
        if self.graph is None:
            return self._forward(executor, False)[:count]
        self.graph.replay()
        return self._output[:count].clone()

    def _forward(self, executor: Executor, is_warm_up: bool) -> Tensor:
        batch_info, wanted = self._batch_info, None
        if batch_info.phase is Phase.PREFILL:  # It returns only the last token's hidden state.
            wanted = (batch_info.attention[0].cu_seqlens_q[1:] - 1).clamp(min=0)
        hidden_states = executor.forward(self.embeds, batch_info, wanted, is_warm_up)
        if self.has_head:
            return executor.compute_logits(hidden_states[None])[0]
        return hidden_states


StepGraphs = dict[GraphShape, StepGraph]


class GraphCache:
    """One model's graphs, by graph key. Threads take turns, a step at a time."""

    def __init__(self) -> None:
        self._lock = free_in_child(threading.Lock())
        self._by_key: dict[Hashable, StepGraphs] = {}
        self._capture_streams: CaptureStreams = {}
        self._last_stream: torch.Stream | None = None

    def graphs_for(self, executor: Executor) -> StepGraphs:
        """Return the graphs that were captured for the model as it is now."""
        key = graph_key(executor)
        with self._lock:
            graphs = self._by_key[key] = self._by_key.pop(key, {})
            if len(self._by_key) > MAX_GRAPH_KEYS:
                del self._by_key[next(iter(self._by_key))]
        return graphs

    def clear(self) -> None:
        with self._lock:
            self._by_key.clear()
            self._capture_streams.clear()

    def replay(
        self, graphs: StepGraphs, executor: Executor, inputs: StepInputs
    ) -> tuple[Tensor, bool]:
        """Run one step, capturing it first if need be.

        Returns its output, and whether that is logits rather than hidden states.
        """
        with self._lock, launching_on(executor.device):
            if inputs.tokens.is_cuda:  # The last replay may have been on another stream.
                stream = torch.accelerator.current_stream(executor.device.index)
                if self._last_stream is not None and self._last_stream != stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream

            step = graphs.get(inputs.shape)
            if step is None or not step.fits(inputs):
                with torch.inference_mode(False), torch.no_grad():
                    step = StepGraph(executor, inputs)
                    self._capture(step, graphs, executor)
                if step.graph:
                    graphs[inputs.shape] = step
            return step.replay(executor, inputs), step.has_head

    def _capture(self, step: StepGraph, graphs: StepGraphs, executor: Executor) -> None:
        """After a failure, the rest of this call captures nothing. The next call tries again."""
        if executor.graph_obstacle:
            return
        sibling = next((other.graph for other in graphs.values()), None)
        try:
            step.capture(executor, sibling, self._capture_streams)
        except Uncapturable as obstacle:
            executor.graph_obstacle = str(obstacle)
