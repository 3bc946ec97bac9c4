"""LoRA, autocast and the wrappers that trainers put around a model."""

import functools

import peft
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import assert_on_graphs
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    assert_accelerated,
    build_model,
    build_pair,
    check,
    generate,
    prompts,
)

pytestmark = with_and_without_graphs


def lora(**options):
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


def adapted_pair(config):
    def adapted():
        model = build_model()
        torch.manual_seed(0)
        return peft.get_peft_model(model, config).eval()

    return Pair(adapted(), hfaccel.patch(adapted()))


@pytest.mark.parametrize("lengths", [(9,), (9, 4)], ids=["one-row", "two-rows"])
def test_adapters_switched_combined_scaled_and_merged(lengths):
    pair, results = adapted_pair(lora()), []

    def after(change):
        for model in pair:
            torch.manual_seed(1)
            change(model)
            model.eval()
        results.append(check(pair, **prompts(*lengths)).tolist())
        assert_on_graphs(pair.fast)

    after(lambda model: None)
    after(
        lambda model: model.add_adapter("other", lora(r=20, target_modules=["v_proj", "up_proj"]))
    )
    after(lambda model: model.set_adapter("other"))
    after(lambda model: model.base_model.set_adapter(["default", "other"]))
    after(lambda model: model.set_adapter("default"))
    after(lambda model: model.merge_adapter())
    after(lambda model: model.unmerge_adapter())
    after(lambda model: model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3))
    assert [results.index(result) for result in results] == [0, 0, 2, 3, 0, 0, 0, 7]
    check(Pair(*(model.merge_and_unload() for model in pair)), **prompts(*lengths))


def test_disabling_a_merged_adapter_unmerges_it():
    pair = adapted_pair(lora())
    for model in pair:
        model.merge_adapter()
    with pair.stock.disable_adapter(), pair.fast.disable_adapter():
        check(pair, **prompts(9, 4))


def test_adapters_on_the_embedding_and_the_head():
    pair = adapted_pair(lora(target_modules=["embed_tokens", "q_proj", "lm_head"]))
    check(pair, **prompts(9, 4), do_sample=True, num_return_sequences=2)
    assert_on_graphs(pair.fast)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(use_dora=True, lora_dropout=0.2), "dropout"),
        (lora(lora_dropout=0.2), "dropout"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "prepare_inputs"),
    ],
    ids=["dora-dropout", "dropout", "prompt-tuning"],
)
def test_other_adapters_run_on_the_generic_executor(config, reason):
    pair = adapted_pair(config)
    for model in pair:
        model.train()
    check(pair, **prompts(9, 9))
    report = hfaccel.report(pair.fast)
    assert report.executor == "generic" and reason in report.notes[0]


def test_prefix_tuning_runs_on_stock_since_it_brings_its_own_cache():
    pair = adapted_pair(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.warns(UserWarning, match="not in the cache"):
        check(pair, **prompts(9, 9), may_fall_back=True)


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(lora_bias=True),
        peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
    ],
    ids=["dora", "lora-bias", "ia3"],
)
def test_other_kinds_of_adapted_linear_are_called(config):
    check(adapted_pair(config), **prompts(9, 4))


def as_accelerate_wraps(model):
    autocast = torch.autocast(DEVICE.type, torch.bfloat16)
    model.forward = convert_outputs_to_fp32(autocast(model.forward.__func__)).__get__(model)


def as_a_script_wraps(model):
    @functools.wraps(forward := model.forward)
    def mixed_precision(*args, **kwargs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return forward(*args, **kwargs)

    model.forward = mixed_precision


@pytest.mark.parametrize("wrapped", [None, as_accelerate_wraps, as_a_script_wraps])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_is_as_accurate_as_stock_and_sees_optimizer_steps(wrapped, dtype):
    pair, exact = (
        Pair(*(model.to(dtype) for model in build_pair())),
        build_model().to(dtype).float(),
    )
    if wrapped:
        for model in pair:
            wrapped(model)
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not wrapped), torch.no_grad():
            output = generate(pair.fast, **prompts(8, 8, 8, 8), **WITH_LOGITS)
            rounded = pair.stock(output.sequences).logits[:, 7:-1].float()
        assert_on_graphs(pair.fast)
        logits = torch.stack(output.logits, 1)
        assert torch.equal(logits, logits.bfloat16().float())
        with torch.no_grad():
            wanted = exact(output.sequences).logits[:, 7:-1]
            assert (logits - wanted).abs().mean() <= 1.25 * (rounded - wanted).abs().mean()
            for model in (*pair, exact):
                model.model.layers[0].mlp.down_proj.weight.neg_()


def test_compiled_and_ddp_wrappers_are_accepted(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = build_model()
        wrapper = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        assert hfaccel.patch(wrapper) is wrapper
        check(Pair(build_model(), model), **prompts(9, 4), synced_gpus=True)
        assert_accelerated(wrapper)
        assert type(hfaccel.unpatch(wrapper).module) is type(build_model())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.exhaustive
def test_a_compiled_model_still_trains_and_generates():
    pair, ids = build_pair(), prompts(6, 6)["input_ids"]
    compiled = torch.compile(pair.fast, backend="eager")
    torch.testing.assert_close(compiled(ids, labels=ids).loss, pair.stock(ids, labels=ids).loss)
    pair.fast.forward = torch.compile(pair.fast.forward, backend="eager", fullgraph=True)
    check(pair, **prompts(9, 4), num_beams=2)
