"""How much KV a call holds, beside stock's."""

import pytest
import torch

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import RETURNED, ids_of
from tests.helpers.pairs import assert_same, build_pair, check, generate, prompts

pytestmark = with_and_without_graphs


def mostly_sliding_qwen3():
    return build_pair(
        "qwen3",
        num_hidden_layers=6,
        layer_types=["sliding_attention"] * 5 + ["full_attention"],
        use_sliding_window=True,
        sliding_window=64,
        head_dim=16,
        max_position_embeddings=2048,
    )


def held_bytes(pools):
    return sum(slab.untyped_storage().nbytes() for pool in pools for slab in pool.slabs)


def largest_held_and_stocks(pair, pools, **options):
    """Return the most KV bytes that the patched call held at any step, and stock's at the end."""
    held = []

    def measure(input_ids, scores):
        held.append(held_bytes(pools))
        return scores

    actual = generate(pair.fast, **options, **RETURNED, logits_processor=[measure])
    held.append(held_bytes(pools))
    expected = generate(pair.stock, **options, **RETURNED)
    assert_same(actual, expected)
    layers = expected.past_key_values.layers
    return max(held), sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


@pytest.mark.parametrize("prefix_cache", [None, "8MiB"])
@pytest.mark.parametrize(
    ("lengths", "new_tokens"),
    [
        ((1400,), 100),
        ((1470, 1470, 1470), 30),
        ((1400, 1370, 900), 100),
        pytest.param((150,), 1350, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@pytest.mark.pairwise(strength=1)
def test_sliding_layers_beside_a_full_one_hold_their_window(
    lengths, new_tokens, prefix_cache, pools, free_drafts
):
    pair = mostly_sliding_qwen3()
    hfaccel.patch(pair.fast, prefix_cache=prefix_cache)
    options = prompts(*lengths) | {"max_new_tokens": new_tokens}
    held, stocks = largest_held_and_stocks(pair, pools, **options)
    assert held <= 1.3 * stocks


@pytest.mark.parametrize(("length", "new_tokens"), [(2, 3), (1, 2), (7, 2), (12, 5), (20, 9)])
def test_short_rows_do_not_cost_a_full_block(pair, length, new_tokens, pools):
    options = prompts(*[length] * 40) | {"max_new_tokens": new_tokens}
    held, stocks = largest_held_and_stocks(pair, pools, **options)
    assert held <= (1.5 if length > 1 else 2) * stocks


def test_short_rows_stay_small_under_a_large_limit(pair, pools):
    options = prompts(*[2] * 40) | {"max_new_tokens": 1000}
    options["stopping_criteria"] = [lambda ids, _: ids[:, 0] * 0 + ids.shape[1] >= 4]
    held, stocks = largest_held_and_stocks(pair, pools, **options)
    assert held <= 1.5 * stocks


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_each_group_has_its_own_blocks(options, pools):
    check(mostly_sliding_qwen3(), input_ids=ids_of(400), max_new_tokens=12, **options)
    sliding, full = pools[-2:]
    assert (sliding.group.layers, full.group.layers) == ((0, 1, 2, 3, 4), (5,))
    assert sliding.capacity <= 3 < 7 <= full.capacity


def test_the_prefix_cache_gets_blocks_before_they_leave_the_window():
    pair = mostly_sliding_qwen3()
    hfaccel.patch(pair.fast, prefix_cache="8MiB")
    answered = generate(pair.fast, input_ids=ids_of(30), max_new_tokens=200)
    ids = torch.cat([answered, ids_of(5, seed=1)], 1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 3}
    assert_same(generate(pair.fast, **turn), generate(pair.stock, **turn))
    assert hfaccel.report(pair.fast).prefill_tokens == 6
