"""Runs a model that is on one device in several stages, as if a device map had spread it."""

import itertools
from contextlib import contextmanager
from unittest import mock

import torch

from hfaccel.cache.spec import Grouper
from hfaccel.executors.fused.extraction import model as extraction
from hfaccel.executors.fused.spec import ModelSpec


class _GrouperByStage(Grouper):
    """Gives each stage its own groups, as its own device would."""

    stage = 0

    def add(self, layer, spec):
        return super().add(layer, (self.stage, spec))

    def groups(self):
        return [
            (spec._replace(device=_label(spec.device, stage)), layers)
            for (stage, spec), layers in super().groups()
        ]


def _label(device, stage):
    """torch takes "cpu:1" for a device, though its tensors then say "cpu"."""
    return torch.device("cpu", stage) if device.type == "cpu" and stage else device


@contextmanager
def in_stages(*first_layers):
    """Begin a new stage at each of these layers, in every model that is extracted meanwhile."""
    extract_stages = extraction.extract_stages
    elsewhere = type("PipelineIdentityLayer", (), {})()

    def extract_each(context, modules, extract_layer):
        context.cache_grouper = _GrouperByStage()
        context.state_grouper = _GrouperByStage()
        stages = []
        for begin, end in itertools.pairwise((0, *first_layers, len(modules))):
            context.cache_grouper.stage = context.state_grouper.stage = len(stages)
            own = [x if begin <= index < end else elsewhere for index, x in enumerate(modules)]
            stages += extract_stages(context, own, extract_layer)
        return tuple(stages)

    def labelled_spec(stages, head_device, **others):
        if head_device == stages[-1].device:
            head_device = _label(head_device, len(stages) - 1)
        stages = tuple(x._replace(device=_label(x.device, i)) for i, x in enumerate(stages))
        return ModelSpec(stages=stages, head_device=head_device, **others)

    with mock.patch.multiple(extraction, extract_stages=extract_each, ModelSpec=labelled_spec):
        yield
