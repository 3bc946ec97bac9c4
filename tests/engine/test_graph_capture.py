"""Captures beside the rest of the process, and what a call says when it has no graphs."""

import gc
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch

import hfaccel
from hfaccel.engine import capture_gate, graph_capture
from hfaccel.errors import Uncapturable
from tests.helpers.pairs import (
    DEVICE,
    TIMEOUT_S,
    Pair,
    build_model,
    check,
    generate,
    in_thread,
    prompts,
)

pytestmark = pytest.mark.usefixtures("graphs")
both_executors = pytest.mark.parametrize("executor", ["fused", "generic"])


def pair_on(executor, **options):
    return Pair(build_model(), hfaccel.patch(build_model(), executor=executor, **options))


def slowness_warnings(pair, **options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        check(pair, **prompts(9, 4), **options)
    assert all(x.filename == sys.modules[check.__module__].__file__ for x in seen)
    return [str(x.message) for x in seen]


def assert_says_so_once(pair, words, **options):
    (message,) = slowness_warnings(pair, **options)
    report = hfaccel.report(pair.fast)
    first_line = str(report).splitlines()[0]
    assert words in message and words in first_line and ";" in report.graph_obstacle
    assert report.executor in first_line and "accelerated" not in first_line
    assert report.accelerated and not report.cuda_graph
    assert not slowness_warnings(pair, **options)


@both_executors
def test_a_call_in_graphs_names_its_executor_and_does_not_warn(executor):
    pair = pair_on(executor)
    assert not slowness_warnings(pair)
    assert str(hfaccel.report(pair.fast)).startswith(f"hfaccel: accelerated, {executor} executor")


@both_executors
@pytest.mark.parametrize("count", [1, 3])
def test_nor_does_one_that_is_too_short_for_a_graph(executor, count):
    assert not slowness_warnings(pair_on(executor), max_new_tokens=count)


def test_a_hook_is_warned_of_and_strict_allows_it():
    pair = pair_on(None, strict=True)
    pair.fast.model.layers[0].register_forward_hook(lambda *args: None)
    assert_says_so_once(pair, "a hook on model.layers.0")


@pytest.mark.gpu
@both_executors
def test_layers_on_two_devices(executor):
    import accelerate

    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = dict.fromkeys(names, 0) | {"model.layers.1": "cpu"}
    pair = pair_on(executor)
    accelerate.dispatch_model(pair.fast, device_map, main_device="cpu")
    assert_says_so_once(pair, "several devices")


@both_executors
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}])
def test_a_failed_capture_costs_only_speed(executor, options, monkeypatch):
    def failing(forward, *args):
        forward(True)
        raise Uncapturable("CUDA has refused; try again")

    pair = pair_on(executor)
    with monkeypatch.context() as broken:
        broken.setattr(graph_capture, "capture", failing)
        assert_says_so_once(pair, "CUDA has refused", **options)
    assert not slowness_warnings(pair, **options)
    assert hfaccel.report(pair.fast).cuda_graph


def test_a_synchronisation_waits_for_a_capture_and_torch_is_then_as_it_was(monkeypatch):
    events, gate, has_asked = [], capture_gate.Gate(), threading.Event()
    monkeypatch.setattr(capture_gate, "MAX_WAIT_SECONDS", TIMEOUT_S)
    for name in capture_gate._SYNCHRONISERS:
        monkeypatch.setattr(torch._C, name, lambda: events.append("synchronise"), raising=False)
    before = torch._C._cuda_synchronize
    with gate.standing():
        with gate.turn():
            other = in_thread(lambda: has_asked.set() or torch._C._cuda_synchronize())
            has_asked.wait()
            events.append("capture")
        other.result(TIMEOUT_S)
    assert events == ["capture", "synchronise"] and torch._C._cuda_synchronize is before


# On a card


def on_a_new_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.ones(64, 64, device=DEVICE).mm(torch.ones(64, 64, device=DEVICE)).sum().item()
    stream.synchronize()


