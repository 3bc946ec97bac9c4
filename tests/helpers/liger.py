"""Applies Liger's kernels as users do, and takes them out of transformers again."""

import inspect
import sys
from contextlib import contextmanager

import torch


@contextmanager
def liger_applied(model_type, model=None, **options):
    """Patch the type's classes, and `model` if it is given. Models built inside get the classes."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    homes = [x for name, x in sys.modules.items() if name.startswith("transformers.models.")]
    homes = [x for x in homes if ".modeling_" in x.__name__] + [torch.nn, torch.nn.functional]
    namespaces = [(vars(home), dict(vars(home))) for home in homes]
    classes = {x for _, saved in namespaces for x in saved.values() if inspect.isclass(x)}
    forwards = {cls: vars(cls)["forward"] for cls in classes if "forward" in vars(cls)}
    try:
        MODEL_TYPE_TO_APPLY_LIGER_FN[model_type](model=model, **options)
        yield
    finally:
        for namespace, saved in namespaces:
            namespace.update(saved)
        for cls, forward in forwards.items():
            if cls.forward is not forward:
                cls.forward = forward
