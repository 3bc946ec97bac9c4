"""What a trace makes of operations that involve the host. Without a GPU, "meta" is the device."""

import pytest
import torch

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.operations import views_in
from hfaccel.executors.generic.recorder import Recorder
from tests.helpers.models import ON_GPU

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("meta")


@pytest.mark.parametrize("by_mask", [False, True])
def test_a_number_that_is_assigned_to_places_is_made_on_the_device(by_mask):
    target, rows = torch.zeros(3, 4, device=DEVICE), torch.arange(3, device=DEVICE)
    places = target == 0 if by_mask else (rows, rows)
    with Recorder(DEVICE, ()) as recorder:
        target[places] = torch.tensor(7.0)
    assert recorder.operations[0].args[1:] == ((), 7.0)
    assert recorder.operations[-1].writes == (recorder.view_of(target).buffer,)
    read = {view.buffer for x in recorder.operations for view in views_in(x.args)}
    assert all(recorder.tensors[~buffer].device == DEVICE for buffer in read if buffer < 0)


def test_values_from_the_host_are_refused():
    target, rows = torch.zeros(3, 4, device=DEVICE), torch.arange(3, device=DEVICE)
    with pytest.raises(Uncapturable, match="between devices"), Recorder(DEVICE, ()):
        target.index_put_((rows, rows), torch.ones(3))
