"""CUDA graphs of a decode step, a verify step or a short prefill, one for each `GraphShape`.

A graph holds the weights' addresses and its own buffers. Lengths and block tables are data
in those buffers, so it serves every cache and context length.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase, view_metadata, view_states
from hfaccel.engine.graph_capture import Graph
from hfaccel.engine.graphs import Graphs
from hfaccel.executors.base import Executor
from hfaccel.kernels.runtime import ceil_div, next_power_of_two

MAX_CAPTURED_LOGIT_ROWS = 64  # A graph keeps its output, so larger ones stop before the head.
# Below this, launching a prefill's kernels takes longer than running them.
MAX_CAPTURED_PREFILL_TOKENS = 512
PREFILL_MULTIPLE = 64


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


class GraphInputs(NamedTuple):
    shape: GraphShape
    tokens: Tensor  # Packed ids or embeddings.
    cos_sin: Tensor
    metadata: list[Tensor]  # Per cache group, then per state group. See `batch_info`.


class StepGraph:
    """A captured step, with the buffers that it reads and writes."""

    def __init__(self, executor: Executor, inputs: GraphInputs) -> None:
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

    def capture(self, executor: Executor, graphs: Graphs) -> None:
        """Raises Uncapturable. Every token is still a padding row, so nothing is stored."""
        forward = functools.partial(self._forward, executor)
        self.graph, self._output = graphs.capture(forward, executor.device)

    def fits(self, inputs: GraphInputs) -> bool:
        pairs = zip(inputs.metadata, self.metadata, strict=True)
        return all(given.shape[0] <= buffer.shape[0] for given, buffer in pairs)

    def replay(self, executor: Executor, inputs: GraphInputs) -> Tensor:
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
        batch_info = self._batch_info
        wanted = None
        if batch_info.phase is Phase.PREFILL:  # It returns only the last token's hidden state.
            wanted = (batch_info.attention[0].cu_seqlens_q[1:] - 1).clamp(min=0)
        hidden_states = executor.forward(self.embeds, batch_info, wanted, is_warm_up)
        if self.has_head:
            return executor.compute_logits(hidden_states[None])[0]
        return hidden_states
