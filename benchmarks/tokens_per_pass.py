"""Counts tokens per pass on free text: python benchmarks/tokens_per_pass.py OUT.json [MODEL]

It needs no GPU. The trees are as large as a GPU's for one row of `8b`, and as on a GPU the table
of candidates is kept from one prompt to the next.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from speculation import CASES, answers
from transformers import AutoModelForCausalLM, AutoTokenizer

from hfaccel.bench.measure import environment
from hfaccel.cli.common import best_device
from hfaccel.engine.drafts.sizing import TreeSizer
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.kernels.drafts.nodes import MAX_NODES
from hfaccel.kernels.drafts.table import CandidateTable


def main(target: str, name: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    device = best_device()
    model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").to(device)
    table = CandidateTable.empty(model.config.vocab_size, device)
    num_tokens = 0
    num_passes = 0
    with (
        mock.patch.object(TreeSizer, "_best_size", return_value=MAX_NODES),
        mock.patch.object(PagedRunner, "candidate_table", return_value=table),
    ):
        for answer in answers(model, AutoTokenizer.from_pretrained(name), CASES["free"], True):
            num_tokens += len(answer.ids[0]) - 1  # The first is the prompt's.
            num_passes += answer.steps
            print(num_tokens, num_passes, flush=True)
    result = {"model": name, "nodes": MAX_NODES, "tokens": num_tokens, "passes": num_passes}
    Path(target).write_text(json.dumps(environment(device) | result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
