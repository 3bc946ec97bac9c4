"""Plain calls with `forward=True`, beyond the contract."""

import copy
import json
import random

import pytest
import torch
import transformers
from torch.autograd import forward_ad

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.executors.generic import dense_cache
from hfaccel.executors.generic.executor import GenericExecutor
from tests.helpers.models import TINY
from tests.helpers.pairs import (
    DEVICE,
    FAMILIES,
    WITH_LOGITS,
    Pair,
    add_lora,
    assert_same,
    build_pair,
    check_scenario,
    generate,
    prompts,
)
from tests.helpers.tiny_models import image_prompts, text_model, text_prompts, vision_model

pytestmark = pytest.mark.usefixtures("graphs")
BOTH_EXECUTORS = pytest.mark.parametrize("kind", ["llama", "gpt_neox"])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pair_of(kind="llama", **options):
    return Pair(text_model(kind), hfaccel.patch(text_model(kind), forward=True, **options))


def ids_of(*lengths, seed=0):
    return text_prompts(*lengths, seed=seed)["input_ids"]


def real_logits(model, **inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]


def rows_that_begin_alike(draw):
    """Return a right-padded batch whose rows branch off one another, and its distinct prefixes."""
    rows = [[draw.randrange(3, 100) for _ in range(draw.randint(1, 150))]]
    for _ in range(draw.randint(1, 7)):
        kept = (parent := draw.choice(rows))[: draw.randint(0, len(parent))]
        rows.append(kept + [draw.randrange(3, 100) for _ in range(draw.randint(not kept, 70))])
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True).to(DEVICE)
    prefixes = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}, len(prefixes)


