"""A row gets the same bits from each kernel, whatever its neighbours and its tile."""

from dataclasses import replace

import pytest
import torch

from hfaccel.cache import shared_prefix
from hfaccel.kernels.attention import segments
from hfaccel.kernels.backend import TRITON
from hfaccel.kernels.gemm.packed import tiles as packed_tiles
from hfaccel.kernels.moe import experts as expert_kernels
from hfaccel.kernels.moe.routing import Routing, route_reference
from hfaccel.kernels.residual import Residual
from tests.helpers.cards import has_fast_dot
from tests.helpers.kernels import random, scaled
from tests.helpers.models import ON_GPU
from tests.helpers.packed import WEIGHT_ONLY, WITH_ACTIVATIONS, packed_experts, packed_weight
from tests.helpers.pairs import DEVICE
from tests.kernels.attention.test_attention import SHAPES, Case, rotated_attention
from tests.kernels.gemm.test_layer_ops import random_linear, random_norm

DTYPE = torch.bfloat16 if ON_GPU else torch.float16
ROWS = (1, 16, 30, 64, 100, 256, 700) if ON_GPU else (1, 9)


@pytest.fixture(autouse=True)
def tensor_cores():
    if not has_fast_dot():
        pytest.skip("on Turing most products are torch's")


def only_quick(quick, names):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.exhaustive) for x in names]


def linear_in(form, outputs, inputs, **extras):
    linear = random_linear(outputs, inputs, DTYPE, **extras)
    if form == "fp8-unaligned":  # The kernels for packed weights cannot read it.
        weight = scaled(linear.weight, "fp8")
        scales = weight.scales.repeat(2, 1)[1 : 1 + outputs]
        return linear._replace(weight=replace(weight, scales=scales))
    if form in ("fp8", "int8"):
        return linear._replace(weight=scaled(linear.weight, form))
    if form == "autocast":
        return linear._replace(weight=linear.weight.float() * 1.001)
    if form == "plain":
        return linear
    group = 128 if ON_GPU else 32
    return linear._replace(weight=packed_weight(form, outputs, inputs, DTYPE, DEVICE, group))


FORMS = (
    "plain",
    "autocast",
    "fp8",
    "fp8-unaligned",
    "int8",
    *WEIGHT_ONLY,
    *WITH_ACTIVATIONS,
    "nvfp4-inputs",
)


@pytest.mark.parametrize(
    ("form", "extras"),
    [
        ("plain", True),
        ("w4-channel", True),
        *(pytest.param(form, False, marks=pytest.mark.exhaustive) for form in FORMS),
        *(
            pytest.param(form, True, marks=pytest.mark.exhaustive)
            for form in ("fp8", "fp8-unaligned", "autocast", "fp8-fine")
        ),
    ],
)
def test_a_feed_forward(form, extras, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(packed_tiles, "MAX_PACKED_ROWS", ROWS[-1])
    hidden, inner = (2048, 2688) if ON_GPU else (32, 288)
    gate_up = [linear_in(form, inner, hidden, bias=extras, rank=20 * extras) for _ in range(2)]
    down = linear_in(form, hidden, inner, bias=extras, rank=4 * extras)
    norm = random_norm(hidden, DTYPE)
    x = random(ROWS[-1] + (2500 if ON_GPU else 3), hidden, dtype=DTYPE)

    def feed_forward(ops, rows):
        residual = Residual(rows.clone())
        ops.add_linear(residual, ops.norm_glu(residual, norm, gate_up, "silu"), down)
        return ops.settle(residual)

    prefilled = feed_forward(TRITON.prefill_ops, x)
    assert prefilled.isfinite().all() and not torch.equal(prefilled, x)
    for count in ROWS:
        assert torch.equal(feed_forward(TRITON.decode_ops, x[-count:]), prefilled[-count:]), count


@pytest.mark.parametrize(
    "name", only_quick(["w4"], ["w4", "mxfp4", "fp8", "int8", "fp8-fine", "deepspeed6"])
)
def test_packed_experts(name, monkeypatch):
    dtype = torch.bfloat16 if name.startswith("deepspeed") else DTYPE
    hidden, inner = (1536, 640) if ON_GPU else (32, 32)
    experts = packed_experts(name, 4, 2, hidden, inner, dtype, DEVICE)
    x = random(ROWS[-1], hidden, dtype=dtype)
    routing = route_reference(random(len(x), 4, dtype=torch.float32), experts.rule)

    def apply(count, skinny):
        own = Routing(*(part[:count] for part in routing))
        return expert_kernels.apply_experts(x[:count], experts, own, skinny)

    prefilled = apply(len(x), False)
    for count in ROWS[:3]:
        assert torch.equal(apply(count, True), prefilled[:, :count]), count
    for limit in ("ROWS", "PRODUCTS", "TOKENS"):
        monkeypatch.setattr(expert_kernels, f"MIN_{limit}_TO_UNPACK", 0)
    assert torch.equal(apply(len(x), False), prefilled)


@pytest.mark.parametrize("name", only_quick([], SHAPES if ON_GPU else ["4:1"]))
@pytest.mark.parametrize("max_pieces", [160, 1])
def test_attention_whether_prefilled_verified_or_decoded(name, max_pieces, monkeypatch):
    monkeypatch.setattr(segments, "MAX_PIECES", max_pieces)
    if not ON_GPU:
        monkeypatch.setattr(segments, "SEGMENT_SIZE", 128)
        monkeypatch.setattr(segments, "SEGMENTS_PER_DOUBLING", 2)
    case = Case([20_000, 257] if ON_GPU else [580], DTYPE, SHAPES[name])

    def last_tokens(attend, new):
        output = attend(TRITON, *case.passes(TRITON, new))
        return output.unflatten(0, (len(case.lengths), new))[:, -1]

    prefilled = last_tokens(rotated_attention("prefill_attention"), 70)
    assert prefilled.isfinite().all()
    for min_saved in (0, 1 << 40):
        monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", min_saved)
        assert torch.equal(last_tokens(rotated_attention("verify_attention"), 2), prefilled)
    decoded = last_tokens(lambda backend, *operands: backend.decode_attention(*operands), 1)
    assert torch.equal(decoded, prefilled)
