"""A plain call of a vision-language model that is given only text."""

from typing import Any

from torch import Tensor

from hfaccel.executors.fused.families import decoder_of, family_of, wrapper_of
from hfaccel.guards import is_foreign
from hfaccel.inspection import call_alteration, has_global_hooks
from hfaccel.patches.call.fused.multimodal import TEXT_ARGUMENTS
from hfaccel.patches.model.module_copies import call_around
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.modes.forward.arguments import ForwardCall
from hfaccel.patches.modes.forward.fused import run_fused


def is_wrapped_text(call: ForwardCall) -> bool:
    """Whether the model would only hand the call on to its decoder, and run the head."""
    model = call.model
    given = call.named()
    if call.module is not model or not wrapper_of(model) or not given.keys() <= TEXT_ARGUMENTS:
        return False
    family, stock = family_of(model)
    if family.multimodal_rope:  # Its positions follow from the images of earlier calls.
        return False
    is_replaced = type(model).forward is not stock.forward or is_foreign(stock.forward)
    is_seen = has_global_hooks() or any(map(call_alteration, (model, model.model)))
    if is_replaced or is_seen or "forward" in vars(model) | vars(model.model):
        return False
    ids: Any = given.get("input_ids")
    is_prompt = isinstance(ids, Tensor) and ids.shape[1:] != (1,)
    # An image's token may lie beyond the vocabulary.
    return not (is_prompt and (ids >= decoder_of(model).config.vocab_size).any())


def run_wrapped(state: PatchState, call: ForwardCall) -> Any:
    model = call.model
    base = model.model

    def at_base(*args: Any, **kwargs: Any) -> Any:
        # Any others are the config's settings for images.
        own = {name: x for name, x in kwargs.items() if name in TEXT_ARGUMENTS}
        return run_fused(state, ForwardCall(model, base, base, args, own), is_for_head=True)

    return call_around(model, base, at_base, call.named())
