"""Makes transformers' generate() fast, with the same answers: `hfaccel.patch(model)`."""

from hfaccel.patches.attach import patch, release, report, unpatch

__all__ = ["patch", "release", "report", "unpatch"]
