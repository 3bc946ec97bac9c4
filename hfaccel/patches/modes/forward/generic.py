"""One step of the user's own decoding loop, on the generic executor.

Between steps the cache is the user's. So a graph works on a copy of it, and a step without one
appends only to buffers that nobody else has continued.
"""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from hfaccel.engine.traced_graph import MAX_IDLE_BYTES
from hfaccel.engine.usage import Usage
from hfaccel.errors import Unsupported
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.dense_kv import capacity_for
from hfaccel.patches.call.generic.eligibility import cache_to_run_on
from hfaccel.patches.call.generic.examination import Facts, examine
from hfaccel.patches.call.generic.forward import MIN_GRAPH_STEPS
from hfaccel.patches.call.generic.runner import DenseRunner
from hfaccel.patches.call.stopping import UNREACHABLE_LENGTH
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.report import Report, report_of
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.modes.forward.arguments import ForwardCall

_NOT_A_STEP = "on the generic executor, only one token after a cache is accelerated"
_HAS_ENCODER = "of an encoder-decoder's calls, only generate() is accelerated"
_NOT_KEPT = "a graph would have to be made again at every step; use generate()"


def run_generic(state: PatchState, call: ForwardCall) -> Any:
    model = call.model
    given = call.named()
    ids: Any = given.get("input_ids")
    cache: Any = given.get(CACHE_KEYWORD)
    is_step = isinstance(ids, Tensor) and ids.shape[1:] == (1,) and isinstance(cache, DynamicCache)
    has_encoder = model.config.is_encoder_decoder
    if has_encoder or not is_step or not cache.get_seq_length():
        # With no warning: every loop begins with such a call.
        state.latest.report = Report(False, _HAS_ENCODER if has_encoder else _NOT_A_STEP)
        return call.run_as_stock()
    if (facts := state.attempt(lambda: _examine(state, model, cache))) is None:
        return call.run_as_stock()

    dense = DenseCache(cache, UNREACHABLE_LENGTH)
    runner = DenseRunner(state, model, facts, dense, CACHE_KEYWORD)
    forward = runner.forward
    forward.steps_left = MIN_GRAPH_STEPS
    if facts.step_obstacle or not (facts.is_stock and _has_room(dense)):
        forward.give_up_graphs(facts.step_obstacle or _NOT_KEPT)
    may_trace = forward.wants_graphs
    try:
        dense.reclaim()
        output = forward.forward_pass(model, call.stock_call, (), given)
    finally:
        if may_trace and not (forward.graph and forward.graph.may_be_kept):
            facts.step_obstacle = forward.obstacle or _NOT_KEPT
        forward.drop_graph()
        dense.lend()
    usage = Usage()
    usage.count_step(len(ids), forward.has_replayed)
    is_faster = forward.has_replayed or dense.was_used
    state.latest.report = report_of(runner, usage) if is_faster else Report(False, _NOT_A_STEP)
    return output


def _examine(state: PatchState, model: Any, cache: Any) -> Facts:
    if state.options.executor == "fused":
        raise Unsupported("the fused executor takes only plain calls that have nothing but text")
    return examine(state.keeper.look_at(model), cache_to_run_on(model, cache, is_returned=True))


def _has_room(dense: DenseCache) -> bool:
    """Whether a graph's copy of the cache is small enough to be kept."""
    held = [x for kv in dense.filled_layers() for x in (kv.layer.keys, kv.layer.values)]
    sizes = (
        x[:, :, :1].nbytes * capacity_for(x.shape[2] + 1, len(x), dense.max_columns) for x in held
    )
    return sum(sizes) <= MAX_IDLE_BYTES // 2
