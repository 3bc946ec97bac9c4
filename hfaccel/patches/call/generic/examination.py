"""Looks at a model for the generic executor. What it finds is kept while the model is unchanged."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hfaccel.distributed.ranks import ranks_of
from hfaccel.engine.drafts.costs import read_microseconds
from hfaccel.errors import OFFLOADED, Unsupported
from hfaccel.executors.fused.extraction.token_wise import reads_whole_batch
from hfaccel.executors.generic.dense_cache import DenseCache, halves_of
from hfaccel.executors.generic.executor import GenericExecutor
from hfaccel.executors.generic.packed_linears import calling_kernels, has_packed_linears
from hfaccel.guards import Guard
from hfaccel.inspection import (
    USER_CLASS,
    check_keeps_weights,
    has_global_hooks,
    has_hooks,
    package_of,
    rope_depends_on_length,
    unpatched,
)
from hfaccel.patches.call.generic.batch import DenseBatch
from hfaccel.patches.call.generic.probe import Probed, probe, probe_with_encoder
from hfaccel.patches.compat.wrappers import check_resident
from hfaccel.patches.model.kept import Look
from hfaccel.patches.model.overrides import overridden
from hfaccel.patches.model.traits import ModelTraits

_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions")


@dataclass
class Facts:
    traits: ModelTraits
    guard: Guard
    graph_obstacle: str | None
    is_stock: bool
    has_packed_linears: bool
    has_experts: bool
    read_microseconds: float  # Of all weights.
    max_columns: float  # The positions that its config names.
    pad_token_id: int | None
    probed: Probed | None = None
    step_obstacle: str | None = None  # Why the steps of the user's own loop get no graph.
    pads_source: bool = True  # Until a step has shown that the model needs exact shapes.

    def call_of(self, model: Any) -> Callable[..., Any]:
        """Return the model's own call, beneath the patch."""
        call = overridden(getattr(type(model), USER_CLASS), "__call__", model)
        return calling_kernels(model, call) if self.has_packed_linears else call

    def probe(self, model: Any, cache_keyword: str, batch: DenseBatch | None = None) -> Probed:
        """Learn what its rows may do. Nothing of the user's may be watching the model.

        An encoder-decoder needs a `batch` to try.
        """
        if self.probed is None:
            call = self.call_of(model)
            is_known = self.traits.has_known_layers
            if batch and batch.dense.cross:
                probed = probe_with_encoder(batch, lambda x: call(**x))
            else:
                probed = probe(model, cache_keyword, lambda x: call(**x), is_known)
            self.probed = probed
            self.traits = self.traits._replace(
                rows_can_leave=probed.rows_can_leave, rows_can_join=probed.rows_can_join
            )
        return self.probed


def examine(look: Look, cache: Any) -> Facts:
    """Raises Unsupported."""
    model = look.model
    check_resident(model)
    if ranks_of(model).are_several:
        raise Unsupported("only the fused executor runs a model that is split over ranks")
    kept = look.kept.facts if look.kept else {}
    key = (has_global_hooks(), *map(type, DenseCache(cache, 0).holders()))
    facts = kept.get(key)
    if facts is None or not facts.guard.is_current():
        facts = kept[key] = _find_facts(model, cache)
        look.confirm()
    return facts


def _find_facts(model: Any, cache: Any) -> Facts:
    modules = list(model.modules())
    for module in modules:
        check_keeps_weights(module)
        forward = vars(module).get("forward")
        if module._compiled_call_impl or hasattr(forward, "_torchdynamo_orig_callable"):
            raise Unsupported("a module is compiled; leave torch.compile out")
    executor = GenericExecutor(model, model, DenseCache(cache, 0))
    obstacle = executor.graph_obstacle()
    is_stock = executor.is_stock()
    is_hooked = has_global_hooks() or any(map(has_hooks, modules)) or obstacle == OFFLOADED
    own = halves_of(cache)[0]
    has_other_state = any(own.is_linear) or any(hasattr(x, "conv_states") for x in own.layers)
    config = model.config.get_text_config(decoder=True)
    has_rope = bool(getattr(config, "rope_parameters", None))
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    max_columns = min(filter(None, limits), default=math.inf)
    is_known = is_stock and all(map(_treats_tokens_alone, modules))
    mixes_rows = any(map(reads_whole_batch, modules))
    traits = ModelTraits(
        "generic",
        getattr(config, "vocab_size", 0),
        max_positions=math.inf if has_rope else max_columns,
        runs_user_code=not is_stock and executor.has_scripts(),
        mixes_rows=mixes_rows,
        draws_numbers=any(map(_draws_numbers, modules)),
        rope_depends_on_length=any(map(rope_depends_on_length, modules)),
        has_recurrent_layers=has_other_state or getattr(model, "_is_stateful", False),
        has_encoder=bool(model.config.is_encoder_decoder),
        is_wrapped=is_hooked,
        has_known_layers=is_known and not (obstacle or mixes_rows),
        rows_can_leave=False,
        rows_can_join=False,
    )
    return Facts(
        traits,
        executor.guard(),
        obstacle,
        is_stock,
        has_packed_linears(model),
        any(".experts." in name for name, _ in model.named_parameters()),
        read_microseconds(model.parameters()),
        max_columns,
        getattr(config, "pad_token_id", None),
    )


def _treats_tokens_alone(module: nn.Module) -> bool:
    is_plain = all(type(x) is nn.Parameter for x in module.parameters(recurse=False))
    is_plain &= not (module.training and vars(module).get("gradient_checkpointing"))  # No cache.
    cls = unpatched(type(module))
    is_lora = (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_plain and (is_lora or package_of(cls) in ("torch", "transformers"))


def _draws_numbers(module: nn.Module) -> bool:
    attributes = vars(module).items()
    rates = (x for name, x in attributes if name == "p" or "drop" in name or "jitter" in name)
    return module.training and any(isinstance(x, float) and x > 0 for x in rates)
