"""Makes transformers' generate() fast, with the same answers: `hfaccel.patch(model)`."""

from hfaccel.models import register_models
from hfaccel.patches.attach import patch, quantize, release, report, unpatch

__all__ = ["patch", "quantize", "register_models", "release", "report", "unpatch"]
