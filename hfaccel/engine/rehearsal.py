"""Before a model's first pass, compiles side by side what its prompts and their answers will run.

Everything here is a stand-in, so that nothing would change even if the kernels did run.
"""

import copy

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.batch_info import Phase
from hfaccel.engine.drafts.forest import Forest, Guesser
from hfaccel.engine.drafts.repeats import Acceptance
from hfaccel.engine.drafts.sizing import TreeSizer, padded_nodes
from hfaccel.engine.noise import SeededNoise
from hfaccel.engine.runner import Runner
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.step_graph import GraphInputs, GraphShape, StepGraph, padded_size
from hfaccel.executors.base import Executor
from hfaccel.kernels.compiling import rehearse
from hfaccel.kernels.drafts.accept import Accepted
from hfaccel.kernels.drafts.nodes import MAX_NODES
from hfaccel.kernels.drafts.table import CandidateTable


def rehearse_call(
    runner: Runner,
    executor: Executor,
    sequences: list[Sequence],
    prefill: GraphShape,
    cos_sin: Tensor,
) -> None:
    """`cos_sin` is the prompts'. A wrong guess at what follows them costs only a spare kernel."""
    outlook = runner.outlook
    costs = runner.draft_costs() if outlook and outlook.may_draft else None
    num_rows = len(sequences)
    tree_size = 1
    if outlook and costs:
        tree_size = TreeSizer(costs).size_for_free_text(sequences, host_waits=outlook.is_in_step)
    # Decode attention takes longest to compile, so it starts first.
    shapes = [GraphShape(Phase.DECODE, padded_size(num_rows))]
    if tree_size > 1:
        shapes.append(GraphShape(Phase.VERIFY, padded_nodes(tree_size * num_rows), has_trees=True))
    devices = [x.spec.device for x in executor.cache_groups]
    devices += [x.spec.device for x in executor.state_groups]
    metadata = [torch.zeros(0, dtype=torch.int64, device=x) for x in devices]

    def run() -> None:
        for shape in (*shapes, prefill):
            inputs = GraphInputs(shape, cos_sin.new_empty(0), cos_sin, metadata)
            StepGraph(executor, inputs).warm_up(executor)
        if outlook is None or outlook.sampler.device != runner.device:
            return
        logits = torch.zeros(1, runner.vocab_size, dtype=executor.dtype, device=runner.device)
        sampler = _sample(outlook.sampler, logits)
        if costs and tree_size > 1:
            _draft(logits, None if outlook.is_in_step else sampler)
            if costs.may_branch:
                no_nodes = logits.new_zeros(len(Accepted._fields), 1, MAX_NODES, dtype=torch.int64)
                runner.memory.move_kv(sequences[:1], no_nodes)

    with torch.inference_mode(False), torch.no_grad():
        rehearse(run)


def _sample(given: Sampler, logits: Tensor) -> Sampler:
    """Returns a copy of the sampler, whose noise leaves torch's generator alone."""
    sampler = copy.copy(given)
    sampler.noise = SeededNoise(sampler.device, 0) if sampler.do_sample else None
    has_penalty = sampler.params.penalty != 1
    sampler.start([0], logits.new_zeros(1, 1, dtype=torch.int64) if has_penalty else None)
    first = np.zeros(1, np.int64)
    noise = sampler.noise.draw(first, first, logits.shape[1]) if sampler.noise else None
    sampler.sample(Scores(logits, sampler.all_rows), noise)
    return sampler


def _draft(logits: Tensor, sampler: Sampler | None) -> None:
    """Draft a tree of one node. With a `sampler` the device walks it, as in the free loop."""
    table = CandidateTable.empty(1, logits.device)
    guesser = Guesser(table, Acceptance().rates, logits.shape[1], may_branch=True)
    forest = Forest([Sequence()], [np.zeros(1, np.int64)], guesser)
    sizes = np.ones(1, np.int64)
    if sampler:
        forest.draw_noise(sampler, sizes, max_reach=2)
    draft = forest.draft(sizes, 1, None)
    forest.learn(draft, logits)
    if sampler:
        forest.accept(draft, logits, sampler)
