"""LlamaGen against its authors' outputs, from every file layout and the command line."""

import argparse
import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import hfaccel
from hfaccel.bench import models, workloads
from hfaccel.bench.floor import Ceilings, floor_seconds
from hfaccel.cli import image, main
from hfaccel.kernels import runtime
from hfaccel.kernels.attention import flash
from hfaccel.models import LlamaGenConfig, LlamaGenForImageGeneration, LlamaGenVQModel
from hfaccel.models.llamagen.modeling import Sampling
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import assert_on_graphs
from tests.helpers.pairs import DEVICE, in_thread, rng_state

GOLDEN = Path(__file__).parents[1] / "golden"
GPT, VQ = LlamaGenForImageGeneration, LlamaGenVQModel
CLOSE = {"atol": 1e-4, "rtol": 0}
each_kind = pytest.mark.parametrize("kind", ["c2i", "t2i"])
each_way = pytest.mark.parametrize("patched", [False, True], ids=["unpatched", "patched"])
LAYOUTS = {
    "model": lambda weights: {"model": weights},
    "module": lambda weights: {"module": weights},
    "state_dict": lambda weights: {"state_dict": weights},
    "bare": lambda weights: weights | {"freqs_cis": torch.zeros(3)},
    "training": lambda weights: {
        "model": weights,
        "ema": {},
        "optimizer": {"state": {}},
        "steps": 5,
        "args": argparse.Namespace(lr=1e-4),
    },
}


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def folder(kind):
    return GOLDEN / f"llamagen-{kind}"


def golden(kind):
    return load_file(folder(kind) / "expected.safetensors", str(DEVICE))


def condition_in(expected):
    names = ("class_ids", "caption_embeds", "caption_mask")
    return {name: expected[name] for name in names if name in expected}


def original_file(path, kind, layout="model"):
    torch.save(LAYOUTS[layout](load_file(folder(kind) / "model.safetensors")), path)
    return path


def small(**fields):
    torch.manual_seed(0)
    shape = {"dim": 64, "n_layer": 2, "n_head": 4, "vocab_size": 96, "block_size": 9}
    return GPT(LlamaGenConfig(**shape | fields, initializer_range=0.2)).to(DEVICE).eval()


def assert_golden_codes(model, kind, patched):
    expected = golden(kind)
    if patched:
        hfaccel.patch(model, strict=True)
    scale = {"cfg_scale": float(expected["cfg_scale"])}
    interval = scale | {"cfg_interval": int(expected["cfg_interval"])}
    for name, options in (("", {}), ("_cfg", scale), ("_cfg_interval", interval)):
        codes = model.generate(**condition_in(expected), do_sample=False, **options)
        assert torch.equal(codes, expected[f"greedy_codes{name}"])
    if patched:
        assert_on_graphs(model)


@each_kind
@each_way
@with_and_without_graphs
def test_golden_codes_and_logits(kind, patched, monkeypatch):
    model, expected = GPT.from_pretrained(folder(kind)).to(DEVICE), golden(kind)
    logits = model(expected["codes"], **condition_in(expected)).logits
    torch.testing.assert_close(logits, expected["logits"], **CLOSE)
    scores, mix = [], Sampling.mix
    monkeypatch.setattr(Sampling, "mix", lambda *args: scores.append(mix(*args)) or scores[-1])
    assert_golden_codes(model, kind, patched)
    guided = torch.stack(scores[36:72], 1)
    torch.testing.assert_close(guided, expected["greedy_logits_cfg"], atol=1e-3, rtol=0)


@each_kind
def test_first_distribution_is_the_originals(kind, monkeypatch):
    model, expected, seen = GPT.from_pretrained(folder(kind)).to(DEVICE), golden(kind), []
    draw = torch.Tensor.multinomial
    monkeypatch.setattr(torch.Tensor, "multinomial", lambda p, n: seen.append(p) or draw(p, n))
    settings = {x: expected[x].item() for x in ("cfg_scale", "temperature", "top_k", "top_p")}
    model.generate(**condition_in(expected), **settings)
    torch.testing.assert_close(seen[0], expected["first_probs"], **CLOSE)


