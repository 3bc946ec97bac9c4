"""Drafts on the generic executor give stock's logits, on every causal-LM type."""

import pytest
import torch
import torch.nn.functional as F

import hfaccel
from hfaccel.engine.drafts.forest import Forest
from hfaccel.engine.drafts.sizing import TreeSizer
from hfaccel.kernels.drafts.nodes import MAX_NODES
from tests.helpers.pairs import TOLERANCE
from tests.helpers.tiny_models import TEXT_TYPES, text_model, text_prompts

pytestmark = [pytest.mark.usefixtures("free_drafts"), pytest.mark.filterwarnings("ignore")]
DRAFTED = ("gpt2", "bloom", "falcon")
QUICK = (*DRAFTED, "roberta", "falcon_h1")  # One is not causal, and one has recurrent state.
SEEDS = {"qwen2_moe": 1}  # With 0, a GPU meets a tie between two experts.


@pytest.mark.parametrize(
    "kind",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in TEXT_TYPES],
)
def test_verified_logits_are_stocks(kind, monkeypatch):
    inputs = {name: x[1:] for name, x in text_prompts(7, 5).items()}  # With padding.
    options = {"max_new_tokens": 40, "do_sample": True, "top_k": 0, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def generate():
        torch.manual_seed(SEEDS.get(kind, 0))
        return model.generate(**inputs, **options)

    try:
        model = text_model(kind)
        expected, again = generate(), generate()
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"stock cannot run it at this size: {error!r}")
    if not all(map(torch.equal, expected.logits, again.logits)):
        pytest.skip("stock does not repeat itself")

    def foresee(self, sizes, num_padded, given):  # Five right tokens, then wrong ones.
        (sequence,) = self.sequences
        chain = expected.sequences[0, 7 + sequence.num_answered :][:5]
        return draft(
            self, sizes, num_padded, F.pad(chain, (0, MAX_NODES - len(chain)), value=9)[None]
        )

    draft = Forest.draft
    monkeypatch.setattr(Forest, "draft", foresee)
    monkeypatch.setattr(TreeSizer, "_best_size", lambda *_: 8)
    monkeypatch.setattr(TreeSizer, "rest", lambda *_: None)  # A sampled pad token would begin one.
    hfaccel.patch(model, executor="generic")
    actual = generate()
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, **TOLERANCE)
    assert kind not in DRAFTED or hfaccel.report(model).steps < 20
