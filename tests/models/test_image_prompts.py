"""Prompts with images go through hfaccel's prefill: packed, shared, in waves and cached."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import pytest
import torch

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.engine.blocks import Blocks
from hfaccel.executors.fused.families import decoder_of
from hfaccel.patches.call.fused import labelling, towers
from hfaccel.patches.modes import text
from tests.helpers.models import speed_notes
from tests.helpers.pairs import (
    DEVICE,
    TIMEOUT_S,
    WITH_LOGITS,
    Pair,
    add_lora,
    assert_same,
    check,
    check_scenario,
    generate,
    generate_unseeded,
)
from tests.helpers.stages import in_stages
from tests.helpers.tiny_models import (
    IMAGE_TOKEN,
    QWEN_TOKENS,
    VISION,
    image_prompts,
    text_model,
    text_prompts,
    vision_model,
)

OPTIONS = {"max_new_tokens": 4, "suppress_tokens": [IMAGE_TOKEN, IMAGE_TOKEN + 1]}
TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids"}
QUICK = ("smolvlm", "qwen3_vl", "gemma3")
OTHERS = ("llava", "idefics3", "mistral3", "qwen2_vl", "qwen2_5_vl", "gemma4", "gemma4_unified")
CACHEABLE = [*QUICK, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHERS)]
each_kind = pytest.mark.parametrize("kind", [*CACHEABLE, "qwen3_5"])


def pair_of(kind, **options):
    return Pair(vision_model(kind), hfaccel.patch(vision_model(kind), **options))


def computed(pair):
    return hfaccel.report(pair.fast).prefill_tokens


def other_pixels(inputs):
    pixels = inputs["pixel_values"].clone()
    pixels.view(-1)[0] += 1
    return inputs | {"pixel_values": pixels}


@each_kind
@pytest.mark.parametrize(
    "copies", [{"do_sample": True}, {"num_beams": 3}], ids=["samples", "beams"]
)
def test_copies_share_a_prompt_without_its_padding(kind, copies):
    pair = pair_of(kind)
    check(pair, **image_prompts(kind, 30, 24), **OPTIONS, **copies, num_return_sequences=3)
    assert computed(pair) == 30 + 24


@each_kind
def test_equal_ids_with_other_images_are_other_prompts(kind):
    inputs = image_prompts(kind, 24, 24)
    inputs["input_ids"][1] = inputs["input_ids"][0]
    check(pair := pair_of(kind), **inputs, **OPTIONS)
    num_shared = int((inputs["input_ids"][0] == IMAGE_TOKEN).nonzero()[0])
    assert computed(pair) == 2 * 24 - (num_shared if num_shared >= 16 else 0)


@each_kind
def test_a_pass_may_end_within_an_image(kind, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 3)
    monkeypatch.setattr(labelling, "MAX_VALUES", 200)
    check(pair_of(kind), **image_prompts(kind, 23, 21), **OPTIONS)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize("later_stages", [(), (1,)])
def test_one_row_in_graphs(kind, later_stages, graphs, prefill_replays):
    pair = pair_of(kind)
    first = image_prompts(kind, 30)
    with in_stages(*later_stages):
        for inputs in (first, other_pixels(first), image_prompts(kind, 24), text_prompts(30)):
            options = inputs | OPTIONS | WITH_LOGITS
            assert_same(generate(pair.fast, **options), generate(pair.stock, **options))
            assert hfaccel.report(pair.fast).cuda_graph
    has_features = [shape.deep_layers > 0 for _, shape in prefill_replays]
    assert has_features == [kind == "qwen3_vl"] * 3 + [False]


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_videos(kind):
    inputs = image_prompts(kind, 30, 24)
    ids = inputs["input_ids"]
    ids[ids == IMAGE_TOKEN] = QWEN_TOKENS["video_token_id"]
    inputs["mm_token_type_ids"] *= 2
    inputs["pixel_values_videos"] = inputs.pop("pixel_values")
    inputs["video_grid_thw"] = inputs.pop("image_grid_thw")
    check(pair := pair_of(kind), **inputs, **OPTIONS, do_sample=True, num_return_sequences=2)
    assert computed(pair) == 30 + 24


@each_kind
def test_many_rows_run_in_waves(kind):
    inputs = image_prompts(kind, *[50, 61, 24] * 3)
    options = OPTIONS | {"max_new_tokens": 20, "do_sample": True, "num_return_sequences": 2}
    pair = pair_of(kind)
    generate(pair.fast, **inputs, **options)
    hfaccel.patch(pair.fast, kv_memory=hfaccel.report(pair.fast).peak_kv_bytes // 4)
    check_scenario(pair, lambda model: generate(model, **inputs, **options))
    assert hfaccel.report(pair.fast).peak_rows < 18


@each_kind
def test_threads_share_steps(kind, monkeypatch):
    def ask(inputs):
        ids = generate_unseeded(pair.fast, **inputs, **OPTIONS | {"max_new_tokens": 30})
        return ids, hfaccel.report(pair.fast)

    def joining_together(*args, join=text._joining):
        start.wait()
        return join(*args)

    pair, start = pair_of(kind, batch_threads=True), threading.Barrier(3, timeout=TIMEOUT_S)
    monkeypatch.setattr(text, "_joining", joining_together)
    calls = [image_prompts(kind, 30), image_prompts(kind, 24, seed=1), text_prompts(9)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(ask, calls))
    for inputs, (ids, report) in zip(calls, results, strict=True):
        assert_same(ids, generate(pair.stock, **inputs, **OPTIONS | {"max_new_tokens": 30}))
        assert not speed_notes(report) and report.prefill_tokens == inputs["input_ids"].numel()


def test_recurrent_state_is_kept_after_a_picture():
    pair, first = pair_of("qwen3_5", prefix_cache="4MiB"), image_prompts("qwen3_5", 40)
    ids = torch.cat([first["input_ids"], text_prompts(40, seed=1)["input_ids"]], 1)
    inputs = first | {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE_TOKEN).long(),
    }
    for asked, expected in ((inputs, 80), (inputs, 80 - 64), (other_pixels(inputs), 80)):
        check_scenario(pair, partial(generate, **asked | OPTIONS | WITH_LOGITS))
        assert computed(pair) == expected


@pytest.mark.parametrize("kind", CACHEABLE)
def test_a_second_question_does_not_read_the_picture_again(kind):
    def ask(inputs):
        options = inputs | OPTIONS | WITH_LOGITS
        return check_scenario(pair, lambda model: generate(model, **options)).sequences

    pair, first = pair_of(kind, prefix_cache="4MiB"), image_prompts(kind, 40)
    ids = torch.cat([ask(first), text_prompts(5, seed=1)["input_ids"]], 1)
    second = first | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name in first.keys() & TOKEN_TYPES:
        second[name] = (ids == IMAGE_TOKEN).long()
    ask(second)
    assert computed(pair) == 1 + 5 and not speed_notes(hfaccel.report(pair.fast))

    before_image = int((ids[0] == IMAGE_TOKEN).nonzero()[0])
    ask(other_pixels(second))
    assert computed(pair) == ids.shape[1] - before_image
    for model in pair:
        own = set(decoder_of(model).parameters())
        for weight in (x for x in model.model.parameters() if x not in own):
            weight.data.mul_(1.01)
    ask(second)
    assert computed(pair) == ids.shape[1] - before_image


def test_features_for_deeper_layers_alone_are_a_miss():
    pair, inputs = pair_of("qwen3_vl", prefix_cache="4MiB"), image_prompts("qwen3_vl", 24)
    for _ in range(2):
        check(pair, **inputs, **OPTIONS)
        for model in pair:
            model.model.visual.deepstack_merger_list[0].linear_fc2.weight.data.mul_(-3)


def test_embeddings_use_the_prefix_cache_too():
    pair = Pair(text_model("llama"), hfaccel.patch(text_model("llama"), prefix_cache="4MiB"))
    embeds = pair.stock.get_input_embeddings()(text_prompts(20)["input_ids"]).detach()
    for place, count in ((0, 20), (15, 5)):
        embeds[0, place, 0] += 1
        options = {"inputs_embeds": embeds, "max_new_tokens": 3} | WITH_LOGITS
        check_scenario(pair, lambda model, options=options: generate(model, **options))
        assert computed(pair) == count


@each_kind
def test_too_many_image_tokens_raise_stocks_error(kind):
    pair, inputs = pair_of(kind, prefix_cache="4MiB"), image_prompts(kind, 24)
    ids = inputs["input_ids"].clone()
    ids[0, -2] = IMAGE_TOKEN
    errors = []
    for model in pair:
        with pytest.raises((ValueError, RuntimeError)) as raised:
            generate(model, **inputs | {"input_ids": ids}, **OPTIONS)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]
    check(pair, **inputs, **OPTIONS)


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("changes_decoder", [False, True])
def test_a_hook_on_the_tower(changes_decoder):
    def scenario(model):
        calls = []

        def hook(module, args, output):
            calls.append(None)
            if changes_decoder:
                decoder_of(model).layers[0].mlp.register_forward_hook(lambda *args: args[2] * 2)

        model.model.vision_model.register_forward_hook(hook)
        inputs = image_prompts("smolvlm", 24) | OPTIONS | WITH_LOGITS
        return generate(model, **inputs, do_sample=True, num_return_sequences=2).logits, len(calls)

    check_scenario(pair := pair_of("smolvlm"), scenario, may_fall_back=changes_decoder)
    assert changes_decoder or computed(pair) == 24


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("place", ["instance", "class"])
def test_replaced_code_for_deeper_layers_is_run(place, monkeypatch):
    pair = pair_of("qwen3_vl")
    options = image_prompts("qwen3_vl", 24) | OPTIONS | WITH_LOGITS
    generate(pair.fast, **options)
    for decoder in map(decoder_of, pair):
        owner = decoder if place == "instance" else type(decoder)
        monkeypatch.setattr(owner, "_deepstack_process", lambda *args: args[-3] * 2)
    assert_same(*(generate(model, **options).logits for model in pair))


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("kind", QUICK)
@pytest.mark.parametrize("place", ["model", "base", "decoder", "layer", "head"])
def test_a_hook_elsewhere_is_called_once_a_pass(kind, place):
    def scenario(model):
        decoder, calls = decoder_of(model), []
        modules = {"model": model, "base": model.model, "decoder": decoder, "head": model.lm_head}
        modules.get(place, decoder.layers[1]).register_forward_hook(lambda *x: calls.append(None))
        options = image_prompts(kind, 24) | OPTIONS | WITH_LOGITS
        return generate(model, **options).logits, len(calls)

    check_scenario(pair_of(kind), scenario, may_fall_back=True)


@pytest.mark.parametrize("kind", QUICK)
def test_an_adapter_on_the_tower_and_the_decoder(kind):
    pair = Pair(*(add_lora(model) for model in pair_of(kind, prefix_cache="4MiB")))
    inputs = image_prompts(kind, 30, 24) | OPTIONS
    check(pair, **inputs)
    with pair.stock.disable_adapter(), pair.fast.disable_adapter():
        check(pair, **inputs)


def test_a_patch_that_is_seen_from_earlier_ones_is_a_miss_for_those():
    """This family has no tower, so the earlier patches' own embeddings stay the same."""
    pair = pair_of("gemma4_unified", prefix_cache="4MiB")
    inputs = image_prompts("gemma4_unified", 40)
    for _ in range(2):
        check_scenario(pair, lambda model: generate(model, **inputs, **OPTIONS, **WITH_LOGITS))
        inputs["pixel_values"][0, -1, 0] += 3
    assert computed(pair) == 4 + 3


