"""The errors and warnings that hfaccel raises."""

import sys
import warnings

# Between a user's line and hfaccel, there may be frames of these.
_LIBRARIES = ("hfaccel", "transformers", "torch", "peft", "accelerate", "deepspeed", "contextlib")


class Unsupported(NotImplementedError):
    """hfaccel cannot give stock's result. It is raised before a forward pass, never during one."""


class Uncapturable(Exception):
    """A decode step cannot be replayed from a graph. It has changed nothing, and can run as is."""


class BadSplit(ValueError):
    """The way that the model or a call is split over ranks cannot work, on stock either."""


def warn(message: str) -> None:
    """Issue a UserWarning that points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
