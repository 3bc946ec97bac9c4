"""What transformers does by itself only on a GPU, or only with a network.

Its kernels from the Hub are in `tests/executors/test_equivalents.py`.
"""

import types
from unittest import mock

import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine.memory import free_bytes
from tests.executors.test_flash_attention import dense_attention, packed_attention
from tests.helpers.hub import count_kernels, needs_default_kernels
from tests.helpers.pairs import DEVICE, Pair, build_model, check, generate, prompts
from tests.helpers.tiny_models import text_model, text_prompts

pytestmark = pytest.mark.usefixtures("graphs")
either_path = pytest.mark.parametrize(
    ("kind", "executor"), [("llama", "fused"), ("phi", "generic")]
)


def loaded_pair(model, folder, **options):
    model.save_pretrained(folder)
    options.setdefault("device_map", "auto" if DEVICE.type == "cuda" else "cpu")
    stock, fast = (type(model).from_pretrained(folder, **options) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast))


def assert_in_graphs(model, executor):
    report = hfaccel.report(model)
    assert (report.executor, report.cuda_graph) == (executor, True), report


@needs_default_kernels
@either_path
def test_flash_attention_comes_from_the_hub_if_it_is_not_installed(
    kind, executor, tmp_path, monkeypatch
):
    kernel = types.ModuleType("flash_attn2")
    kernel.flash_attn_func, kernel.flash_attn_varlen_func = dense_attention, packed_attention
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels.get_kernel_hub", lambda *a, **k: kernel
    )
    monkeypatch.setattr("transformers.modeling_flash_attention_utils._loaded_implementation", None)
    pair = loaded_pair(text_model(kind), tmp_path, attn_implementation="flash_attention_2")
    assert pair.fast.config._attn_implementation == "kernels-community/flash-attn2"
    check(pair, **text_prompts(9, 4))
    assert_in_graphs(pair.fast, executor)


@needs_default_kernels
@pytest.mark.filterwarnings("ignore:hfaccel is slow")
def test_kernels_beneath_accelerates_hooks(tmp_path):
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = dict.fromkeys(names, DEVICE.type) | {"model.layers.1": "disk"}
    pair = loaded_pair(build_model(), tmp_path, device_map=device_map, offload_folder=tmp_path)
    pair.fast.train().eval()  # It puts the kernels in again.
    check(pair, **prompts(9, 4))
    assert count_kernels(pair.fast) and hfaccel.report(pair.fast).executor == "fused"


@either_path
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"output_hidden_states": True}])
@pytest.mark.pairwise(strength=1)
def test_a_static_cache_in_the_checkpoints_settings_compiles_nothing(
    kind, executor, options, tmp_path
):
    model = text_model(kind)
    model.generation_config.cache_implementation = "static"
    pair, compiling = loaded_pair(model, tmp_path), transformers.CompileConfig()
    compiling._compile_all_devices = True  # As on a GPU.
    inputs = text_prompts(9, 4) | options
    expected = generate(pair.stock, **inputs, disable_compile=True)
    with mock.patch("torch.compile") as compiler:
        assert torch.equal(generate(pair.fast, **inputs, compile_config=compiling), expected)
    assert not compiler.called and hfaccel.report(pair.fast).cuda_graph


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "executor"), [("qwen3_moe", "fused"), ("olmoe", "generic")])
@pytest.mark.parametrize("rows", [1, 48])
def test_experts_whose_implementation_is_chosen_for_the_card(kind, executor, rows, tmp_path):
    pair = loaded_pair(text_model(kind), tmp_path)
    check(pair, **text_prompts(*range(4, 4 + rows)))
    assert_in_graphs(pair.fast, executor)


@pytest.mark.gpu
@needs_default_kernels  # Older releases do not move them.
@either_path
@pytest.mark.parametrize("do_sample", [False, True])
def test_inputs_that_are_left_on_the_cpu(kind, executor, do_sample, tmp_path):
    pair = loaded_pair(text_model(kind), tmp_path)
    check(pair, **{name: x.cpu() for name, x in text_prompts(9, 4).items()}, do_sample=do_sample)
    assert_in_graphs(pair.fast, executor)


@pytest.mark.gpu
def test_memory_that_loading_has_reserved_counts_as_free(monkeypatch):
    """`from_pretrained` allocates a model's size at once, and leaves that in torch's cache."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 1 << 40))
    device = torch.empty(1 << 28, dtype=torch.uint8, device=DEVICE).device
    assert free_bytes(device) >= 1 << 28