@pytest.fixture
def tower_inputs(monkeypatch):
    """The number of pixel values in each of the towers' calls."""
    counts, in_parts = [], towers._in_parts

    def counting(model, method):
        @wraps(method)
        def get_features(*args, **kwargs):
            named = kwargs.get("pixel_values", kwargs.get("pixel_values_videos"))
            counts.append((args[0] if args else named).numel())
            return method(*args, **kwargs)

        return in_parts(model, get_features)

    monkeypatch.setattr(towers, "_in_parts", counting)
    return counts


@each_kind
def test_the_tower_gets_each_distinct_image_once_and_in_parts(kind, tower_inputs, monkeypatch):
    inputs = image_prompts(kind, *[30, 24] * 4)
    pixels = inputs["pixel_values"].view(8, -1)
    pixels[6] = pixels[0]
    pixels[7] = pixels[0].flip(0)
    monkeypatch.setattr(towers, "MAX_PIXEL_VALUES", 3 * pixels.shape[1])
    check_scenario(pair_of(kind), partial(generate, **inputs, **OPTIONS, **WITH_LOGITS))
    assert [x // pixels.shape[1] for x in tower_inputs] == [3, 3, 1]
    tower_inputs.clear()
    samples = {"do_sample": True, "num_return_sequences": 2}
    check_scenario(pair_of(kind), partial(generate, **inputs, **OPTIONS, **samples))
    assert sum(tower_inputs) == 7 * pixels.shape[1]


@pytest.mark.parametrize("kind", ["smolvlm", "idefics3"])
def test_rows_of_several_images_share_them_and_drop_their_blank_ones(kind, tower_inputs):
    one = image_prompts(kind, 24, 24, 24)
    first, second, third = one["pixel_values"][:, 0]
    blank = torch.zeros_like(first)
    images = [(first, second), (first, third), (second, blank), (blank, blank)]
    with_image = one["input_ids"][0]
    words = with_image.masked_fill(with_image == IMAGE_TOKEN, 9)
    ids = [torch.cat([words if x is blank else with_image for x in row]) for row in images]
    pixels = torch.stack([*map(torch.stack, images)])
    options = {"input_ids": torch.stack(ids), "pixel_values": pixels} | OPTIONS | WITH_LOGITS
    options["attention_mask"] = torch.ones_like(options["input_ids"])
    check_scenario(pair_of(kind), partial(generate, **options))
    assert tower_inputs == [3 * first.numel()]


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
def test_gemma_4s_tower_gets_a_video_once(kind, tower_inputs):
    inputs = image_prompts(kind, 24, 24)  # These become the two frames.
    ids = inputs["input_ids"].view(1, -1).repeat(3, 1)
    pair = pair_of(kind)
    for model in pair:
        model.config.video_token_id = IMAGE_TOKEN + 1
    frames = inputs["pixel_values"].repeat(3, 1, 1)
    places = inputs["image_position_ids"].repeat(3, 1, 1)
    options = {
        "input_ids": ids + (ids == IMAGE_TOKEN),
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": 2 * (ids == IMAGE_TOKEN),
    }
    if "num_frames_per_video" in inspect.signature(pair.stock.model.forward).parameters:
        options["num_frames_per_video"] = torch.full((3,), 2, device=DEVICE)
    else:
        frames, places = (x.unflatten(0, (3, 2)) for x in (frames, places))
    options |= {"pixel_values_videos": frames, "video_position_ids": places}
    check_scenario(pair, partial(generate, **options, **OPTIONS, **WITH_LOGITS))
    assert tower_inputs == [inputs["pixel_values"].numel()]


def test_mistral_3s_images_of_one_token():
    icon = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    inputs = text_prompts(9, 9)
    inputs["input_ids"][:, 2] = IMAGE_TOKEN
    inputs["pixel_values"] = icon.repeat(2, 1, 1, 1)
    inputs["image_sizes"] = torch.full((2, 2), 8, device=DEVICE)
    check(pair_of("mistral3"), **inputs, **OPTIONS)


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("change", ["torch.ao", "class's forward"])
def test_a_tower_that_reads_its_whole_batch_gets_it(change, monkeypatch):
    if change == "torch.ao" and DEVICE.type != "cpu":
        pytest.skip("it has only kernels for a CPU")
    pair = pair_of("llava")
    projector = type(pair.stock.model.multi_modal_projector)
    if change == "torch.ao":
        for model in pair:
            own = model.model.multi_modal_projector
            torch.ao.quantization.quantize_dynamic(own, inplace=True).eval()
        monkeypatch.setattr(towers, "MAX_PIXEL_VALUES", 1)
    else:
        forward = projector.forward
        monkeypatch.setattr(projector, "forward", lambda self, x: forward(self, x - x.mean(0)))
    inputs = image_prompts("llava", 24, 24, 24)
    inputs["pixel_values"][1] = inputs["pixel_values"][0]
    check_scenario(pair, partial(generate, **inputs, **OPTIONS, **WITH_LOGITS))


def test_a_tower_with_lora_still_gets_each_image_once(tower_inputs):
    inputs = image_prompts("llava", 24, 24)
    inputs["pixel_values"][1] = inputs["pixel_values"][0]
    pair = Pair(*map(add_lora, pair_of("llava")))
    check_scenario(pair, partial(generate, **inputs, **OPTIONS, **WITH_LOGITS))
    assert tower_inputs == [inputs["pixel_values"][0].numel()]


@pytest.mark.exhaustive
def test_thousands_of_rows_in_a_memory_that_holds_fifty():
    pair, inputs = pair_of("qwen3_vl"), image_prompts("qwen3_vl", *[30] * 2000)
    generate(pair.fast, **image_prompts("qwen3_vl", *[30] * 50), **OPTIONS)
    hfaccel.patch(pair.fast, kv_memory=(budget := hfaccel.report(pair.fast).peak_kv_bytes))
    check_scenario(pair, lambda model: generate(model, **inputs, **OPTIONS))
    assert computed(pair) == 2000 * 30 and hfaccel.report(pair.fast).peak_kv_bytes <= budget


@pytest.mark.parametrize("with_ids", [False, True])
def test_embeddings_run_in_waves_and_share_threads_steps(with_ids):
    pair = Pair(text_model("llama"), hfaccel.patch(text_model("llama")))
    inputs = text_prompts(*[50, 61, 24] * 3) | {"do_sample": True, "repetition_penalty": 1.2}
    ids = inputs["input_ids"] if with_ids else inputs.pop("input_ids")
    inputs["inputs_embeds"] = pair.stock.get_input_embeddings()(ids).detach() * 1.1
    generate(pair.fast, **inputs)
    hfaccel.patch(pair.fast, kv_memory=hfaccel.report(pair.fast).peak_kv_bytes // 3)
    check_scenario(pair, lambda model: generate(model, **inputs))
    assert hfaccel.report(pair.fast).peak_rows < 9
    hfaccel.patch(pair.fast, batch_threads=True)
    check_scenario(pair, lambda model: generate(model, **inputs))
    assert not speed_notes(hfaccel.report(pair.fast))


def with_a_second_image(model, inputs, kind):
    first = generate(model, **inputs, **OPTIONS, return_dict_in_generate=True)
    reply = image_prompts(kind, 22, 22, seed=1)
    answered = torch.ones_like(first.sequences[:, -4:])
    turn = reply | {
        "input_ids": torch.cat([first.sequences, reply["input_ids"]], 1),
        "attention_mask": torch.cat(
            [inputs["attention_mask"], answered, reply["attention_mask"]], 1
        ),
    }
    for name in inputs.keys() & TOKEN_TYPES:
        turn[name] = torch.cat([inputs[name], answered * 0, reply[name]], 1)
    if "image_grid_thw" in inputs:
        both = turn | {"image_grid_thw": reply["image_grid_thw"].repeat(2, 1)}
        turn["position_ids"] = model.model.get_rope_index(**both)[0]
    return turn | {"past_key_values": first.past_key_values}


def with_a_row_of_text(model, inputs, kind):
    inputs = inputs | image_prompts(kind, 30)
    words = text_prompts(30, 11)
    rows = {name: torch.cat([x[1:], inputs[name]]) for name, x in words.items()}
    for name in inputs.keys() & TOKEN_TYPES:
        rows[name] = torch.cat([inputs[name] * 0, inputs[name]])
    return inputs | rows


def with_holes(model, inputs, kind):
    mask = inputs["attention_mask"].clone()
    mask[0, 2:5] = 0
    return inputs | {"attention_mask": mask}


def as_embeddings(model, inputs, kind):
    return inputs | {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]).detach()}


