"""Rehearses with real compilers and a stand-in for two cards' driver. Triton must not interpret."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hfaccel.kernels.compiling import rehearse
from hfaccel.kernels.runtime import jit, tl

TARGET = torch.zeros(1)
CURRENT = threading.local()


def store(target, VALUE: tl.constexpr):
    tl.store(target, VALUE)


def current_card():
    return getattr(CURRENT, "card", 0)


@contextmanager
def on_card(card):
    with mock.patch.object(CURRENT, "card", card, create=True):
        yield


def install_driver():
    driver = mock.Mock(get_current_device=current_card)
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
    driver.utils.load_binary.side_effect = lambda *args: (1, f"on card {args[3]}", 32, 0, 1024)
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device = current_card
    torch.cuda.device = on_card
    return driver


def other_threads_compile_each_variant_once(own, driver, launch):
    compilers = []
    triton.knobs.compilation.listener = lambda **_: compilers.append(threading.current_thread())
    rehearse(lambda: [rehearse(lambda x=x: own[(1,)](TARGET, VALUE=x)) for x in (1, 2, 1)])
    assert len(compilers) == 2 and threading.main_thread() not in compilers
    assert (driver.utils.load_binary.call_count, launch.call_count) == (2, 0)
    own[(1,)](TARGET, VALUE=2)
    assert (len(compilers), launch.call_count) == (2, 1)


def other_libraries_kernels_run(own, driver, launch):
    others = triton.jit(store)
    kernel = rehearse(lambda: others.warmup(TARGET, VALUE=3, grid=(1,)))
    assert isinstance(kernel, triton.compiler.CompiledKernel)
    rehearse(lambda: others[(1,)](TARGET, VALUE=4))
    assert launch.call_count == 1


def each_card_launches_its_own_copy(own, driver, launch):
    def run_stages():
        for card in (0, 1):
            with on_card(card):
                own[(1,)](TARGET, VALUE=1)

    rehearse(run_stages)
    run_stages()
    assert [call.args[4] for call in launch.call_args_list] == ["on card 0", "on card 1"]


def the_launch_compiles_if_no_thread_starts(own, driver, launch):
    with mock.patch.object(ThreadPoolExecutor, "submit", side_effect=RuntimeError):
        rehearse(lambda: own[(1,)](TARGET, VALUE=1))
    own[(1,)](TARGET, VALUE=1)
    assert launch.call_count == 1


def the_launch_compiles_after_an_interrupt(own, driver, launch):
    """Ctrl-C ends the wait, and ptxas too."""
    with (
        mock.patch.object(triton.compiler, "compile", side_effect=RuntimeError),
        mock.patch.object(triton.AsyncCompileMode, "__exit__", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        rehearse(lambda: own[(1,)](TARGET, VALUE=1))
    own.compile = triton.compiler.compile
    own[(1,)](TARGET, VALUE=1)
    assert launch.call_count == 1


def main():
    driver = install_driver()
    for check in (
        other_threads_compile_each_variant_once,
        other_libraries_kernels_run,
        each_card_launches_its_own_copy,
        the_launch_compiles_if_no_thread_starts,
        the_launch_compiles_after_an_interrupt,
    ):
        driver.reset_mock()
        check(jit()(store), driver, driver.launcher_cls.return_value)


if __name__ == "__main__":
    main()
