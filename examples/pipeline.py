"""A text-generation pipeline: python examples/pipeline.py [MODEL]"""

import sys

from transformers import pipeline

import hfaccel


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> list[str]:
    pipe = pipeline("text-generation", name, dtype="float32")
    hfaccel.patch(pipe.model)

    pipe.tokenizer.padding_side = "left"
    prompts = ["The capital of France is", "Water boils at"]
    outputs = pipe(prompts, batch_size=2, max_new_tokens=16, do_sample=False)
    print(hfaccel.report(pipe.model))
    return [output[0]["generated_text"] for output in outputs]


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
