"""Makes up sounds and pictures, for checking a model whose encoder reads no text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers
from PIL import Image, ImageDraw
from torch import Tensor

from hfaccel.cli import CommandError
from hfaccel.cli.diagnosis import explained
from hfaccel.cli.loading import base_of, load

_SOUND_INPUTS = ("input_features", "input_values", "inputs")
_SECONDS = 4


def reads_text(model: Any) -> bool:
    return not model.config.is_encoder_decoder or model.main_input_name == "input_ids"


def made_up_inputs(
    name: str, model: Any, prompts: list[str], images: Sequence[Image.Image]
) -> dict[str, Tensor]:
    """Return a row for each prompt: a tune, or the prompt in print. Any `images` replace those."""
    hears = model.main_input_name in _SOUND_INPUTS
    if hears and images:
        raise CommandError(f"--image was given, and {name!r} reads sound")
    auto_class = transformers.AutoFeatureExtractor if hears else transformers.AutoImageProcessor
    extractor = load(auto_class, base_of(name))
    with explained("cannot prepare the model's input"):
        if hears:
            rate = extractor.sampling_rate
            tunes = [_tune(seed, rate) for seed in range(len(prompts))]
            inputs = extractor(tunes, sampling_rate=rate, return_tensors="pt")
        else:
            inputs = extractor(list(images or map(_printed, prompts)), return_tensors="pt")
    return dict(inputs.to(model.device, dtype=model.dtype))


def _tune(seed: int, rate: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    pitches = random.uniform(100, 900, 4 * _SECONDS).repeat(rate // 4)  # In hertz.
    sound = 0.3 * np.sin(2 * np.pi * pitches.cumsum() / rate) + random.normal(0, 0.02, len(pitches))
    return sound.astype(np.float32)


def _printed(text: str) -> Image.Image:
    image = Image.new("RGB", (384, 48), "white")
    ImageDraw.Draw(image).text((4, 12), text, fill="black", font_size=20)
    return image