def with_a_hook_on_the_embedding(model, inputs, kind):
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: output * 1.5)
    return inputs


def with_prompt_lookup(model, inputs, kind):
    inputs = image_prompts(kind, 40)
    inputs["input_ids"][0, [2, -1]] = 7
    return inputs | {"prompt_lookup_num_tokens": 3}


def in_a_static_cache(model, inputs, kind):
    return inputs | {"cache_implementation": "static", "disable_compile": True}


def in_train_mode(model, inputs, kind):
    model.train()
    return inputs


@pytest.mark.parametrize("kind", CACHEABLE)
@pytest.mark.parametrize(
    "arguments",
    [
        *(with_a_second_image, with_a_row_of_text, with_holes, as_embeddings, with_prompt_lookup),
        *(with_a_hook_on_the_embedding, in_a_static_cache, in_train_mode),
    ],
)
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_other_ways_to_ask(kind, arguments):
    def scenario(model):
        inputs = arguments(model, image_prompts(kind, 30, 24), kind)
        return generate(model, **inputs, **OPTIONS, **WITH_LOGITS)

    if arguments is as_embeddings and kind.startswith("gemma"):
        pytest.skip("stock refuses")
    pair = pair_of(kind, prefix_cache="4MiB")
    check_scenario(pair, scenario, may_fall_back=arguments is in_a_static_cache)
    has_two_embeddings = (kind, arguments) == ("gemma4", with_a_hook_on_the_embedding)
    has_other_masks = kind.startswith("gemma") and arguments is in_a_static_cache
    assert (hfaccel.report(pair.fast).executor == "fused") != (
        has_two_embeddings or has_other_masks
    )


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("executor", [None, "generic"])
def test_a_static_cache_that_is_not_returned_keeps_its_masks(executor):
    pair = pair_of("gemma4_unified", executor=executor)
    inputs = in_a_static_cache(None, image_prompts("gemma4_unified", 30, 24), None)
    assert_same(*(generate(model, **inputs, **OPTIONS) for model in pair))
    assert "other masks" in hfaccel.report(pair.fast).reason


