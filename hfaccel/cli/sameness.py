"""Shows whether each row gets the same bits however it is computed, for `hfaccel check`."""

from typing import Any

import torch
from torch import Tensor

import hfaccel
from hfaccel.cli import printable
from hfaccel.executors.fused.bits import bits_note


def print_sameness(model: Any, inputs: dict[str, Tensor], count: int) -> None:
    """Compare each row of a batch with itself alone, with drafts, and as one long prompt."""
    if model.config.is_encoder_decoder or inputs.keys() != {"input_ids", "attention_mask"}:
        return _print_not_promised("the model's own code reads this input")
    hfaccel.patch(model, speculate=False)
    ids, batched = _answers(model, inputs, count)
    if cause := _why_not_promised(model):
        return _print_not_promised(cause)
    ways = {  # Whether it speculates, and how many tokens it generates.
        "alone": (False, count),
        "with speculation": (True, count),
        "prefilled in place of decoded": (False, 1),
    }
    same = dict.fromkeys(ways, 0)
    for row, mask in enumerate(inputs["attention_mask"]):
        text = torch.cat([ids[row, :-count][mask.bool()], ids[row, -count:]])[None]
        for name, (speculate, num_new) in ways.items():
            prompt = text[:, :-num_new]
            own = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
            _, logits = _answers(hfaccel.patch(model, speculate=speculate), own, num_new)
            same[name] += torch.equal(logits[0], batched[row, -num_new:])
    print("\nSame bits: rows whose logits are those that they get in the batch")
    for name, num_rows in same.items():
        print(f"  {num_rows} of {len(ids)} {name}")


def _print_not_promised(cause: str) -> None:
    print(printable(f"\nSame bits: not promised, since {cause}."))


def _answers(model: Any, inputs: dict[str, Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Return the ids, and the logits [rows, count, vocab_size]."""
    output = model.generate(
        **inputs, max_new_tokens=count, return_dict_in_generate=True, output_logits=True
    )
    return output.sequences, torch.stack(output.logits, 1)


def _why_not_promised(model: Any) -> str | None:
    report = hfaccel.report(model)
    if report.executor != "fused":
        return "the model's own layers do the work"
    start = bits_note("")
    causes = (note.removeprefix(start) for note in report.notes if note.startswith(start))
    return next(causes, None if report.backend == "triton" else "that needs a GPU")
