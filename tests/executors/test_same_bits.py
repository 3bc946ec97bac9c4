"""Random schedules of the same rows give the same logits, bit for bit.

HFACCEL_TEST_DRAWS sets how many schedules are drawn for each model. On a GPU a long run also finds
races. Triton's interpreter is slow, so it gets fewer and shorter rows.
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch

import hfaccel
from hfaccel.cache import shared_prefix
from hfaccel.engine import free_loop, memory, scheduler
from hfaccel.engine.drafts.forest import Forest
from hfaccel.engine.engine import Engine
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.executors.fused import bits
from hfaccel.kernels import runtime
from hfaccel.kernels.attention import segments
from tests.helpers.cards import has_fast_dot
from tests.helpers.models import ON_GPU, TINY
from tests.helpers.pairs import (
    DEVICE,
    FAMILIES,
    PAD,
    WITH_LOGITS,
    add_lora,
    build_model,
    build_pair,
    check_scenario,
    generate,
    prompts,
)
from tests.helpers.trees import path_of

pytest.importorskip("triton")

NUM_DRAWS = int(os.environ.get("HFACCEL_TEST_DRAWS", 6 if ON_GPU else 3))
LENGTHS = (1, 2, 7, 60, 64, 140, 250, 530, 600) if ON_GPU else (1, 62, 70)
NEW_TOKENS = 20 if ON_GPU else 4
NARROW = {"num_hidden_layers": 1, "intermediate_size": 32, "num_attention_heads": 2}
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
PACKABLE = {"hidden_size": 256, "intermediate_size": 1152}


class Model(NamedTuple):
    family: str
    dtype: torch.dtype = torch.bfloat16 if ON_GPU else torch.float16
    settings: dict = {}  # noqa: RUF012 - never written to
    scheme: str | None = None
    has_lora: bool = False
    options: dict = {}  # noqa: RUF012 - never written to

    @property
    def has_two_forms(self):
        tiny = TINY.get(self.family, {})
        return bool(self.options or tiny.keys() & {"kv_lora_rank", "linear_num_key_heads"})


def cases():
    def case(name, model, *marks):
        return pytest.param(model, id=name, marks=marks)

    slow, gpu = pytest.mark.exhaustive, pytest.mark.gpu
    yield case("narrow", Model("llama", torch.float16, NARROW | {"num_key_value_heads": 1}))
    for family in FAMILIES:
        is_typical = family in ("qwen3_5", "gpt_oss", "deepseek_v3")
        yield case(family, Model(family), slow, *([] if is_typical else [gpu]))
    yield case("window", Model("mistral", settings={"sliding_window": 300}), gpu)
    yield case("fp16", Model("qwen3_moe", torch.float16), gpu)
    yield case("fp16-recurrent", Model("qwen3_5", torch.float16), gpu, slow)
    yield case("wide", Model("qwen3", settings=WIDE | {"num_key_value_heads": 4}), gpu)
    yield case("lora", Model("llama", has_lora=True), gpu)
    yield case("fp8-kv", Model("llama", options={"kv_cache": "fp8"}), gpu, slow)
    for scheme in ("fp8", "int8", "int4", "fp8-dynamic"):
        yield case(scheme, Model("llama", settings=PACKABLE, scheme=scheme), gpu, slow)
    yield case("int4-lora", Model("llama", torch.float16, PACKABLE, "int4", True), gpu, slow)
    for scheme in ("fp8", "int4", "deepspeed-fp6"):
        sizes = {"hidden_size": 256, "intermediate_size": 128}
        yield case(f"{scheme}-experts", Model("mixtral", settings=sizes, scheme=scheme), gpu, slow)


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    if not has_fast_dot():
        pytest.skip("on Turing most products are torch's")
    monkeypatch.setattr(runtime, "triton_runs_on", lambda device: True)
    if not ON_GPU:
        monkeypatch.setattr(segments, "SEGMENT_SIZE", 128)


class Rows:
    """Prompts, with the answer and the logits that each gets alone."""

    def __init__(self, model):
        self.model = model
        draw = random.Random(0)
        text = [draw.randrange(3, 9) for _ in range(max(LENGTHS))]  # It has something to draft.
        self.prompts = [text[: length - 1] + [10 + i] for i, length in enumerate(LENGTHS)]
        hfaccel.patch(model, speculate=False, **model.test_options)
        outputs = [self.generate([prompt], **WITH_LOGITS) for prompt in self.prompts]
        assert not any("rounding" in note for note in hfaccel.report(model).notes)
        self.texts = [output.sequences[0].tolist() for output in outputs]
        self.logits = {
            tuple(text[: len(text) - NEW_TOKENS + step]): logits[0]
            for text, output in zip(self.texts, outputs, strict=True)
            for step, logits in enumerate(output.logits)
        }
        assert all(logits.isfinite().all() for logits in self.logits.values())
        self.num_compared = 0

    def generate(self, prompts, padding=0, new_tokens=NEW_TOKENS, **options):
        width = max(map(len, prompts)) + padding
        ids = torch.tensor([[PAD] * (width - len(x)) + x for x in prompts], device=DEVICE)
        mask = torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts], device=DEVICE)
        return self.model.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=new_tokens, **options
        )

    def compare(self, text, logits):
        self.num_compared += 1
        assert torch.equal(logits.float(), self.logits[tuple(text)]), f"after {len(text)} tokens"


def check_call(rows, chosen, num_given, padding, in_step):
    """Answer some rows, whose prompts include their answers' first `num_given` tokens."""
    count = NEW_TOKENS - num_given
    texts = [rows.texts[row] for row in chosen]
    prompts = [text[:-count] for text in texts]
    output = rows.generate(prompts, padding, count, **(WITH_LOGITS if in_step else {}))
    for step, logits in enumerate(output.logits if in_step else ()):
        for text, own in zip(texts, logits, strict=True):
            rows.compare(text[: len(text) - count + step], own)
    sequences = output.sequences if in_step else output
    assert sequences[:, -count:].tolist() == [text[-count:] for text in texts]


