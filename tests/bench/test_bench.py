"""`hfaccel bench`, its measurements and the floor."""

import json
import re
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch

import hfaccel
from hfaccel.bench import workloads
from hfaccel.bench.floor import Ceilings, floor_seconds
from hfaccel.bench.measure import ENGINES, measure
from hfaccel.bench.models import SHAPES, Shape, random_model
from hfaccel.cli import main
from hfaccel.cli.progress import Progress
from tests.helpers.pairs import build_model, garbage_collector_off


@pytest.mark.large
def test_bench_prints_progress_a_table_and_json(folder, tmp_path, capsys, monkeypatch):
    small = workloads.Workload((5, 9), 6, stops=(2, 6))
    monkeypatch.setitem(workloads.WORKLOADS, "ragged", small)
    target = tmp_path / "bench.json"
    options = [
        "--workload",
        "ragged",
        "--engine",
        "hfaccel",
        "stock",
        "compiled",
        "--json",
        str(target),
    ]
    capsys.readouterr()
    assert main(["bench", "--model", folder, *options]) == 0

    fast, stock, compiled = json.loads(target.read_text())["results"]
    assert (fast["engine"], stock["engine"], stock["report"]) == ("hfaccel", "stock", None)
    assert (compiled["engine"], compiled["floor_seconds"]) == ("compiled", fast["floor_seconds"])
    assert fast["report"]["prefill_tokens"] == 14
    assert fast["share_of_floor"] == fast["floor_seconds"] / fast["seconds"]
    printed = capsys.readouterr()
    assert re.search(f"{re.escape(folder)} +ragged +hfaccel +{fast['seconds']:.3f}", printed.out)
    assert printed.err.splitlines() == [
        f"[{number}/3] timing {folder} ragged {result['engine']}: {result['seconds']:.3f} s"
        for number, result in enumerate([fast, stock, compiled], 1)
    ]


def test_progress_counts_over_all_models_and_past_a_lack_of_memory(folder, capsys, monkeypatch):
    tiny = Shape("llamagen", {"dim": 16, "n_layer": 1, "n_head": 2, "block_size": 4}, "Tiny")
    monkeypatch.setitem(SHAPES, "llamagen-xl", tiny)
    monkeypatch.setattr("hfaccel.cli.bench.measure_ceilings", lambda device: Ceilings(1, 1))
    monkeypatch.setattr("hfaccel.cli.bench.measure", mock.Mock(side_effect=torch.OutOfMemoryError))
    capsys.readouterr()
    assert main(["bench", "--model", folder, "llamagen-xl", "--workload", "chat", "--json"]) == 0
    output, errors = capsys.readouterr()
    assert [result["error"] for result in json.loads(output)["results"]] == ["out of memory"] * 5
    assert errors.splitlines()[2:5] == [
        f"[3/5] timing {folder} chat compiled: out of memory",
        "[4/5] timing llamagen-xl image hfaccel: out of memory",
        "[5/5] timing llamagen-xl image stock: out of memory",
    ]


