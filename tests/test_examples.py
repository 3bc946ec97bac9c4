"""Real clients, on trained weights: each example gives what it gives without its patch line."""

import runpy
from pathlib import Path

import pytest

import hfaccel

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.download


@pytest.mark.parametrize(
    ("example", "client"),
    [
        ("pipeline", "transformers"),
        pytest.param("grpo", "trl", marks=pytest.mark.exhaustive),
        pytest.param("evaluation", "lm_eval", marks=pytest.mark.exhaustive),
        ("json_output", "xgrammar"),
        pytest.param("image_question", "PIL", marks=pytest.mark.exhaustive),
    ],
)
def test_example(example, client, monkeypatch, capsys):
    pytest.importorskip(client)
    main, patch = runpy.run_path(str(EXAMPLES / f"{example}.py"))["main"], hfaccel.patch
    monkeypatch.setattr(hfaccel, "patch", lambda model: model)
    expected = main()
    assert "not patched" in capsys.readouterr().out
    monkeypatch.setattr(hfaccel, "patch", lambda model: patch(model, strict=True))
    assert main() == expected
    assert "hfaccel: accelerated" in capsys.readouterr().out
    assert any(expected)
