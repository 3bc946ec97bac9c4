"""Fixtures that any test may ask for."""

import functools
import string

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

import hfaccel
from hfaccel.cache.batch_info import Phase
from hfaccel.cache.block_pool import BlockPool
from hfaccel.engine.drafts import costs
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.step_graph import StepGraph
from hfaccel.kernels import runtime
from hfaccel.patches.call.generic import runner as dense_runner
from tests.helpers import recorded_graphs
from tests.helpers.pairs import DEVICE, VOCAB_SIZE, build_model, build_pair

with_and_without_graphs = pytest.mark.usefixtures("graphs_or_not")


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
def graphs(monkeypatch):
    """Decode steps are replayed from graphs and run ahead; on the CPU, by the stand-in."""
    if DEVICE.type == "cpu":
        recorded_graphs.install(monkeypatch)


@pytest.fixture
def graphs_without_kernels(monkeypatch):
    """The same on the torch backend, as on ROCm."""
    if DEVICE.type == "cpu":
        recorded_graphs.install_capture(monkeypatch)
    else:
        monkeypatch.setattr(runtime, "missing_build_tools", lambda: "no kernels; this is a test")


@pytest.fixture(params=["graphs"] if DEVICE.type == "cuda" else ["eager", "graphs"])
def graphs_or_not(request):
    if request.param == "graphs":
        request.getfixturevalue("graphs")


@pytest.fixture
def free_drafts(monkeypatch):
    """Trees are as large as they may be, however unlikely their nodes."""
    free = costs.DraftCosts(0, 1e-4, max_nodes=128 if DEVICE.type == "cuda" else 16)
    monkeypatch.setattr(costs, "estimate_costs", lambda executor: free)
    monkeypatch.setattr(dense_runner, "estimate_costs", costs.estimate_costs)


@pytest.fixture
def fused_only(monkeypatch):
    """What the fused executor declines falls back, and says why."""
    monkeypatch.setattr(hfaccel, "patch", functools.partial(hfaccel.patch, executor="fused"))


@pytest.fixture
def generic_only(monkeypatch):
    monkeypatch.setattr(hfaccel, "patch", functools.partial(hfaccel.patch, executor="generic"))


@pytest.fixture
def pools(monkeypatch):
    """Every block pool that is made."""
    made, init = [], BlockPool.__init__

    def recording_init(self, *args):
        init(self, *args)
        made.append(self)

    monkeypatch.setattr(BlockPool, "__init__", recording_init)
    return made


@pytest.fixture
def steps(monkeypatch):
    """The rows, and the tokens per row, of every decode or verify step."""
    seen, run_step = [], PagedRunner.run_step

    def recording_run_step(self, step, inputs, *args):
        seen.append(tuple(inputs.shape[:2]))
        return run_step(self, step, inputs, *args)

    def recording_run_trees(self, step, trees):
        seen.append((len(step.decodes.sequences), int(step.decodes.query_lens.max())))
        return run_trees(self, step, trees)

    run_trees = PagedRunner.run_trees
    monkeypatch.setattr(PagedRunner, "run_step", recording_run_step)
    monkeypatch.setattr(PagedRunner, "run_trees", recording_run_trees)
    return seen


@pytest.fixture
def prefill_replays(monkeypatch):
    """The graph and the shape of every prefill that is replayed."""
    seen, replay = [], StepGraph.replay

    def recording_replay(self, executor, inputs):
        if inputs.shape.phase is Phase.PREFILL:
            seen.append((self, inputs.shape))
        return replay(self, executor, inputs)

    monkeypatch.setattr(StepGraph, "replay", recording_replay)
    return seen
