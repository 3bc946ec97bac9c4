"""What replaces a member that hfaccel overrides is called as it would be on a stock model."""

import functools
import inspect
from unittest import mock

import pytest
import transformers

import hfaccel
from tests.helpers.pairs import Pair, build_model, check, check_scenario, generate, prompts

pytestmark = pytest.mark.filterwarnings("ignore:hfaccel")
KINDS = {
    "mock": lambda record: mock.MagicMock(side_effect=record),
    "partial": functools.partial,
    "staticmethod": staticmethod,
    "function": lambda record: record,
    "partialmethod": functools.partialmethod,
}
MEMBERS = ["generate", "init_continuous_batching", "prepare_inputs_for_generation", "__call__"]


def with_a_new_class(model):
    """Make `patch` derive its subclass anew, from whatever members the class then has."""
    model.__class__ = type("Model", (type(model),), {"__module__": type(model).__module__})
    return model


@pytest.mark.pairwise
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*MEMBERS, "_sample"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_replacement_is_bound_as_on_stock(kind, name, when):
    pair = Pair(build_model("phi3"), with_a_new_class(build_model("phi3")))
    if when == "after":
        hfaccel.patch(pair.fast)
    replacement = KINDS[kind](lambda *args, **kwargs: {"args": args})
    with mock.patch.object(transformers.Phi3ForCausalLM, name, replacement):
        hfaccel.patch(pair.fast)
        for model in pair:
            expected = (model, 5) if kind in ("function", "partialmethod") else (5,)
            assert getattr(model, name)(5) == {"args": expected}
    if name not in ("generate", "init_continuous_batching"):  # generate() reads their signatures.
        signatures = [inspect.signature(getattr(model, name)) for model in pair]
        assert name == "__call__" or signatures[0] == signatures[1]
    check(pair, **prompts(9), max_new_tokens=2)


def test_a_mock_of_generate_gets_only_the_arguments(pair):
    with mock.patch.object(transformers.GenerationMixin, "generate") as replacement:
        assert pair.fast.generate(5, top_k=2) is replacement.return_value
    replacement.assert_called_once_with(5, top_k=2)
    assert hfaccel.report(pair.fast).reason.startswith("`generate` has been replaced")


@pytest.mark.parametrize("owner", [transformers.GenerationMixin, transformers.LlamaForCausalLM])
def test_a_mock_of_a_decoding_method_gets_the_model(pair, owner):
    def scenario(model):
        with mock.patch.object(owner, "_sample", return_value="mocked") as replacement:
            output = generate(model, **prompts(9))
        return output, replacement.call_args.args[0] is model, len(replacement.call_args.args)

    assert check_scenario(pair, scenario, may_fall_back=True) == ("mocked", True, 2)