@each_kind
@pytest.mark.parametrize(
    "options",
    [{}, {"cfg_scale": 4.0, "top_k": 20, "top_p": 0.9, "temperature": 3, "cfg_interval": 9}],
    ids=["plain", "everything"],
)
@with_and_without_graphs
def test_patched_draws_the_same_codes(kind, options):
    model, results = GPT.from_pretrained(folder(kind)).to(DEVICE), []
    for switch in (hfaccel.patch, hfaccel.unpatch):
        torch.manual_seed(3)
        results += [switch(model).generate(**condition_in(golden(kind)), **options), rng_state()]
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[3])


@pytest.mark.exhaustive
def test_head_size_100_on_the_triton_kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(runtime, "triton_runs_on", lambda device: True)
    monkeypatch.setattr(flash, "bundled_is_faster", lambda shape: False)
    model = small(dim=200, n_head=2, n_layer=1, multiple_of=8)
    options = {"class_ids": [3], "cfg_scale": 2.0, "do_sample": False}
    assert torch.equal(model.generate(**options), hfaccel.patch(model).generate(**options))
    assert hfaccel.report(model).backend == "triton"


def test_captions_may_be_short_and_padded_on_either_side():
    model = hfaccel.patch(small(gpt_type="t2i", caption_dim=8))
    features, mask = torch.randn(1, 7, 8), torch.tensor([[1, 1, 1, 1, 0, 0, 0]])
    options = {"cfg_scale": 3.0, "do_sample": False}
    expected = model.generate(caption_embeds=features[:, :4], **options)
    assert torch.equal(
        model.generate(caption_embeds=features, caption_mask=mask, **options), expected
    )
    with pytest.warns(UserWarning, match="no tokens"):
        model.generate(caption_embeds=features, caption_mask=0 * mask)


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_original_layouts_and_saving(kind, layout, tmp_path):
    heads = json.loads((folder(kind) / "config.json").read_text())["n_head"]
    file = original_file(tmp_path / "gpt.pt", kind, layout)
    model = GPT.from_original(file, n_head=heads, image_size=96, norm_eps=1e-3)
    assert_golden_codes(model.to(DEVICE), kind, patched=True)
    model.save_pretrained(tmp_path)
    assert_golden_codes(GPT.from_pretrained(tmp_path).to(DEVICE), kind, patched=False)


def test_pixels_from_a_folder_and_from_an_original_file(tmp_path):
    weights, expected = load_file(folder("vq") / "model.safetensors"), golden("vq")
    unused = ("encoder.conv_in.weight", "quant_conv.bias", "quantize.codebook_used")
    torch.save({"model": weights | dict.fromkeys(unused, torch.zeros(1))}, tmp_path / "vq.pt")
    VQ.from_original(tmp_path / "vq.pt").save_pretrained(tmp_path)
    for source in (folder("vq"), tmp_path):
        pixels = VQ.from_pretrained(source).to(DEVICE).decode(expected["codes"])
        torch.testing.assert_close(pixels, expected["pixels"], **CLOSE)


@pytest.mark.parametrize(
    ("name", "args", "side"),
    [
        ("c2i_B_384.pt", {}, 24),
        ("t2i_XL_stage1_256 (copy).pt", {}, 16),
        ("0025600.pt", {"image_size": 256, "downsample_size": 8}, 32),
    ],
)
def test_heads_and_image_size_of_published_files(name, args, side, tmp_path):
    weights = small(dim=768, n_layer=1).state_dict()
    torch.save({"model": weights, "args": argparse.Namespace(**args)}, tmp_path / name)
    config = GPT.from_original(tmp_path / name).config
    assert (config.n_head, config.block_size, config.multiple_of) == (12, side**2, 256)


