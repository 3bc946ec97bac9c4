"""Tests run on the CPU, with Triton's interpreter, unless HFACCEL_TEST_DEVICE=cuda.

With HFACCEL_TEST_CARD=75, 80, 86 or 89, they take that smaller card's path.
"""

import gc
import importlib.util
import os
from contextlib import nullcontext

import pytest
import torch
from filelock import FileLock

from tests.helpers.interpreter import repair_interpreter

ON_GPU = os.environ.get("HFACCEL_TEST_DEVICE", "cpu").startswith("cuda")

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or commands and examples would choose a card.
os.environ.pop("USE_HUB_KERNELS", None)  # Models get kernels from a stand-in for the Hub.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest_plugins = ["tests.helpers.fixtures", "tests.helpers.selection"]


def pytest_configure(config):
    config.addinivalue_line("markers", "core: the plain generate() paths; select with `-m core`")
    config.addinivalue_line("markers", "exhaustive: runs only with --all")
    config.addinivalue_line("markers", "pairwise: without --all, only cases enough for every pair")
    config.addinivalue_line("markers", "survey: builds every causal-LM type in transformers")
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


@pytest.fixture
def bitsandbytes_keeps_its_dtype(monkeypatch):
    """Turn off its kernel for CPUs with AVX512-BF16, which rounds fp16 and fp32 inputs to bf16."""
    layers = pytest.importorskip("bitsandbytes.nn.modules")
    monkeypatch.setattr(layers, "has_avx512bf16", lambda: False)


@pytest.fixture(scope="session", autouse=True)
def hub():
    from tests.helpers.hub import reach_the_hub  # After the environment has been set.

    reach_the_hub()


@pytest.fixture(scope="session", autouse=True)
def smaller_card():
    from tests.helpers.cards import as_card

    capability = os.environ.get("HFACCEL_TEST_CARD")
    with as_card(int(capability)) if capability else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def interpreter_repairs():
    if not ON_GPU and importlib.util.find_spec("triton"):
        repair_interpreter()
