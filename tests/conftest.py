"""Tests run on the CPU, with Triton's interpreter, unless HFACCEL_TEST_DEVICE=cuda."""

import gc
import importlib.util
import os
import sys
from contextlib import nullcontext

import pytest
import torch
from filelock import FileLock

ON_GPU = os.environ.get("HFACCEL_TEST_DEVICE", "cpu").startswith("cuda")

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or commands and examples would choose a card.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "core: the plain generate() paths; select with `-m core`")
    config.addinivalue_line("markers", "gpu: needs HFACCEL_TEST_DEVICE=cuda")
    config.addinivalue_line("markers", "download: needs a model from the Hugging Face Hub")
    config.addinivalue_line("markers", "large: takes several GiB of a card, so one runs at a time")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs HFACCEL_TEST_DEVICE=cuda")


@pytest.fixture(autouse=True)
def share_of_the_card(request, tmp_path_factory):
    """All workers use one card, and what torch has cached in one is lost to the others."""
    takes_turns = ON_GPU and request.node.get_closest_marker("large")
    lock = tmp_path_factory.getbasetemp().parent / "card.lock"
    with FileLock(lock) if takes_turns else nullcontext():
        yield
        if torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def interpreter_repairs():
    if ON_GPU or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    binary_op, patched_modules = interpreter.InterpreterBuilder.binary_op, set()

    def patch_with_index(tensor, scope):
        """Triton 3.6 turns a loop bound into an int in a way that numpy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def binary_op_with_booleans(self, *operands):
        """Triton labels a comparison with its operands' type, and 3.9 refuses that as a mask."""
        result = binary_op(self, *operands)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    def truncate_to_nearest(self, source, dtype):
        """The interpreter cuts fp32 off at bf16, where a card rounds."""
        if (source.dtype.scalar, dtype.scalar) != (interpreter.tl.float32, interpreter.tl.bfloat16):
            return self.cast_impl(source, dtype)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, dtype.scalar)

    def patch_once_per_launch(function):
        """Triton patches its language again for each nested call, which is most of the time."""
        if sys._getframe(1).f_locals.get("self").__class__ is interpreter.GridExecutor:
            patched_modules.clear()
        elif function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    interpreter._patch_lang_tensor = patch_with_index
    interpreter._patch_lang = patch_once_per_launch
    interpreter.InterpreterBuilder.create_fp_trunc = truncate_to_nearest
    interpreter.InterpreterBuilder.binary_op = binary_op_with_booleans
