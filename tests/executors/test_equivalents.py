"""Known equivalents count as the code that they replace. Any other kernel is the user's code."""

import copy
import inspect
import sys
import threading
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere import modeling_cohere

import hfaccel
from hfaccel.equivalents import package_kernel_cell
from hfaccel.executors.generic.references import References
from hfaccel.patches.modes.batching.manager import BatchingManager
from tests.helpers.changes import calling
from tests.helpers.hub import (
    DownloadedLayer,
    count_kernels,
    hub_is_reachable,
    needs_default_kernels,
)
from tests.helpers.liger import liger_applied
from tests.helpers.models import TINY
from tests.helpers.pairs import (
    DEVICE,
    FAMILIES,
    WITH_LOGITS,
    Pair,
    build_model,
    build_pair,
    check,
    check_scenario,
    generate,
    prompts,
)
from tests.helpers.tiny_models import image_prompts, text_model, text_prompts, vision_model

pytestmark = pytest.mark.usefixtures("graphs")


def some(quick, everything):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.exhaustive) for x in everything]


def assert_in_graphs(model, executor):
    report = hfaccel.report(model)
    assert (report.executor, report.cuda_graph) == (executor, True), report


def bindings(model):
    funcs = [x for m in model.modules() for x in vars(m).get("_kernel_funcs", {}).values()]
    return [(list(vars(x)), vars(x).get("forward")) for x in (*model.modules(), *funcs)]


def check_both_executors(pair, inputs):
    before = bindings(pair.fast)
    for executor in ("fused", "generic"):
        hfaccel.patch(pair.fast, executor=executor, strict=True)
        check(pair, **inputs, max_new_tokens=7)
        assert_in_graphs(pair.fast, executor)
    assert [x[1] for x in bindings(pair.fast)] == [x[1] for x in before]


# Kernels from the Hub


@needs_default_kernels
@pytest.mark.parametrize("family", some({"llama", "qwen3_5"}, FAMILIES))
def test_every_family_as_it_is_loaded(family, tmp_path):
    hfaccel.register_models()
    build_model(family, **TINY.get(family, {})).save_pretrained(tmp_path)
    pair = Pair(*(FAMILIES[family].from_pretrained(tmp_path, device_map=DEVICE) for _ in range(2)))
    assert count_kernels(pair.fast)
    check(Pair(pair.stock, hfaccel.patch(pair.fast)), **prompts(9, 4))
    assert_in_graphs(pair.fast, "fused")


@needs_default_kernels
@pytest.mark.parametrize(
    "kind", some({"lfm2"}, ["lfm2", "gpt2", "phi", "cohere2", "nemotron_h", "qwen3_5_text"])
)
def test_generic_models_keep_their_graphs(kind):
    pair = Pair(text_model(kind), hfaccel.patch(text_model(kind), executor="generic"))
    before = bindings(pair.fast)
    assert count_kernels(pair.fast)
    check(pair, **text_prompts(9, 4), stopping_criteria=[lambda ids, scores: ids[:, -1] < 0])
    assert_in_graphs(pair.fast, "generic")
    assert bindings(pair.fast) == before


@needs_default_kernels
def test_they_survive_train_eval_and_copies_and_continuous_batching_stays_ours(pair):
    fast = hfaccel.patch(copy.deepcopy(pair.fast).train().eval(), strict=True)
    assert count_kernels(fast)
    check(Pair(pair.stock, fast), **prompts(9, 4))
    assert_in_graphs(fast, "fused")
    assert type(fast.init_continuous_batching()) is BatchingManager


