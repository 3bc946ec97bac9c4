"""Which calls in a step stand in the way of a graph."""

import pytest
import torch

from hfaccel.executors.generic.python_state import Observation
from hfaccel.kernels import activation
from tests.helpers.pairs import DEVICE

pytest.importorskip("triton")


@pytest.mark.gpu  # The interpreter's repairs would count as the user's code.
def test_hfaccels_own_launch_is_no_obstacle():
    x, observation = torch.ones(1, 16, device=DEVICE), Observation(())
    activation.act_and_mul(x, x, "silu")
    with observation.watching():
        activation.act_and_mul(x, x, "silu")
    assert observation.effect is None


def test_a_launch_of_the_users_is():
    observation = Observation(())
    with observation.watching():
        activation._act_and_mul[(1,)]
    assert "calls triton" in observation.effect
