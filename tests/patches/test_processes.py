"""Forking, and ending the interpreter, while a worker has requests."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import torch

import hfaccel
from hfaccel.engine.noise import DRAW_LOCK
from hfaccel.kernels.attention.reference_kv import ReferenceKV
from hfaccel.quantization import stand_ins
from tests.helpers.changes import calling
from tests.helpers.models import ON_GPU
from tests.helpers.pairs import TIMEOUT_S, generate, in_thread, prompts
from tests.helpers.processes import ROOT
from tests.patches.test_batching import PROMPTS, answer_to, configs, greedy

forks = pytest.mark.skipif(ON_GPU, reason="a forked child cannot use CUDA")


def in_child(function):
    """Return what `function` returns in a forked child."""

    def run():
        os.setsid()
        torch.set_num_threads(1)  # OpenMP's threads are not inherited.
        sender.send(function())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT_S), "the child hangs"
        return receiver.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # With any child of its own.
        child.join()


@contextmanager
def held_by_another_thread(*locks):
    def hold():
        for lock in locks:
            lock.acquire()
        is_held.set()
        is_over.wait(TIMEOUT_S)
        for lock in locks:
            lock.release()

    is_held = threading.Event()
    is_over = threading.Event()
    holder = in_thread(hold)
    assert is_held.wait(TIMEOUT_S)
    try:
        yield
    finally:
        is_over.set()
        holder.result(TIMEOUT_S)


def sampled(model):
    return generate(model, **prompts(9, 4), do_sample=True).tolist()


@forks
def test_a_fork_beside_a_shared_call(pair):
    hfaccel.patch(pair.fast, batch_threads=True)
    has_begun = threading.Event()
    may_go_on = threading.Event()
    hang = calling("streamer", {3: lambda: has_begun.set() or may_go_on.wait(TIMEOUT_S)})
    other = in_thread(lambda: generate(pair.fast, **prompts(9), **hang))
    assert has_begun.wait(TIMEOUT_S)
    with held_by_another_thread(hfaccel.api.PATCH_STATES[pair.fast].workers._lock):
        assert in_child(lambda: sampled(pair.fast)) == sampled(pair.stock)
    may_go_on.set()
    assert torch.equal(other.result(TIMEOUT_S), generate(pair.stock, **prompts(9)))


@forks
def test_a_fork_while_another_thread_computes_a_cached_property(pair, monkeypatch):
    def wait_once(self, metadata):
        if not has_begun.is_set():
            has_begun.set()
            may_go_on.wait(TIMEOUT_S)
        init(self, metadata)

    has_begun = threading.Event()
    may_go_on = threading.Event()
    init = ReferenceKV.__init__
    monkeypatch.setattr(ReferenceKV, "__init__", wait_once)
    other = in_thread(lambda: generate(pair.fast, **prompts(9)))
    assert has_begun.wait(TIMEOUT_S)
    try:
        assert in_child(lambda: sampled(pair.fast)) == sampled(pair.stock)
    finally:
        may_go_on.set()
        other.result(TIMEOUT_S)


@forks
def test_a_shared_call_that_forks_raises_in_the_child(pair):
    def scenario():
        children = []
        forking = calling("streamer", {3: lambda: children.append(os.fork())})
        try:
            output = generate(pair.fast, **prompts(9), **forking)
        except RuntimeError as error:
            os._exit(7 if "fork" in str(error) else 1)
        return output.tolist(), os.waitstatus_to_exitcode(os.waitpid(children[0], 0)[1])

    hfaccel.patch(pair.fast, batch_threads=True)
    assert in_child(scenario) == (generate(pair.stock, **prompts(9)).tolist(), 7)


@forks
def test_a_fork_beside_a_running_manager(pair):
    def ask():
        return manager.get_result(), answer_to(manager, PROMPTS[0]), manager.stop()

    expected = greedy(pair.stock, PROMPTS[0])
    with pair.fast.continuous_batching_context_manager(**configs()) as manager:
        manager.add_request(PROMPTS[2], "endless", max_new_tokens=10**6)
        try:
            with held_by_another_thread(manager._lock, manager.output_router._lock):
                assert in_child(ask) == (None, expected, None)
        finally:
            manager.cancel_request("endless")
        assert answer_to(manager, PROMPTS[0]) == expected


@forks
@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("executor", ["fused", "generic"])
def test_a_child_waits_for_no_lock_of_its_parents(executor, pair):
    def scenario():
        with stand_ins._LOCK:
            return sampled(pair.fast)

    hfaccel.patch(pair.fast, executor=executor, prefix_cache="1MiB")
    state = hfaccel.api.PATCH_STATES[pair.fast]
    locks = (
        state.graphs._lock,
        state.keeper._lock,
        state.options.prefix_tree._lock,
        stand_ins._LOCK,
    )
    with held_by_another_thread(*locks):
        assert in_child(scenario) == sampled(pair.stock)


@forks
def test_a_fork_waits_for_a_draw_to_end(pair):
    DRAW_LOCK.acquire()
    threading.Timer(0.2, DRAW_LOCK.release).start()
    assert in_child(lambda: sampled(pair.fast)) == sampled(pair.stock)


EXITING = """
import atexit, sys, threading, torch, transformers, hfaccel

model = transformers.LlamaForCausalLM.from_pretrained(sys.argv[1]).to(sys.argv[2])
ids = torch.tensor([[5, 6, 7]], device=model.device)
atexit.register(lambda: print(model.generate(ids, max_new_tokens=4).shape[1]))  # After hfaccel's.
hfaccel.patch(model, batch_threads=True, speculate=False)

def start(limit):
    manager = model.init_continuous_batching()
    manager.start()
    manager.add_request([5, 6, 7], max_new_tokens=limit, streaming=True)
    manager.get_result()
    return manager

def hold(manager):
    with manager.pause():
        has_begun.release()
        threading.Event().wait()

def call(**options):
    model.generate(ids, max_new_tokens=10**6, **options)

def criterion(ids, scores):
    if ids.shape[1] == 9:
        has_begun.release()
    return ids[:, 0] < 0

has_begun = threading.Semaphore(0)
endless, draining = start(10**6), start(100)
atexit.register(lambda: print(len(list(draining)[-1].generated_tokens), draining.is_running()))
threading.Thread(target=hold, args=[start(10**6)], daemon=True).start()
for options in ({}, {"stopping_criteria": [criterion]}):
    threading.Thread(target=call, kwargs=options, daemon=True).start()
has_begun.acquire(), has_begun.acquire()
draining.stop(block=False)
sys.exit(3)
"""


@pytest.mark.exhaustive
def test_exiting_with_requests_in_flight(folder, pair):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, "-c", EXITING, folder, str(pair.fast.device)],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT_S,
    )
    assert (result.returncode, result.stdout) == (3, "100 False\n7\n"), result.stderr
    assert "Traceback" not in result.stderr
