"""Compiles kernels for a card that is not there, and prints what each one needs.

    python -m tests.kernels.offline common_kernels 86 [--all]

The product's own launchers choose the tiles; only the launch itself is left out.
"""

import importlib
import json
import re
import sys
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from hfaccel.kernels import runtime
from tests.helpers.cards import CARDS


def compile_instead_of_launching(capability, compiled):
    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    runtime.gpu_properties = lambda device: CARDS[capability]
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert "enable_fp_fusion" in kwargs, self  # Its default differs between releases.
        # Triton 3.6 compiles a tuple of descriptors, but cannot launch it.
        nested = [x for arg in args if isinstance(arg, tuple) for x in arg]
        assert not any(isinstance(x, runtime.TensorDescriptor) for x in nested)
        compiled.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only


def check_lanes(ttgir):
    """An inline `mma` is right only if element i of its tensors is in thread i."""
    for layout in set(re.findall(r'inline_asm "mma\.sync.*-> tensor<\w+, (#\w+)>', ttgir)):
        assert f"{layout} = #ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32]," in ttgir


def check_waits(ttgir):
    """A dot that reads registers must not be left running; see `waited_for`."""
    for name in re.findall(r"(%\w+) = ttng.warp_group_dot .*: tensor<\w+, #ttg\.dot_op", ttgir):
        assert not re.search(rf"warp_group_dot_wait {name},.*pendings = [1-9]", ttgir)


if __name__ == "__main__":
    part = importlib.import_module(f"tests.kernels.offline.{sys.argv[1]}")
    capability, kernels = int(sys.argv[2]), []
    compile_instead_of_launching(capability, kernels)
    part.launch_each_kernel()
    if "--all" in sys.argv:
        part.launch_every_variant()
    for kernel in kernels:
        check_lanes(kernel.asm["ttgir"])
        check_waits(kernel.asm["ttgir"])
    needs = [(kernel.name, kernel.metadata.shared) for kernel in kernels]
    print(json.dumps({"limit": CARDS[capability].shared_memory, "kernels": needs}))
