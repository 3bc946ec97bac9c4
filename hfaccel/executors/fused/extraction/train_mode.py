"""Finds the modules that draw random numbers in train mode, which stock would draw differently.

PEFT leaves a new adapter in train mode, so the mode alone says little.
"""

from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from hfaccel.errors import END_DROPOUT, Unsupported
from hfaccel.executors.fused.extraction.token_wise import is_known_peft_module


def check_not_random(module: Any) -> None:
    """Decline a module if it, or any part that it calls, may draw random numbers."""
    if module.training and (deed := _deed_in_train_mode(module)):
        raise Unsupported(f"a {type(module).__name__} module {deed}; {END_DROPOUT}")
    is_tuner = _is_tuner_layer(module)
    for child in module.children():
        if is_tuner and isinstance(child, nn.ModuleDict):  # It has a module for each adapter.
            for name in child.keys() & _running_adapters(module):
                check_not_random(child[name])
        else:
            check_not_random(child)


def _deed_in_train_mode(module: Any) -> str | None:
    """Judge the module's own code, without its children's."""
    home = type(module).__module__
    is_peft = home.startswith("peft.tuners.")
    if is_peft and not is_known_peft_module(module):
        return "is in train mode, where it may draw random numbers"
    if home.startswith(("peft.tuners.loha.", "peft.tuners.lokr.")):  # Even at a rate of 0.
        runs = _running_adapters(module) & module.module_dropout.keys()
        return "draws a random number for its dropout in train mode" if runs else None
    is_multiplicative = is_peft and type(module).__name__ == "MultiplicativeDropoutLayer"  # OFT's.
    if (is_multiplicative or isinstance(module, _DropoutNd)) and module.p:
        return "has active dropout"
    return None


def _is_tuner_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "merged") and is_known_peft_module(module)


def _running_adapters(layer: Any) -> set[str]:
    return set() if layer.disable_adapters or layer.merged else set(layer.active_adapters)
