"""What a pass of the continuous loop costs the host."""

import gc

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.engine.free_loop import FreeLoop
from tests.helpers.pairs import build_model, generate, prompts


def test_a_pass_makes_no_work_for_the_garbage_collector_per_row(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 400)
    model, step, collections = hfaccel.patch(build_model()), FreeLoop.step, []

    def counting(loop):
        gc.collect(0)
        before = gc.get_stats()[0]["collections"]
        goes_on = step(loop)
        collections.append(gc.get_stats()[0]["collections"] - before)
        return goes_on

    monkeypatch.setattr(FreeLoop, "step", counting)
    thresholds = gc.get_threshold()
    gc.set_threshold(300)
    try:
        generate(model, **prompts(*[2] * 401), max_new_tokens=8)
    finally:
        gc.set_threshold(*thresholds)
    assert hfaccel.report(model).peak_rows == 400 and collections[4:8] == [0] * 4
