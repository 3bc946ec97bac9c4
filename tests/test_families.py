"""The contract again, with each other family in Llama's place."""

import model_tools  # noqa: F401
import pytest
import test_dropin
from test_dropin import FAMILIES, WINDOW, build_pair, check, pair, prompts, tokenizer  # noqa: F401

pytestmark = test_dropin.pytestmark

# These name their classes or families themselves.
NOT_REPEATED = {
    "test_patch_works_in_place_and_keeps_the_parameters",
    "test_sliding_window",
}
globals().update(
    (name, test)
    for name, test in vars(test_dropin).items()
    if name.startswith("test_") and name not in NOT_REPEATED
)


@pytest.fixture(autouse=True, params=["mistral", "qwen2", "qwen3"])
def in_llamas_place(request, monkeypatch):
    if getattr(request.node, "callspec", None).params.get("family") == "mistral":
        pytest.skip("the contract has run this")
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES[request.param])


@pytest.mark.parametrize("full_layers", [0, 1])
def test_windows_on_some_or_all_layers(full_layers):
    options = {"use_sliding_window": True, "max_window_layers": full_layers}
    check(build_pair(sliding_window=WINDOW, **options), **prompts(90, 9), max_new_tokens=50)
