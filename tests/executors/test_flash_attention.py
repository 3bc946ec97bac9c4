"""Prefill with a FlashAttention package: the real one where it is installed, else a stand-in."""

import sys
from unittest import mock

import pytest
import torch
import transformers

import hfaccel
from hfaccel.kernels.attention import flash
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    build_model,
    build_pair,
    check,
    generate,
    prompts,
)
from tests.helpers.tiny_models import text_model, text_prompts


@pytest.fixture
def calls(monkeypatch):
    """The calls of a stand-in with flash-attn's signature and meaning."""
    seen = []

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
               softmax_scale=None, causal=False, window_size=(-1, -1)):  # fmt: skip
        seen.append((cu_seqlens_q.tolist(), cu_seqlens_k.dtype, max_seqlen_q, causal, q.dtype))
        index = torch.arange(len(q), device=DEVICE)
        row, back = torch.bucketize(index, cu_seqlens_q, right=True), index[:, None] - index
        reach = len(q) if window_size[0] < 0 else window_size[0]
        visible = (row[:, None] == row) & (back >= 0) & (back <= reach)
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        attention = torch.nn.functional.scaled_dot_product_attention
        output = attention(*heads_first, visible, scale=softmax_scale, enable_gqa=True)
        return output.transpose(0, 1)

    package = type(sys)("flash_attn")
    package.flash_attn_varlen_func = varlen
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    return seen


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("mistral", 16)])
def test_the_package_prefills(family, window, request):
    pair = build_pair(family, sliding_window=window)
    pair.fast.config._attn_implementation = "flash_attention_2"
    calls = request.getfixturevalue("calls")
    check(pair, **prompts(40, 7))
    assert calls == [([0, 40, 47], torch.int32, 40, True, torch.float32)] * 4


@pytest.mark.usefixtures("bitsandbytes_keeps_its_dtype")
def test_a_quantised_model_that_peft_has_upcast_is_cast_back(tmp_path, request):
    peft = pytest.importorskip("peft")
    build_model(intermediate_size=128).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, dtype=torch.float16, device_map=DEVICE
    )
    peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    options = prompts(40, 7) | WITH_LOGITS | {"max_new_tokens": 1}
    expected = generate(model, **options).logits
    model.config._attn_implementation = "flash_attention_2"
    calls = request.getfixturevalue("calls")
    actual = generate(hfaccel.patch(model, strict=True), **options).logits
    assert {call[-1] for call in calls} == {torch.float16}
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["flash-attn2", "vllm-flash-attn3", "flash-attn4@main"])
def test_a_kernel_from_the_hub_does_not_fall_back(pair, name):
    pair.fast.config._attn_implementation = f"kernels-community/{name}"
    check(pair, **prompts(9, 4))


def test_restarting_positions_fall_back_since_flash_attention_packs_by_them(pair, calls):
    hfaccel.patch(
        pair.fast, strict=True, executor="fused"
    ).config._attn_implementation = "flash_attention_2"
    with pytest.raises(NotImplementedError, match="packed rows"):
        generate(pair.fast, **prompts(9), position_ids=torch.arange(9, device=DEVICE)[None] % 4)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", flash.PACKAGES)
@pytest.mark.parametrize("window", [None, 70])
def test_the_real_package_is_as_accurate_as_stock(implementation, window):
    package = pytest.importorskip(flash.PACKAGES[implementation])
    if not hasattr(package, "flash_attn_varlen_func"):
        pytest.skip("only another version of flash-attn is installed")
    model = build_model("mistral", head_dim=64, sliding_window=window).bfloat16()
    inputs = prompts(150, 33, 3)
    model.config._attn_implementation = implementation
    varlen = package.flash_attn_varlen_func
    with mock.patch.object(package, "flash_attn_varlen_func", wraps=varlen) as spy:
        output = generate(hfaccel.patch(model, strict=True), **inputs, **WITH_LOGITS)
    assert spy.call_count == 2 and hfaccel.report(model).cuda_graph

    model.config._attn_implementation = "eager"
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
    whole = (output.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0))
    with torch.no_grad():
        rounded = model(*whole).logits[:, -10:].float()
        exact = model.float()(*whole).logits[:, -10:]
    error = (torch.stack(output.logits, 1) - exact).abs().mean()
    assert error <= 1.25 * (rounded - exact).abs().mean()


def dense_attention(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False,
                    window_size=(-1, -1), softcap=0.0, s_aux=None):  # fmt: skip
    """Stands in for `flash_attn_func`, on [rows, tokens, heads, head_dim]."""
    q.sum().item()  # No graph may hold it.
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    keys = torch.arange(k.shape[1], device=DEVICE)
    back = keys[-q.shape[1] :, None] - keys
    reach = len(keys) if window_size[0] < 0 else window_size[0]
    weights = scores.masked_fill((back < 0) | (back > reach), -torch.inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights / total, v)


def packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=0, max_seqlen_k=0,
                     dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                     softcap=0.0, s_aux=None):  # fmt: skip
    """Stands in for `flash_attn_varlen_func`."""
    splits = (cu_seqlens_q.diff().tolist(), *[cu_seqlens_k.diff().tolist()] * 2)
    rows = zip(*(x[None].split(y, 1) for x, y in zip((q, k, v), splits, strict=True)), strict=True)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, s_aux)
    return torch.cat([dense_attention(*row, *options)[0] for row in rows])


@pytest.fixture
def package_for_stock(monkeypatch):
    """transformers finds the stand-ins where it looks for any FlashAttention package."""
    utils = transformers.modeling_flash_attention_utils
    functions = (dense_attention, packed_attention, None, utils._pad_input, utils._unpad_input)
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    with mock.patch.object(utils, "_lazy_imports", return_value=functions):
        utils.lazy_import_flash_attention("flash_attention_2")


FLASH_TYPES = ["phi", "gemma2", "gpt_oss", "cohere2", "deepseek_v3", "lfm2", "gpt_neox", "opt"]


@pytest.mark.usefixtures("package_for_stock", "graphs")
@pytest.mark.pairwise(strength=1)
@pytest.mark.parametrize("kind", FLASH_TYPES)
@pytest.mark.parametrize("rows", ["one", "padded", "with holes"])
def test_a_generic_model_keeps_its_graphs(kind, rows):
    pair = Pair(text_model(kind), hfaccel.patch(text_model(kind), executor="generic"))
    for model in pair:
        model.config._attn_implementation = "flash_attention_2"
    inputs = text_prompts(12) if rows == "one" else text_prompts(12, 7)
    if rows == "with holes":
        inputs["attention_mask"][0, 5:9] = 0
    check(pair, **inputs, max_new_tokens=14)  # Past the window.
    assert hfaccel.report(pair.fast).cuda_graph, hfaccel.report(pair.fast)
