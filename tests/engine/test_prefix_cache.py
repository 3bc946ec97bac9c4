"""The prefix cache: what it saves, and what it must never serve."""

import random
import weakref

import numpy as np
import pytest
import torch

import hfaccel
from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import TINY, assert_on_graphs, ids_of
from tests.helpers.pairs import (
    PAD,
    TIMEOUT_S,
    WITH_LOGITS,
    Pair,
    add_lora,
    assert_same,
    build_model,
    check_scenario,
    garbage_collector_off,
    generate,
    generate_unseeded,
    in_thread,
)

pytestmark = with_and_without_graphs

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


def cached_pair(family="llama", budget="8MiB", **overrides):
    stock, fast = (build_model(family, **TINY.get(family, {}) | overrides) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast, prefix_cache=budget))


def padded(*rows):
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([row.flatten() for row in rows], True, PAD, "left")
    mask = pad([torch.ones_like(row.flatten()) for row in rows], True, 0, "left")
    return {"input_ids": ids, "attention_mask": mask}


def joined(*parts):
    return torch.cat(parts, 1)


def computed(pair, **kwargs):
    """Check one call against stock, and return how many prompt tokens it computed."""
    check_scenario(pair, lambda model: generate(model, **kwargs, **WITH_LOGITS))
    return hfaccel.report(pair.fast).prefill_tokens


@pytest.mark.parametrize("family", ["llama", "qwen3", "solar", "arctic"])
def test_a_shared_system_prompt_is_computed_once(family):
    pair, system = cached_pair(family), ids_of(150)
    first, second, third = (joined(system, ids_of(9, seed)) for seed in (1, 2, 3))
    assert computed(pair, **padded(first, second, ids_of(5, 4))) == 159 + 9 + 5
    assert computed(pair, **padded(third, first, system[:, :70])) == 9 + 1 + 1
    assert_on_graphs(pair.fast)
    hfaccel.release(pair.fast)
    assert computed(pair, **padded(third)) == 159


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.parametrize("window", [None, 70])
def test_a_chat_computes_only_what_is_new(options, window):
    pair, history = cached_pair("mistral", sliding_window=window), ids_of(200)
    for turn in range(3):
        arguments = padded(history) | options | {"max_new_tokens": 40}
        answered = check_scenario(pair, lambda model, x=arguments: generate(model, **x))
        assert hfaccel.report(pair.fast).prefill_tokens == (12 if turn else 200)
        history = joined(answered, ids_of(11, turn + 1))


def test_a_row_that_ends_early_leaves_its_answer():
    pair, inputs = cached_pair(), padded(ids_of(30), ids_of(30, 1))
    answers = generate(pair.stock, **inputs, max_new_tokens=30)
    eos = int(answers[0, 35])
    generate(pair.fast, **inputs, max_new_tokens=30, eos_token_id=eos)
    end = 31 + answers[0, 30:].tolist().index(eos)
    assert computed(pair, **padded(answers[:1, :end])) == 1


def test_beams_and_copies():
    pair = cached_pair()
    assert computed(pair, **padded(ids_of(70)), num_beams=3) == 70
    assert computed(pair, **padded(ids_of(70)), do_sample=True, num_return_sequences=3) == 1
    assert computed(pair, **padded(ids_of(70)), num_beams=2) == 1