def test_files_that_cannot_be_used(tmp_path):
    gpt, vq = (original_file(tmp_path / f"{kind}.pt", kind) for kind in ("c2i", "vq"))
    (cut := tmp_path / "cut.pt").write_bytes(gpt.read_bytes()[:50_000])
    torch.save({"model": Path("not a tensor")}, code := tmp_path / "code.pt")
    for load, cause in (
        (lambda: GPT.from_original(gpt, n_head=4), "image size cannot be told"),
        (lambda: GPT.from_original(gpt, image_size=96), "pass n_head"),
        (lambda: GPT.from_original(gpt, n_head=4, block_size=35), "not a square"),
        (lambda: GPT.from_original(gpt, n_head=4, block_size=36, n_layer=4), "layers.3.*absent"),
        (lambda: GPT.from_original(vq), "image tokenizer.*not a LlamaGen GPT"),
        (lambda: VQ.from_original(gpt), "GPT, not a LlamaGen image tokenizer"),
        (lambda: GPT.from_original(cut), "truncated"),
        (lambda: GPT.from_original(code), "plain tensors"),
    ):
        with pytest.raises(ValueError, match=cause):
            load()


@each_way
@pytest.mark.parametrize(
    ("fields", "arguments", "cause"),
    [
        ({}, {"class_ids": [1000]}, "class id 1000"),
        ({}, {"class_ids": [-1]}, "class id -1"),
        ({}, {"caption_embeds": torch.zeros(1, 120, 8)}, "conditioned on a class"),
        ({"class_dropout_prob": 0}, {"class_ids": [1], "cfg_scale": 2}, "null class"),
        ({"gpt_type": "t2i"}, {"class_ids": [1]}, "conditioned on text"),
        ({"gpt_type": "t2i"}, {"caption_embeds": torch.zeros(1, 120, 8)}, "caption_dim = 2048"),
    ],
)
def test_conditions_that_cannot_be_used(patched, fields, arguments, cause):
    model = hfaccel.patch(small(**fields)) if patched else small(**fields)
    with pytest.raises(ValueError, match=cause):
        model.generate(**arguments)


def assert_pngs(output, codes, first=0):
    pixels = VQ.from_pretrained(folder("vq"))(codes.cpu()).detach()
    for index, expected in enumerate((127.5 * pixels + 128).clamp(0, 255).permute(0, 2, 3, 1)):
        saved = np.asarray(Image.open(output / f"image-{first + index}.png")).astype(float)
        assert np.abs(saved + 0.5 - expected.numpy()).max() <= 0.51  # Truncated, not rounded.


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(image, "best_device", lambda: torch.device("cpu"))


def test_command_writes_the_golden_images_and_overwrites_none(tmp_path, on_cpu, monkeypatch):
    expected, vq = golden("c2i"), original_file(tmp_path / "vq.pt", "vq")
    hub = {("FoundationVision/LlamaGen", "vq_ds16_c2i.pt"): vq}
    monkeypatch.setattr(image, "hf_hub_download", lambda *name: hub[name])
    (tmp_path / "image-0.png").write_text("mine")
    ids = map(str, expected["class_ids"].tolist())
    options = ["--gpt", str(folder("c2i")), "--greedy", "--output", str(tmp_path)]
    assert main(["image", "--class-ids", *ids, *options]) == 0
    assert_pngs(tmp_path, expected["greedy_codes_cfg"], first=1)
    assert (tmp_path / "image-0.png").read_text() == "mine"


