"""Times speech and text-to-text models, patched and stock.

python benchmarks/encoder_decoders.py OUT.json [MODEL...]
"""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment

NEW_TOKENS = 100
SOURCE_TOKENS = 512
REPEATS = 5


def _layers(encoder: int, decoder: int, size: int, heads: int) -> dict[str, int]:
    sizes = {"layers": (encoder, decoder), "attention_heads": (heads,) * 2}
    sizes["ffn_dim"] = (4 * size,) * 2
    sides = ("encoder", "decoder")
    named = {f"{sides[i]}_{name}": x[i] for name, x in sizes.items() for i in range(2)}
    return named | {"d_model": size}


_WHISPER = {"vocab_size": 51_866, "num_mel_bins": 128}
_FLAN = {"d_model": 1024, "d_ff": 2816, "num_layers": 24, "num_heads": 16}
SHAPES = {
    "whisper-large": ("whisper", _WHISPER | _layers(32, 32, 1280, 20)),
    "whisper-turbo": ("whisper", _WHISPER | _layers(32, 4, 1280, 20)),
    "bart-large": ("bart", _layers(12, 12, 1024, 16)),
    "flan-t5-large": ("t5", _FLAN | {"feed_forward_proj": "gated-gelu"}),
}


def random_model(name: str, device: torch.device) -> Any:
    kind, settings = SHAPES[name]
    config = transformers.AutoConfig.for_model(kind, **settings)
    is_speech = kind == "whisper"
    auto = (
        transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    )
    torch.manual_seed(0)
    with device:
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig(  # Without EOS.
        decoder_start_token_id=1, pad_token_id=0, max_new_tokens=NEW_TOKENS
    )
    if is_speech:  # As many as the published models ban.
        model.generation_config.suppress_tokens = list(range(2, 90))
        model.generation_config.begin_suppress_tokens = [220, 50_257]
    return model


def call_of(model: Any, is_batch: bool) -> Callable[[], Any]:
    device = model.device
    if model.config.model_type == "whisper":
        features = torch.randn(32 if is_batch else 1, 128, 3000, device=device, dtype=model.dtype)
        return lambda: model.generate(features)
    ids = torch.randint(3, 30_000, (16 if is_batch else 1, SOURCE_TOKENS), device=device)
    options = {"num_beams": 4, "no_repeat_ngram_size": 3} if is_batch else {}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def main(target: str, *names: str) -> None:
    device = torch.device("cuda", 0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    transformers.logging.set_verbosity_error()
    results = []
    for name in names or SHAPES:
        model = random_model(name, device)
        for is_batch in (False, True):
            hfaccel.patch(model, strict=True)
            _, *later = (timed(call_of(model, is_batch), device) for _ in range(1 + REPEATS))
            report = hfaccel.report(model)
            assert report.cuda_graph and report.steps == NEW_TOKENS - 1, report
            stock = timed(call_of(hfaccel.unpatch(model), is_batch), device)
            seconds = {"hfaccel": statistics.median(later), "stock": stock}
            results.append({"model": name, "is_batch": is_batch, "seconds": seconds})
            print(results[-1], flush=True)
    record = environment(device) | {"results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
