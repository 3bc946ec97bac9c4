"""Rehearses with real compilers and a stand-in for the card's driver. Triton must not interpret."""

import threading
from contextlib import nullcontext
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hfaccel.kernels.compiling import rehearse
from hfaccel.kernels.runtime import jit, tl


def store(target, VALUE: tl.constexpr):
    tl.store(target, VALUE)


def main():
    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
    driver.utils.load_binary.return_value = (1, 1, 32, 0, 1024)
    launch = driver.launcher_cls.return_value
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = nullcontext
    compilers = []
    triton.knobs.compilation.listener = lambda **_: compilers.append(threading.current_thread())
    own = jit()(store)
    target = torch.zeros(1)

    rehearse(lambda: [rehearse(lambda x=x: own[(1,)](target, VALUE=x)) for x in (1, 2, 1)])
    assert len(compilers) == 2 and threading.main_thread() not in compilers
    assert (driver.utils.load_binary.call_count, launch.call_count) == (2, 0)
    own[(1,)](target, VALUE=2)
    assert (len(compilers), launch.call_count) == (2, 1)

    others = triton.jit(store)
    kernel = rehearse(lambda: others.warmup(target, VALUE=3, grid=(1,)))
    assert isinstance(kernel, triton.compiler.CompiledKernel)
    rehearse(lambda: others[(1,)](target, VALUE=4))
    assert launch.call_count == 2


if __name__ == "__main__":
    main()
