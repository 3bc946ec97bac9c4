"""Asks the same question about every image in a folder. Each batch is written as it ends.

python examples/captions.py FOLDER ANSWERS.jsonl [QUESTION [MODEL]]
"""

import json
import sys
from pathlib import Path

from PIL import Image, ImageOps
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

import hfaccel

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
BATCH_SIZE = 32
MAX_NEW_TOKENS = 256


def read(file: Path) -> Image.Image:
    """Return the picture as a viewer shows it: upright, and on white where it is transparent."""
    with Image.open(file) as stored:
        picture = ImageOps.exif_transpose(stored).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def main(
    folder: str,
    target: str,
    question: str = "Describe this image in one sentence.",
    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> None:
    files = sorted(x for x in Path(folder).iterdir() if x.suffix.lower() in SUFFIXES)
    if not files:
        sys.exit(f"{folder} has no images ({', '.join(sorted(SUFFIXES))})")
    with Path(target).open("x") as answers, tqdm(total=len(files), unit="image") as progress:
        model = hfaccel.patch(AutoModelForImageTextToText.from_pretrained(name, device_map="auto"))
        processor = AutoProcessor.from_pretrained(name)
        processor.tokenizer.padding_side = "left"
        content = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

        def ask(pictures: list[Image.Image]) -> list[str]:
            texts = [prompt] * len(pictures)
            images = [[picture] for picture in pictures]
            inputs = processor(
                text=texts,
                images=images,
                padding=True,
                add_special_tokens=False,
                return_tensors="pt",
            )
            inputs = inputs.to(model.device, model.dtype)
            ids = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS)
            return processor.batch_decode(
                ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
            )

        for begin in range(0, len(files), BATCH_SIZE):
            batch = files[begin : begin + BATCH_SIZE]
            pictures = {}
            for file in batch:
                try:
                    pictures[file.name] = read(file)
                except (OSError, Image.DecompressionBombError) as error:
                    print(json.dumps({"file": file.name, "error": str(error)}), file=answers)
            texts = ask(list(pictures.values())) if pictures else []
            for file_name, text in zip(pictures, texts, strict=True):
                print(json.dumps({"file": file_name, "text": text.strip()}), file=answers)
            answers.flush()
            progress.update(len(batch))
    print(hfaccel.report(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
