"""`hfaccel image`."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from tqdm import tqdm

import hfaccel
from hfaccel.cli import CommandError
from hfaccel.cli.common import best_device, check_writable, positive
from hfaccel.cli.diagnosis import explained, first_line
from hfaccel.cli.loading import load, load_weights
from hfaccel.models import LlamaGenForImageGeneration, LlamaGenVQModel
from hfaccel.quantization.weight_files import check_downloaded

CLASS_REPOSITORY = "FoundationVision/LlamaGen"
CAPTION_REPOSITORY = "peizesun/llamagen_t2i"
# The authors' own settings.
CLASS_DEFAULTS = {"gpt": "c2i_XL_384.pt", "vq": "vq_ds16_c2i.pt", "cfg_scale": 4.0, "top_k": 2000}
CAPTION_DEFAULTS = {
    "gpt": "t2i_XL_stage2_512.pt",
    "vq": "vq_ds16_t2i.pt",
    "cfg_scale": 7.5,
    "top_k": 1000,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def by_mode(name: str) -> str:
        return f"default: {CLASS_DEFAULTS[name]} for classes, {CAPTION_DEFAULTS[name]} for captions"

    condition = parser.add_mutually_exclusive_group(required=True)
    condition.add_argument("--class-ids", type=int, nargs="+", metavar="ID")
    condition.add_argument("--caption", nargs="+", action="extend", metavar="TEXT")
    where = f"a .pt file, a model folder or a name in {CLASS_REPOSITORY} or {CAPTION_REPOSITORY}"
    parser.add_argument("--gpt", help=f"{where}; {by_mode('gpt')}")
    parser.add_argument("--vq", help=f"the same, for the image tokenizer; {by_mode('vq')}")
    parser.add_argument("--t5", default="google/flan-t5-xl", help="default: %(default)s")
    parser.add_argument("--image-size", type=positive, help="if a .pt file's name does not say")
    parser.add_argument("--cfg-scale", type=float, help=by_mode("cfg_scale"))
    parser.add_argument("--cfg-interval", type=int, default=-1, help="guide the first N + 2 codes")
    parser.add_argument("--top-k", type=int, help=f"0 is off; {by_mode('top_k')}")
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--greedy", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")


def run(arguments: argparse.Namespace) -> None:
    for name, default in (CAPTION_DEFAULTS if arguments.caption else CLASS_DEFAULTS).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    check_writable(arguments.output, is_folder=True)
    with explained("cannot make the images"):
        _make_images(arguments)


def _make_images(arguments: argparse.Namespace) -> None:
    device = best_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    size = {"image_size": arguments.image_size} if arguments.image_size else {}
    gpt = _load(LlamaGenForImageGeneration, arguments.gpt, **size).to(device, dtype)
    vq = _load(LlamaGenVQModel, arguments.vq).to(device, torch.float32)
    condition = {"class_ids": arguments.class_ids}
    if arguments.caption:
        if gpt.config.gpt_type != "t2i":
            raise CommandError(f"{arguments.gpt!r} is conditioned on a class: use --class-ids")
        condition = _encode(arguments.caption, arguments.t5, gpt, dtype)

    names = ("cfg_scale", "cfg_interval", "top_k", "top_p", "temperature")
    settings = {name: getattr(arguments, name) for name in names}
    torch.manual_seed(arguments.seed)
    with tqdm(total=gpt.config.block_size, unit="code", leave=False) as progress:
        codes = hfaccel.patch(gpt).generate(
            **condition, **settings, do_sample=not arguments.greedy, on_code=progress.update
        )
    arguments.output.mkdir(parents=True, exist_ok=True)
    paths = (arguments.output / f"image-{number}.png" for number in itertools.count())
    unused = (path for path in paths if not path.exists())
    for image_codes, path in zip(codes.split(1), unused, strict=False):
        Image.fromarray(vq.to_bytes(vq.decode(image_codes))[0].numpy()).save(path)
        print(path)
    print(hfaccel.report(gpt))


def _load(model_class: Any, name: str, **overrides: Any) -> Any:
    path = Path(name)
    if path.is_dir():
        kind = load(transformers.AutoConfig, name).model_type
        wanted = model_class.config_class
        if kind != wanted.model_type:
            raise CommandError(f"{name!r} is a {kind} model, not a {wanted.model_type} one")
        return load_weights(model_class, name)
    if not path.exists() and path.name == name:
        repository = CAPTION_REPOSITORY if "t2i" in name else CLASS_REPOSITORY
        try:
            path = Path(hf_hub_download(repository, name))
        except OSError as error:
            raise CommandError(
                f"{name!r} is no local file, and {repository} did not give it: {first_line(error)}"
            ) from error
    with explained(f"cannot load {name!r}"):
        check_downloaded(path)
        return model_class.from_original(path, **overrides)


@torch.no_grad()
def _encode(captions: list[str], name: str, gpt: Any, dtype: torch.dtype) -> dict[str, Any]:
    texts = [" ".join(caption.lower().split()) for caption in captions]
    tokens = load(transformers.AutoTokenizer, name)(
        texts,
        padding=True,
        truncation=True,
        max_length=gpt.config.cls_token_num,
        return_tensors="pt",
    ).to(gpt.device)
    encoder = load_weights(transformers.T5EncoderModel, name, dtype=dtype, device_map=gpt.device)
    features = encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state
    return {"caption_embeds": features, "caption_mask": tokens.attention_mask}
