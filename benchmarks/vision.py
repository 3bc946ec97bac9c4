"""The first token after an image, at Qwen3-VL 4B's shape: python benchmarks/vision.py OUT.json"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment

DEVICE = torch.device("cuda", 0)
PATCHES_PER_SIDE = 56  # Four patches make a token.
NUM_WORDS = 40
TEXT = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
TOWER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "out_hidden_size": 2560,
    "deepstack_visual_indexes": [5, 11, 17],
}


def random_model() -> Any:
    config = transformers.Qwen3VLConfig(text_config=TEXT, vision_config=TOWER)
    with DEVICE:
        return transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16").eval()


def prompts(config: Any, num_rows: int) -> dict[str, torch.Tensor]:
    """Each row has an image and words of its own."""
    num_patches = PATCHES_PER_SIDE**2
    image = [config.image_token_id] * (num_patches // 4)
    marked = torch.tensor([config.vision_start_token_id, *image, config.vision_end_token_id])
    words = torch.randint(1, 100_000, (num_rows, NUM_WORDS))
    ids = torch.cat([marked.expand(num_rows, -1), words], 1).to(DEVICE)
    patch_size = 3 * config.vision_config.temporal_patch_size * config.vision_config.patch_size**2
    grid = torch.tensor([[1, PATCHES_PER_SIDE, PATCHES_PER_SIDE]] * num_rows, device=DEVICE)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == config.image_token_id).long(),
        "pixel_values": torch.randn(num_rows * num_patches, patch_size, device=DEVICE),
        "image_grid_thw": grid,
    }


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    call()
    return statistics.median(timed(call, DEVICE) for _ in range(repeats))


@torch.no_grad()
def main(target: str) -> None:
    model = random_model()
    results = []
    for num_rows, repeats in ((1, 9), (32, 3)):
        inputs = prompts(model.config, num_rows)
        pixels = (inputs["pixel_values"], inputs["image_grid_thw"])
        seconds = {"tower": median_seconds(partial(model.get_image_features, *pixels), repeats)}
        for engine, prepare in {"stock": hfaccel.unpatch, "hfaccel": hfaccel.patch}.items():
            call = partial(prepare(model).generate, **inputs, max_new_tokens=1)
            seconds[engine] = median_seconds(call, repeats)
        results.append({"rows": num_rows, "seconds": seconds})
        print(results[-1], hfaccel.report(model), flush=True)
    Path(target).write_text(json.dumps(environment(DEVICE) | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
