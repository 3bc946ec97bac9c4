"""Gives a vision tower each distinct image once, and a large batch in parts."""

import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hfaccel.executors.fused.families import decoder_of
from hfaccel.guards import is_foreign
from hfaccel.inspection import call_alteration, has_global_hooks, package_of, unpatched

MAX_PIXEL_VALUES = 1 << 26  # In one part, which bounds the tower's activations.

_METHODS = ("get_image_features", "get_video_features")
_PACKAGES = ("transformers", "torch", "peft", "bitsandbytes", "gptqmodel")
_GRIDS = {"image_grid_thw", "video_grid_thw"}  # With one, the pixels are all the items' patches.
_BY_ITEM = {
    *_GRIDS,
    *("image_sizes", "pixel_attention_mask", "image_position_ids", "video_position_ids"),
}
Item = dict[str, Tensor]  # An image, a video or a row of images: its part of each argument.


@dataclass
class Features(ModelOutput):
    """What a prompt is made of, of all that a tower returns."""

    pooler_output: Any
    deepstack_features: Any = None


def towers_are_plain(model: Any) -> bool:
    """Whether the modules around the decoder give the same for the same input, unseen."""
    in_decoder = set(decoder_of(model).modules())
    others = [x for x in model.modules() if x not in in_decoder]
    is_stock = all(package_of(unpatched(type(x))) in _PACKAGES for x in others)
    is_seen = has_global_hooks() or any(x.training or call_alteration(x) for x in others)
    return is_stock and not is_seen


def feed_in_parts(model: Any, base_copy: nn.Module) -> None:
    """Make this copy of the model's base model do so."""
    for name in _METHODS:
        if (method := getattr(model.model, name, None)) and not is_foreign(method):
            vars(base_copy)[name] = _in_parts(model, method)


def _in_parts(model: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def get_features(*args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(method).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        items = _items_of(given, names[0])
        parts = _parts_of(items, names[0]) if len(items) > 1 else []
        if len(parts) < 2 or not towers_are_plain(model):
            return method(*args, **kwargs)
        outputs = {}
        for part in dict.fromkeys(parts):
            own = {name: torch.cat([items[x][name] for x in part]) for name in items[0]}
            output = method(**given | own)
            outputs[part] = Features(output.pooler_output, output.get("deepstack_features"))
            del output
        return _joined([outputs[part] for part in parts])

    return get_features


def _items_of(given: dict[str, Any], pixels_name: str) -> list[Item]:
    """Return none unless the arguments are all understood, and fit one another."""
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim}
    by_item = {name for name in _BY_ITEM if given.get(name) is not None}
    if tensors.keys() != {pixels_name, *by_item} or given.get("return_dict") is False:
        return []
    pixels = tensors.pop(pixels_name)
    grid = next((tensors[name] for name in by_item & _GRIDS), None)
    sizes = [1] * len(pixels) if grid is None else grid.prod(-1).flatten().tolist()
    if sum(sizes) != len(pixels) or any(len(x) != len(sizes) for x in tensors.values()):
        return []
    columns = {pixels_name: pixels.split(sizes)} | {name: x.split(1) for name, x in tensors.items()}
    return [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]


def _parts_of(items: list[Item], pixels_name: str) -> list[tuple[int, ...]]:
    """Cut the items into runs. One that comes several times stands alone, by its first number."""
    sums = torch.stack([item[pixels_name].sum(dtype=torch.float32) for item in items]).tolist()
    if 0 in sums:  # Idefics takes a blank image for padding, but needs some other beside it.
        return []
    distinct: dict[float, list[int]] = defaultdict(list)
    firsts = []
    for number, (item, total) in enumerate(zip(items, sums, strict=True)):
        same = (
            x for x in distinct[total] if all(map(torch.equal, item.values(), items[x].values()))
        )
        firsts.append(next(same, number))
        distinct[total] += [number] * (firsts[-1] == number)
    counts = Counter(firsts)
    parts: list[list[int]] = []
    room = 0
    for first in firsts:
        size = items[first][pixels_name].numel() if counts[first] == 1 else MAX_PIXEL_VALUES + 1
        if size > room:
            parts.append([])
            room = MAX_PIXEL_VALUES
        parts[-1].append(first)
        room -= size
    return list(map(tuple, parts))


def _joined(outputs: list[Features]) -> Features:
    def join(parts: Any) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat(parts)
        return type(parts[0])(itertools.chain.from_iterable(parts))

    deep_features = None
    if outputs[0].deepstack_features is not None:
        deep_features = [*map(join, zip(*(x.deepstack_features for x in outputs), strict=True))]
    return Features(join([x.pooler_output for x in outputs]), deep_features)
