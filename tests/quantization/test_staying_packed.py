"""No route of a patched `generate()` unpacks a compressed-tensors model. The user's call may."""

import copy
import threading

import pytest
import torch
import transformers

import hfaccel
from hfaccel.inspection import is_unpacking_hook
from tests.helpers.models import assert_on_graphs
from tests.helpers.pairs import (
    TIMEOUT_S,
    TOLERANCE,
    Pair,
    add_lora,
    assert_same,
    check,
    generate,
    in_thread,
    prompts,
)
from tests.quantization.checkpoints import COMPRESSED, small_model, write_compressed
from tests.quantization.test_packed_formats import (
    HALF,
    check_within_rounding,
    is_packed,
    launches,  # noqa: F401 - a fixture
    loaded_pair,
)

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:hfaccel")
exhaustive = pytest.mark.exhaustive
FORMATS = ["int4", pytest.param("fp8-dynamic", marks=exhaustive)]


def quantized_pair(name="int4", build=small_model, **options):
    stock, fast = (hfaccel.quantize(build(), name) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast, **options))


def structure(model):
    """What a call has to leave as it was."""
    return [
        (
            type(module._parameters),
            {name: x.data_ptr() for name, x in module.named_parameters(recurse=False)},
            vars(module).get("forward"),
            list(module._forward_pre_hooks.values()),
            list(filter(is_unpacking_hook, module._forward_hooks.values())),
            len(module._forward_hooks_always_called),
        )
        for module in model.modules()
    ]


def check_packed(pair, **options):
    before = structure(pair.fast)
    check(pair, may_fall_back=True, **{"max_new_tokens": 4} | options)
    assert is_packed(pair.fast) and structure(pair.fast) == before
    return hfaccel.report(pair.fast)


def vision_model():
    text = small_model("qwen2").config.to_dict()
    text["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "fullatt_block_indexes": [0]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=2, vision_start_token_id=1
    )
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return model.to(prompts(1)["input_ids"].device).eval()


def image_prompt():
    inputs = prompts(12)
    ids = inputs["input_ids"]
    ids[0, 2:7] = torch.tensor([1, 2, 2, 2, 2])
    return inputs | {
        "pixel_values": torch.randn(16, 24).to(ids.device),
        "image_grid_thw": ids.new_tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == 2).int(),
    }


@pytest.mark.parametrize("name", FORMATS)
def test_an_image(name):
    assert check_packed(quantized_pair(name, vision_model), **image_prompt()).executor == "fused"


def test_an_image_with_a_compressed_vision_tower(tmp_path):
    write_compressed(tmp_path, "w4a16", vision_model())
    stock, fast = (
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).to(
            prompts(1)["input_ids"].device
        )
        for _ in range(2)
    )
    stock(**prompts(1))
    check_packed(Pair(stock, hfaccel.patch(fast)), **image_prompt())


