"""Random architectures, masks, options and mid-call changes, patched against stock.

HFACCEL_TEST_DRAWS sets how many seeds run.
"""

import os
import random
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import hfaccel
from hfaccel.engine import scheduler
from tests.helpers.changes import CALLBACKS, FOLLOWED, LEFT_TO_STOCK, calling
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import (
    DEVICE,
    FAMILIES,
    WITH_LOGITS,
    Pair,
    build_pair,
    check_scenario,
    generate,
    prompts,
    rng_state,
)


def draw_pair(draw):
    family = draw.choice(sorted(FAMILIES))
    num_kv_heads, group = draw.choice([(1, 1), (1, 4), (2, 1), (2, 4), (4, 2)])
    settings = TINY.get(family, {}) | {
        "num_key_value_heads": num_kv_heads,
        "num_attention_heads": num_kv_heads * group,
        "head_dim": draw.choice([16, 40]),
        "tie_word_embeddings": draw.random() < 0.2,
    }
    if "kv_lora_rank" in settings:  # Every head has its own keys, of a size that is set already.
        settings["num_key_value_heads"] *= group
        del settings["head_dim"]
    has_windows = family.startswith(("mi", "qwen2", "arctic", "solar", "phi3"))
    has_windows |= family in ("qwen3", "qwen3_moe") or "sliding_window" in settings
    if has_windows and draw.random() < 0.5:
        settings["sliding_window"] = draw.choice([3, 16, 70])
        if family.startswith("qwen"):
            settings |= {"use_sliding_window": True, "max_window_layers": draw.randint(0, 1)}
    pair = build_pair(family, **settings)
    if draw.random() < 0.2 and find_spec("torchao") and family != "gpt_oss":
        name = draw.choice(["fp8", "int8"])
        pair = Pair(*(hfaccel.quantize(model, name) for model in pair))
    prefix_cache = draw.choice([None, None, 40_000, "4MiB"])
    hfaccel.patch(pair.fast, prefix_cache=prefix_cache, batch_threads=draw.random() < 0.15)
    return pair


def draw_inputs(draw, rows):
    lengths = [draw.choice([1, 2, 7, 30, 64, 65, 140]) for _ in range(rows)]
    inputs = prompts(*lengths, seed=draw.randrange(1000))
    if draw.random() < 0.5:  # Few kinds of token, so that there is something to draft.
        inputs["input_ids"] = inputs["input_ids"] % 5 + 3
    if draw.random() < 0.3:
        inputs["attention_mask"][:, draw.randint(0, 20) : -1 : draw.randint(1, 4)] = 0
    copies = [draw.randrange(rows) if draw.random() < 0.3 else row for row in range(rows)]
    return {name: x[copies] for name, x in inputs.items()}


def draw_options(draw):
    options = {"max_new_tokens": draw.choice([1, 2, 9, 40])}
    maybe = {
        "eos_token_id": draw.sample(range(3, 101), 6),
        "repetition_penalty": 1.4,
        "min_new_tokens": 1,
        "no_repeat_ngram_size": 3,
    }
    if draw.random() < 0.5:
        options["do_sample"] = True
        maybe |= {"temperature": 0.7, "top_k": draw.choice([0, 7]), "top_p": 0.8, "min_p": 0.05}
    options |= {name: value for name, value in maybe.items() if draw.random() < 0.4}
    return options | draw.choice([{}, {}, RETURNED, WITH_LOGITS, WITH_LOGITS])


def draw_changes(draw, mode):
    """Return a kind of callback, and its changes by step. Half the draws have none."""
    kind = draw.choice(CALLBACKS[:2] if mode == "beams" else CALLBACKS)
    steps = draw.sample(range(1, 8), draw.choice([0, 0, 1, 2]))
    return kind, {step: draw.choice(FOLLOWED + LEFT_TO_STOCK) for step in steps}


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("seed", range(int(os.environ.get("HFACCEL_TEST_DRAWS", 60))))
def test_patched_is_stock(seed, monkeypatch, request):
    if seed % 2:
        request.getfixturevalue("graphs")
    if seed % 5 == 4:
        request.getfixturevalue("generic_only")
    if seed % 3:
        request.getfixturevalue("free_drafts")
    draw = random.Random(seed)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", draw.choice([33, 8192]))
    pair, rows = draw_pair(draw), draw.choice([1, 1, 2, 5])
    inputs, options, reply = draw_inputs(draw, rows), draw_options(draw), draw_inputs(draw, rows)
    mode = draw.choice(["plain", "plain", "turns", "supplied", "beams", "copies", "lookup"])
    if mode == "beams":
        options["num_beams"] = 3
    elif mode == "copies":
        options |= {"do_sample": True, "num_return_sequences": 3}
    elif mode == "lookup" and rows == 1:
        options["prompt_lookup_num_tokens"] = 4

    kind, planned = draw_changes(draw, mode)

    is_recurrent = "linear_attention" in (getattr(pair.stock.config, "layer_types", None) or ())
    if is_recurrent:  # Stock refuses drafts.
        options.pop("prompt_lookup_num_tokens", None)

    def scenario(model):
        actions = {step: partial(change, model) for step, change in planned.items()}
        callback = calling(kind, actions) if planned else {}
        if mode not in ("turns", "supplied"):
            return generate(model, **inputs, **options, **callback), rng_state()
        cache = transformers.DynamicCache(config=model.config) if mode == "supplied" else None
        first = generate(model, **inputs, **options | WITH_LOGITS | callback, past_key_values=cache)
        answered = torch.ones(rows, len(first.logits), dtype=torch.long, device=DEVICE)
        mask = torch.cat([inputs["attention_mask"], answered, reply["attention_mask"]], 1)
        ids = torch.cat([first.sequences, reply["input_ids"]], 1)
        turn = {"input_ids": ids, "attention_mask": mask, "past_key_values": first.past_key_values}
        return first, generate(model, **turn, **options), rng_state()

    may_fall_back = any(x in LEFT_TO_STOCK for x in planned.values())
    # The generic executor leaves alone a sliding layer that records its past for a rollback.
    all_slide = all(transformers.DynamicCache(config=pair.stock.config).is_sliding)
    may_fall_back |= seed % 5 == 4 and "prompt_lookup_num_tokens" in options and all_slide
    generate(pair.fast, **inputs, max_new_tokens=3)  # Fills the prefix cache, if there is one.
    # torch's memory-efficient attention, and so stock, is wrong for 65 queries on one KV head.
    with sdpa_kernel(SDPBackend.MATH):
        check_scenario(pair, scenario, may_fall_back=may_fall_back)