CHORES = {
    "randn": lambda: torch.randn(8, device=DEVICE).sum().item(),
    "dropout": lambda: torch.nn.functional.dropout(torch.ones(8, device=DEVICE)).sum().item(),
    "multinomial": lambda: torch.ones(8, device=DEVICE).multinomial(1).item(),
    "synchronize": lambda: torch.cuda.synchronize(),
    "accelerator": lambda: torch.accelerator.synchronize(),
    "new streams": on_a_new_stream,
    "empty_cache": lambda: (torch.empty(1 << 24, device=DEVICE).shape, torch.cuda.empty_cache()),
    "pinned": lambda: torch.ones(1 << 16).pin_memory().to(DEVICE, non_blocking=True).sum().item(),
}


@contextmanager
def repeating(chore):
    is_over = threading.Event()

    def repeat():
        while not is_over.wait(1e-4):
            chore()

    other = in_thread(repeat)
    try:
        yield
    finally:
        is_over.set()
        other.result(TIMEOUT_S)


@pytest.mark.gpu
@both_executors
@pytest.mark.parametrize("chore", CHORES)
def test_another_threads_work_goes_on_during_captures(executor, chore):
    pair = pair_on(executor)
    expected = generate(pair.stock, **prompts(9, 4))
    generate(pair.fast, **prompts(9, 4))
    with repeating(CHORES[chore]):
        for _ in range(12):
            hfaccel.release(pair.fast)
            assert torch.equal(pair.fast.generate(**prompts(9, 4), max_new_tokens=10), expected)
            assert hfaccel.report(pair.fast).cuda_graph


@pytest.mark.gpu
@both_executors
@pytest.mark.parametrize("num_spoilt", [1, 100])
@pytest.mark.filterwarnings("ignore:hfaccel is slow")
def test_a_synchronisation_that_passes_no_gate_is_harmless(executor, num_spoilt, monkeypatch):
    capturing, synchronise, errors = graph_capture.Graph.capturing, torch._C._cuda_synchronize, []

    @contextmanager
    def spoilt(graph):
        with capturing(graph):
            if len(errors) < num_spoilt:
                errors.append(in_thread(synchronise).exception(TIMEOUT_S))
            yield

    monkeypatch.setattr(graph_capture.Graph, "capturing", spoilt)
    pair = pair_on(executor)
    check(pair, **prompts(9, 4), do_sample=True)
    assert errors and all("capturing" in str(error) for error in errors)  # CUDA allows none.
    assert hfaccel.report(pair.fast).cuda_graph == (num_spoilt == 1)
    assert torch.randn(8, device=DEVICE).isfinite().all()


@pytest.mark.gpu
@both_executors
def test_deleted_models_leave_nothing_on_the_card(executor):
    def allocated_after_a_model():
        generate(hfaccel.patch(build_model(), executor=executor), **prompts(*[9] * 70))
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    gc.collect()  # Or an earlier model hands its stream on, with no workspace for this thread.
    first = allocated_after_a_model()
    assert [allocated_after_a_model() for _ in range(4)] == [first] * 4


@pytest.mark.gpu
def test_a_graph_keeps_its_cublas_workspace():
    """Neither another graph's end nor torch.compile's clearing may give it to other tensors."""
    a, b = torch.randn(2, 32, 1 << 16, device=DEVICE, dtype=torch.bfloat16)  # cuBLAS splits K.
    streams = {}
    graph, output = graph_capture.capture(lambda _: a @ b.T, None, streams, a.device)
    graph_capture.capture(lambda _: a @ b.T, None, streams, a.device)
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    with torch.cuda.stream(streams[a.device].stream):
        others = [torch.zeros(8 << 20, device=DEVICE) for _ in range(4)]
    torch.cuda.synchronize()
    graph.replay()
    assert torch.equal(output, a @ b.T) and not any(x.any() for x in others)


NCCL = """
import torch, torch.distributed as dist
from hfaccel.engine import graph_capture
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
x = torch.ones(8, device="cuda")
def forward(is_warm_up):
    dist.all_reduce(y := x * 2)
    return y
graph, output = graph_capture.capture(forward, None, {}, x.device)
x.fill_(3)
graph.replay()
assert output.tolist() == [6] * 8
del graph
dist.destroy_process_group()
"""


@pytest.mark.gpu
def test_an_all_reduce_is_captured():
    subprocess.run([sys.executable, "-c", NCCL], check=True, timeout=TIMEOUT_S)
