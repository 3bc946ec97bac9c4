"""Asks the same question about every image in a folder. Each batch is written as it ends.

python examples/captions.py FOLDER ANSWERS.jsonl [QUESTION [MODEL]]
"""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from PIL import Image, ImageOps, ImageSequence
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

import hfaccel

BATCH_SIZE = 32
MAX_NEW_TOKENS = 256


def as_viewed(page: Image.Image) -> Image.Image:
    """Return it upright, and on white where it is transparent."""
    page = ImageOps.exif_transpose(page)
    if page.mode.startswith("I;16"):  # Converting would clip it.
        page = page.convert("I").point(lambda level: level / 257).convert("L")
    white = Image.new("RGBA", page.size, "white")
    return Image.alpha_composite(white, page.convert("RGBA")).convert("RGB")


def pages_of(files: Iterable[Path], answers: TextIO) -> Iterator[tuple[dict, Image.Image]]:
    """Yield each with the start of its answer. A file that cannot be read gets an error there."""
    for file in files:
        try:
            with Image.open(file) as stored:
                pages = ImageSequence.Iterator(stored) if stored.format == "TIFF" else [stored]
                for number, page in enumerate(pages, 1):
                    yield {"file": file.name, "page": number}, as_viewed(page)
        except (OSError, Image.DecompressionBombError) as error:
            tqdm.write(f"cannot read {file.name}", sys.stderr)
            print(json.dumps({"file": file.name, "error": str(error)}), file=answers)


def main(
    folder: str,
    target: str,
    question: str = "Describe this image in one sentence.",
    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> None:
    files = sorted(x for x in Path(folder).glob("[!.]*") if x.is_file())
    if not files:
        sys.exit(f"there are no files in {folder}")
    with Path(target).open("x") as answers:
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

        pages = pages_of(tqdm(files, unit="file"), answers)
        while batch := list(itertools.islice(pages, BATCH_SIZE)):
            texts = ask([picture for _, picture in batch])
            for (place, _), text in zip(batch, texts, strict=True):
                print(json.dumps(place | {"text": text.strip()}), file=answers)
            answers.flush()
    print(hfaccel.report(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
