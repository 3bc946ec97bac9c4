"""What each rank runs: python -m torch.distributed.run ... scenarios.py FOLDER MODE...

Every result is compared with that of a whole, stock model in the same process. On a GPU the
ranks share one card, over gloo.
"""

import copy
import faulthandler
import itertools
import json
import os
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import transformers
from transformers.distributed import DistributedConfig

import hfaccel
from hfaccel.distributed.tensor_parallel import GroupAllReduce
from hfaccel.engine import graph_capture
from hfaccel.errors import BadSplit
from hfaccel.kernels import runtime
from tests.helpers import pairs, recorded_graphs
from tests.helpers.changes import calling
from tests.helpers.models import ON_GPU, RETURNED, TINY
from tests.helpers.pairs import (
    DEVICE,
    Pair,
    assert_accelerated,
    assert_same,
    assert_same_states,
    build_model,
    check,
    garbage_collector_off,
    generate,
    prompts,
)

FAMILIES = ["llama", "mistral", "mixtral", "arctic", "solar"]
EXTRAS = {"llama": {"attention_bias": True, "mlp_bias": True}, "mistral": {"sliding_window": 16}}
RANK, FOLDERS = int(os.environ["RANK"]), itertools.count()


def whole(family, **overrides):
    settings = {"vocab_size": 104} | TINY.get(family, {}) | EXTRAS.get(family, {})
    return build_model(family, **settings | overrides)


def load_split(stock, quantization_config=None, **distribution):
    folder = Path(sys.argv[1]) / str(next(FOLDERS))
    stock.save_pretrained(folder)  # Only the first rank writes.
    dist.barrier()
    return type(stock).from_pretrained(
        folder,
        distributed_config=DistributedConfig(**distribution),
        quantization_config=quantization_config,
    )


def assert_same_shard(actual, expected, is_token):
    """Compare the KV heads that this rank has. It has none of a pipeline's other layers."""
    if actual.shape[-1] > 1:
        count = actual.shape[1]
        assert_same_states(actual, expected[:, -count:] if RANK else expected[:, :count], is_token)


def check_tokens(pair):
    check(pair, **prompts(70, 4, 9), eos_token_id=[7, 8, 9])
    check(pair, **prompts(9, 4), do_sample=True)
    assert hfaccel.report(pair.fast).backend == ("triton" if ON_GPU else "torch")


def cache_group(model):
    cache = generate(model, **prompts(5), max_new_tokens=1, **RETURNED).past_key_values
    (group,) = cache.batch.kv_cache.groups
    return group


def check_modes(stock, model):
    pair = Pair(stock, hfaccel.patch(model, prefix_cache="1MiB"))
    check(pair, **prompts(70, 4), num_beams=2)
    check(pair, **prompts(70, 4))
    assert hfaccel.report(model).prefill_tokens == 2
    caches, ids = [transformers.DynamicCache() for _ in pair], prompts(9)["input_ids"]
    for _ in range(2):
        turns = [
            generate(x, input_ids=ids, past_key_values=y) for x, y in zip(pair, caches, strict=True)
        ]
        assert torch.equal(*turns) and hfaccel.report(model).accelerated
        ids = turns[0]
    with pytest.raises(BadSplit, match="different prompts"):
        generate(model, **prompts(5 + RANK))


def check_one_sum_per_half_layer(model, per_layer=2):
    sums, original = [], GroupAllReduce.__call__
    GroupAllReduce.__call__ = lambda *args: sums.append(original(*args))
    generate(model, **prompts(5), max_new_tokens=3)
    GroupAllReduce.__call__ = original
    assert len(sums) == 3 * per_layer * model.config.num_hidden_layers


def check_all_fall_back_together(pair):
    module = pair.fast.model.layers[0].mlp
    hook = module.register_forward_hook(lambda *args: None) if RANK else None
    check(pair, **prompts(9), may_fall_back=True)
    assert "hook" in hfaccel.report(pair.fast).reason
    with garbage_collector_off():
        cache = weakref.ref(generate(pair.fast, **prompts(9), **RETURNED).past_key_values)
        assert cache() is None
    if hook:
        hook.remove()


def check_a_change_that_one_rank_notices(pair):
    """Only one rank streams. Its change is harmless, but the others have to take part."""

    def scenario(model):
        norm = model.model.layers[-RANK].input_layernorm
        change = {3: lambda: norm.register_forward_hook(lambda *args: None)}
        output = generate(model, **prompts(9), **calling("streamer", change) if RANK else {})
        norm._forward_hooks.clear()
        return output

    assert_same(scenario(pair.fast), scenario(pair.stock))
    assert "hook" in hfaccel.report(pair.fast).reason