EDITS = {
    "projection": lambda model: model.model.layers[0].mlp.up_proj.weight.data[3].neg_(),
    "norm": lambda model: model.model.layers[1].input_layernorm.weight.data.mul_(1.5),
    "embedding": lambda model: model.model.embed_tokens.weight.data.neg_(),
    "swap": lambda model: (x := model.model.layers[0].self_attn.k_proj.weight.data).copy_(
        x.flip(0)
    ),
    "rotary": lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.5),
    "rotary scale": lambda model: setattr(model.model.rotary_emb, "attention_scaling", 0.5),
    "softmax scale": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "window": lambda model: setattr(model.config, "sliding_window", 9),
    "hook": lambda model: model.model.embed_tokens.register_forward_hook(lambda *x: -x[2]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_nothing_is_served_after_an_edit(edit):
    pair = cached_pair("mistral", sliding_window=200)
    computed(pair, **padded(ids_of(70)))
    for model in pair:
        EDITS[edit](model)
    assert computed(pair, **padded(ids_of(70))) == 70


def test_each_adapter_state_has_its_own_prefixes():
    pair = Pair(*map(add_lora, cached_pair()))
    for expected in (70, 1):
        assert computed(pair, **padded(ids_of(70))) == expected
        with pair.stock.disable_adapter(), pair.fast.disable_adapter():
            assert computed(pair, **padded(ids_of(70))) == expected
    for model in pair:
        model.base_model.model.model.layers[0].self_attn.v_proj.lora_B["default"].weight.data.neg_()
    assert computed(pair, **padded(ids_of(70))) == 70


def test_other_positions_embeddings_and_holes():
    pair, inputs = cached_pair("mistral", sliding_window=20), padded(ids_of(70))
    embeds = -pair.stock.model.embed_tokens(inputs["input_ids"]).detach()
    assert computed(pair, **inputs, inputs_embeds=embeds) == 70
    assert computed(pair, **inputs) == 70
    assert computed(pair, **inputs, inputs_embeds=embeds) == 1
    assert computed(pair, **inputs, position_ids=2 * inputs["attention_mask"].cumsum(1)) == 70
    holed = {name: joined(x[:, :30], x[:, :9] * 0, x[:, 30:]) for name, x in inputs.items()}
    assert computed(pair, **holed) == 40


def test_rope_that_depends_on_the_length_is_not_cached():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    pair = cached_pair(rope_parameters=rope, max_position_embeddings=64)
    assert [computed(pair, **padded(ids_of(90)[:, :n])) for n in (40, 90, 40)] == [40, 90, 40]


def test_weights_that_a_callback_changed_for_a_while():
    pair = cached_pair()
    weight = pair.fast.model.layers[0].mlp.up_proj.weight.data

    def flip_once(input_ids, scores):
        if input_ids.shape[1] == 32:
            weight.neg_()
        return scores

    answered = generate(pair.fast, **padded(ids_of(30)), logits_processor=[flip_once])
    weight.neg_()
    assert computed(pair, **padded(answered)) == 10  # Only the prompt was kept.


def overlapping(draw, stems):
    stem = draw.choice(stems)
    return joined(
        stem[:, : draw.randint(1, stem.shape[1])], ids_of(draw.randint(1, 5), draw.randrange(3))
    )


def tree_nodes(tree):
    nodes = [node for root in tree._roots.values() for node in root]
    for node in nodes:
        nodes += node.children
    return nodes


@pytest.mark.parametrize("seed", range(4))
def test_random_overlapping_prompts_under_a_small_budget(seed, monkeypatch):
    draw, budget = random.Random(seed), (90 + 110 * seed) * TOKEN_BYTES
    pair = cached_pair("mistral", budget, sliding_window=[None, 70][seed % 2])
    tree, stems = (
        PATCH_STATES[pair.fast].options.prefix_tree,
        [ids_of(200, seed) for seed in range(3)],
    )
    made, init, saved = [], PaddedBatch.__init__, 0
    monkeypatch.setattr(
        PaddedBatch, "__init__", lambda self, *x: made.append(self) or init(self, *x)
    )
    for _ in range(25):
        inputs = padded(*(overlapping(draw, stems) for _ in range(draw.randint(1, 4))))
        options = draw.choice([{}, {"do_sample": True}, {"num_beams": 2}, {"eos_token_id": [5, 9]}])
        answers = check_scenario(pair, lambda model, x=inputs | options: generate(model, **x))
        stems.append(answers[-1:, int(inputs["attention_mask"][-1].argmax()) :])
        saved += int(inputs["attention_mask"].sum()) - hfaccel.report(pair.fast).prefill_tokens

        nodes = tree_nodes(tree)
        held = sum(x.untyped_storage().nbytes() for node in nodes for x in node.kv)
        assert held == tree.nbytes <= budget and set(nodes) == set(tree._sizes)
        (pool,), sequences = made[-1].kv_cache.pools, made[-1].sequences
        blocks = [x for own in sequences for x in own.block_tables[0].blocks if x != NO_BLOCK]
        uses = np.bincount(blocks, minlength=len(pool.ref_counts))
        assert pool.ref_counts.tolist() == uses.tolist()
    assert saved > 300
    tensors = [weakref.ref(x) for node in tree_nodes(tree) for x in node.kv]
    del nodes
    with garbage_collector_off():
        hfaccel.release(pair.fast)
        assert tree.nbytes == 0 and all(tensor() is None for tensor in tensors)


@pytest.mark.parametrize("ending", ["unpatch", "no cache", "another size", "del"])
def test_a_dropped_cache_is_freed_without_the_garbage_collector(ending):
    with garbage_collector_off():
        model = hfaccel.patch(build_model(), prefix_cache="1MiB")
        generate(model, **padded(ids_of(150), ids_of(70, seed=1)))
        tree = PATCH_STATES[model].options.prefix_tree
        tensors = [weakref.ref(x) for node in tree_nodes(tree) for x in node.kv]
        del tree
        if ending == "unpatch":
            hfaccel.unpatch(model)
        elif ending == "del":
            del model
        else:
            hfaccel.patch(model, prefix_cache="2MiB" if ending == "another size" else None)
        assert tensors and all(tensor() is None for tensor in tensors)


def test_a_prefix_of_a_million_tokens_is_freed():
    tree, entry = PrefixTree(1 << 20), torch.zeros(1, dtype=torch.int8)
    tree.insert("key", np.arange(1_000_000), lambda node, count: [entry])
    deepest = weakref.ref(tree_nodes(tree)[-1])
    with garbage_collector_off():
        del tree
        assert deepest() is None


def test_the_least_recently_used_goes_first():
    tree, labels = PrefixTree(3 * 100), [np.arange(100) + 1000 * x for x in range(4)]

    def insert(index):
        tree.insert(
            "key", labels[index], lambda node, count: [torch.zeros(count, dtype=torch.int8)]
        )

    for index in range(3):
        insert(index)
    tree.match("key", labels[0])
    insert(3)
    assert [tree.match("key", own)[1] for own in labels] == [100, 0, 100, 100]
    assert tree.match("other key", labels[0]) == ([], 0)


def test_threads():
    pair, draw = cached_pair(budget=200 * TOKEN_BYTES), random.Random(0)
    stems = [ids_of(150, seed) for seed in range(2)]
    work = [[padded(overlapping(draw, stems)) for _ in range(6)] for _ in range(4)]

    def serve(model, calls):
        return [
            generate_unseeded(model, **inputs, max_new_tokens=5, **WITH_LOGITS) for inputs in calls
        ]

    expected = [serve(pair.stock, calls) for calls in work]
    futures = [in_thread(lambda calls=calls: serve(pair.fast, calls)) for calls in work]
    assert_same([future.result(TIMEOUT_S) for future in futures], expected)


@pytest.mark.parametrize(
    ("size", "count"),
    [("4GiB", 4 << 30), ("1.5 MB", 1_500_000), ("2gb", 2 * 10**9), ("4096", 4096), (77, 77)],
)
def test_sizes(size, count):
    model = hfaccel.patch(build_model(), prefix_cache=size)
    assert PATCH_STATES[model].options.prefix_tree.budget == count


@pytest.mark.parametrize("size", ["lots", "4 parsecs", "-1GiB", "infGiB", "", -5, True, 1.5])
def test_bad_sizes(size):
    model = build_model()
    with pytest.raises((TypeError, ValueError), match="prefix_cache is"):
        hfaccel.patch(model, prefix_cache=size)
    assert model not in PATCH_STATES
