"""CUDA graphs of a decode step, a verify step or a short prefill, one for each `GraphShape`.

A graph holds the weights' addresses and its own buffers. Lengths and block tables are data
in those buffers, so it serves every cache, and with hfaccel's kernels every context length.

Each stage has a graph on its own device. The copies between them are torch's, outside the graphs:
they order the two devices' current streams with events, so the host does not wait.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase, view_metadata, view_states
from hfaccel.engine.graph_capture import Graph
from hfaccel.engine.graphs import Graphs
from hfaccel.executors.base import Executor
from hfaccel.kernels.compiling import rehearse
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.runtime import ceil_div, next_power_of_two

MAX_CAPTURED_LOGIT_ROWS = 64  # A graph keeps its output, so larger ones stop before the head.
# Below this, launching a prefill's kernels takes longer than running them.
MAX_CAPTURED_PREFILL_TOKENS = 1024
MAX_CAPTURED_PROMPTS = 32
PREFILL_MULTIPLE = 64
KEYS_MULTIPLE = 256


def graph_key(executor: Executor) -> Hashable:
    """Return everything that a graph builds in. It is replayed only while this stays equal."""
    return executor.graph_key, torch.backends.cuda.matmul.fp32_precision


def padded_size(num_tokens: int) -> int:
    """Round up to a size that has a graph. The rest of its tokens are padding rows."""
    return next_power_of_two(num_tokens) if num_tokens <= 16 else _rounded(num_tokens, 4, 16)


def padded_prompt_size(num_tokens: int) -> int:
    return _rounded(num_tokens, 4, PREFILL_MULTIPLE)


def padded_keys(executor: Executor, seq_lens: np.ndarray) -> int:
    """Round the longest up to a length that has a graph. 0 serves any."""
    return _rounded(int(seq_lens.max()), 2, KEYS_MULTIPLE) if executor.pads_keys else 0


def _rounded(count: int, sizes_per_doubling: int, least_multiple: int) -> int:
    multiple = max(next_power_of_two(count) // (2 * sizes_per_doubling), least_multiple)
    return ceil_div(count, multiple) * multiple


class GraphShape(NamedTuple):
    phase: Phase
    num_padded: int  # Tokens, with the padding rows.
    shares_prefixes: bool = False  # See `shared_prefix`.
    max_keys: int = 0  # See `padded_keys`.
    has_trees: bool = False
    deep_layers: int = 0  # Those with `BatchInfo.deep_features`.
    num_prompts: int = 0  # Of a prefill, with the empty ones that pad it.


class GraphInputs(NamedTuple):
    shape: GraphShape
    tokens: Tensor  # Packed ids or embeddings.
    cos_sin: Tensor
    metadata: list[Tensor]  # Per cache group, then per state group. See `batch_info`.
    trees: Trees | None = None
    deep_features: Tensor | None = None


class _StageGraph:
    """One stage of a step, with the buffers on its device."""

    def __init__(
        self, executor: Executor, stage: int, step: BatchInfo, shape: GraphShape, has_head: bool
    ) -> None:
        self._device = device = executor.stage_devices[stage]
        size = shape.num_padded
        width = executor.stage_input_sizes[stage]
        self.input = torch.zeros(size, width, dtype=executor.dtype, device=device)
        self.cos_sin = torch.zeros_like(step.cos_sin, device=device)
        self.deep_features = self.input.new_zeros(size, shape.deep_layers, executor.hidden_size)
        self._stage = stage
        self._max_keys = shape.max_keys
        self._has_head = has_head and stage == len(executor.stage_devices) - 1
        deep_features = self.deep_features if shape.deep_layers else None
        self._batch_info = step._replace(cos_sin=self.cos_sin, deep_features=deep_features)
        self._graph: Graph | None = None  # Without one, each kernel is launched as usual.

    def capture(self, executor: Executor, graphs: Graphs) -> None:
        forward = functools.partial(self.forward, executor)
        self._graph, self._output = graphs.capture(forward, self._device)

    def replay(self, executor: Executor) -> Tensor:
        """Return the output, which the next graph on this device may overwrite."""
        if self._graph is None:
            return self.forward(executor, False)
        self._graph.replay()
        return self._output

    def forward(self, executor: Executor, is_warm_up: bool) -> Tensor:
        batch_info = self._batch_info
        if self._max_keys:
            batch_info = batch_info.with_padded_keys(self._max_keys, executor.cache_groups)
        if batch_info.phase is Phase.PREFILL:
            batch_info = batch_info.with_padded_prompts()

        def run() -> Tensor:
            output = executor.run_stage(self._stage, self.input, batch_info, None, is_warm_up)
            return executor.compute_logits(output[None])[0] if self._has_head else output

        return rehearse(run) if is_warm_up else run()


class StepGraph:
    """A captured step, with the buffers that it reads and writes."""

    def __init__(self, executor: Executor, inputs: GraphInputs) -> None:
        phase, size, shares, _, has_trees, _, num_prompts = inputs.shape
        num_seqs = num_prompts or size
        # With room for the block tables to grow. Each is on its own layers' device.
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
        cos_sin = inputs.cos_sin.new_empty(size, *inputs.cos_sin.shape[1:])
        step = BatchInfo(phase, cos_sin, attention, states)
        self._trees = {x: Trees.empty(size, x) for x in executor.stage_devices if has_trees}
        step = step.with_trees(self._trees) if has_trees else step
        self._stages = [
            _StageGraph(executor, stage, step, inputs.shape, self.has_head)
            for stage in range(len(executor.stage_devices))
        ]
        self._kept_alive = executor.graph_inputs

    def warm_up(self, executor: Executor) -> None:
        for stage in self._stages:
            stage.forward(executor, is_warm_up=True)

    def capture(self, executor: Executor, graphs: Graphs) -> None:
        """Raises Uncapturable. Every token is still a padding row, so nothing is stored."""
        for stage in self._stages:
            stage.capture(executor, graphs)

    def fits(self, inputs: GraphInputs) -> bool:
        pairs = zip(inputs.metadata, self.metadata, strict=True)
        return all(given.shape[0] <= buffer.shape[0] for given, buffer in pairs)

    def replay(self, executor: Executor, inputs: GraphInputs) -> Tensor:
        count = inputs.tokens.shape[0]
        first, *later = self._stages
        for given, buffer in zip(inputs.metadata, self.metadata, strict=True):
            buffer[: given.shape[0]] = given
        if inputs.trees:
            for trees in self._trees.values():
                trees.records.copy_(inputs.trees.records)
        for stage in self._stages:
            stage.cos_sin[:count] = inputs.cos_sin
            if inputs.deep_features is not None:
                stage.deep_features[:count] = inputs.deep_features
        if inputs.tokens.ndim == 1:
            executor.look_up(inputs.tokens, out=first.input[:count])
        else:
            first.input[:count] = executor.enter(inputs.tokens)
        output = first.replay(executor)
        for stage in later:
            stage.input.copy_(output)
            output = stage.replay(executor)
        return executor.leave(output[:count].clone(), None)
