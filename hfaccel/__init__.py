"""Makes transformers' generate() fast, with the same answers: `hfaccel.patch(model)`."""

from hfaccel.models import register_models
from hfaccel.patches.attach import patch, release, report, unpatch

__all__ = ["patch", "register_models", "release", "report", "unpatch"]
