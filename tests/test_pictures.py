"""A trained vision-language model gives stock's fp32 tokens, and computes each prompt once."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import hfaccel
from tests.helpers.pairs import DEVICE, generate

pytestmark = [pytest.mark.download, pytest.mark.exhaustive]
NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHOLE_IMAGES = {"do_image_splitting": False}  # A seventeenth of the tower's work.


def question(text, *colours):
    pictures = [{"type": "image", "image": Image.new("RGB", (64, 64), x)} for x in colours]
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}


def test_smolvlm():
    load = transformers.AutoModelForImageTextToText.from_pretrained
    stock, fast = (load(NAME, dtype="float32").to(DEVICE) for _ in range(2))
    processor = transformers.AutoProcessor.from_pretrained(NAME, **WHOLE_IMAGES)
    processor.tokenizer.padding_side = "left"

    def ask(*chats, **options):
        """Return the first answer, the prompts' tokens, and how many of them were computed."""
        form = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "padding": True}
        inputs = processor.apply_chat_template([*chats], add_generation_prompt=True, **form)
        options |= {**inputs.to(DEVICE), "max_new_tokens": 5}
        ids = generate(stock, **options)
        assert torch.equal(generate(fast, **options), ids)
        answer = processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return answer, int(inputs.attention_mask.sum()), hfaccel.report(fast).prefill_tokens

    hfaccel.patch(fast, strict=True)
    one = [question("What colour is this?", "red")]
    several = [question("How do these two differ?", "green", "blue")]
    for chats, options in (
        ([one, several], {}),
        ([one], {"do_sample": True, "num_return_sequences": 3}),
    ):
        _, num_tokens, num_computed = ask(*chats, **options)
        assert num_computed == num_tokens

    hfaccel.patch(fast, strict=True, prefix_cache="64MiB")
    answer, first_tokens, _ = ask(one)
    assert "red" in answer.lower()
    reply = {"role": "assistant", "content": [{"type": "text", "text": answer.strip()}]}
    _, num_tokens, num_computed = ask([*one, reply, question("Is it dark?")])
    assert num_computed <= num_tokens - first_tokens


def test_the_captions_example(tmp_path, capsys, monkeypatch):
    load = transformers.AutoProcessor.from_pretrained
    monkeypatch.setattr(
        transformers.AutoProcessor, "from_pretrained", lambda x: load(x, **WHOLE_IMAGES)
    )
    (tmp_path / "a.jpg").write_text("no picture")
    Image.new("RGBA", (64, 64), "blue").save(tmp_path / "b.PNG")
    target = tmp_path / "out.jsonl"
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "captions.py"))["main"]
    main(str(tmp_path), str(target), "What colour is this? Answer in one word.")
    damaged, seen = map(json.loads, target.read_text().splitlines())
    assert damaged["file"] == "a.jpg" and damaged["error"]
    assert seen["file"] == "b.PNG" and "blue" in seen["text"].lower()
    assert "hfaccel: accelerated" in capsys.readouterr().out
    with pytest.raises(FileExistsError):
        main(str(tmp_path), str(target))