ROUTES = {
    "generic": {"output_attentions": True, "return_dict_in_generate": True},
    "stock": {"use_cache": False, **prompts(6, 3, side="right"), "output_attentions": True},
    "guidance": {"guidance_scale": 2.0, **prompts(6)},
    "guidance-on-stock": {
        "guidance_scale": 2.0,
        "negative_prompt_ids": prompts(4, 2, side="right")["input_ids"],
        "negative_prompt_attention_mask": prompts(4, 2, side="right")["attention_mask"],
    },
    "custom": {"custom_generate": transformers.GenerationMixin._sample},
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_call_through_the_models_own_forward(route, name):
    check_packed(quantized_pair(name), **prompts(6, 3) | ROUTES[route])


def test_a_hook_on_the_model():
    pair = quantized_pair()
    for model in pair:
        model.register_forward_hook(lambda *_: None)
    assert check_packed(pair, **prompts(6, 3)).executor == "fused"


def test_a_call_that_falls_back_on_the_way():
    def scenario(model):
        def add_hook(ids, scores):
            if ids.shape[1] == 7:
                model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
            return scores

        return generate(model, **prompts(6, 3), logits_processor=[add_hook], max_new_tokens=5)

    pair = quantized_pair()
    assert_same(scenario(pair.fast), scenario(pair.stock))
    assert is_packed(pair.fast) and not hfaccel.report(pair.fast).accelerated


@pytest.mark.parametrize("is_patched", [False, True])
def test_an_assistant(is_patched):
    pair = quantized_pair()
    assistant = hfaccel.quantize(small_model(seed=1), "int4")
    before = structure(hfaccel.patch(assistant) if is_patched else assistant)
    actual = generate(pair.fast, **prompts(6), assistant_model=assistant)
    assert_same(actual, generate(pair.stock, **prompts(6)))
    assert is_packed(pair.fast) and structure(assistant) == before


def batch_tokens(model):
    config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    outputs = model.generate_batch([[5, 6, 7], [8, 9]], config, batching)
    return [output.generated_tokens for output in outputs.values()]


def test_stocks_continuous_batching():
    pair = quantized_pair(executor="generic")
    expected = [
        generate(pair.stock, inputs=prompts(1)["input_ids"].new_tensor([ids]), max_new_tokens=4)[
            0, -4:
        ].tolist()
        for ids in ([5, 6, 7], [8, 9])
    ]
    assert batch_tokens(pair.fast) == expected
    assert is_packed(pair.fast) and not hfaccel.report(pair.fast).accelerated


def test_a_parent_that_reads_its_layers_weight():
    class Direct(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return x @ self.layer.weight.T

    pair = quantized_pair()
    for model in pair:
        mlp = model.model.layers[0].mlp
        mlp.up_proj = Direct(mlp.up_proj)
    check_packed(pair, **prompts(6, 3))


@pytest.mark.parametrize("name", FORMATS)
def test_dora_reads_the_unpacked_weight(name):
    peft = pytest.importorskip("peft")

    def with_dora():
        config = peft.LoraConfig(target_modules=["v_proj"], use_dora=True, init_lora_weights=False)
        torch.manual_seed(0)
        return peft.get_peft_model(small_model(), config).eval()

    check_packed(quantized_pair(name, with_dora), **prompts(6, 3))


def test_an_error_leaves_the_model_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = quantized_pair().fast
    model.model.norm.register_forward_hook(interrupt)
    before = structure(model)
    with pytest.raises(KeyboardInterrupt):
        generate(model, **prompts(4))
    assert structure(model) == before


def test_other_threads_during_a_call():
    pair = quantized_pair()
    results = []

    def meanwhile():
        results.append(generate(pair.fast, **prompts(5), max_new_tokens=3))
        results.append(hfaccel.report(pair.fast).executor)
        results.append(pair.fast(**prompts(4)).logits)

    def once(*_):
        if not started.is_set():
            started.set()
            in_thread(meanwhile).result(TIMEOUT_S)

    started = threading.Event()
    pair.fast.lm_head.register_forward_hook(once)
    check_packed(pair, **prompts(6, 3, side="right"))
    expected = generate(pair.stock, **prompts(5), max_new_tokens=3)
    assert_same(results, [expected, "fused", pair.stock(**prompts(4)).logits])


def test_a_pass_of_another_thread_may_outlast_the_call():
    pair = quantized_pair()
    entered = threading.Event()
    may_go_on = threading.Event()
    passes = []

    def pause(*_):
        if threading.current_thread() is not caller:
            entered.set()
            may_go_on.wait(TIMEOUT_S)

    def start_pass(ids, scores):
        passes.append(in_thread(lambda: pair.fast(**prompts(4)).logits))
        entered.wait(TIMEOUT_S)
        return scores

    caller = threading.current_thread()
    pair.fast.model.embed_tokens.register_forward_hook(pause)
    before = structure(pair.fast)
    generate(pair.fast, **prompts(5), logits_processor=[start_pass], max_new_tokens=1)
    may_go_on.set()
    expected = pair.stock(**prompts(4)).logits
    torch.testing.assert_close(passes[0].result(TIMEOUT_S), expected, **TOLERANCE)
    assert structure(pair.fast) == before


def test_a_copy_that_is_made_during_a_call_has_its_own_weights():
    pair = quantized_pair()
    copies = []

    def keep_copy(ids, scores):
        copies.append(copy.deepcopy(pair.fast))
        return scores

    generate(pair.fast, **prompts(5), logits_processor=[keep_copy], max_new_tokens=1)
    pair.fast.model.layers[0].mlp.up_proj.weight_scale.data *= 3
    assert_same(generate(copies[0], **prompts(5)), generate(pair.stock, **prompts(5)))


@exhaustive
def test_offloaded_layers(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    pair = quantized_pair()
    accelerate.disk_offload(pair.fast.model.layers[0], tmp_path, pair.stock.device)
    check_packed(pair, **prompts(6, 3))


@exhaustive
def test_a_compiled_model():
    pair = quantized_pair()
    pair.fast.compile(backend="eager")
    check_packed(pair, **prompts(6, 3, side="right"), max_new_tokens=2)


@pytest.mark.parametrize(
    "name",
    [x if x in ("w4a16", "fp8-tensor") else pytest.param(x, marks=exhaustive) for x in COMPRESSED],
)
def test_a_model_that_the_user_has_unpacked_is_fused(name, tmp_path, graphs):
    pair = loaded_pair(write_compressed(tmp_path, name, small_model(attention_bias=True)))
    logits = pair.fast(**prompts(4)).logits
    assert not is_packed(pair.fast)
    check(pair, **prompts(9, 4), max_new_tokens=6, logits_processor=[lambda _, scores: scores])
    assert hfaccel.report(pair.fast).executor == "fused"
    assert_on_graphs(pair.fast)
    assert torch.equal(pair.fast(**prompts(4)).logits, logits)


@pytest.mark.parametrize("name", FORMATS)
def test_an_unpacked_model_with_an_adapter_and_in_a_manager(name, graphs):
    pair = quantized_pair(name)
    for model in pair:
        model(**prompts(4))
    assert batch_tokens(pair.fast) and hfaccel.report(pair.fast).executor == "fused"
    pair = Pair(*map(add_lora, pair))
    check(pair, **prompts(9, 4), max_new_tokens=4)
    assert hfaccel.report(pair.fast).executor == "fused"
    assert_on_graphs(pair.fast)


@exhaustive
@pytest.mark.parametrize("name", ["w8a8", "fp8-tensor", "fp8-block"])
def test_an_unpacked_model_rounds_its_inputs_on_the_kernels(name, tmp_path, launches):  # noqa: F811
    pair = loaded_pair(write_compressed(tmp_path, name, small_model().to(HALF)))
    pair.fast(**prompts(4))
    step = 2**-3 if name.startswith("fp8") else 2**-5
    check_within_rounding(pair, lambda: True, (5, 3), 8 + step / torch.finfo(HALF).eps)
    assert hfaccel.report(pair.fast).executor == "fused"
