"""One model over several GPUs. Their number has to divide the model's KV heads.

torchrun --nproc_per_node 2 examples/tensor_parallel.py MODEL PROMPT
"""

import os
import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.distributed import DistributedConfig

import hfaccel


def main(name: str, prompt: str) -> None:
    split = DistributedConfig(tp_plan="auto", tp_size=int(os.environ["WORLD_SIZE"]))
    model = AutoModelForCausalLM.from_pretrained(name, distributed_config=split)
    hfaccel.patch(model)

    set_seed(0)  # Every rank samples for itself, and all have to draw the same tokens.
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    answer = model.generate(**inputs, max_new_tokens=64)[0, inputs.input_ids.shape[1] :]
    if dist.get_rank() == 0:
        print(tokenizer.decode(answer, skip_special_tokens=True), hfaccel.report(model), sep="\n")

    hfaccel.release(model)  # Its graphs hold collectives, and have to go before the group does.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
