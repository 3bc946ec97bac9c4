"""`generate` and `check` on adapter folders and on vision-language models."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from hfaccel.cli import main
from hfaccel.cli.prompts import read_images
from hfaccel.executors.fused.executor import FusedExecutor
from tests.cli.test_bad_input import LFS_POINTER, error_line, with_fields
from tests.helpers.pairs import add_lora, build_model
from tests.helpers.tiny_models import vision_model

peft = pytest.importorskip("peft")

SHORT = ["--max-new-tokens", "6"]
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}:"
)


def assert_answers_as(model, inputs, tokenizer, arguments, capsys):
    ids = model.generate(**inputs.to(model.device), max_new_tokens=6)
    expected = tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    capsys.readouterr()
    assert main(["generate", "the end", *SHORT, "--model", *map(str, arguments)]) == 0
    text, _, _, report, *_ = capsys.readouterr().out.splitlines()
    assert text == expected and report.startswith("hfaccel: accelerated")
    assert main(["check", *SHORT, "--repeats", "1", *map(str, arguments)]) == 0
    output = capsys.readouterr().out
    assert "Safe" in output and "4 of 4 answers identical" in output
    return text


@pytest.fixture
def base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(build_model().device)


def test_an_adapter_uses_its_base_models_tokenizer(base, folder, tokenizer, tmp_path, capsys):
    inputs = tokenizer("the end", return_tensors="pt")
    plain = assert_answers_as(base, inputs, tokenizer, [folder], capsys)
    (model := add_lora(base)).save_pretrained(tmp_path / "adapter")
    assert assert_answers_as(model, inputs, tokenizer, [tmp_path / "adapter"], capsys) != plain


def test_an_adapter_with_tokens_of_its_own(base, tokenizer, tmp_path, capsys):
    (own := copy.deepcopy(tokenizer)).add_tokens([" end"])
    base.resize_token_embeddings(len(own))
    (model := add_lora(base)).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    own.save_pretrained(tmp_path / "adapter")
    inputs = own("the end", return_tensors="pt")
    assert_answers_as(model, inputs, own, [tmp_path / "adapter"], capsys)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_an_adapter_that_is_a_learnt_prompt(base, tokenizer, tmp_path, capsys):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    (model := peft.get_peft_model(base, config).eval()).save_pretrained(tmp_path / "adapter")
    inputs = tokenizer("the end", return_tensors="pt")
    assert_answers_as(model, inputs, tokenizer, [tmp_path / "adapter"], capsys)


ADAPTER_FAULTS = {
    "pointer": (lambda x: (x / "adapter_model.safetensors").write_bytes(LFS_POINTER), "Git LFS"),
    "no weights": (lambda x: (x / "adapter_model.safetensors").unlink(), "has no adapter_model"),
    "no base": (lambda x: shutil.rmtree(x.parent / "[bold]model"), "needs its base model"),
    "unnamed base": (
        with_fields("adapter_config.json", base_model_name_or_path=None),
        "no base_model_name_or_path",
    ),
    "rank": (with_fields("adapter_config.json", r=5), "size mismatch"),
    "layers": (with_fields("adapter_config.json", target_modules=["k_proj"]), "do not match"),
    "dropped": (with_fields("adapter_config.json", target_modules=["q_proj"]), "would be dropped"),
    "json": (lambda x: (x / "adapter_config.json").write_text("{"), "is not valid JSON"),
}


@pytest.mark.parametrize("fault", ADAPTER_FAULTS)
def test_a_damaged_adapter_is_one_line(fault, base, tmp_path, capsys):
    add_lora(base).save_pretrained(tmp_path / "adapter")
    damage, cause = ADAPTER_FAULTS[fault]
    damage(tmp_path / "adapter")
    assert cause in error_line(["check", tmp_path / "adapter"], capsys)


@pytest.fixture
def picture(tmp_path):
    pixels = torch.randint(256, (20, 30, 3), generator=torch.Generator().manual_seed(0))
    Image.fromarray(pixels.byte().numpy()).save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def save_llava(path, tokenizer, template=TEMPLATE):
    (tokenizer := copy.deepcopy(tokenizer)).add_tokens(["<image>"], special_tokens=True)
    model = vision_model("llava")
    model.config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = [model.config.image_token_id]
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(**sizes),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    model.save_pretrained(path)
    processor.save_pretrained(path)
    return transformers.AutoModelForImageTextToText.from_pretrained(path).to(
        model.device
    ), processor


@pytest.mark.parametrize(
    "num_images, template, has_adapter",
    [(1, TEMPLATE, False), (0, TEMPLATE, False), (2, None, False), (1, TEMPLATE, True)],
    ids=["one-image", "no-image", "no-template", "adapter"],
)
def test_a_vision_language_model(
    num_images, template, has_adapter, picture, tokenizer, tmp_path, capsys
):
    model, processor = save_llava(path := tmp_path / "llava", tokenizer, template)
    if has_adapter:
        (model := add_lora(model)).save_pretrained(path := tmp_path / "adapter")
    text = "<image>" * num_images + ("the end:" if template else "the end")
    images = [Image.open(picture)] * num_images or None
    inputs = processor(text=text, images=images, return_tensors="pt")
    assert_answers_as(model, inputs, processor, [path, *["--image", picture] * num_images], capsys)


@pytest.mark.parametrize("factor, status", [(1, 0), (1.2, 1)])
def test_check_measures_errors_with_an_image_in_half_precision(
    factor, status, picture, tokenizer, tmp_path, capsys, monkeypatch
):
    save_llava(tmp_path, tokenizer)
    call = FusedExecutor.compute_logits
    monkeypatch.setattr(FusedExecutor, "compute_logits", lambda *args: call(*args) * factor)
    options = ["--image", str(picture), "--dtype", "bfloat16", "--repeats", "1", *SHORT]
    assert main(["check", str(tmp_path), *options]) == status
    output = capsys.readouterr().out
    assert "rounding 0\n" not in output and ("DISAGREE" in output) == bool(status)


def test_a_photo_is_turned_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # The camera was on its side.
    Image.new("CMYK", (30, 20)).save(tmp_path / "photo.jpg", exif=exif)
    (image,) = read_images([tmp_path / "photo.jpg"])
    assert (image.size, image.mode) == ((20, 30), "RGB")


def test_bad_images_are_one_line(picture, folder, capsys):
    command = ["generate", "the end", "--model", folder, "--image"]
    assert "is a llama model" in error_line([*command, picture], capsys)
    picture.write_bytes(picture.read_bytes()[:200])
    for path in (picture, Path(folder, "config.json"), Path(folder, "missing.png")):
        assert error_line([*command, path], capsys).startswith(f"hfaccel: cannot read '{path}'")