def test_a_terminal_gets_a_bar_before_the_step_and_no_thread(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    progress = Progress(2)
    threads = set(threading.enumerate())
    with progress.step("[bold]model"):
        assert re.search(r"\[1/2\] timing \[bold\]model .*\x1b", capsys.readouterr().err)
        assert set(threading.enumerate()) <= threads
        print("a result")
        progress.outcome = "1 s"
    output, errors = capsys.readouterr()
    assert output == "a result\n" and errors.endswith("[1/2] timing [bold]model: 1 s\n")


def test_help_explains_every_model_workload_and_engine(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    every = workloads.WORKLOADS | workloads.LARGE_WORKLOADS | workloads.IMAGE_WORKLOADS
    meanings = ENGINES | {name: shape.description for name, shape in SHAPES.items()}
    meanings |= {name: workload.purpose for name, workload in every.items()}
    for name, meaning in meanings.items():
        assert meaning and f" {name} {meaning}" in text
    assert "different times: 64 prompts of 64 to 1,024 tokens, 32 to 512 new" in text


@pytest.mark.large
def test_bench_keeps_finished_results_when_a_later_model_fails(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "chat", workloads.Workload((5,), 2))
    target = tmp_path / "bench.json"
    options = ["--workload", "chat", "--engine", "stock", "--json", str(target)]
    assert main(["bench", "--model", folder, str(tmp_path / "missing"), *options]) == 1
    assert len(json.loads(target.read_text())["results"]) == 1


def test_garbage_is_gone_before_a_measurement():
    with garbage_collector_off():
        earlier, model, left = build_model(), build_model(), []
        earlier.cycle = [earlier]
        earlier = weakref.ref(earlier)
        model.register_forward_pre_hook(lambda *args: left.append(earlier() is not None))
        measure(model, workloads.Workload((5,), 1), "stock", repeats=0)
    assert left == [False]


def test_the_compiled_engine_leaves_a_model_that_del_frees():
    model = build_model()
    model.get_compiled_call(None)  # As generate() does on a GPU.
    measure(model, workloads.Workload((5,), 1), "compiled", repeats=0)
    with garbage_collector_off():
        model = weakref.ref(model)
        assert model() is None


def test_bench_refuses_an_unwritable_file_before_measuring(tmp_path, capsys):
    assert main(["bench", "--json", str(tmp_path / "missing" / "bench.json")]) == 1
    assert "cannot write" in capsys.readouterr().err


def test_floor_of_chat_counted_by_hand():
    layers = 32 * (4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 2 * 4096) + 4096
    weight_bytes, entry_bytes = 2 * (layers + 128_256 * 4096), 32 * 2 * 1024 * 2
    read = 256 * weight_bytes + sum(range(129, 384)) * entry_bytes
    model = random_model("8b", torch.device("meta"))
    floor = floor_seconds(model, workloads.WORKLOADS["chat"], Ceilings(3.1e12, 730e12))
    assert floor == pytest.approx(read / 3.1e12)


def test_a_random_model_needs_its_memory_only_once(monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", None)
    built, state_dict = set(), torch.nn.Module.state_dict

    def recording(self, *args, **kwargs):
        state = state_dict(self, *args, **kwargs)
        built.update(x.untyped_storage() for x in state.values())
        return state

    monkeypatch.setattr(torch.nn.Module, "state_dict", recording)
    sizes = {"hidden_size": 64, "vocab_size": 8, "num_hidden_layers": 1, "num_experts": 2}
    model = random_model("qwen-moe", torch.device("cpu"), **sizes)
    assert {x.data_ptr() for x in model.parameters()} <= {x.data_ptr() for x in built}


def test_floor_of_layers_with_heads_of_two_sizes_counted_by_hand():
    model = random_model("gemma-26b", torch.device("meta"), num_hidden_layers=6)
    floors = [
        floor_seconds(model, workloads.Workload((length,), 2), Ceilings(1, 1e30))
        for length in (900, 1000)
    ]
    assert floors[1] - floors[0] == pytest.approx(100 * 2 * 2 * (5 * 8 * 256 + 2 * 512), rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "workload", "seconds"),
    [
        ("8b", "batch", 1.79),
        ("8b", "ragged", 3.66),
        ("8b", "long", 1.12),
        ("1b", "rollouts", 0.245),
        ("1b", "beam", 0.102),
        ("moe", "chat", 0.54),
        ("moe", "batch", 2.12),
    ],
)
def test_floors_at_an_h100s_ceilings(shape, workload, seconds):
    model = random_model(shape, torch.device("meta"))
    floor = floor_seconds(model, workloads.WORKLOADS[workload], Ceilings(3.125e12, 730e12))
    assert floor == pytest.approx(seconds, rel=0.015)


@pytest.mark.parametrize(("name", "share"), [("fp8", 0.52), ("fp8-dynamic", 0.52), ("int4", 0.27)])
def test_the_floor_counts_quantised_weights_as_stored(name, share):
    pytest.importorskip("torchao")
    pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 8, "num_hidden_layers": 1}
    model, short = (
        random_model("1b", torch.device("cpu"), **sizes),
        workloads.Workload((2,), 2),
    )

    def floors():  # Of a card that is slow at reading, and of one that is slow at multiplying.
        return [floor_seconds(model, short, x) for x in (Ceilings(1, 1e9), Ceilings(1e9, 1))]

    reading, multiplying = floors()
    hfaccel.quantize(model, name)
    assert floors() == [pytest.approx(share * reading, rel=0.05), pytest.approx(multiplying)]