def check_fp8_kv(stock, model):
    path = Path(sys.argv[1]) / f"scales{RANK}.json"
    ranks = {str(rank): {"0": 2.0**-rank / 8, "1": 2.0**-rank / 8} for rank in range(2)}
    path.write_text(json.dumps({"kv_cache": {"scaling_factor": ranks}}))
    single = hfaccel.patch(copy.deepcopy(stock), kv_cache="fp8")
    hfaccel.patch(model, kv_cache="fp8")
    assert_same(generate(model, **prompts(9, 4)), generate(single, **prompts(9, 4)))
    hfaccel.patch(model, kv_cache="fp8", kv_scales=path)
    assert cache_group(model).scales[0] == (2.0**-RANK / 8,) * 2


def tensor():
    for family in [*FAMILIES, "qwen3"]:
        stock = whole(family, tie_word_embeddings=family == "mistral")
        model = hfaccel.patch(load_split(stock, tp_plan="auto", tp_size=2))
        check_tokens(Pair(stock, model))
        assert cache_group(model).spec.num_kv_heads == 1
        if family != "mixtral":  # Whether its experts are sharded depends on transformers.
            check_one_sum_per_half_layer(model)
        if family == "arctic":
            expert = model.model.layers[0].block_sparse_moe.experts[0]
            assert expert.w1.weight.to_local().shape == (24, 64)
            with pytest.raises(ValueError, match="tensor parallelism"):
                hfaccel.quantize(model, "deepspeed-fp8")
            with pytest.raises(ValueError, match="tensor parallelism"):
                load_split(stock, "deepspeed-fp8", tp_plan="auto", tp_size=2)
        if family == "llama":
            check_all_fall_back_together(Pair(stock, model))
            check_a_change_that_one_rank_notices(Pair(stock, model))
            check_modes(stock, model)
            check_fp8_kv(stock, model)

    for family, name in [("llama", "int8"), ("mixtral", "fp8"), ("arctic", "fp8")]:
        model = hfaccel.quantize(
            load_split(stock := whole(family), tp_plan="auto", tp_size=2), name
        )
        hfaccel.quantize(stock, name)
        assert_same(generate(model, **prompts(9)), generate(stock, **prompts(9)))
        check_tokens(Pair(stock, hfaccel.patch(model)))

    stock = whole("llama", num_key_value_heads=1)
    with pytest.raises(ValueError, match="(?i)heads"):
        generate(hfaccel.patch(load_split(stock, tp_plan="auto", tp_size=2)), **prompts(5))
    if "unit_colwise" in transformers.distributed.tensor_parallel.ALL_PARALLEL_STYLES:
        styles = {name: "unit_rowwise" if name == "o" else "unit_colwise" for name in "qkvo"}
        plan = {f"model.layers.*.self_attn.{name}_proj": style for name, style in styles.items()}
        check_tokens(Pair(stock, hfaccel.patch(load_split(stock, tp_plan=plan, tp_size=2))))


def tensor_on_other_families():
    """Every family for which transformers has a plan."""
    for family in TINY:
        stock = whole(family, **{"num_global_key_value_heads": 2} if "gemma4" in family else {})
        if family in FAMILIES or not stock.config.base_model_tp_plan:
            continue
        model = hfaccel.patch(load_split(stock, tp_plan="auto", tp_size=2), executor="fused")
        for inputs in (prompts(70, 4, 9), prompts(5)):
            assert_same(generate(model, **inputs), generate(stock, **inputs))
            assert_accelerated(model)


def pipeline():
    for family in FAMILIES:
        stock = whole(family, num_hidden_layers=4, tie_word_embeddings=family == "mistral")
        model = hfaccel.patch(load_split(stock, pp_size=2))
        check_tokens(Pair(stock, model))
        assert cache_group(model).layers == (2 * RANK, 2 * RANK + 1)
        if family == "llama":
            check_modes(stock, model)
    with pytest.raises(ValueError, match="bskcn_4 blends at layer 3 crosses a pipeline stage"):
        generate(hfaccel.unpatch(model), **prompts(5))
    with pytest.raises(ValueError, match="more stages"):
        generate(
            hfaccel.patch(load_split(whole("llama", num_hidden_layers=1), pp_size=2)), **prompts(5)
        )


def pipeline_in_graphs():
    """Every rank replays its layers; then only the first does."""
    with pytest.MonkeyPatch.context() as patcher:
        if not ON_GPU:
            recorded_graphs.install(patcher)
        for family in ("llama", "solar"):
            stock = whole(family, num_hidden_layers=4)
            model = hfaccel.patch(load_split(stock, pp_size=2))
            check_tokens(Pair(stock, model))
            assert hfaccel.report(model).cuda_graph
        if RANK:
            patcher.setattr(graph_capture, "works_on", lambda device: False)
        check_tokens(Pair(stock, model))
        assert hfaccel.report(model).cuda_graph == (not RANK)


