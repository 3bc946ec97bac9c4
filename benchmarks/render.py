"""Rewrites docs/performance.md's tables and chart from results/: python benchmarks/render.py"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"


def stored(name: str) -> Any:
    return json.loads((HERE / "results" / f"{name}.json").read_text())


def table(header: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [header.split("|"), ["---"] * len(header.split("|")), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def stock_seconds() -> dict[tuple[str, str], float]:
    return {(x["model"], x["workload"]): x["seconds"] for x in stored("stock_h100")["results"]}


def workloads(*names: str, with_stock: bool = False) -> str:
    rows, stock = [], stock_seconds()
    for x in (result for name in names for result in stored(name)["results"]):
        row = [f"`{x['model']}`", f"`{x['workload']}`", f"{x['seconds']:.3f}"]
        row += [f"{x['tokens_per_second']:,.0f}", f"{x['floor_seconds']:.3f}"]
        row += [f"**{x['share_of_floor']:.2f}**", f"{x['peak_memory_bytes'] / 2**30:.1f}"]
        if with_stock:
            slow = stock.get((x["model"], x["workload"]))
            row += [f"{slow:.2f}", f"{slow / x['seconds']:.1f}×"] if slow else ["-", "-"]
        rows.append(row)
    header = "Model|Workload|Seconds|Tokens/s|Floor, s|Share of floor|Peak GiB"
    return table(header + "|Stock, s|Speed-up" * with_stock, rows)


def machine() -> str:
    run = stored("workloads_h100")
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    bandwidth, rate = run["ceilings"].values()
    ceilings = f"{bandwidth / 1e12:.2f} TB/s and {rate / 1e12:.0f} TFLOP/s"
    return f"{run['device']}; {versions}. Measured ceilings: {ceilings}."


def scenarios() -> str:
    run = stored("scenarios_h100")
    first, calls, lora, early = (
        run[x] for x in ("first_call", "random_calls", "lora", "early_end")
    )
    rows = {
        "First `chat` call of a process, Triton's cache empty": f"{first['empty_cache']:.1f} s",
        "The same, cache filled": f"{first['filled_cache']:.1f} s",
        "30 calls of 1 to 64 prompts of up to 512 tokens, 64 new each": f"{calls['first']:.1f} s",
        "The same 30 again": f"{calls['repeated']:.1f} s",
        "Memory still allocated after them, weights aside": f"{calls['kept_bytes'] >> 20} MiB",
        "`chat` with an unmerged rank-16 LoRA on all seven projections": (
            f"{lora['with']:.2f} s, {lora['with'] / lora['without']:.2f}× the time without"
        ),
        "EOS at the first token, `max_new_tokens` 16 and 100,000": (
            f"{early['16'] * 1000:.0f} ms and {early['100000'] * 1000:.0f} ms"
        ),
    }
    return table("Case|Result", rows.items())


def real_model() -> str:
    rows = []
    for name, where in (("real_model_h100", "H100, bf16"), ("real_model_cpu", "2 CPU cores, fp32")):
        for case in ("one_prompt", "eight_prompts"):
            slow, fast = (stored(name)[case][f"{x}_seconds"] for x in ("stock", "hfaccel"))
            times = [f"{slow:.2f}", f"{fast:.3f}", f"{slow / fast:.2f}×"]
            rows.append([where, case.replace("_", " "), *times])
    return table("Device|Case|Stock, s|hfaccel, s|Speed-up", rows)


def accuracy() -> str:
    arctic = stored("arctic_accuracy_h100")
    errors = {
        "SmolLM2-135M-Instruct, 128 tokens": stored("real_model_h100")["logit_error"],
        "`arctic-2l`, 256 tokens": arctic["one_row"],
        "`arctic-2l`, 32 rows of 32 tokens": arctic["32_rows"],
    }
    rows = ([case, f"{x['stock']:.4f}", f"{x['hfaccel']:.4f}"] for case, x in errors.items())
    return table("Model|Unpatched|Patched", rows)


def kernels() -> str:
    rows = []
    for x in stored("per_kernel_h100")["results"]:
        time, rate = x["microseconds"], "-"
        if "bytes" in x:
            rate = f"{x['bytes'] / time / 1e6:.2f} TB/s"
        elif "flops" in x:
            rate = f"{x['flops'] / time / 1e6:.0f} TFLOP/s"
        peer = [x["peer"], f"{x['peer_microseconds']:.1f}"] if "peer" in x else ["-", "-"]
        rows.append([x["kernel"], x["case"], f"{time:.1f}", rate, *peer])
    return table("Kernel|Case|µs|Rate|Peer|Peer, µs", rows)


def rendered_page() -> str:
    blocks = {
        "machine": machine(),
        "workloads": workloads("workloads_h100", with_stock=True),
        "shapes": workloads("other_shapes_h100", "moe_h100", "large_h100"),
        "scenarios": scenarios(),
        "real_model": real_model(),
        "accuracy": accuracy(),
        "kernels": kernels(),
    }
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def draw_chart() -> None:
    from matplotlib.figure import Figure

    figure, stock = Figure((9, 3.3), layout="constrained"), stock_seconds()
    for axes, model in zip(figure.subplots(1, 2, sharey=True), ("8b", "1b"), strict=True):
        results = [x for x in stored("workloads_h100")["results"] if x["model"] == model]
        slow = [x["floor_seconds"] / stock.get((model, x["workload"]), 1e999) for x in results]
        fast = [x["share_of_floor"] for x in results]
        for name, shares, shift, colour in (
            ("hfaccel", fast, -0.2, "#1f6feb"),
            ("stock transformers", slow, 0.2, "#a8b1bb"),
        ):
            places = [index + shift for index in range(len(shares))]
            bars = axes.barh(places, shares, 0.4, label=name, color=colour)
            labels = [f"{share:.2f}" if share else "not measured" for share in shares]
            axes.bar_label(bars, labels, padding=2, fontsize=8)
        axes.set_yticks(range(len(results)), [x["workload"] for x in results])
        axes.set(xlim=(0, 1), ylim=(6.6, -0.6), title=f"Llama {model.upper()} shape on an H100")
        axes.set_xlabel("share of the card's limit (1 is the most possible)")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=8)
    figure.savefig(PAGE.with_name("performance.png"), dpi=110)


if __name__ == "__main__":
    PAGE.write_text(rendered_page(), encoding="utf-8")
    draw_chart()
