"""The gated delta rule's kernels against their reference."""

import math

import pytest
import torch

from hfaccel.kernels.delta_rule.decode import decode_delta_rule
from hfaccel.kernels.delta_rule.prefill import prefill_delta_rule
from hfaccel.kernels.delta_rule.reference import delta_rule_reference
from hfaccel.kernels.delta_rule.state import StateLayout
from tests.helpers.kernels import assert_as_accurate, in_fp32, random
from tests.helpers.pairs import DEVICE
from tests.kernels.delta_rule.cases import (
    by_key_head,
    empty_storage,
    metadata_for,
    random_params,
    random_projections,
    side_by_side,
)

pytestmark = pytest.mark.pairwise

# These kernels only load and store bf16, which the interpreter does correctly.
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"]
)
# Key heads, value heads, key_dim, value_dim and conv_size.
SMALL, HYBRID = (1, 2, 16, 16, 4), (16, 32, 128, 128, 4)
each_shape = pytest.mark.parametrize(
    ("shape", "view"),
    [
        pytest.param((2, 4, 16, 8, 4), by_key_head, id="2:1"),
        pytest.param((1, 3, 7, 37, 3), side_by_side, id="3:1-odd"),
        pytest.param((2, 2, 24, 5, 1), side_by_side, id="1:1-conv1", marks=pytest.mark.exhaustive),
        pytest.param((1, 1, 256, 72, 2), by_key_head, id="key256"),
        pytest.param((2, 4, 256, 256, 4), side_by_side, id="head256", marks=pytest.mark.gpu),
        pytest.param(HYBRID, side_by_side, id="hybrid", marks=pytest.mark.gpu),
    ],
)
each_kernel = pytest.mark.parametrize(
    ("kernel", "lengths"),
    [(decode_delta_rule, [1, 1, 1, 1]), (prefill_delta_rule, [2, 67, 1, 32])],
    ids=["decode", "prefill"],
)


class Case:
    """One pass. The third sequence starts from zeros, and the last shares the first's source."""

    def __init__(self, shape, dtype, lengths, view=side_by_side):
        self.layout = StateLayout(2, *shape, torch.empty(0, device=DEVICE).device)
        self.lengths, self.view = lengths, view
        self.params = random_params(self.layout, dtype)
        self.projected = random_projections(self.layout, sum(lengths), dtype)
        self.sources, self.targets = [4, 1, None, 4][: len(lengths)], [2, 0, 5, 3][: len(lengths)]
        self.storage = empty_storage(self.layout, 6)
        for block in (4, 1):
            for section in self.layout.split(self.storage[block, self.params.layer]):
                section.copy_(random(*section.shape, dtype=dtype, scale=0.3))

    def run(self, function, exact=False):
        """Return the output and the two parts of the new states."""
        operands, storage = (self.projected, self.params), self.storage.clone()
        projected, params = in_fp32(operands) if exact else operands
        metadata = metadata_for(self.layout, storage, self.sources, self.targets, self.lengths)
        output = function(self.view(projected, self.layout), params, metadata)
        written = [block for block in self.targets if block is not None]
        states = self.layout.split(storage[written, params.layer])
        for block in written:
            for section in self.layout.split(storage[block, params.layer]):
                section.fill_(math.nan)
        torch.testing.assert_close(storage, self.storage, atol=0, rtol=0, equal_nan=True)
        return output, *states

    def check(self, kernel):
        output, conv, state = self.run(kernel)
        reference, reference_conv, reference_state = self.run(delta_rule_reference)
        exact, _, exact_state = self.run(delta_rule_reference, exact=True)
        assert torch.equal(conv, reference_conv)
        assert_no_worse(output, reference, exact, output.dtype)
        assert_no_worse(state, reference_state, exact_state, output.dtype)


def assert_no_worse(actual, reference, exact, dtype):
    """Like `assert_as_accurate`, but a state is in fp32 whatever the model's `dtype`.

    The reference rounds as stock does. In bf16 the kernels round more finely, so get no allowance.
    """
    if dtype == torch.float32:
        assert_as_accurate(actual, reference, exact)
        return
    assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
    allowance = 1.0 if dtype == torch.bfloat16 else 1.5
    assert (actual - exact).norm() <= allowance * (reference - exact).norm()


@each_dtype
@each_shape
@each_kernel
def test_kernels_match_the_reference(kernel, lengths, shape, view, dtype):
    Case(shape, dtype, lengths, view).check(kernel)


@each_dtype
def test_prefill_of_one_token(dtype):
    Case((1, 2, 64, 64, 4), dtype, [1]).check(prefill_delta_rule)


@each_dtype
def test_prefill_of_a_repeated_token(dtype):
    """Equal keys that are never forgotten make a chunk's system as hard as it gets."""
    case = Case((1, 4, 32, 32, 4), dtype, [70])
    case.projected[:] = case.projected[0].clone()
    case.params.a_log.fill_(-12)
    case.check(prefill_delta_rule)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_bf16_values_may_leave_the_range_of_fp16(size):
    case = Case(SMALL, torch.bfloat16, [40, 3])
    case.sources = [None, None]
    case.view(case.projected, case.layout).value.mul_(size)
    case.check(prefill_delta_rule)


@each_kernel
def test_gates_may_saturate(kernel, lengths):
    case = Case(SMALL, torch.float32, lengths[:2])
    inputs = case.view(case.projected, case.layout)
    inputs.b.mul_(100)
    inputs.a[:, :, 0], inputs.a[:, :, 1] = -200, 200
    case.params.a_log.fill_(3)
    case.check(kernel)


@pytest.mark.parametrize("is_padding", [False, True], ids=["sequence", "padding"])
@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (decode_delta_rule, [1, 1, 1]),
        (prefill_delta_rule, [5, 2, 3]),
        (delta_rule_reference, [1, 1, 1]),
        (delta_rule_reference, [2, 2, 5]),
    ],
    ids=["decode", "prefill", "reference-decode", "reference-prefill"],
)
def test_nan_stays_in_its_row(function, lengths, is_padding):
    case = Case(SMALL, torch.float32, lengths)
    expected, *expected_states = case.run(function)
    case.projected.split(lengths)[1].fill_(math.nan)
    if is_padding:
        case.targets[1] = None
    output, *states = case.run(function)
    for row in (0, -1):
        assert torch.equal(output.split(lengths)[row], expected.split(lengths)[row])
        assert all(
            torch.equal(x[row], y[row]) for x, y in zip(states, expected_states, strict=True)
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_error_does_not_grow_with_length(dtype):
    case = Case((1, 2, 128, 64, 4), dtype, [4000])
    case.params.a_log.copy_(torch.tensor([-9, -2]))
    case.check(prefill_delta_rule)


@pytest.mark.gpu
def test_a_decode_graph_follows_its_metadata():
    case = Case(HYBRID, torch.bfloat16, [1, 1, 1, 1])
    expected, _, expected_state = case.run(decode_delta_rule)
    idle = metadata_for(case.layout, case.storage, [None] * 4, [None] * 4, [0] * 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = decode_delta_rule(case.view(case.projected, case.layout), case.params, idle)
    live = metadata_for(case.layout, case.storage, case.sources, case.targets, case.lengths)
    idle.sources.copy_(live.sources)
    idle.targets.copy_(live.targets)
    graph.replay()
    assert torch.equal(output, expected)
    _, state = case.layout.split(case.storage[case.targets, case.params.layer])
    assert torch.equal(state, expected_state)
