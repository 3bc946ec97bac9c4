"""How far patched and stock logits are from exact ones, along the same tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hfaccel


class Logits(NamedTuple):
    """Three models' logits for the same tokens, each [rows, new tokens, vocab] in fp32."""

    hfaccel: Tensor
    stock: Tensor
    exact: Tensor  # From one pass in fp32; a quantised or offloaded model's is in its own.

    def mean_errors(self) -> dict[str, float]:
        own, stock = (float((logits - self.exact).abs().mean()) for logits in self[:2])
        return {"hfaccel": own, "stock": stock}


@torch.no_grad()
def logits_along(model: Any, inputs: dict[str, Tensor], ids: Tensor) -> Logits:
    """Compute the logits along `ids`, which continue `inputs`. Leaves the model unpatched."""
    count = ids.shape[1] - inputs["input_ids"].shape[1]
    rows = ids.tolist()

    def forced(model: Any) -> Tensor:
        output = model.generate(
            **inputs,
            max_new_tokens=count,
            prefix_allowed_tokens_fn=lambda row, so_far: [rows[row][len(so_far)]],
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.stack(output.logits, 1)

    own, stock = forced(hfaccel.patch(model)), forced(hfaccel.unpatch(model))
    mask = nn.functional.pad(inputs["attention_mask"], (0, count - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with _in_fp32(model):
        exact = model(
            ids[:, :-1],
            attention_mask=mask,
            position_ids=positions,
            logits_to_keep=count,
            use_cache=False,
        )
    return Logits(own, stock, exact.logits[:, -count:].float())


def keeps_its_precision(model: Any) -> bool:
    """Whether its weights are quantised or offloaded, so that it cannot be run in fp32."""
    return getattr(model, "is_quantized", False) or any(x.is_meta for x in model.parameters())


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Run the model in fp32, upcasting one module at a time so that a full card still fits it."""
    stored: dict[nn.Parameter, Tensor] = {}

    def upcast(module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            stored[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = stored.pop(parameter, parameter.data)

    with ExitStack() as hooks:
        for module in () if keeps_its_precision(model) else model.modules():
            hooks.enter_context(module.register_forward_pre_hook(upcast))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield
