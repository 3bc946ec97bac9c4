"""JSON that fits a schema, with xgrammar: python examples/json_output.py [MODEL]"""

import sys

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer

import hfaccel

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
}


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="auto")
    hfaccel.patch(model)

    tokenizer = AutoTokenizer.from_pretrained(name)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        tokenizer, vocab_size=model.config.vocab_size
    )
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(SCHEMA, any_whitespace=False)
    inputs = tokenizer("Paris, described in JSON:", return_tensors="pt").to(model.device)
    constraint = xgrammar.contrib.hf.LogitsProcessor(grammar)
    output = model.generate(**inputs, logits_processor=[constraint], max_new_tokens=48)
    print(hfaccel.report(model))
    return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
