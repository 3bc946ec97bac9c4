"""Images of ImageNet classes: python examples/image.py c2i_XL_384.pt vq_ds16_c2i.pt 207 360"""

import sys

import torch
from PIL import Image

import hfaccel
from hfaccel.models import LlamaGenForImageGeneration, LlamaGenVQModel


def main(gpt_file: str, vq_file: str, *classes: str) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", None)
    gpt = hfaccel.patch(LlamaGenForImageGeneration.from_original(gpt_file).to(device, dtype))
    vq = LlamaGenVQModel.from_original(vq_file).to(device)

    codes = gpt.generate(class_ids=[int(text) for text in classes], cfg_scale=4.0, top_k=2000)
    for index, image in enumerate(vq.to_bytes(vq.decode(codes))):
        Image.fromarray(image.numpy()).save(f"sample-{index}.png")
    print(hfaccel.report(gpt))


if __name__ == "__main__":
    main(*sys.argv[1:])
