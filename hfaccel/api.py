"""The public functions. Patching swaps instances' classes for subclasses, and no more."""

import os
import weakref
from typing import Any, TypeVar

from accelerate.utils import convert_file_size_to_int

from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.distributed.ranks import ranks_of
from hfaccel.errors import Unsupported, warn
from hfaccel.executors.fused.families import decoder_of, family_of, family_of_class, has_family
from hfaccel.patches.call.generic.eligibility import generating_models
from hfaccel.patches.compat.versions import warn_if_untested
from hfaccel.patches.compat.wrappers import unwrap_model
from hfaccel.patches.members import base_model_members, image_model_members, model_members
from hfaccel.patches.model.in_flight import PATCHING_LOCK, stay_patched, unpatch_model
from hfaccel.patches.model.report import Report
from hfaccel.patches.model.state import PATCH_STATES, Options, PatchState
from hfaccel.patches.model.subclasses import swap_class
from hfaccel.patches.modes.batching.entry import drop_idle_manager
from hfaccel.patches.modes.forward.entry import OWNERS
from hfaccel.patches.modes.windows import encoder_members, window_encoder
from hfaccel.quantization.convert import quantize_model
from hfaccel.quantization.damage import check_undamaged
from hfaccel.quantization.kv_scales import KVScales, read_kv_scales

Model = TypeVar("Model")


def patch(
    model: Model,
    *,
    prefix_cache: int | str | None = None,
    kv_cache: str | None = None,
    kv_scales: str | os.PathLike[str] | None = None,
    strict: bool = False,
    executor: str | None = None,
    kv_memory: int | str | None = None,
    batch_threads: bool = False,
    speculate: bool = True,
    forward: bool = False,
) -> Model:
    """Make `model.generate()` fast, in place, and return `model`.

    What hfaccel cannot do exactly runs on stock transformers, with one warning per reason.
    With `strict`, it raises NotImplementedError instead.

    `prefix_cache`, a size such as "4GiB", keeps that much KV for later calls that begin alike.
    `kv_cache="fp8"` halves KV, lossily; `kv_scales` names a JSON file or a checkpoint folder.
    `executor`, "fused" or "generic", insists on one. Otherwise the fastest exact one is used.
    `kv_memory`, a size, limits a call's KV; a larger batch runs in waves. By default it is what
    is free. With `batch_threads`, concurrent calls share steps. With `speculate`, guessed
    tokens are verified several at a time. With `forward`, plain calls under
    `torch.no_grad()` are accelerated too: scoring, and decoding loops written by hand.
    """
    if executor not in (None, "fused", "generic"):
        raise ValueError(f'executor is {executor!r}, not "fused", "generic" or None')
    inner = unwrap_model(model)
    budget = _byte_count("prefix_cache", prefix_cache)
    if (max_kv_bytes := _byte_count("kv_memory", kv_memory)) == 0:
        raise ValueError('kv_memory is 0; give a size such as "20GiB", or None for what is free')
    scales = _kv_scales(inner, kv_cache, kv_scales)
    check_undamaged(inner)
    warn_if_untested()
    try:
        swaps = _swaps(inner, executor)
    except Unsupported as unsupported:
        if strict:
            raise
        warn(f"hfaccel: {unsupported}; it stays on stock transformers")
        return model
    with PATCHING_LOCK:
        state = PATCH_STATES.setdefault(inner, PatchState())
        for module, members in swaps.items():
            stay_patched(module)
            swap_class(module, members)
            if members is model_members:
                PATCH_STATES[module] = state
                if swaps.get(getattr(module, "model", None)) is base_model_members:
                    OWNERS[module.model] = weakref.ref(module)
    tree = state.options.prefix_tree
    if budget != (tree.budget if tree else None):
        tree = PrefixTree(budget) if budget else None
    state.options = Options(
        strict,
        executor,
        bool(kv_cache),
        scales,
        tree,
        max_kv_bytes,
        batch_threads,
        speculate,
        forward,
    )
    return model


def quantize(model: Model, format: str) -> Model:
    """Store the decoder's projections and experts in fewer bits, in place, and return `model`.

    "fp8" and "int8" have a scale per output channel. "deepspeed-fp8" and "deepspeed-fp6" convert
    only experts. "int4" (groups of 128) and "fp8-dynamic" are compressed-tensors' formats, and
    "mxfp4" converts gpt-oss's experts. All are lossy, and none needs the model to be patched.
    """
    inner = unwrap_model(model)
    family_of(inner)
    quantize_model(inner, decoder_of(inner), format)
    release(inner)
    return model


def unpatch(model: Model) -> Model:
    """Make `model` stock again, and return it."""
    inner = unwrap_model(model)
    unpatch_model(inner)
    drop_idle_manager(inner)
    return model


def report(model: object) -> Report:
    """Say how this thread's latest call of the model ran, or if it has made none, any thread's."""
    inner = unwrap_model(model)
    if state := PATCH_STATES.get(inner):
        latest = state.latest.report or state.latest.of_any_thread
        return latest or Report(False, "no generate() call has run yet")
    try:
        _swaps(inner, None)
    except Unsupported as unsupported:
        return Report(False, str(unsupported))
    return Report(False, "the model is not patched")


def release(model: object) -> None:
    """Free all that the model keeps between calls, such as CUDA graphs. It stays patched."""
    inner = unwrap_model(model)
    if state := PATCH_STATES.get(inner):
        state.release()
        drop_idle_manager(inner)


def _swaps(model: Any, executor: str | None) -> dict[Any, Any]:
    """Choose the modules to patch, each with its subclass's members. Raises Unsupported."""
    if executor == "fused" or has_family(model):
        is_image_model = family_of(model)[0].task == "ForImageGeneration"
        if is_image_model and executor != "generic":
            return {model: image_model_members}
    swaps = dict.fromkeys([model, *generating_models(model)], model_members)
    bases = {x.model: base_model_members for x in swaps if family_of_class(type(x))}
    encoders = (x for x in map(window_encoder, swaps) if x is not None)
    return swaps | bases | dict.fromkeys(encoders, encoder_members)


def _byte_count(name: str, size: int | str | None) -> int | None:
    if size is None:
        return None
    problem = f'{name} is {size!r}, not a byte count or a size such as "4GiB"'
    if type(size) not in (int, str):
        raise TypeError(problem)
    text = str(size).upper()  # accelerate would read "20gb" as bits.
    try:
        return convert_file_size_to_int(int(text) if text.isdecimal() else text)
    except (ValueError, OverflowError):
        raise ValueError(problem) from None


def _kv_scales(model: Any, kv_cache: str | None, source: Any) -> KVScales | None:
    if kv_cache not in (None, "fp8"):
        raise ValueError(f'kv_cache is {kv_cache!r}, not "fp8" or None')
    if source is None:
        return None
    if kv_cache is None:
        raise ValueError('kv_scales needs kv_cache="fp8"')
    scales = read_kv_scales(source, model.config)
    ranks = ranks_of(model)
    if ranks.are_several or "WORLD_SIZE" not in os.environ:  # Or sharding may yet follow.
        scales.for_rank(*ranks.tensor_place)
    return scales
