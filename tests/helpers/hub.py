"""A stand-in for the Hub, from which transformers puts kernels into a model that it loads.

Every test runs under it, so that its models are as users with a GPU and a network get them.
"""

import functools
import inspect
import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version

KERNELS_ARE_DEFAULT = Version(transformers.__version__).release >= (5, 25)
needs_default_kernels = pytest.mark.skipif(not KERNELS_ARE_DEFAULT, reason="Hub kernels are opt-in")
_LAUNCHES = itertools.count()


class DownloadedLayer(torch.nn.Module):
    """Computes what it replaces. Like a real kernel, it has an effect that no trace can see."""

    can_torch_compile = True

    def forward(self, *args, **kwargs):
        if not torch.compiler.is_compiling():
            next(_LAUNCHES)
        own = type(self).forward
        if type(self).__name__ == "Func":
            return inspect.getclosurevars(own).nonlocals["func"](*args, **kwargs)
        return own(self, *args, **kwargs)


@contextmanager
def hub_is_reachable(layer_for=lambda repository: DownloadedLayer):
    if not KERNELS_ARE_DEFAULT:
        yield
        return
    from kernels import LayerRepository
    from kernels._internals.layer import layer, repos
    from transformers.integrations import hub_kernels

    with (
        mock.patch.object(hub_kernels, "get_device_type", lambda device=None: "cuda"),
        mock.patch.object(repos, "_find_capability", lambda index=None: 90),
        mock.patch.object(LayerRepository, "load", layer_for),
        mock.patch.object(layer, "_validate_layer", lambda **arguments: None),
        mock.patch.dict(layer._CACHED_LAYER, clear=True),
    ):
        yield


@functools.cache
def reach_the_hub():
    """Keep the stand-in for the rest of the process."""
    stack = ExitStack()
    stack.enter_context(hub_is_reachable())
    return stack


def as_loaded(model):
    """Do to a model that was built from a config what `from_pretrained` does after loading."""
    reach_the_hub()
    if KERNELS_ARE_DEFAULT:
        model.set_use_kernels(True)
    return model


def without_kernels(model):
    """A module is in a reference cycle with its kernel, and so waits for the garbage collector."""
    if KERNELS_ARE_DEFAULT:
        model.reset_kernels()
    return model


def count_kernels(model):
    funcs = [
        x for module in model.modules() for x in vars(module).get("_kernel_funcs", {}).values()
    ]
    return sum("_kernel_repo" in vars(x) for x in (*model.modules(), *funcs))