@pytest.mark.parametrize("prefix_cache", [None, "8MiB"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_random_rows_that_begin_alike(kind, prefix_cache):
    pair = pair_of(kind, prefix_cache=prefix_cache, strict=True)
    for seed in (0, 1, 2, 3, 1):
        inputs, num_prefixes = rows_that_begin_alike(random.Random(seed))
        check_scenario(pair, lambda model, inputs=inputs: real_logits(model, **inputs))
        computed = hfaccel.report(pair.fast).prefill_tokens
        assert computed <= num_prefixes + 15 * len(inputs["input_ids"])
    assert (computed == 0) == bool(prefix_cache)


def test_the_prefix_cache_misses_after_any_weight_changes():
    def scenario(model):
        before = model(ids_of(90)).logits
        model.model.norm.weight.data.mul_(2)
        return before, model(ids_of(90)).logits, generate(model, input_ids=ids_of(90))

    check_scenario(pair_of(prefix_cache="8MiB"), scenario)


def test_a_cache_with_shared_beginnings_goes_on():
    def scenario(model):
        ids = ids_of(80, 80, 80)
        ids[1:, :70] = ids[0, :70]
        cache = model(ids).past_key_values
        return model(ids_of(1, 1, 1), past_key_values=cache).logits, cache

    check_scenario(pair_of("gemma3_text"), scenario)


def test_left_padding_positions_embeddings_and_kept_logits():
    def scenario(model):
        ids, mask = (inputs := text_prompts(30, 9))["input_ids"], inputs["attention_mask"]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        embeds = model.get_input_embeddings()(ids)
        return (
            real_logits(model, **inputs),
            real_logits(model, **inputs, position_ids=positions),
            real_logits(model, inputs_embeds=embeds, attention_mask=mask, use_cache=False),
            model(ids, mask, logits_to_keep=4, use_cache=False),
            model(ids, mask, logits_to_keep=4, use_cache=False, return_dict=False),
        )

    check_scenario(pair_of(strict=True), scenario)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_base_model(kind):
    pair = pair_of(kind, strict=True)
    check_scenario(pair, lambda model: model.model(ids_of(20, 20), use_cache=False))
    assert hfaccel.report(pair.fast).prefill_tokens == 40


@pytest.mark.parametrize(
    "family",
    [x if x == "gemma4" else pytest.param(x, marks=pytest.mark.exhaustive) for x in FAMILIES],
)
def test_every_family_scores_on_the_fused_executor(family):
    pair = build_pair(family, **TINY.get(family, {}))
    hfaccel.patch(pair.fast, forward=True, strict=True)
    ids = prompts(30, 30)["input_ids"]
    for kept in (0, 1, 3, torch.tensor([2, 7], device=DEVICE)):
        assert_same(*(model(ids, logits_to_keep=kept).logits for model in pair))
        assert hfaccel.report(pair.fast).executor == "fused"
    assert type(pair.fast.model(ids)) is type(pair.stock.model(ids))


@pytest.mark.filterwarnings("ignore:hfaccel")
def test_recurrent_layers_multiply_by_a_mask_of_other_values():
    inputs = text_prompts(9, 6)
    inputs["attention_mask"][:, -3:] = 2
    pair = pair_of("qwen3_5_text")
    assert_same(*(real_logits(model, **inputs) for model in pair))
    assert_same(*(generate(model, **inputs, **WITH_LOGITS).logits for model in pair))


@pytest.mark.parametrize("prefix_cache", [None, "4MiB"])
def test_scoring_without_a_cache_holds_a_pass_of_kv(prefix_cache, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 128)
    pair = pair_of(prefix_cache=prefix_cache)
    ids = ids_of(*[64] * 64)
    ids[32:, :40] = ids[:32, :40]
    reports = []
    for use_cache in (False, True):
        assert_same(*(model(ids, use_cache=use_cache).logits for model in pair))
        reports.append(hfaccel.report(pair.fast))
        hfaccel.release(pair.fast)
    assert reports[0].prefill_tokens <= reports[1].prefill_tokens == 32 * (64 + 24)
    assert 8 * reports[0].peak_kv_bytes < reports[1].peak_kv_bytes


@pytest.mark.parametrize("prefix_cache", [None, "4MiB"])
def test_random_rows_in_parts(prefix_cache, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 50)
    pair = pair_of(prefix_cache=prefix_cache)
    for seed in range(12):
        inputs = rows_that_begin_alike(random.Random(seed))[0]
        assert_same(*(real_logits(model, **inputs, use_cache=False) for model in pair))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("transform", ["jvp", "dual", "vmap", "trace"])
def test_torchs_transforms_see_stocks_operations(transform):
    embeds = torch.randn(1, 9, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def scenario(model):
        def logits(x):
            return model(inputs_embeds=x, use_cache=False).logits

        model.requires_grad_(False).set_attn_implementation("eager")
        logits(embeds)
        if transform == "jvp":
            return torch.func.jvp(logits, (embeds,), (embeds,))
        if transform == "vmap":
            return torch.vmap(logits)(torch.stack([embeds, -embeds]))
        if transform == "trace":
            return torch.jit.trace(logits, embeds, check_trace=False)(-embeds)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(logits(forward_ad.make_dual(embeds, embeds))).tangent

    check_scenario(pair_of(), scenario)


@pytest.mark.parametrize("held", ["layer", "list", "shallow copy"])
@pytest.mark.parametrize("in_generate", [False, True])
def test_a_part_of_a_cache_that_is_held_follows_it(held, in_generate):
    ids = ids_of(12)

    def scenario(model):
        cache = model(ids[:, :9]).past_key_values
        parts = {"layer": lambda: cache.layers[:1], "list": lambda: cache.layers}
        layers = parts.get(held, lambda: copy.copy(cache).layers)()
        if in_generate:
            generate(model, input_ids=ids[:, :10], past_key_values=cache, max_new_tokens=2)
        else:
            model(ids[:, 9:11], past_key_values=cache)
        seen = layers[0].keys.clone()
        layers[0].values.mul_(-3)
        return seen, model(ids[:, 11:], past_key_values=cache).logits

    check_scenario(pair_of(), scenario)


def test_a_cache_whose_layers_were_only_read_stays_in_blocks():
    model = pair_of().fast
    cache = model(ids_of(9)).past_key_values
    assert cache.layers[0].keys.shape[2] == 9
    model(ids_of(1), past_key_values=cache)
    assert cache.batch is not None


def test_a_cache_keeps_its_users_attributes_and_stocks_errors():
    model = pair_of().fast
    cache = transformers.DynamicCache()
    cache.turn = 5
    model(ids_of(9, 9), past_key_values=cache)
    cache.speaker = "user"
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError):
            cache.reorder_cache(torch.tensor([-1, 0]))
    for each in (cache, copy.deepcopy(cache)):
        assert (each.turn, each.speaker, each.get_seq_length()) == (5, "user", 9)


def test_a_cache_of_its_class_and_one_of_no_rows():
    def scenario(model):
        cache = model(ids_of(9, 9)).past_key_values
        cache.reorder_cache(torch.zeros(0, dtype=torch.long))
        return cache.layers[0].keys, type(cache)(config=model.config).get_seq_length()

    check_scenario(pair_of(), scenario)


def test_recurrent_state_from_inference_mode_is_read_outside_it():
    def scenario(model):
        with torch.inference_mode():
            cache = model(ids_of(9), use_cache=True).past_key_values
        return copy.deepcopy(cache).layers[0].recurrent_states[0]

    check_scenario(pair_of("qwen3_5_text"), scenario)


WRAPPED = ("llava", "smolvlm", "idefics3", "mistral3", "gemma4", "gemma4_unified")


def wrapped_pair(kind, **options):
    return Pair(vision_model(kind), hfaccel.patch(vision_model(kind), forward=True, **options))


@pytest.mark.parametrize(
    "kind", ["gemma3", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in WRAPPED)]
)
def test_a_vision_language_model_scores_text_and_goes_on_after_an_image(kind):
    pair = wrapped_pair(kind)
    ids = ids_of(40, 40)
    ids[1, :30] = ids[0, :30]
    check_scenario(pair, lambda model: model(ids, labels=ids, use_cache=False))
    assert hfaccel.report(pair.fast).prefill_tokens == 50
    check_scenario(pair, lambda model: model(ids, output_hidden_states=True).hidden_states)
    check_scenario(pair, lambda model: real_logits(model, **text_prompts(20, 9)))
    check_scenario(pair, lambda model: model(ids, logits_to_keep=2, return_dict=False)[0])

    def loop(model):
        output = model(**image_prompts(kind, 24), use_cache=True)
        for token in ids[:1, :3].split(1, 1):
            output = model(token, past_key_values=output.past_key_values)
        return output.logits

    check_scenario(pair, loop)
    assert hfaccel.report(pair.fast).executor == "fused"


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("place", ["", "model", "model.language_model", "lm_head"])
def test_a_vision_language_models_hooks_see_its_text(place):
    def scenario(model):
        calls = []
        with model.get_submodule(place).register_forward_hook(lambda *_: calls.append(place)):
            return model(ids_of(9)).logits, calls

    assert_same(*map(scenario, wrapped_pair("gemma3")))


DECLINED = {
    "4 dimensions": lambda ids: {"attention_mask": ids.new_ones(2, 1, 9, 9).tril().bool()},
    "output_attentions": lambda ids: {"output_attentions": True},
    "packed rows": lambda ids: {"position_ids": torch.arange(9, device=DEVICE)[None] % 5},
    "masked column": lambda ids: {"attention_mask": (ids != 0).long(), "labels": ids},
}


@pytest.mark.parametrize("reason", DECLINED)
def test_anything_else_is_stocks_to_the_bit(reason):
    pair, ids = pair_of(), ids_of(9, 4)
    with pytest.warns(UserWarning, match=reason):
        stock, own = (x(ids, use_cache=False, **DECLINED[reason](ids)).logits for x in pair)
    assert torch.equal(stock, own) and reason in hfaccel.report(pair.fast).reason


def test_bad_ids_raise_stocks_error():
    with pytest.raises(IndexError):
        pair_of().fast(ids_of(9) + 1000)


def test_a_right_padded_recurrent_state_is_never_wrong():
    inputs = {name: x.flip(1) for name, x in text_prompts(9, 4).items()}
    pair = pair_of("qwen3_5_text")
    with pytest.raises(RuntimeError, match="use_cache=True"):
        _ = pair.fast(**inputs).past_key_values.layers
    with pytest.warns(UserWarning, match="right padding"):
        stock, own = (model(**inputs, use_cache=True).past_key_values for model in pair)
    assert_same(own, stock)


def steps(model, cache, count, seed=0):
    tokens = ids_of(count, count, seed=seed).split(1, 1)
    return [model(token, past_key_values=cache).logits for token in tokens]


@BOTH_EXECUTORS
def test_a_loop_on_the_users_own_cache_replays_one_graph(kind, monkeypatch):
    def scenario(model):
        cache = transformers.DynamicCache(config=model.config)
        model(ids_of(20, 20), past_key_values=cache)
        logits = steps(model, cache, 9)
        assert isinstance(cache, transformers.DynamicCache) and cache.get_seq_length() == 29
        return logits, copy.deepcopy(cache)

    traces, trace = [], GenericExecutor.trace
    monkeypatch.setattr(GenericExecutor, "trace", lambda *x: traces.append(None) or trace(*x))
    pair = pair_of(kind, strict=True)
    check_scenario(pair, scenario)
    assert hfaccel.report(pair.fast).cuda_graph and len(traces) == (kind == "gpt_neox")


@BOTH_EXECUTORS
@pytest.mark.parametrize("has_graphs", [True, False])
def test_branches_of_a_cache_leave_one_another_alone(kind, has_graphs, monkeypatch):
    def scenario(model):
        cache = model(ids_of(20, 20)).past_key_values
        steps(model, cache, 3)
        keys = cache.layers[0].keys
        branch = copy.copy(cache)
        branch.layers = [copy.copy(layer) for layer in cache.layers]
        logits = [steps(model, x, 3, seed) for seed, x in enumerate((cache, branch, cache))]
        cache.crop(-8)
        return logits, steps(model, cache, 4, seed=9), keys, branch

    if not has_graphs:
        monkeypatch.setattr("hfaccel.engine.graph_capture.works_on", lambda device: False)
        monkeypatch.setattr("hfaccel.engine.graph_capture.obstacle_on", lambda device: None)
    check_scenario(pair_of(kind), scenario)


@pytest.mark.filterwarnings("ignore:hfaccel is slow")
def test_a_large_generic_cache_grows_in_place(monkeypatch):
    monkeypatch.setattr("hfaccel.patches.modes.forward.generic.MAX_IDLE_BYTES", 0)
    model = pair_of("gpt_neox").fast
    cache = model(ids_of(20, 20)).past_key_values
    addresses = {steps(model, cache, 1) and cache.layers[0].keys.data_ptr() for _ in range(5)}
    assert len(addresses) == 1 and not hfaccel.report(model).cuda_graph
    del cache
    assert not dense_cache._LENT


@BOTH_EXECUTORS
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_changes_between_steps_take_effect_at_once(kind):
    def scenario(model):
        cache = model(ids_of(20, 20)).past_key_values
        logits = steps(model, cache, 2)
        model.base_model.layers[1].mlp.to(torch.float64).float()  # New tensors.
        next(model.base_model.layers[1].mlp.parameters()).data.neg_()
        logits += steps(model, cache, 2)
        hook = model.base_model.layers[0].mlp.register_forward_hook(lambda *x: -x[2])
        logits += steps(model, cache, 2)
        hook.remove()
        return logits + steps(model, cache, 2)

    check_scenario(pair_of(kind), scenario)


@BOTH_EXECUTORS
def test_a_loops_cache_goes_on_in_generate_and_in_training(kind):
    def scenario(model):
        ids = ids_of(24, 24)
        cache = model(ids[:, :20]).past_key_values
        model(ids[:, 20:21], past_key_values=cache)
        with torch.enable_grad():
            model(ids[:, 21:22], past_key_values=cache).logits.sum().backward()
        mask = torch.ones_like(ids)
        answer = generate(model, input_ids=ids, attention_mask=mask, past_key_values=cache)
        return model.get_output_embeddings().weight.grad, answer

    check_scenario(pair_of(kind), scenario)


def test_lora_and_its_reference_model():
    def scenario(model):
        adapted = add_lora(model)
        with adapted.disable_adapter():
            reference = adapted(input_ids=ids_of(20, 20)).logits
        return reference, adapted(input_ids=ids_of(20, 20)).logits

    check_scenario(pair_of(strict=True), scenario)


@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_generate_that_falls_back_keeps_its_report_and_its_bits():
    pair = pair_of(executor="fused")
    options = {"input_ids": ids_of(9), "return_dict_in_generate": True, "output_logits": True}
    stock, own = (generate(model, **options, output_attentions=True).logits for model in pair)
    assert torch.equal(torch.stack(stock), torch.stack(own))
    assert "output_attentions" in hfaccel.report(pair.fast).reason


@pytest.mark.download
@pytest.mark.exhaustive
def test_lm_eval_scores_few_shot_questions_with_a_fifth_of_the_tokens(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    draw = random.Random(0)
    sums = [(draw.randrange(50), draw.randrange(50)) for _ in range(12)]
    questions = (
        {"question": f"What is {a} plus {b}?", "choices": [str(a + b + x) for x in range(4)]}
        for a, b in sums
    )
    (file := tmp_path / "sums.json").write_text(json.dumps(list(questions)))
    task = {
        "task": "sums", "dataset_path": "json", "output_type": "multiple_choice",
        "dataset_kwargs": {"data_files": {"test": str(file), "train": str(file)}},
        "test_split": "test", "fewshot_split": "train", "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices",
        "doc_to_target": 0, "metric_list": [{"metric": "acc"}],
    }  # fmt: skip
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(DEVICE)
    fed, computed = [], []

    class Counting(HFLM):
        def _model_call(self, ids, *args, **kwargs):
            logits = super()._model_call(ids, *args, **kwargs)
            fed.append(ids.numel())
            computed.append(hfaccel.report(model).prefill_tokens)
            return logits

    def scores():
        client = Counting(model, tokenizer=name, batch_size=8)
        samples = lm_eval.simple_evaluate(client, tasks=[task], num_fewshot=5)["samples"]["sums"]
        return torch.tensor([[x for x, _ in sample["filtered_resps"]] for sample in samples])

    expected = scores()
    fed.clear()
    hfaccel.patch(model, forward=True, prefix_cache="1GiB", strict=True)
    assert_same(scores(), expected)
    assert 0 < sum(computed) < sum(fed) / 5
