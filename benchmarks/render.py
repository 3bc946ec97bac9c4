"""Rewrites the documents' tables and chart from results/: python benchmarks/render.py"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hfaccel.bench.workloads import WORKLOADS
from hfaccel.patches.call.plan import LIMITS, Saving

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
ALL_REDUCE_SECONDS = 15e-6  # Assumed, not measured.
HEADLINE_RUNS = ("workloads_h100", "bulk_h100")
SPEED_UP_DIGITS = {"stock_h100": 1, "vllm_h100": 2}
SAVINGS = {
    Saving.WAIT: "waves",
    Saving.LEAVE: "leaving",
    Saving.DRAFT: "drafts",
    Saving.SHARE: "shared steps",
    Saving.RUN_AHEAD: "running ahead",
}


def stored(name: str) -> Any:
    return json.loads((HERE / "results" / f"{name}.json").read_text())


def table(header: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [header.split("|"), ["---"] * len(header.split("|")), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def headline_results() -> dict[tuple[str, str], Any]:
    results = (result for name in HEADLINE_RUNS for result in stored(name)["results"])
    return {(x["model"], x["workload"]): x for x in results}


def workloads(*names: str) -> str:
    rows = []
    for x in (result for name in names for result in stored(name)["results"]):
        row = [f"`{x['model']}`", f"`{x['workload']}`", f"{x['seconds']:.3f}"]
        row += [f"{x['tokens_per_second']:,.0f}", f"{x['floor_seconds']:.3f}"]
        rows.append(
            [*row, f"**{x['share_of_floor']:.2f}**", f"{x['peak_memory_bytes'] / 2**30:.1f}"]
        )
    return table("Model|Workload|Seconds|Tokens/s|Floor, s|Share of floor|Peak GiB", rows)


def speed_up_over(result: dict[str, Any], digits: int) -> str:
    """Divide a peer's time by hfaccel's in the same run."""
    own = headline_results()[result["model"], result["workload"]]["seconds"]
    return f"{result['seconds'] / own:.{digits}f}×"


def peer(run: str, name: str) -> str:
    rows = (
        [
            f"`{x['model']}`",
            f"`{x['workload']}`",
            f"{x['seconds']:.2f}",
            speed_up_over(x, SPEED_UP_DIGITS[run]),
        ]
        for x in stored(run)["results"]
    )
    return table(f"Model|Workload|{name}, s|hfaccel's speed-up", rows)


def headline() -> str:
    speed_ups = {
        (run, x["model"], x["workload"]): speed_up_over(x, digits)
        for run, digits in SPEED_UP_DIGITS.items()
        for x in stored(run)["results"]
    }
    calls = {
        "chat": "One prompt",
        "batch": "A batch of 32",
        "rollouts": "RL rollouts, 8 × 8",
        "long": "A prompt of 16,384 tokens",
    }
    columns = [(run, model) for model in ("8b", "1b") for run in SPEED_UP_DIGITS]
    rows = ([y, *(speed_ups[*column, x] for column in columns)] for x, y in calls.items())
    return table("Speed-up|8B, over stock|8B, over vLLM|1B, over stock|1B, over vLLM", rows)


def generic() -> str:
    rows = []
    for x in stored("generic_h100")["results"]:
        seconds = x["seconds"]
        floor = x["floor_seconds"]
        stock = x["stock_seconds"]
        row = [f"`{x['model']}`", f"`{x['workload']}`", f"{seconds:.2f}", f"{floor / seconds:.2f}"]
        rows.append([*row, f"{stock:.2f}", f"{stock / seconds:.1f}×"])
    return table("Model|Workload|Seconds|Share of floor|Stock, s|Speed-up", rows)


def model_types(name: str) -> str:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for x in stored(name)["results"]:
        assert x["same_tokens"], x["type"]
        key = (x["executor"] or "none", "yes" if x["graphs"] else "no", x["reason"])
        groups.setdefault(key, []).append(x["type"])
    order = sorted(groups, key=lambda key: (key[0], key[1] == "no", key[2]))
    return table("Types|Executor|Graphs|Reason", ([", ".join(groups[x]), *x] for x in order))


def machine() -> str:
    run = stored("workloads_h100")
    bandwidth, rate = run["ceilings"].values()
    ceilings = f"{bandwidth / 1e12:.2f} TB/s and {rate / 1e12:.0f} TFLOP/s"
    return f"{setting_of(run)}. Measured ceilings: {ceilings}."


def compiled() -> str:
    rows = []
    for x in stored("compiled_h100")["results"]:
        row = [f"`{x['model']}`", f"`{x['workload']}`", f"{x['first_call_seconds']:.0f}"]
        rows.append([*row, f"{x['seconds']:.2f}", speed_up_over(x, 1)])
    return table("Model|Workload|Compiled, first call, s|Compiled, s|hfaccel's speed-up", rows)


def scenarios() -> str:
    run = stored("scenarios_h100")
    first, calls, lora, early = (
        run[x] for x in ("first_call", "random_calls", "lora", "early_end")
    )
    rows = {
        "First `chat` call of a process, Triton's cache empty": f"{first['empty_cache']:.1f} s",
        "The same, with the cache filled": f"{first['filled_cache']:.1f} s",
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


def family_accuracy() -> str:
    rows = (
        [f"`{x['model']}`", x["case"], f"{x['stock']:.4f}", f"{x['hfaccel']:.4f}"]
        for x in stored("family_accuracy_h100")["results"]
    )
    return table("Model|Case|Unpatched|Patched", rows)


def cpu() -> str:
    rows = (
        [f"`{x['case']}`", f"{x['time_ratio']:.2f}", f"{x['memory_ratio']:.2f}"]
        for x in stored("cpu")["results"]
    )
    return table("Case|Time|Peak memory", rows)


def same() -> str:
    run = stored("same_h100")
    changes = {
        "batch": "Each prompt alone, or all in one batch",
        "speculation": "Speculation off or on",
        "kv_memory": "One seed, with all free memory or with 32 MiB for KV",
    }
    rows = ([changes[x["change"]], f"{x['differ']} of {x['answers']}"] for x in run["results"])
    return f"{table('Compared|Answers that differ', rows)}\n\n{setting_of(run)}."


def perplexity() -> str:
    figures = stored("perplexity_h100")["perplexity"]
    rows = ([x, f"{y:.3f}", f"{y / figures['unquantised'] - 1:+.1%}"] for x, y in figures.items())
    return table("Weights and cache|Perplexity|Change", rows)


def weight_formats(run: str) -> str:
    rows = (
        [f"`{x['model']}`", x["format"], f"{x['bytes'] / 2**30:.2f}"]
        + [f"{WORKLOADS['chat'].new_tokens / x['chat_seconds']:.0f}", f"{x['batch_seconds']:.2f}"]
        for x in stored(run)["results"]
    )
    return table("Model|Format|Weights, GiB|`chat`, tokens/s|`batch`, s", rows)


def speculation() -> str:
    run = stored("speculation_h100")
    rows = []
    for x in run["results"]:
        plain = x["plain_seconds"]
        fast = x["speculating_seconds"]
        row = [f"`{x['model']}`" if x["case"] == "assist" else x["model"], f"`{x['case']}`"]
        row += [f"{x['plain_steps'] / x['steps']:.2f}", f"{plain:.3f}", f"{fast:.3f}"]
        rows.append([*row, f"{plain / fast:.2f}×", "yes" if x["same_tokens"] else "no"])
    header = "Model|Case|Plain steps per pass|Off, s|On, s|Speed-up|Same tokens"
    return f"{table(header, rows)}\n\n{setting_of(run)}."


def tokens_per_pass() -> str:
    x = stored("tokens_per_pass_cpu")
    row = [x["model"].partition("/")[2], x["nodes"], f"{x['tokens'] / x['passes']:.2f}"]
    return table("Model|Nodes in a tree|Tokens per pass", [row])


def vision() -> str:
    run = stored("vision_h100")
    parts = ("tower", "stock", "hfaccel")
    rows = ([x["rows"], *(f"{x['seconds'][y] * 1000:.0f}" for y in parts)] for x in run["results"])
    return f"{table('Rows|Tower, ms|Stock, ms|hfaccel, ms', rows)}\n\n{setting_of(run)}."


def agent() -> str:
    run = stored("agent_h100")
    rows = []
    for without, cached in zip(run["results"][::2], run["results"][1::2], strict=True):
        times = [f"{x['seconds']:.2f}" for x in (without, cached)]
        rows.append(
            [f"`{cached['model']}`", *times, f"{without['seconds'] / cached['seconds']:.2f}×"]
        )
    header = "Model|No prefix cache, s|With it, s|Speed-up"
    return f"{table(header, rows)}\n\n{setting_of(run)}."


def fp8_kv() -> str:
    run = stored("fewer_bytes_h100")["kv"]
    steps = {name: x["step_seconds"] for name, x in run.items()}
    rows = (
        [label, f"{steps[x] * 1000:.1f}", f"{steps['None'] / steps[x]:.2f}×"]
        + [f"{run[x]['peak_bytes'] / 2**30:.1f}"]
        for label, x in (("bf16", "None"), ("fp8", "fp8"))
    )
    return table("Cache|Decode step, ms|Speed-up|Peak GiB", rows)


def first_token() -> str:
    run = stored("fewer_bytes_h100")["first_token"]
    calls = {"uncached": "No prefix cache", "first": "First call", "second": "Second call"}
    rows = (
        [y, f"{run[x] * 1000:.0f}", f"{run['uncached'] / run[x]:.2f}×"] for x, y in calls.items()
    )
    return table("Call|First token, ms|Speed-up", rows)


def tensor_parallel() -> str:
    rows = []
    for x in stored("shard_times_h100")["results"]:
        kernels = 80 * x["layer_seconds"] + x["other_seconds"]
        sums = 162 * ALL_REDUCE_SECONDS
        times = [f"{seconds * 1000:.1f}" for seconds in (kernels, sums, kernels + sums)]
        rows.append([x["ranks"], f"{x['layer_seconds'] * 1e6:.0f}", *times])
    return table("GPUs|A layer's shard, µs|Kernels, ms|Collectives, ms|Estimated step, ms", rows)


def loaded() -> str:
    run = stored("loaded_h100")
    rows = []
    for x in run["results"]:
        seconds = x["seconds"]
        stock = x["stock_seconds"]
        ratios = [f"{seconds / x['plain_seconds']:.3f}×", f"{stock:.2f}", f"{stock / seconds:.1f}×"]
        rows.append([x["kernels"], f"{seconds:.3f}", *ratios])
    figures = table("Kernels|Seconds|Of the time without|Stock, s|Speed-up", rows)
    return f"{figures}\n\n{setting_of(run)}."


def short() -> str:
    run = stored("short_h100")
    rows = []
    for x in run["results"]:
        stock, *own = (x["seconds"][name] for name in ("stock", "hfaccel", "generic"))
        cells = [cell for time in own for cell in (f"{time * 1000:.1f}", f"{stock / time:.2f}×")]
        rows.append([f"`{x['model']}`", x["new_tokens"], f"{stock * 1000:.1f}", *cells])
    figures = table("Model|New tokens|Stock, ms|Fused, ms|Speed-up|Generic, ms|Speed-up", rows)
    return f"{figures}\n\n{setting_of(run)}."


def encoder_decoders() -> str:
    run = stored("encoder_decoders_h100")
    rows = []
    for x in run["results"]:
        stock, own = (x["seconds"][name] * 1000 for name in ("stock", "hfaccel"))
        case = [f"`{x['model']}`", "batch" if x["is_batch"] else "one row"]
        rows.append([*case, f"{stock:,.0f}", f"{own:,.0f}", f"{stock / own:.1f}×"])
    return f"{table('Model|Input|Stock, ms|hfaccel, ms|Speed-up', rows)}\n\n{setting_of(run)}."


def plain_calls() -> str:
    run = stored("plain_calls_h100")
    rows = []
    for x in run["results"]:
        stock, own = (x[name]["seconds"] * 1000 for name in ("stock", "hfaccel"))
        peaks = [f"{x[name]['peak_bytes'] / 2**30:.2f}" for name in ("stock", "hfaccel")]
        rows.append(
            [f"`{x['case']}`", f"{stock:,.0f}", f"{own:.0f}", f"{stock / own:.2f}×", *peaks]
        )
    header = "Case|Stock, ms|hfaccel, ms|Speed-up|Stock's peak, GiB|hfaccel's peak, GiB"
    return f"{table(header, rows)}\n\n{setting_of(run)}."


def whole_jobs() -> str:
    run = stored("whole_jobs_h100")
    names = {"grpo": "A GRPO step", "evaluation": "An lm-eval run"}
    rows = []
    for x in run["results"]:
        stock, own = (x[name]["seconds"] for name in ("stock", "hfaccel"))
        scores = (x[name].get("scores", {}).values() for name in ("stock", "hfaccel"))
        shown = [", ".join(f"{score:.3f}" for score in each) or "-" for each in scores]
        rows.append([names[x["job"]], f"{stock:.2f}", f"{own:.2f}", f"{stock / own:.2f}×", *shown])
    header = "Job|Stock, s|hfaccel, s|Speed-up|Stock's scores|hfaccel's scores"
    return f"{table(header, rows)}\n\n{setting_of(run)}."


def limits() -> str:
    rows = []
    for limit in LIMITS:
        lost = ", ".join(name for saving, name in SAVINGS.items() if saving in limit.forbids)
        effect = "Stock's loop" if Saving.OWN_LOOP in limit.forbids else f"No {lost}"
        rows.append([limit.case, limit.executor or "both", effect])
    return table("Case|Executor|Effect", rows)


def setting_of(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['device']}; {versions}"


def rendered(page: Path) -> str:
    blocks = {
        "headline": headline(),
        "machine": machine(),
        "workloads": workloads(*HEADLINE_RUNS),
        "stock": peer("stock_h100", "Stock"),
        "vllm": peer("vllm_h100", "vLLM"),
        "shapes": workloads("other_shapes_h100", "moe_h100", "large_h100"),
        "families": workloads("families_h100", "llamagen_h100"),
        "more_families": workloads("more_families_h100"),
        "scheduling": workloads("batching_h100", "threads_h100"),
        "loaded": loaded(),
        "short": short(),
        "encoder_decoders": encoder_decoders(),
        "plain_calls": plain_calls(),
        "whole_jobs": whole_jobs(),
        "limits": limits(),
        "speculation": speculation(),
        "tokens_per_pass": tokens_per_pass(),
        "vision": vision(),
        "agent": agent(),
        "family_accuracy": family_accuracy(),
        "compiled": compiled(),
        "scenarios": scenarios(),
        "real_model": real_model(),
        "accuracy": accuracy(),
        "cpu": cpu(),
        "same": same(),
        "perplexity": perplexity(),
        "weight_formats": weight_formats("packed_weights_h100"),
        "expert_formats": weight_formats("expert_formats_h100"),
        "generic": generic(),
        "model_types": model_types("model_types"),
        "encoder_decoder_types": model_types("encoder_decoder_types"),
        "fp8_kv": fp8_kv(),
        "first_token": first_token(),
        "tensor_parallel": tensor_parallel(),
    }
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def draw_chart() -> None:
    from matplotlib.figure import Figure

    engines = {
        "hfaccel": ("workloads_h100", "#1f6feb"),
        f"vLLM {stored('vllm_h100')['vllm']}": ("vllm_h100", "#e8930c"),
        "stock transformers": ("stock_h100", "#a8b1bb"),
    }
    figure = Figure((9, 4.7), layout="constrained")
    for axes, model in zip(figure.subplots(1, 2, sharey=True), ("8b", "1b"), strict=True):
        results = [x for x in stored("workloads_h100")["results"] if x["model"] == model]
        for number, (name, (run, colour)) in enumerate(engines.items()):
            timed = {x["workload"]: x for x in stored(run)["results"] if x["model"] == model}
            shares = {
                index + 0.28 * (number - 1): (x | own)["floor_seconds"] / own["seconds"]
                for index, x in enumerate(results)
                if (own := timed.get(x["workload"]))
            }
            bars = axes.barh([*shares], [*shares.values()], 0.28, label=name, color=colour)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(results)), [x["workload"] for x in results])
        axes.set(xlim=(0, 1), ylim=(6.6, -0.6), title=f"Llama {model.upper()} shape on an H100")
        axes.set_xlabel("share of the card's limit (1 is the most possible)")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(DOCS / "performance.png", dpi=110)


if __name__ == "__main__":
    for page in (HERE.parent / "README.md", *DOCS.glob("*.md")):
        page.write_text(rendered(page), encoding="utf-8")
    draw_chart()
