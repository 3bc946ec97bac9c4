"""Fixtures that any test may ask for."""

import string

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from hfaccel.cache.block_pool import KVPool
from hfaccel.engine.model_runner import ModelRunner
from tests.helpers.pairs import VOCAB_SIZE, build_model, build_pair


@pytest.fixture
def pair():
    return build_pair()


@pytest.fixture(scope="module")
def tokenizer():
    merges = [("t", "h"), ("th", "e"), ("i", "n")]
    characters = string.ascii_letters + string.digits + string.punctuation + " "
    tokens = [
        "<pad>",
        "<s>",
        "</s>",
        *characters,
        *("".join(merge) for merge in merges),
    ]
    assert len(tokens) == VOCAB_SIZE
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


@pytest.fixture
def folder(tmp_path, tokenizer):
    path = tmp_path / "[bold]model"
    build_model().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture
def pools(monkeypatch):
    """Every KV pool that is made."""
    made, init = [], KVPool.__init__

    def recording_init(self, *args):
        init(self, *args)
        made.append(self)

    monkeypatch.setattr(KVPool, "__init__", recording_init)
    return made


@pytest.fixture
def steps(monkeypatch):
    """The rows and columns of every decode or verify step."""
    seen, step = [], ModelRunner.step

    def recording_step(self, sequences, planned, *args):
        seen.append((planned.rows, planned.width))
        return step(self, sequences, planned, *args)

    monkeypatch.setattr(ModelRunner, "step", recording_step)
    return seen
