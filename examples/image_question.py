"""Image question answering: python examples/image_question.py [IMAGE [QUESTION [MODEL]]]"""

import sys

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import hfaccel


def red_circle() -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    return image


def main(
    path: str | None = None,
    question: str = "What shape is this, and what colour?",
    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> str:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32").to(device)
    hfaccel.patch(model)

    image = Image.open(path).convert("RGB") if path else red_circle()
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(device)
    output = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    print(hfaccel.report(model))
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
