"""A fused program computes what the traced operations did, in fewer launches."""

import random as python_random

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import repeat_kv

from hfaccel.executors.generic import codegen, fusion
from hfaccel.executors.generic.fusion import fuse
from hfaccel.executors.generic.operations import Program
from hfaccel.executors.generic.plan import Trace, make_plan
from hfaccel.executors.generic.recorder import Recorder
from tests.helpers.kernels import each_dtype, random
from tests.helpers.pairs import DEVICE


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Generate code as for large tensors too, which are tiled and stored in other ways."""
    if request.param == "large":
        monkeypatch.setattr(codegen, "MAX_SMALL_PROGRAMS", 0)
        monkeypatch.setattr(fusion, "MIN_REPEATED_NUMEL", 64)


def fused(function, *inputs):
    return len(checked_launches(function, *inputs))


def checked_launches(function, *inputs):
    """Check the fused `function` against the plain one, writes included."""
    device = inputs[0].device
    with torch.no_grad(), Recorder(device, ()) as recorder:
        expected = function(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    outputs, none = tuple(map(recorder.view_of, expected)), frozenset()
    expected = [x.clone() for x in (*expected, *inputs)]
    recorder.undo()
    trace = Trace(tuple(recorder.operations), (), outputs, none, none, device, True, True)
    program = make_plan(trace).program
    for actual, wanted in zip((*program.run(recorder.externals), *inputs), expected, strict=True):
        tolerance = 8 * torch.finfo(inputs[0].dtype).eps
        torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)
    return program.operations


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.pow(2).mean(-1, keepdim=True) + 1e-5).pow(-0.5) * weight


def torch_layer_norm_after_a_residual(x, weight):
    residual = x + x.sigmoid()
    return residual, F.layer_norm(residual, weight.shape, weight, weight * 2)


def torch_layer_norm_without_weights(x, weight):
    return F.layer_norm(x, weight.shape, eps=0.1) * weight


def two_norms_and_a_residual(x, weight):
    residual = x + rms_norm(x * 3, 1 + weight)
    return residual, rms_norm(residual, weight)


def norm_of_heads_and_rope(x, weight):
    heads, cos, sin = x.view(len(x), 1, 2, 20).transpose(1, 2), weight[:20], weight[20:]
    heads = rms_norm(heads, cos)
    return heads * cos + torch.cat((-heads[..., 10:], heads[..., :10]), -1) * sin


def interleaved_partial_rope(x, weight):
    turned = torch.stack((-x[..., 1:16:2], x[..., 0:16:2]), -1).flatten(-2)
    return torch.cat([x[..., :16] * weight[:16] + turned, x[..., 16:]], -1)


def repeated_heads(x, weight):
    return (x * weight).view(len(x), 2, 20).repeat_interleave(3, 1) / 7


def activations(x, weight):
    gates = (F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x * 9), x.sigmoid())
    return *gates, (x / 50).tanh() * 50, x.clamp(-0.5, 0.7).exp(), (1 - x).relu().sqrt()


@each_dtype
@pytest.mark.parametrize(
    "function",
    [
        rms_norm,
        layer_norm,
        torch_layer_norm_after_a_residual,
        torch_layer_norm_without_weights,
        two_norms_and_a_residual,
        norm_of_heads_and_rope,
        repeated_heads,
        activations,
    ],
)
def test_one_launch(function, dtype):
    torch.manual_seed(0)
    assert fused(function, random(3, 1, 40, dtype=dtype), random(40, dtype=dtype)) == 1


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 1280), (3, 1, 8192), (2, 5, 1, 64)], ids=str)
def test_layer_norms_of_real_sizes(shape, dtype):
    x, weight = random(*shape, dtype=dtype), random(shape[-1], dtype=dtype, scale=0.5)
    assert fused(torch_layer_norm_after_a_residual, x, weight) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.layer_norm(x.transpose(1, 2), x.shape[1:2]),
        lambda x: torch.native_layer_norm(x, x.shape[2:], None, None, 1e-5),
    ],
    ids=["two dimensions", "strided", "with statistics"],
)
def test_other_layer_norms_stay_torchs(function):
    (launch,) = checked_launches(function, random(2, 3, 20, dtype=torch.float32))
    assert launch.function is torch.ops.aten.native_layer_norm.default


@each_dtype
def test_masked_fill(dtype):
    x, mask = random(3, 20, dtype=dtype), random(3, 1, dtype=dtype) > 0
    assert fused(lambda x, mask: (x * 2).masked_fill(mask, 0.3) + 1, x, mask) == 1


@each_dtype
def test_rope_on_pairs_of_channels(dtype):
    assert fused(interleaved_partial_rope, random(2, 40, dtype=dtype), random(40, dtype=dtype)) == 1


@each_dtype
def test_products_and_sums_round_as_torch_does(dtype):
    x, y = random(500, dtype=dtype), random(500, dtype=dtype)
    with Recorder(x.device, ()) as recorder:
        expected = (x * y + x) * 0.37 - y
    none, outputs = frozenset(), (recorder.view_of(expected),)
    trace = Trace(tuple(recorder.operations), (), outputs, none, none, x.device, True, True)
    assert torch.equal(make_plan(trace).program.run(recorder.externals)[0], expected)


def test_state_is_written_after_all_that_reads_it(any_size):
    def delta_rule(state, key, value):
        decayed = state * 0.9
        delta = value - (decayed * key[..., None]).sum(-2)
        state.copy_(decayed + key[..., None] * delta[..., None, :])
        return (state * key[..., None]).sum(-2)

    def shift(window, new):
        window.copy_(torch.cat([window, new * 2], -1)[..., 1:])
        return window.sum(-1)

    shapes = ((2, 16, 24), (2, 16), (2, 24))
    assert fused(delta_rule, *(random(*x, dtype=torch.float32, scale=0.25) for x in shapes)) <= 4
    fused(shift, random(2, 20, 4, dtype=torch.float32), random(2, 20, 1, dtype=torch.float32))


@pytest.mark.parametrize("form", ["plain", "transposed", "returned"])
def test_a_large_state_is_updated_in_place_where_that_is_safe(form, monkeypatch):
    def delta_rule(state, query, key, value):
        decayed = state * value.mean(-1).exp()[:, None, None]
        delta = value - (decayed * key[..., None]).sum(-2)
        updated = decayed + key[..., None] * delta[..., None, :]
        output = torch.zeros_like(value).copy_((updated * query[..., None]).sum(-2)) * 2
        state.copy_(updated.mT if form == "transposed" else updated)
        return output, *([updated] if form == "returned" else [])

    monkeypatch.setattr(fusion, "MIN_REPEATED_NUMEL", 64)
    shapes = ((2, 16, 16), (2, 16), (2, 16), (2, 16))
    inputs = (random(*x, dtype=torch.float32, scale=0.25) for x in shapes)
    stored = [x for launch in checked_launches(delta_rule, *inputs) for x in launch.outputs]
    assert sum(view.numel >= 64 for view in stored if view) == (form != "plain")


@pytest.mark.parametrize("seed", range(20))
def test_random_updates_of_a_large_state(seed, monkeypatch):
    def step(state, small):
        draw, values = python_random.Random(seed), [state]
        for _ in range(10):
            x, kind = draw.choice(values[-3:]), draw.randrange(6)
            if kind == 0:
                small = (x * small[:, None]).sum(-1) * 0.25
            elif kind == 1 and x is not state:
                state.copy_(draw.choice([x, x.mT]))
            elif kind == 2:
                small = small.flip(-1)  # Not fused.
            else:
                values.append(draw.choice([x, x, x.mT, state]) * 0.5 + small[..., None])
        return small + 1, *values[1:2][: seed % 2]

    monkeypatch.setattr(fusion, "MIN_REPEATED_NUMEL", 64)
    torch.manual_seed(seed)
    fused(step, random(2, 8, 8, dtype=torch.float32), random(2, 8, dtype=torch.float32))


def test_a_write_to_a_slot_joins_what_computes_it(any_size):
    def write(buffer, new, slot):
        buffer.index_copy_(2, slot, new * 2 + 1)
        return new - 1

    inputs = (random(2, 6, length, 16, dtype=torch.float32) for length in (8, 1))
    assert fused(write, *inputs, torch.tensor([5], device=DEVICE)) == 1


def test_a_large_state_takes_few_programs():
    state = random(2, 16, 128, 16, dtype=torch.float32)
    with Recorder(state.device, ()) as recorder:
        expected = state * 2 + 1
    outputs = (recorder.view_of(expected),)
    (launch,) = fuse(recorder.operations, outputs, state.device, frozenset())
    assert launch.function._num_programs == 32
    assert torch.equal(Program([launch], outputs).run(recorder.externals)[0], expected)


def concatenated(head, tail):
    return torch.cat([head, tail], -1)


def copied(head, tail):
    key = head.new_empty(2, 2, 16, 48)
    key[..., :32], key[..., 32:] = head, tail
    return key


def copied_in_another_order(head, tail):
    key = head.new_empty(2, 2, 16, 48)
    key[..., 16:], key[..., :16] = head, tail
    return key


def changed_after_the_copy(head, tail):
    key = copied(head, tail)
    head.mul_(2)
    return key


def changed_after_joining(head, tail):
    return copied(head, tail).mul_(0.5)


def joined_by_rows(head, tail):
    return torch.cat([head[..., :24], head[..., 8:]]).view(2, 2, 16, 48)


@pytest.mark.parametrize(
    ("join", "is_read_in_place"),
    [
        (concatenated, True),
        (copied, True),
        (copied_in_another_order, False),
        (changed_after_the_copy, False),
        (changed_after_joining, False),
        (joined_by_rows, False),
    ],
)
def test_attention_reads_a_joined_key_from_its_parts(join, is_read_in_place):
    def attend(query, head, tail, value, mask):
        key = join(head, tail.expand(-1, 2, -1, -1))
        return F.scaled_dot_product_attention(query, key, value, mask)

    shapes = ((2, 2, 1, 48), (2, 2, 16, 32), (2, 1, 16, 16), (2, 2, 16, 48), (2, 2, 1, 16))
    launches = fused(attend, *(random(*x, dtype=torch.float16) for x in shapes))
    assert (launches == 1) == is_read_in_place


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("form", ["plain", "sliced", "some-heads", "changed"])
def test_eager_attention_reads_each_kv_head_in_place(rows, form):
    def attend(query, key, value):
        part = {"sliced": (..., slice(2, 7), slice(None)), "some-heads": (slice(None), slice(2))}
        held = [x[part.get(form, ...)] for x in (key, value)]
        keys, values = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in held)
        if form == "changed":
            key.mul_(2), value.mul_(2)
        weights = F.pad(query @ keys.mT, (0, 1)).softmax(-1)[..., :-1]  # As with a sink.
        return weights @ values

    shapes = ((rows, 6, 1, 8), (rows, 3, 10, 8), (rows, 3, 10, 8))
    launches = checked_launches(attend, *(random(*x, dtype=torch.float32) for x in shapes))
    heights = [x.args[0].shape[1] for x in launches if x.function is torch.ops.aten.bmm.default]
    expected = {"changed": 1, "some-heads": 3 if rows == 1 else 1}.get(form, 2)
    assert heights == [expected] * 2


def test_products_that_share_a_row_are_one_launch():
    def products(x, first, second, bias):
        return F.linear(x, first) * F.linear(x, second, bias)[..., :16]

    shapes = ((1, 1, 32), (16, 32), (24, 32), (24,))
    assert fused(products, *(random(*x, dtype=torch.float32, scale=0.3) for x in shapes)) == 2


@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_views_and_arithmetic(seed, any_size):
    def chain(x):
        draw, values = python_random.Random(seed), [x]
        for _ in range(9):
            y = draw.choice(values[-2:])
            dim = draw.randrange(y.ndim)
            half = (y.shape[dim] + 1) // 2
            choices = (
                lambda y=y, dim=dim: y.transpose(dim, -1) * 0.5,
                lambda y=y: y.reshape(*y.shape[::-1]) + 1,
                lambda y=y, dim=dim: y - y.mean(dim, keepdim=True),
                lambda y=y, dim=dim: y.sum(dim).unsqueeze(0) * 0.25,
                lambda y=y, dim=dim, half=half: y.narrow(dim, y.shape[dim] - half, half).tanh(),
                lambda y=y, dim=dim, half=half: torch.cat([-y.narrow(dim, 0, half), y], dim),
                lambda y=y: y[..., ::2] * 2,
                lambda y=y: y.mul_(0.5),
                lambda y=y: y.copy_(y.flip(0) + 1),
            )
            values.append(draw.choice(choices)())
        return values[-1], values[4]

    torch.manual_seed(seed)
    fused(chain, random(2, 6, 8, dtype=torch.float32))
