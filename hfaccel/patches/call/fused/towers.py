"""Gives a vision tower each distinct image once, and a large batch in parts."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hfaccel.executors.fused.families import decoder_of
from hfaccel.guards import is_foreign
from hfaccel.patches.model.purity import are_pure

MAX_PIXEL_VALUES = 1 << 26  # In one part, which bounds the tower's activations.

_METHODS = ("get_image_features", "get_video_features")
# With one of these, the pixels are all the items' patches or frames, end to end.
_COUNTS = {"image_grid_thw", "video_grid_thw", "num_frames_per_video"}
_BY_PIXELS = {"pixel_attention_mask", "image_position_ids", "video_position_ids"}
_BY_ITEM = {*_COUNTS, "image_sizes"}
Item = dict[str, Tensor]  # An image or a video: its part of each argument, the pixels first.


@dataclass
class Features(ModelOutput):
    """What a prompt is made of, of all that a tower returns."""

    pooler_output: Any
    deepstack_features: Any = None


class _Items(NamedTuple):
    distinct: list[Item]
    entries: list[list[int]]  # For each entry of stock's result, the numbers of its items.


def towers_are_plain(model: Any) -> bool:
    """Whether the modules around the decoder give the same for the same input, unseen."""
    in_decoder = set(decoder_of(model).modules())
    return are_pure([x for x in model.modules() if x not in in_decoder])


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
        distinct, entries = _items_of(given, names)
        parts = _parts_of(distinct)
        gains = len(parts) > 1 or len(distinct) < sum(map(len, entries))
        is_lone_token = any(len(x) == 1 and _is_one_token(x[0], model.config) for x in parts)
        if not gains or is_lone_token or not towers_are_plain(model):
            return method(*args, **kwargs)
        outputs = []
        for part in parts:
            own = {name: torch.cat([item[name] for item in part]) for name in part[0]}
            output = method(**given | own)
            outputs.append(Features(output.pooler_output, output.get("deepstack_features")))
            del output
        return _arranged(outputs, entries)

    return get_features


def _items_of(given: dict[str, Any], names: list[str]) -> _Items:
    """Return none unless the arguments are all understood, and fit one another."""
    pixels_name = names[0]
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim}
    known = {name for name in _BY_ITEM | _BY_PIXELS if given.get(name) is not None}
    if tensors.keys() != {pixels_name, *known} or given.get("return_dict") is False:
        return _Items([], [])
    by_pixels = {name: tensors[name] for name in (pixels_name, *(known & _BY_PIXELS))}
    by_item = {name: tensors[name] for name in known & _BY_ITEM}
    pixels = tensors[pixels_name]
    if "pixel_attention_mask" in names and pixels.ndim == 5:
        return _images_of_rows(by_pixels, pixels)
    counts = next((by_item[name] for name in known & _COUNTS), None)
    sizes = [1] * len(pixels) if counts is None else counts.view(len(counts), -1).prod(1).tolist()
    fits = all(len(x) == sum(sizes) for x in by_pixels.values())
    if not (fits and all(len(x) == len(sizes) for x in by_item.values())):
        return _Items([], [])
    columns = {name: x.split(sizes) for name, x in by_pixels.items()}
    columns |= {name: x.split(1) for name, x in by_item.items()}
    items = [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]
    distinct, numbers = _distinct(items)
    return _Items(distinct, [[number] for number in numbers])


def _images_of_rows(tensors: dict[str, Tensor], pixels: Tensor) -> _Items:
    """Idefics has [rows, images, ...], padded with blank images. Each other one becomes a row."""
    if any(x.shape[:2] != pixels.shape[:2] for x in tensors.values()):
        return _Items([], [])
    places = pixels.flatten(2).any(2).nonzero().tolist()
    items = [{name: x[row, at, None, None] for name, x in tensors.items()} for row, at in places]
    distinct, numbers = _distinct(items)
    entries: list[list[int]] = [[] for _ in range(len(pixels))]
    for (row, _), number in zip(places, numbers, strict=True):
        entries[row].append(number)
    return _Items(distinct, entries)


def _distinct(items: list[Item]) -> tuple[list[Item], list[int]]:
    """Also returns each item's number among them."""
    if len(items) < 2:
        return items, [0] * len(items)
    sums = torch.stack([_pixels_of(item).sum(dtype=torch.float32) for item in items]).tolist()
    distinct: list[Item] = []
    by_sum: dict[float, list[int]] = defaultdict(list)
    numbers = []
    for item, total in zip(items, sums, strict=True):
        same = (x for x in by_sum[total] if _are_equal(item, distinct[x]))
        numbers.append(number := next(same, len(distinct)))
        if number == len(distinct):
            by_sum[total].append(number)
            distinct.append(item)
    return distinct, numbers


def _are_equal(first: Item, second: Item) -> bool:
    return all(map(torch.equal, first.values(), second.values()))


def _pixels_of(item: Item) -> Tensor:
    return next(iter(item.values()))


def _parts_of(items: list[Item]) -> list[list[Item]]:
    parts: list[list[Item]] = []
    room = -1
    for item in items:
        size = _pixels_of(item).numel()
        if size > room:
            parts.append([])
            room = MAX_PIXEL_VALUES
        parts[-1].append(item)
        room -= size
    return parts


def _is_one_token(item: Item, config: Any) -> bool:
    """Mistral 3 squeezes the tokens' dimension away if such an image comes alone."""
    if "image_sizes" not in item or not hasattr(config, "spatial_merge_size"):
        return False
    side = config.vision_config.patch_size * config.spatial_merge_size
    return int((item["image_sizes"] // side).prod()) == 1


def _arranged(outputs: list[Features], entries: list[list[int]]) -> Features:
    """Make stock's result from the parts'. Its features are a sequence, or else one tensor."""

    def arrange(parts: Sequence[Any], sizes: Sequence[Any]) -> Any:
        if isinstance(parts[0], Tensor):
            items = [x for part, own in zip(parts, sizes, strict=True) for x in part.split(own)]
            return torch.cat([items[number] for entry in entries for number in entry])
        items = [x for part in parts for x in part]
        chosen = ([items[number] for number in entry] or [items[0][:0]] for entry in entries)
        return type(parts[0])(own[0] if len(own) == 1 else torch.cat(own) for own in chosen)

    pooled = [x.pooler_output for x in outputs]
    deep_features = None
    if outputs[0].deepstack_features is not None:
        num_tokens = [[*map(len, part)] for part in pooled]
        layers = zip(*(x.deepstack_features for x in outputs), strict=True)
        deep_features = [arrange(parts, num_tokens) for parts in layers]
    return Features(arrange(pooled, [1] * len(pooled)), deep_features)