@pytest.mark.download
def test_command_encodes_captions_with_t5(tmp_path, on_cpu):
    model, name = small(gpt_type="t2i", caption_dim=512).cpu(), "google/flan-t5-small"
    model.save_pretrained(tmp_path)
    files = ["--gpt", str(tmp_path), "--vq", str(folder("vq")), "--t5", name]
    captions = ["--caption", "A  Red Fox", "snow on a mountain at dawn"]
    assert main(["image", *captions, *files, "--seed", "5", "--output", str(tmp_path)]) == 0

    texts = ["a red fox", "snow on a mountain at dawn"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", max_length=120, return_tensors="pt")
    features = transformers.T5EncoderModel.from_pretrained(name)(**tokens).last_hidden_state
    torch.manual_seed(5)
    condition = {"caption_embeds": features, "caption_mask": tokens.attention_mask}
    assert_pngs(tmp_path, model.generate(**condition, cfg_scale=7.5, top_k=1000))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--class-ids", "10", "--gpt", folder("c2i")], "class id 10"),
        (["--caption", "a fox", "--gpt", folder("c2i")], "use --class-ids"),
        (["--class-ids", "1", "--gpt", folder("vq")], "not a llamagen one"),
        (["--class-ids", "1", "--gpt", "missing/gpt.pt"], "missing/gpt.pt"),
    ],
)
def test_command_names_the_cause(arguments, cause, tmp_path, capsys):
    options = ["--vq", folder("vq"), "--output", tmp_path]
    assert main(["image", *map(str, arguments + options)]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(small(dim=768, n_layer=1).state_dict(), "c2i_B_256.pt")
    example = runpy.run_path(str(GOLDEN.parent.parent / "examples" / "image.py"))
    example["main"]("c2i_B_256.pt", original_file("vq.pt", "vq"), "207")
    assert Image.open("sample-0.png").size == (32, 32)


@pytest.mark.large
@pytest.mark.exhaustive
def test_benchmark_workload(monkeypatch, capsys):
    model = models.random_model("llamagen-xl", torch.device("meta"))
    floor = floor_seconds(model, workloads.IMAGE_WORKLOADS["image"], Ceilings(3.1e12, 730e12))
    assert floor == pytest.approx(0.44, abs=0.01)
    tiny = {"dim": 16, "n_layer": 1, "n_head": 2, "block_size": 4}
    monkeypatch.setitem(models.SHAPES, "llamagen-xl", models.Shape("llamagen", tiny, "Tiny"))
    assert main(["bench", "--model", "llamagen-xl", "--json"]) == 0
    fast, stock = json.loads(capsys.readouterr().out)["results"]
    assert (fast["workload"], fast["report"]["accelerated"], stock["engine"]) == (
        "image",
        True,
        "stock",
    )


def test_caption_checkpoints_come_from_their_own_repository(tmp_path, on_cpu, monkeypatch, capsys):
    asked = []

    def download(repository, name):
        asked.append((repository, name))
        raise OSError("offline")

    monkeypatch.setattr(image, "hf_hub_download", download)
    command = ["image", "--caption", "a fox", "--output", str(tmp_path)]
    assert main(command) == main([*command, "--gpt", str(folder("t2i"))]) == 1
    names = ["t2i_XL_stage2_512.pt", "vq_ds16_t2i.pt"]
    assert asked == [("peizesun/llamagen_t2i", name) for name in names]


@with_and_without_graphs
@pytest.mark.parametrize("source", ["embedding", "thread"])
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_change_that_on_code_does_not_make_itself(source):
    def codes(model):
        def change(*_):
            if next(steps) != 3:
                return
            if source == "thread":
                in_thread(model.norm.weight.data.neg_).result()
            else:
                model.norm.weight.data = -model.norm.weight.data

        steps = itertools.count()
        if source == "embedding":
            model.tok_embeddings.register_forward_hook(change)
        torch.manual_seed(0)
        on_code = change if source == "thread" else None
        return model.generate([1, 2], cfg_scale=2.0, on_code=on_code).tolist(), next(steps)

    assert codes(hfaccel.patch(small())) == codes(small())


@with_and_without_graphs
@pytest.mark.parametrize("change", ["weights", "hook"])
def test_a_change_from_on_code_takes_effect_at_the_next_code(change):
    def codes(model):
        def on_code():
            if next(steps) != 3:
                return
            if change == "weights":
                model.layers[1].ffn_norm.weight.data.mul_(-3)
            else:
                model.norm.register_forward_hook(lambda module, args, output: -output)

        steps = itertools.count()
        torch.manual_seed(0)
        return model.generate([1, 2], cfg_scale=2.0, on_code=on_code)

    with pytest.warns(UserWarning, match="changed the model"):
        assert torch.equal(codes(hfaccel.patch(small())), codes(small()))