def check_schedule(rows, draw, has_two_forms, monkeypatch):
    model = rows.model
    count = draw.choice([1, 1, 1, 2, 3, 5, 12, 40, 140] if ON_GPU else [1, 3])
    chunk = draw.choice([33, 100, 700, 8192, 8192])  # Many rows in small passes would take long.
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", chunk * (1 if count <= 3 else count // 2))
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", draw.choice([2 + count // 2, 1024, 1024]))
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", draw.choice([0, 0, 1 << 40]))
    chosen = draw.choices(range(len(LENGTHS)), k=count)
    if draw.random() < 0.5:  # Equal rows share their blocks.
        chosen.sort()
    in_step = draw.random() < 0.3
    has_threads = draw.random() < 0.2
    is_tight = not in_step and count <= 5 and draw.random() < 0.4
    hfaccel.patch(
        model,
        speculate=draw.random() < 0.5,
        prefix_cache=draw.choice([None, "64MiB"]),
        batch_threads=has_threads,
        kv_memory=int(rows.longest_bytes * draw.uniform(1.3, 2.2)) if is_tight else None,
        **model.test_options,
    )
    num_given = 0 if has_two_forms else draw.choice([0, draw.randrange(NEW_TOKENS)])
    parts = [chosen[start::3] for start in range(min(count, 3))] if has_threads else [chosen]
    padding = draw.choice([0, 0, 5])
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(lambda part: check_call(rows, part, num_given, padding, in_step), parts))


