"""Whether a tower or an encoder may be given a batch's rows apart, or a repeated one only once."""

from collections.abc import Collection

from torch import nn

from hfaccel.executors.fused.extraction.token_wise import reads_whole_batch
from hfaccel.guards import guard_for
from hfaccel.inspection import (
    MODULE_METHODS,
    call_alteration,
    has_global_hooks,
    package_of,
    unpatched,
)

_STOCK_PACKAGES = ("transformers", "torch", "peft")
_QUANTIZING_PACKAGES = ("bitsandbytes", "gptqmodel")  # A guard takes their code for a user's.


def are_pure(modules: Collection[nn.Module]) -> bool:
    """Whether they give the same for the same row in any batch, and nobody sees their calls."""
    if has_global_hooks() or any(x.training or call_alteration(x) for x in modules):
        return False
    classes = dict.fromkeys(unpatched(type(x)) for x in modules)
    stock = [cls for cls in classes if package_of(cls) not in _QUANTIZING_PACKAGES]
    if any(package_of(cls) not in _STOCK_PACKAGES for cls in stock):
        return False
    is_replaced = guard_for(tuple((cls, MODULE_METHODS) for cls in stock)).replaced
    return not (is_replaced or any(map(reads_whole_batch, modules)))
