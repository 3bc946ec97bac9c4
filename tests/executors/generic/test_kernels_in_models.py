"""Whole models on the generic executor's Triton kernels; on a CPU, under the interpreter."""

import pytest
import torch

import hfaccel
from hfaccel.executors.generic import executor, fusion
from hfaccel.kernels.attention.masked import masked_attention
from hfaccel.kernels.generated import GeneratedKernel
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers.pairs import WITH_LOGITS, assert_same, generate
from tests.helpers.tiny_models import text_model, text_prompts

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture(autouse=True)
def triton_anywhere(monkeypatch):
    monkeypatch.setattr(executor, "triton_runs_on", lambda device: True)


def launches(model):
    (plan,) = PATCH_STATES[model].graphs.plans.values()
    return [operation.function for operation in plan.program.operations]


@pytest.mark.parametrize("lengths", [(17, 3), pytest.param((18,), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        "gemma3_text",
        *(
            pytest.param(kind, marks=pytest.mark.gpu)  # They would take minutes to interpret.
            for kind in ("deepseek_v2", "gpt_oss", "qwen3_5_text", "phi", "gpt2", "falcon")
        ),
    ],
)
def test_logits_are_stocks(kind, lengths):
    small = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = text_model(kind, **small if kind == "gemma3_text" else {})
    options = text_prompts(*lengths) | WITH_LOGITS | {"max_new_tokens": 5}
    expected = generate(model, **options)
    actual = generate(hfaccel.patch(model, executor="generic"), **options)
    assert_same((actual.sequences, actual.logits), (expected.sequences, expected.logits))
    report = hfaccel.report(model)
    assert (report.cuda_graph, report.backend) == (True, "triton"), report
    assert any(isinstance(function, GeneratedKernel) for function in launches(model))
    assert torch.ops.aten.native_layer_norm.default not in launches(model)


@pytest.mark.gpu
def test_recurrent_state_that_counts_as_large(monkeypatch):
    monkeypatch.setattr(fusion, "MIN_REPEATED_NUMEL", 1024)
    test_logits_are_stocks("qwen3_5_text", (17, 3))


@pytest.mark.gpu
def test_a_llama_layer_takes_ten_launches():
    counts, dtype = [], torch.float16  # In fp32, torch's attention may be many operations.
    for num_layers in (2, 3):
        model = text_model("llama", num_hidden_layers=num_layers).to(dtype)
        generate(hfaccel.patch(model, executor="generic"), **text_prompts(4), max_new_tokens=6)
        counts.append(len(launches(model)))
        assert launches(model).count(masked_attention) == num_layers
    assert counts[1] - counts[0] <= 10
