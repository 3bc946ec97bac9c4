"""Puts hfaccel's kernels in place of quantised linears' own code, for one forward pass.

compressed-tensors' layers are left out: `staying_packed` serves them for the whole call.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from hfaccel.inspection import forward_name
from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.kernel_forward import kernel_forward, product_dtype
from hfaccel.quantization.packed import prefers_own_forward, read_packed
from hfaccel.quantization.stand_ins import StandIns, replace_item

_PASS = threading.local()  # `model` is set while this thread's pass has the stand-ins.


def has_packed_linears(model: nn.Module) -> bool:
    return any(map(_read, model.modules()))


def calling_kernels(model: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the model's call, so that the packed linears that kernels can read go to those."""

    def wrapped(**inputs: Any) -> Any:
        earlier = getattr(_PASS, "model", None)
        _STAND_INS.acquire(model)
        try:
            _PASS.model = model
            return call(**inputs)
        finally:
            _PASS.model = earlier
            _STAND_INS.release(model)

    return wrapped


def _read(module: nn.Module) -> PackedWeight | None:
    return None if is_compressed(module) else read_packed(module)


def _install(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        if weight := _read(module):
            name = forward_name(module)
            forward = _forward(model, module, weight, getattr(module, name))
            replace_item(undo, vars(module), name, forward)


def _forward(
    model: nn.Module, module: nn.Module, weight: PackedWeight, original: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Make a forward through which other threads still reach the original."""

    def forward(input: Tensor) -> Tensor:
        is_own_pass = getattr(_PASS, "model", None) is model
        if not is_own_pass or prefers_own_forward(module, weight, product_dtype(input)):
            return original(input)
        return kernel_forward(module, weight, input)

    return forward


_STAND_INS = StandIns(_install)
