"""Makes transformers' generate() fast, with the same answers: `hfaccel.patch(model)`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hfaccel.api import patch, quantize, release, report, unpatch
    from hfaccel.models import register_models
    from hfaccel.quantization.mxfp4_loading import register_mxfp4

__all__ = ["patch", "quantize", "register_models", "register_mxfp4", "release", "report", "unpatch"]
_HOMES = {
    "register_models": "hfaccel.models",
    "register_mxfp4": "hfaccel.quantization.mxfp4_loading",
}


def __getattr__(name: str) -> Any:
    """Imports wait until here, so that `hfaccel run` can let a script set its environment."""
    if name == "models":
        return importlib.import_module("hfaccel.models")
    if name not in __all__:
        raise AttributeError(f"module 'hfaccel' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "hfaccel.api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
