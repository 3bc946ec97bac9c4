"""Models as `from_pretrained` hands them to a user with a GPU and a network."""

import inspect
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers

import hfaccel
from tests.helpers.tiny_models import DEVICE, text_model, text_prompts


class DownloadedLayer(torch.nn.Module):
    """Stands in for any layer from the Hub, by computing what that layer replaces."""

    can_torch_compile = True

    def forward(self, *args, **kwargs):
        own = type(self).forward
        if type(self).__name__ == "Func":
            return inspect.getclosurevars(own).nonlocals["func"](*args, **kwargs)
        return own(self, *args, **kwargs)


@contextmanager
def hub_is_reachable(layer_for=lambda repository: DownloadedLayer):
    """From transformers 5.25 on, loading puts kernels from the Hub into a model on a GPU."""
    from kernels import LayerRepository
    from kernels._internals.layer import layer
    from transformers.integrations import hub_kernels

    with (
        mock.patch.object(hub_kernels, "get_device_type", lambda device=None: "cuda"),
        mock.patch("torch.cuda.get_device_capability", lambda device=None: (9, 0)),
        mock.patch.object(LayerRepository, "load", layer_for),
        mock.patch.object(layer, "_validate_layer"),
        mock.patch.dict(layer._CACHED_LAYER, clear=True),
    ):
        yield


@pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25),
    reason="Hub kernels are opt-in",
)
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_default_hub_kernels_cost_nothing(kind, tmp_path):
    text_model(kind).save_pretrained(tmp_path)
    with hub_is_reachable():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
        forwards = [vars(module).get("forward") for module in model.modules()]
        assert any(getattr(x, "__func__", None) is DownloadedLayer.forward for x in forwards)
        options = dict(text_prompts(21, 7), max_new_tokens=12)
        expected = model.generate(**options)
        assert torch.equal(hfaccel.patch(model).generate(**options), expected)
        assert hfaccel.report(model).executor == "fused", hfaccel.report(model)
        assert [vars(module).get("forward") for module in model.modules()] == forwards