def test_features_reach_the_layers_of_later_stages(monkeypatch):
    tower = VISION["qwen3_vl"][2]
    monkeypatch.setitem(tower, "depth", 4)
    monkeypatch.setitem(tower, "deepstack_visual_indexes", [0, 1, 2, 3])
    with in_stages(1, 3):
        check(pair_of("qwen3_vl"), **image_prompts("qwen3_vl", 30, 24), **OPTIONS)


@pytest.mark.parametrize("kind", QUICK)
def test_rows_that_are_preempted_compute_their_images_again(kind, monkeypatch):
    inputs = image_prompts(kind, *[61, 62, 63] * 2) | OPTIONS | {"max_new_tokens": 8}
    monkeypatch.setattr(Blocks, "num_admissible", lambda self, running, waiting: len(waiting))
    pair = pair_of(kind)
    generate(pair.fast, **inputs)
    hfaccel.patch(pair.fast, kv_memory=hfaccel.report(pair.fast).peak_kv_bytes * 2 // 3)
    check_scenario(pair, lambda model: generate(model, **inputs))
    assert computed(pair) > inputs["attention_mask"].sum()


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl"])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_bf16_is_as_accurate_as_stock(kind, is_autocast):
    def first_logits(model):
        options = image_prompts(kind, 30, 24) | WITH_LOGITS | {"max_new_tokens": 1}
        options["pixel_values"] = options["pixel_values"].to(model.dtype)
        return generate(model, **options).logits[0]

    pair = pair_of(kind, prefix_cache="4MiB")
    exact = first_logits(pair.stock)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_autocast):
        stock, own = (first_logits(x if is_autocast else x.bfloat16()) for x in pair)
    assert (own - exact).norm() < 1.5 * (stock - exact).norm()
    report = hfaccel.report(pair.fast)
    assert report.executor == "fused" and not speed_notes(report)


@pytest.mark.parametrize("kind", QUICK)
def test_another_picture_needs_no_new_description_of_the_model(kind, monkeypatch):
    pair = pair_of(kind)
    for seed in range(4):
        check(pair, **image_prompts(kind, 24 + seed, seed=seed), **OPTIONS)
        if seed == 1:
            monkeypatch.setattr("hfaccel.patches.model.kept.extract_model", None)


@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_loop_by_hand_reads_each_pictures_own_positions(graphs):
    @torch.no_grad()
    def scenario(model):
        logits = []
        for inputs in (text_prompts(24), image_prompts("qwen3_vl", 24)):
            cache = model(**inputs).past_key_values
            for token in inputs["input_ids"][:, :4].split(1, 1):
                logits.append(model(token, past_key_values=cache).logits)
        return logits

    assert_same(*map(scenario, pair_of("qwen3_vl", forward=True)))