def autotp():
    import deepspeed

    def split(model):
        options = {"tensor_parallel": {"tp_size": 2}, "dtype": torch.float32}
        return deepspeed.init_inference(model, **options)

    for family in FAMILIES:
        stock, engine = whole(family), hfaccel.patch(split(whole(family)))
        check_tokens(Pair(stock, engine))
        assert cache_group(engine).spec.num_kv_heads == 1
        if family != "mixtral":  # Its experts stay whole.
            check_one_sum_per_half_layer(engine.module)
        if family == "arctic":
            expert = engine.module.model.layers[0].block_sparse_moe.experts[0]
            assert expert.w1.weight.shape == (24, 64)

    uneven = {
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "hidden_size": 96,
        "vocab_size": 101,
    }
    for inner in (112, 64):
        stock, model = (whole("llama", **uneven, intermediate_size=inner) for _ in range(2))
        pair = Pair(stock, split(hfaccel.patch(model)))
        check_tokens(pair)
        assert cache_group(model).spec.num_kv_heads == 2 - RANK
    # DeepSpeed leaves the second rank none of that feed-forward, which the kernels cannot take.
    assert len(model.model.layers[0].mlp.up_proj.weight) == (0 if RANK else 64)
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(runtime, "triton_runs_on", lambda device: True)
        check(pair, **prompts(9), may_fall_back=True)
        assert "is empty" in hfaccel.report(model).reason

    pair = Pair(whole("llama"), hfaccel.patch(split(whole("llama")).module))
    check_all_fall_back_together(pair)
    check_fp8_kv(*pair)
    with pytest.raises(ValueError, match="DeepSpeed has sharded"):
        hfaccel.quantize(pair.fast, "fp8")


def data():
    for family in FAMILIES:
        pair = Pair(whole(family), hfaccel.patch(whole(family)))
        inputs = prompts(9 + RANK, 4, seed=RANK) | {"max_new_tokens": 3 + 6 * RANK}
        for options in ({}, {"do_sample": True}):
            expected = generate(pair.stock, **inputs, **options)
            assert_same(generate(pair.fast, **inputs, **options, synced_gpus=True), expected)
            assert hfaccel.report(pair.fast).accelerated
        if RANK:  # Alone: no other rank has to take part.
            check_tokens(pair)
    check(pair, **inputs, num_beams=2, synced_gpus=True)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    for patch_first in (True, False):
        model = hfaccel.patch(whole("llama")) if patch_first else whole("llama")
        for module in (*model.model.layers, model):
            fully_shard(module)
        pair = Pair(whole("llama"), hfaccel.patch(model))
        check(pair, **prompts(9, 4, seed=RANK), synced_gpus=True, may_fall_back=True)
        assert "FSDP" in hfaccel.report(model).reason


def zero3():
    import deepspeed

    settings = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 1}
    engine = deepspeed.initialize(model=hfaccel.patch(whole("llama")), config=settings)[0]
    engine.eval()
    pair = Pair(whole("llama"), engine.module)
    check(pair, **prompts(9, 4, seed=RANK), synced_gpus=True, may_fall_back=True)
    assert "ZeRO-3" in hfaccel.report(engine).reason


def captured():
    """One rank over NCCL."""
    from torch.distributed.device_mesh import init_device_mesh
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    pair, mesh = Pair(whole("llama"), hfaccel.patch(whole("llama"))), init_device_mesh("cuda", (1,))
    for name, module in pair.fast.named_modules():
        if name.endswith("_proj"):
            style = ALL_PARALLEL_STYLES[
                "rowwise" if name.endswith(("o_proj", "down_proj")) else "colwise"
            ]
            style.shard_param(module, "weight", mesh)
            style.shard_param(module, "bias", mesh)
            style.install_forward(module, mesh)
    capturing, original = [], GroupAllReduce.__call__

    def recording(*args):
        capturing.append(torch.cuda.is_current_stream_capturing())
        original(*args)

    GroupAllReduce.__call__ = recording
    generate(pair.fast, **prompts(9, 4))
    assert capturing == [False] * 4 + [True] * 4  # Prefill, the capture, and then only replays.
    check_tokens(pair)
    assert hfaccel.report(pair.fast).cuda_graph
    hfaccel.release(pair.fast)


def gather_without_crashing(tensor, gather_dim, group, tag=""):
    """torch's functional all-gather, which DTensor uses, crashes on CUDA tensors over gloo."""
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, gather_dim)


def sum_without_crashing(tensor, reduceOp, group, tag=""):
    dist.all_reduce(total := tensor.clone())
    return total


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    if DEVICE.type == "cuda":
        os.environ["LOCAL_RANK"] = "0"
        collectives.all_gather_tensor = gather_without_crashing
        collectives.all_reduce = sum_without_crashing
    dist.init_process_group("nccl" if "captured" in sys.argv else "gloo")
    pairs.assert_same_states = assert_same_shard
    for mode in sys.argv[2:]:
        globals()[mode]()
        dist.barrier()
    print(f"rank {RANK} passed")
    dist.destroy_process_group()
