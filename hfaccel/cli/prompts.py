"""Reads prompts and images, and turns them into a model's inputs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hfaccel.cli import CommandError
from hfaccel.cli.diagnosis import explained


def add_image_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="show this picture to a vision-language model; may be repeated",
    )


def read_images(paths: Sequence[Path]) -> list[Image.Image]:
    images = []
    for path in paths:
        with explained(f"cannot read {str(path)!r}"), Image.open(path) as image:
            images.append(_as_viewed(image))
    return images


def _as_viewed(image: Image.Image) -> Image.Image:
    """Return it upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip it.
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def read_prompts(path: Path) -> list[str]:
    """Read one prompt from each line that is not blank."""
    not_utf8 = CommandError(f"{str(path)!r} is not UTF-8 text; save the prompts as UTF-8")
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except UnicodeError:
        raise not_utf8 from None
    if "\0" in text:  # UTF-16 without a byte order mark would pass for UTF-8.
        raise not_utf8
    if not (prompts := [line for line in text.split("\n") if line.strip()]):
        raise CommandError(f"{str(path)!r} has no prompts")
    return prompts


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def encode(
    processor: Any, prompts: list[str], model: Any, images: Sequence[Image.Image] = ()
) -> dict[str, Tensor]:
    """Tokenize prompts, through the chat template if there is one, and pad them for the model.

    Each prompt follows all of the `images`.
    """
    if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        raise CommandError(
            f"{type(model).__name__} is an encoder-decoder model that reads"
            f" {model.main_input_name}, not a text prompt"
        )
    texts = [_render(processor, prompt, len(images)) for prompt in prompts]
    tokenizer = tokenizer_of(processor)
    # A chat template writes the special tokens itself, though a processor's may leave BOS out.
    has_bos = tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token)
    adds_special = not (processor.chat_template and (processor is tokenizer or has_bos))
    with explained("cannot encode the prompt"):
        if images:
            tokenizer.padding_side = "left"
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            inputs = processor(
                text=texts,
                images=[list(images) for _ in texts],
                add_special_tokens=adds_special,
                padding=True,
                return_tensors="pt",
            )
            return dict(inputs.to(model.device, dtype=model.dtype))
        encoded = tokenizer(texts, add_special_tokens=adds_special)["input_ids"]
    if not all(encoded):
        raise CommandError("the prompt has no tokens")
    rows = [torch.tensor(row, device=model.device) for row in encoded]
    side = "right" if model.config.is_encoder_decoder else "left"
    return {
        name: pad_sequence(own, batch_first=True, padding_side=side)
        for name, own in (("input_ids", rows), ("attention_mask", [*map(torch.ones_like, rows)]))
    }


def _render(processor: Any, prompt: str, num_images: int) -> str:
    if not processor.chat_template:
        placeholder = str(getattr(processor, "image_token", None) or "")
        return prompt if placeholder in prompt else placeholder * num_images + prompt
    content: Any = prompt
    if processor is not tokenizer_of(processor):
        content = [
            *({"type": "image"} for _ in range(num_images)),
            {"type": "text", "text": prompt},
        ]
    with explained("the model's chat template failed"):
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
