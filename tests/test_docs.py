"""The documents agree with the stored results and the code."""

import ast
import graphlib
import re
import runpy
import shlex
from pathlib import Path

import pytest

import hfaccel
from hfaccel.cli import main
from tests.helpers.pairs import build_model, prompts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = ROOT / "docs" / "architecture.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def snippets(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@each_page
def test_tables_are_rendered_from_the_stored_results(page):
    render = runpy.run_path(str(ROOT / "benchmarks" / "render.py"))
    assert render["rendered"](page) == page.read_text(encoding="utf-8")


def test_the_readme_repeats_the_tables_figures():
    readme, *manual = (page.read_text(encoding="utf-8") for page in PAGES)

    def row(start, table=""):
        lines = "".join(manual).partition(f"<!-- {table}")[2].splitlines()
        line = next(x for x in lines if x.startswith(f"| {start} |"))
        return re.findall(r"\d[\d.]*", line.removeprefix(f"| {start}"))

    _, rate, _, share, _ = row("`8b` | `chat`", "workloads")
    first_call = row("First `chat` call of a process, Triton's cache empty")[0]
    cold = f"{float(first_call):.0f}"
    headline = readme.partition("On an H100")[2].partition("**Same answers.**")[0]
    headline = re.sub("<!-- headline.*<!-- end -->", "", headline, flags=re.S)
    figures = re.findall(r"(?<=\s)\d+(?:\.\d+)?\b", headline)
    plain, packed = (float(row(f"`8b` | {name}")[1]) for name in ("bf16", "int4"))
    percent = f"{100 * float(share):.0f}"
    drafts = (f"{float(row(f'grown | `{x}`')[3]):.1f}" for x in ("free", "edit"))
    four_bits = ["4", f"{packed / plain:.1f}"]
    grpo = f"{float(row('A GRPO step')[2]):.0f}"
    assert figures == [rate, percent, *drafts, *four_bits, grpo, cold]


@pytest.mark.parametrize("page", [x for x in PAGES if snippets(x, "python")], ids=lambda x: x.name)
def test_python_snippets_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for snippet in snippets(page, "python"):
        if "quantize(" in snippet:
            pytest.importorskip("torchao")
        names = {"hfaccel": hfaccel, "model": build_model(), "inputs": prompts(9, 4)}
        exec(snippet, names)
        hfaccel.patch(names["model"], strict=True).generate(max_new_tokens=2)
        assert hfaccel.report(names["model"]).accelerated


@each_page
def test_commands_parse_and_the_files_that_are_named_exist(page, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for line in "".join(snippets(page, "sh")).splitlines():
        if match := re.match(r"(?:scripts/)?hfaccel (\w+ .*)", line):
            arguments, parsed = shlex.split(match[1], comments=True), []
            monkeypatch.setattr(f"hfaccel.cli.{arguments[0]}.run", parsed.append)
            assert main(arguments) == 0 and parsed
    for path in re.findall(r"\b(?:benchmarks|examples|hfaccel|scripts|tests)/[\w/.]*\w", text):
        assert (ROOT / path).exists(), path
    for path in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / path).exists(), path


LAYOUT = [
    *("cli", "bench", "api", "patches", "patches.modes", "patches.call", "patches.cache"),
    *("patches.model", "patches.compat", "engine", "executors", "distributed", "models"),
    *("quantization", "cache", "kernels", "inspection", "guards", "equivalents", "forks", "errors"),
    "pickle_aliases",
]


def test_the_architecture_pages_names_are_where_it_says():
    rows = re.findall(
        r"^\| .*? \| `(\w+)`.* \| `(hfaccel/\S+\.py)`", ARCHITECTURE.read_text(), re.M
    )
    assert len(rows) >= 3
    for name, path in rows:
        assert re.search(rf"\b{name}\b", (ROOT / path).read_text()), (name, path)


def test_the_engine_and_the_kernels_know_no_family_and_no_padding():
    for package in ("engine", "cache", "kernels"):
        for path in (ROOT / "hfaccel" / package).glob("**/*.py"):
            words = r"import transformers|from transformers|executors\.fused|Solar|attention_mask"
            assert not re.search(words, path.read_text("utf-8")), path


def imports_by_module():
    """Map each module to the project's modules that it imports, wherever in its code."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "hfaccel").glob("**/*.py")
    }
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                names |= {name if name in paths else node.module for name in members}
        found[module] = names & paths.keys() - {"hfaccel"}
    return found


def test_imports_point_one_way():
    def place(module):
        return max(i for i, x in enumerate(LAYOUT) if f"{module}.".startswith(f"hfaccel.{x}."))

    for module, imported in imports_by_module().items():
        if module not in ("hfaccel", "hfaccel.__main__"):
            assert all(place(other) >= place(module) for other in imported), module


def test_no_files_import_one_another():
    graphlib.TopologicalSorter(imports_by_module()).prepare()