class Doubles(torch.nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return 2 * type(self).forward(self, hidden_states)


def unrotated(self, q, k, *args, **kwargs):
    return q, k


def _choose_a_kernel(model):
    import kernels

    mine = kernels.LayerRepository("somebody/norms", layer_name="Doubles", version=1)
    with (
        hub_is_reachable(lambda repository: Doubles if repository == mine else DownloadedLayer),
        kernels.use_kernel_mapping({"RMSNorm": {"cuda": mine}}),
    ):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cuda")


def _set_a_forward(model):
    model.model.norm.forward = MethodType(Doubles.forward, model.model.norm)


def _borrow_a_forward(model):
    model.model.norm.forward = model.model.layers[0].input_layernorm.forward


def _rope_entry(model):
    return model.model.layers[1].self_attn._kernel_funcs["rotary_pos_emb"]


def _replace_an_entry(model):
    entry = type(modeling_cohere.apply_rotary_pos_emb)
    entry = entry() if issubclass(entry, torch.nn.Module) else _Unrotated()
    model.model.layers[1].self_attn._kernel_funcs["rotary_pos_emb"] = entry


def _set_an_entrys_forward(model):
    _rope_entry(model).forward = MethodType(unrotated, _rope_entry(model))


def _hook_an_entry(model):
    _rope_entry(model).register_forward_hook(lambda module, args, output: args[:2])


class _Unrotated(torch.nn.Module):
    forward = unrotated


USERS_KERNELS = [
    *(_choose_a_kernel, _set_a_forward, _borrow_a_forward),
    *(_replace_an_entry, _set_an_entrys_forward, _hook_an_entry),
]


@needs_default_kernels
@pytest.mark.parametrize("change", USERS_KERNELS)
@pytest.mark.parametrize("executor", [None, "generic"])
@pytest.mark.parametrize("when", ["between calls", "during a call"])
@pytest.mark.pairwise
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_kernel_of_the_users_runs(change, executor, when):
    def scenario(model):
        options = prompts(9, 4) | WITH_LOGITS
        before = generate(model, **options).logits[-1]
        if when == "between calls":
            change(model)
        else:
            options |= calling("criterion", {4: lambda: change(model)})
        after = generate(model, **options).logits
        assert (after[-1] - before).abs().max() > 0.1
        return after

    pair = Pair(build_model(), hfaccel.patch(build_model(), executor=executor))
    check_scenario(pair, scenario, may_fall_back=True)
    assert hfaccel.report(pair.fast).executor != "fused"


@needs_default_kernels
def test_another_thread_gets_the_models_own_kernel_during_a_trace():
    threads = []

    class Notes(DownloadedLayer):
        def forward(self, *args, **kwargs):
            threads.append(threading.current_thread().name)
            return DownloadedLayer.forward(self, *args, **kwargs)

    with hub_is_reachable(lambda repository: Notes):
        model, x = build_model(), torch.ones(64, device=DEVICE)
        with References(model).in_place():
            model.model.norm(x)
            other = threading.Thread(target=model.model.norm, args=(x,), name="other")
            other.start()
            other.join()
    assert threads == ["other"]


# flash-linear-attention, causal-conv1d and mamba-ssm


def outside_the_dispatcher(reference):
    """Make a kernel that writes its results, and any state, where a trace cannot see."""

    def kernel(*args, **kwargs):
        with torch.utils._python_dispatch._disable_current_modes():
            return reference(*args, **kwargs)

    return kernel


@pytest.fixture
def install_packages():
    """Put such kernels where transformers keeps the packages' functions for a model type."""
    saved, calls = [], []

    def install(model):
        for value in vars(sys.modules[type(model).__module__]).values():
            if hasattr(type(value), "kernel_layer_name") and isinstance(value, torch.nn.Module):
                value = inspect.getclosurevars(type(value).forward).nonlocals["func"]
            if not inspect.isfunction(value) or "implementation" not in value.__code__.co_freevars:
                continue
            cells = dict(zip(value.__code__.co_freevars, value.__closure__, strict=True))
            kernel = mock.Mock(wraps=outside_the_dispatcher(cells["torch_function"].cell_contents))
            saved.append((cells["implementation"], cells["implementation"].cell_contents))
            cells["implementation"].cell_contents = kernel
            calls.append(kernel)
            assert package_kernel_cell(value)
        return calls

    yield install
    for cell, contents in saved:
        cell.cell_contents = contents


@pytest.mark.parametrize(
    "kind",
    some(
        {"lfm2", "nemotron_h"}, ["lfm2", "nemotron_h", "granitemoehybrid", "qwen3_5_text", "jamba"]
    ),
)
def test_recurrent_models_with_the_packages_kernels(kind, install_packages):
    pair = Pair(text_model(kind), hfaccel.patch(text_model(kind), executor="generic"))
    kernels = install_packages(pair.stock)
    check(pair, **text_prompts(9, 4))
    assert any(kernel.called for kernel in kernels)
    assert_in_graphs(pair.fast, "generic")


def test_a_fused_family_with_the_packages_kernels(install_packages):
    pair = build_pair("qwen3_5", **TINY["qwen3_5"])
    install_packages(pair.stock)
    check(pair, **prompts(9, 4))
    assert_in_graphs(pair.fast, "fused")


@pytest.mark.filterwarnings("ignore:hfaccel is slow")
def test_an_unknown_kernel_that_writes_recurrent_state_is_applied_once(monkeypatch):
    pair = Pair(text_model("lfm2"), hfaccel.patch(text_model("lfm2")))
    home = sys.modules[type(pair.stock).__module__]
    monkeypatch.setattr(
        home, "causal_conv1d_update", outside_the_dispatcher(home.causal_conv1d_update)
    )
    check(pair, **text_prompts(9, 4))
    assert not hfaccel.report(pair.fast).cuda_graph


# Liger


@pytest.fixture
def liger(monkeypatch):
    """Liger itself. On a CPU, Triton's interpreter can run only its RoPE."""
    pytest.importorskip("liger_kernel")
    if DEVICE.type == "cuda":
        return

    def norm(x, weight, eps, offset, *settings):
        return torch.rms_norm(x, x.shape[-1:], None if weight is None else weight + offset, eps)

    def experts(x, gate_up, down, ids, weights):
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", gate * gate.sigmoid() * up, down[ids], weights)

    kernels = {
        "rms_norm.LigerRMSNormFunction.apply": norm,
        "layer_norm._functional_layer_norm": lambda x, *rest, **settings: F.layer_norm(
            x, x.shape[-1:], *rest
        ),
        "swiglu.LigerFusedMoEFunction.apply": experts,
        "swiglu._swiglu_dispatch": lambda gate, up: F.silu(gate) * up,
        "geglu.LigerGELUMulFunction.apply": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    }
    for name, kernel in kernels.items():
        monkeypatch.setattr(f"liger_kernel.transformers.{name}", outside_the_dispatcher(kernel))


LIGER_FAMILIES = [
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next"),
    *("qwen3_5", "qwen3_5_moe", "gemma2", "gemma3", "gemma4", "phi3", "glm4", "olmo2", "olmo3"),
    *("granite", "smollm3", "gpt_oss", "deepseek_v2", "deepseek_v3"),
]
needs_liger = pytest.mark.usefixtures("liger")


@needs_liger
@pytest.mark.parametrize("family", some({"llama", "gemma2"}, LIGER_FAMILIES))
@pytest.mark.parametrize("where", ["instance", "class"])
@pytest.mark.pairwise(strength=1)
def test_liger(family, where):
    def build():
        return Pair(*(build_model(family, **TINY.get(family, {})) for _ in range(2)))

    pair = build()
    model_type, targets = (
        pair.stock.config.model_type,
        pair if where == "instance" else (None, None),
    )
    with liger_applied(model_type, targets[0]), liger_applied(model_type, targets[1]):
        pair = pair if where == "instance" else build()
        assert any("liger" in x.forward.__module__ for x in pair.fast.model.modules())
        check_both_executors(pair, prompts(9, 4))


@needs_liger
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_liger_on_a_vision_model(kind):
    pair = Pair(vision_model(kind), vision_model(kind))
    with liger_applied(kind, pair.stock), liger_applied(kind, pair.fast):
        check_both_executors(pair, image_prompts(kind, 24))


@needs_liger
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_ligers_kernels_where_they_compute_something_else(monkeypatch):
    from liger_kernel.transformers import monkey_patch

    pair = build_pair("gemma2", **TINY["gemma2"])
    for model in pair:  # Llama's norm and activation, in a family that has others.
        monkey_patch._patch_rms_norm_module(model.model.norm)
        monkey_patch._patch_swiglu_module(model.model.layers[0].mlp, monkey_patch.LigerSwiGLUMLP)
    check(pair, **prompts(9))
    assert_in_graphs(pair.fast, "fused")

    pair = build_pair("glm4", **TINY["glm4"])  # Its RoPE pairs adjacent channels.
    home = sys.modules[type(pair.stock).__module__]
    monkeypatch.setattr(home, "apply_rotary_pos_emb", monkey_patch.liger_rotary_pos_emb)
    check(pair, **prompts(9))
    assert hfaccel.report(pair.fast).executor == "generic"
