"""The errors and warnings that hfaccel raises."""

import sys
import warnings

# Between a user's line and hfaccel, there may be frames of these.
_LIBRARIES = (
    "hfaccel",
    "transformers",
    "torch",
    "peft",
    "accelerate",
    "deepspeed",
    "contextlib",
    "trl",
)

# A trainer undoes `eval()` before it generates.
END_DROPOUT = "call model.eval(), or set disable_dropout=True in a TRL trainer's config"
# Why there are no graphs, on either executor.
OFFLOADED = "accelerate moves weights in every step; keep them on one GPU, quantised if need be"
SEVERAL_DEVICES = "the generic executor's layers are on several devices; keep them on one GPU"
NO_REMEDY = "only a change to that code helps, and `hfaccel check` shows what is gained as it is"


class Unsupported(NotImplementedError):
    """hfaccel cannot give stock's result. It is raised before a forward pass, never during one."""


class Uncapturable(Exception):
    """A decode step cannot be replayed from a graph. It has changed nothing, and can run as is."""


class BadSplit(ValueError):
    """The way that the model or a call is split over ranks cannot work, on stock either."""


def warn(message: str) -> None:
    """Issue a UserWarning that points at the user's own line."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, stacklevel=level)


def explain_memory(error: Exception, num_rows: int, why_whole_batch: str | None) -> None:
    """Add to an OutOfMemoryError why the rows could not run in waves."""
    if num_rows > 1 and why_whole_batch:
        cause = f"All {num_rows} rows have to fit in kv_memory at once: {why_whole_batch}"
    else:
        cause = "kv_memory limits what the KV cache may take, and by default is what is free"
    error.args = (f"{str(error).rstrip('. ')}. {cause}.",)
