"""`hfaccel bench`."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import GenerationConfig

from hfaccel.bench.floor import Ceilings, floor_seconds, measure_ceilings
from hfaccel.bench.measure import DEFAULT_ENGINES, ENGINES, environment, measure
from hfaccel.bench.models import SHAPES, random_model, saved_and_loaded
from hfaccel.bench.workloads import IMAGE_WORKLOADS, LARGE_WORKLOADS, WORKLOADS, Workload
from hfaccel.cli import CommandError
from hfaccel.cli.common import best_device, check_writable, load_model, whole_number
from hfaccel.cli.progress import Progress

FORMAT_VERSION = 1
_FLOOR = """
The floor is the least time in which this device could do a workload, a token
at a step, given its memory bandwidth and its speed at matrix products."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _glossary()
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    parser.add_argument(
        "--model", **several, help="a model below, a Hub name or a folder; default: 1b"
    )
    parser.add_argument(
        "--workload",
        **several,
        choices=[*WORKLOADS, *LARGE_WORKLOADS],
        help="default: all the standard ones on a GPU, chat on a CPU",
    )
    parser.add_argument(
        "--engine", **several, choices=ENGINES, help=f"default: {', '.join(DEFAULT_ENGINES)}"
    )
    parser.add_argument(
        "--repeats",
        type=whole_number,
        default=3,
        help="timed calls after the first, or 0 to time that one; default: 3",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON; with no FILE, print it",
    )


def _glossary() -> str:
    shapes = {name: shape.description for name, shape in SHAPES.items()}
    sections = {"models (published shapes, with random weights)": shapes}
    tables: dict[str, Mapping[str, Workload]] = {
        "standard workloads (on random prompts)": WORKLOADS,
        "workloads that run only when named": LARGE_WORKLOADS,
        "the workload that LlamaGen always runs": IMAGE_WORKLOADS,
    }
    for title, workloads in tables.items():
        sections[title] = {name: workload.description() for name, workload in workloads.items()}
    sections["engines"] = ENGINES
    lines = []
    for title, entries in sections.items():
        lines.append(f"{title}:")
        for name, text in entries.items():
            lines += textwrap.wrap(f"  {name:<21} {text}", 79, subsequent_indent=" " * 24)
        lines.append("")
    return "\n".join(lines) + _FLOOR


def run(arguments: argparse.Namespace) -> None:
    target = Path(arguments.json) if arguments.json not in (None, "-") else None
    if target:
        check_writable(target)
    device = best_device()
    workloads = arguments.workload or (list(WORKLOADS) if device.type == "cuda" else ["chat"])
    ceilings = measure_ceilings(device)
    document = {
        "format_version": FORMAT_VERSION,
        **environment(device),
        "ceilings": ceilings._asdict(),
        "repeats": arguments.repeats,
        "results": [],
    }
    engines = arguments.engine or DEFAULT_ENGINES
    plan = [(name, *_cases(name, workloads, engines)) for name in arguments.model or ["1b"]]
    progress = Progress(sum(len(workloads) * len(engines) for _, workloads, engines in plan))
    for cases in plan:
        for result in _run_model(*cases, device, arguments.repeats, ceilings, progress):
            document["results"].append(result)
            if target:  # Each time, so that an interrupted run keeps what it has measured.
                target.write_text(json.dumps(document, indent=1) + "\n")
    _print_table(document, sys.stderr if arguments.json == "-" else sys.stdout)
    if arguments.json == "-":
        print(json.dumps(document, indent=1))


def _cases(name: str, workloads: Any, engines: Any) -> tuple[Any, Any]:
    """Return a model's workloads and engines. LlamaGen has one workload, and no static cache."""
    if name in SHAPES and SHAPES[name].model_type == "llamagen":
        return IMAGE_WORKLOADS, [engine for engine in engines if engine in ("hfaccel", "stock")]
    return workloads, engines


def _run_model(
    name: str,
    workloads: Any,
    engines: Any,
    device: torch.device,
    repeats: int,
    ceilings: Ceilings,
    progress: Progress,
) -> Iterator[dict[str, Any]]:
    model = random_model(name, device) if name in SHAPES else load_model(name, device)
    if model.config.is_encoder_decoder:
        raise CommandError(f"{name!r} is an encoder-decoder model, for which there is no workload")
    model.generation_config = GenerationConfig()  # No EOS or sampling of the model's own.
    for workload_name in workloads:
        workload = (WORKLOADS | LARGE_WORKLOADS | IMAGE_WORKLOADS)[workload_name]
        floor = floor_seconds(model, workload, ceilings)
        timed_model = saved_and_loaded(model) if workload.is_reloaded else model
        for engine in engines:
            result = {"model": name, "workload": workload_name, "engine": engine}
            with progress.step(f"{name} {workload_name} {engine}"):
                timing = None
                with suppress(torch.OutOfMemoryError):
                    timing = measure(timed_model, workload, engine, repeats)
                progress.outcome = f"{timing.seconds:.3f} s" if timing else "out of memory"
            if not timing:
                yield result | {"floor_seconds": floor, "error": "out of memory"}
                continue
            floor = floor_seconds(model, timing.workload, ceilings)
            figures = {
                "floor_seconds": floor,
                "share_of_floor": floor / timing.seconds,
                "tokens_per_second": timing.workload.output_tokens / timing.seconds,
            }
            yield result | figures | timing.record()


def _print_table(document: dict[str, Any], file: Any) -> None:
    table = Table("model", "workload", "engine", box=None)
    for title in ("seconds", "tokens/s", "floor", "share of floor", "first call", "peak GiB"):
        table.add_column(title, justify="right")
    for result in document["results"]:
        names = [result["model"], result["workload"], result["engine"]]
        if "error" in result:
            table.add_row(*names, result["error"])
            continue
        if result["report"] and not result["report"]["accelerated"]:
            names[2] += " (fell back)"
        elif result["report"] and result["report"].get("graph_obstacle"):
            names[2] += " (no graphs)"
        peak = result["peak_memory_bytes"]
        table.add_row(
            *names,
            f"{result['seconds']:.3f}",
            f"{result['tokens_per_second']:.0f}",
            f"{result['floor_seconds']:.3f}",
            f"{result['share_of_floor']:.2f}",
            f"{result['first_call_seconds']:.2f}",
            "-" if peak is None else f"{peak / 2**30:.1f}",
        )
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items())
    bandwidth, rate = document["ceilings"].values()
    # Wide enough that no name or figure is ever cut short.
    console = Console(file=file, markup=False, emoji=False, highlight=False, width=1000)
    console.print(f"{document['device']}; {versions}")
    console.print(f"Ceilings: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.3g} TFLOP/s")
    console.print(table)