def compare_trees(rows, texts, draft, logits):
    """Compare each node that lies on its row's answer."""
    trees = draft.trees.to(torch.device("cpu"))
    for node, row in enumerate(np.arange(len(texts)).repeat(draft.sizes)):
        if seq_len := int(trees.seq_lens[node]):
            drafts = trees.tokens[path_of(trees, node)].tolist()
            text = (*texts[row][: seq_len - len(drafts)], *drafts)
            if text in rows.logits or len(drafts) == 1:
                rows.compare(text, logits[node])


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("case", list(cases()))
def test_any_schedule_gives_the_same_bits(case, monkeypatch):
    model = build_model(case.family, **TINY.get(case.family, {}) | case.settings).to(case.dtype)
    for module in model.modules():  # As DeepSeek's and GLM's are loaded.
        if type(module).__name__.endswith("TopkRouter"):
            module.float()
    if case.scheme:
        hfaccel.quantize(model, case.scheme)
    if case.has_lora:
        model = add_lora(model)
    model.test_options = case.options
    rows = Rows(model)
    rows.longest_bytes = hfaccel.report(model).peak_kv_bytes

    # The free loop shows its logits to nobody but the sampler.
    sampled = []
    sample_slots = free_loop.sample_slots

    def recording(logits, slots, earlier):
        for sequence, logit_row in zip(*slots, strict=True):
            known = sequence.prompt_len + sequence.num_answered
            sampled.append((sequence.ids, known, logits[logit_row].clone()))
        return sample_slots(logits, slots, earlier)

    def recording_trees(self, draft, logits, sampler):
        verified.append(([x.ids for x in self.sequences], draft, logits.clone()))
        return accept(self, draft, logits, sampler)

    verified, accept = [], Forest.accept
    monkeypatch.setattr(free_loop, "sample_slots", recording)
    monkeypatch.setattr(Forest, "accept", recording_trees)
    for seed in range(NUM_DRAWS):
        print("seed", seed)
        check_schedule(rows, random.Random(f"{case} {seed}"), case.has_two_forms, monkeypatch)
        for ids, known, logits in sampled:
            rows.compare(ids[:known], logits)
        for texts, draft, logits in verified:
            compare_trees(rows, texts, draft, logits)
        sampled.clear()
        verified.clear()
    assert rows.num_compared >= NUM_DRAWS


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5"])
def test_a_preempted_answer_is_decoded_again_and_not_prefilled(family, monkeypatch):
    """It runs on the references, which are quick, and compares with stock in fp32."""
    monkeypatch.setattr(runtime, "triton_runs_on", lambda device: False)
    monkeypatch.setattr(bits, "why_bits_vary", lambda spec, calls_head: None)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 45)
    chunks = []
    run_prefill = PagedRunner.run_prefill

    def recording(self, step, tokens):
        for sequence, count in zip(step.prompts.sequences, step.prompts.query_lens, strict=True):
            chunks.append((sequence.seq_len + count, sequence.prompt_len, sequence.num_answered))
        return run_prefill(self, step, tokens)

    monkeypatch.setattr(PagedRunner, "run_prefill", recording)
    pair = build_pair(family, **TINY[family])
    call = {**prompts(50, 60, 30, 55), "max_new_tokens": 150, "do_sample": True}
    generate(pair.fast, **call)
    hfaccel.patch(pair.fast, kv_memory=hfaccel.report(pair.fast).peak_kv_bytes * 6 // 10)
    check_scenario(pair, lambda model: generate(model, **call))
    assert any(num_answered > 1 for _, _, num_answered in chunks)
    multiple = 32 if family == "qwen3_5" else 1
    assert all(end == last or (end < last and end % multiple == 0) for end, last, _ in chunks)


@pytest.mark.parametrize("executor", ["fused", "generic"])
def test_free_memory_does_not_move_a_batch_that_fits(executor, monkeypatch):
    monkeypatch.setattr(runtime, "triton_runs_on", lambda device: False)
    monkeypatch.setattr(memory, "SURELY_FREE_BYTES", 0)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 100)
    schedules = []
    launch = Engine.launch

    def recording(self, step, *others):
        parts = (step.prompts, step.decodes)
        schedules[-1].append([x and [y.seq_len for y in x.sequences] for x in parts])
        return launch(self, step, *others)

    monkeypatch.setattr(Engine, "launch", recording)
    for free in (1 << 40, 64 << 20):
        monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
        schedules.append([])
        model = hfaccel.patch(build_model(), executor=executor)
        generate(model, **prompts(50, 60, 30, 55, 9), max_new_tokens=20)
    assert len(schedules[0]) >= 19 and schedules[0] == schedules[1]


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.float(), "fp32"),
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "head"),
        (
            lambda model: setattr(model.model.layers[0].mlp.up_proj, "__class__", Doubling),
            "layers",
        ),
        (lambda model: None, None),
    ],
    ids=["fp32", "head", "layer", "none"],
)
def test_a_note_says_where_the_bits_may_vary(change, cause):
    model = build_model(**NARROW, num_key_value_heads=1).half()
    change(model)
    generate(hfaccel.patch(model), **prompts(2), max_new_tokens=1)
    report = hfaccel.report(model)
    notes = [note for note in report.notes if note.startswith("rounding may depend")]
    assert report.executor == "fused" and (cause in notes[0] if cause else not notes)
