"""Keeps classes that have moved or been renamed findable under their released names.

`torch.save(model)` stores each class as a module's name and a class's, so a user's file opens only
while those names exist. This protects stored data, and no entry may be removed.
tests/released/pickled_names.txt lists the names that releases have written.

Unpickling imports nothing but the stored module and its packages. So each function is called as
the module that it serves finishes importing.
"""

import sys


def add_to_models() -> None:
    """Serve `hfaccel.models`, where each family was one file, and LlamaGen three."""
    modules = sys.modules
    modules["hfaccel.models.llamagen_condition"] = modules["hfaccel.models.llamagen.conditioning"]
    modules["hfaccel.models.llamagen_vq"] = modules["hfaccel.models.llamagen.vq"]
    for family in ("arctic", "llamagen", "solar"):
        package = modules[f"hfaccel.models.{family}"]
        for name, value in vars(package.modeling).items():
            if isinstance(value, type) and value.__module__ == package.modeling.__name__:
                setattr(package, name, value)


def add_to_deepspeed() -> None:
    """Serve `hfaccel.quantization.deepspeed`, where two classes had other names."""
    names = vars(sys.modules["hfaccel.quantization.deepspeed"])
    names["GroupedLinear"] = names["DeepSpeedFPLinear"]
    names["GroupedExperts"] = names["DeepSpeedFPExperts"]
