"""Greedy and sampled calls on the generic executor, in the engine's decode loop."""

from typing import Any

from hfaccel.engine.in_step import DecodeLoop, Steps
from hfaccel.engine.speculative_steps import SpeculativeSteps
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextRequest
from hfaccel.patches.call.generic import drafts
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.call.generic.steps import ModelSteps, last_logits
from hfaccel.patches.compat.versions import next_kwargs


def generate_generic(
    forward: GenericForward, call: Call, kwargs: dict[str, Any], cache_is_kept: bool
) -> Any:
    """Stand in for stock's `_sample`."""
    request = TextRequest(*call[1:], kwargs.get("streamer"), not forward.has_callbacks)
    cache = run_request(forward, request, kwargs, cache_is_kept)
    forward.state.latest.report = forward.report()  # For whoever is reading the stream.
    return request.finish(request.sequences(), cache)


def run_request(
    forward: GenericForward, request: TextRequest, kwargs: dict[str, Any], cache_is_kept: bool
) -> Any:
    """Prefill and decode. Returns the cache."""
    model = forward.model
    kwargs = {name: x for name, x in kwargs.items() if name not in ("streamer", "synced_gpus")}
    outputs = model._prefill(request.input_ids, request.config, kwargs, is_first_iteration=True)
    kwargs = next_kwargs(model, outputs, kwargs)
    steps_class = drafts.DraftedModelSteps if forward.may_draft else ModelSteps
    steps: Steps
    steps = plain = steps_class(forward, request, kwargs, cache_is_kept)
    if isinstance(plain, drafts.DraftedModelSteps):
        prompt_ids = request.input_ids[0].cpu().numpy()
        steps = SpeculativeSteps(plain, prompt_ids, drafts.estimate_costs(forward))
    logits = last_logits(outputs).clone()
    del outputs
    DecodeLoop(steps, request.sampler, request).run(logits)
    return plain.kwargs[forward.cache_keyword]
