"""Number formats and the checksum, bit for bit."""

import pytest
import torch

from hfaccel.kernels import checksum
from hfaccel.kernels.eight_bit import (
    FP8,
    dequantize_8bit,
    dequantize_8bit_reference,
    quantize_fp8,
    quantize_fp8_reference,
)
from hfaccel.kernels.gemm.deepspeed_fp import decode_reference, encode, load_deepspeed_fp, regroup
from hfaccel.kernels.gemm.weights import dequantize, dequantize_reference
from hfaccel.kernels.runtime import jit, tl
from tests.helpers.kernels import each_dtype, random, scaled
from tests.helpers.pairs import DEVICE

# Decoded by DeepSpeed 0.15.1's own kernels.
ROWS = {
    8: ("7f e8 5a 40 08 fa 71 78 00 00 80 3c", [7.5, -1, 0.3125, 0.03125, 2**-12, -5, 2.25, 4]),
    6: ("1f dd 40 44 8f 71 00 00 80 3e", [7, -1, 0.3125, 0.5, 0.0625, -5, 2, 4]),
}


@jit()
def _decode(groups, result, BITS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr):
    quads = 4 * tl.arange(0, COUNT // 4)
    weights = load_deepspeed_fp(groups, quads, quads < COUNT, BITS, GROUP)
    tl.store(result + tl.arange(0, COUNT), weights.to(tl.float32))


@jit()
def _convert(source, result, QUANTIZE: tl.constexpr):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(source + index)
    tl.store(result + index, quantize_fp8(x) if QUANTIZE else dequantize_8bit(x, tl.float32))


def decoded_by_kernel(groups, bits, size):
    result = torch.empty(len(groups), size, device=DEVICE)
    _decode[(1,)](groups, result, bits, size, result.numel())
    return result


@pytest.mark.parametrize("bits", ROWS)
def test_deepspeeds_rows(bits):
    text, values = ROWS[bits]
    groups = torch.tensor([list(bytes.fromhex(text))], dtype=torch.uint8, device=DEVICE)
    assert decode_reference(groups, bits).tolist() == [values]
    assert decoded_by_kernel(groups, bits, 8).tolist() == [values]
    assert torch.equal(encode(torch.tensor([values], device=DEVICE), bits), groups)


@pytest.mark.parametrize("bits", ROWS)
def test_every_deepspeed_code_under_awkward_scales(bits):
    codes = torch.randint(256, (8, 64 * bits), dtype=torch.uint8)
    groups = torch.cat([codes, torch.rand(8, 1).view(torch.uint8)], 1).to(DEVICE)
    expected = decode_reference(groups, bits)
    assert torch.equal(decoded_by_kernel(groups, bits, 512), expected.float())
    assert torch.equal(decode_reference(regroup(groups, bits, 32), bits).view(8, 512), expected)


@pytest.mark.parametrize(("bits", "step"), [(8, 1 / 16), (6, 1 / 8)])
def test_encoding_takes_the_nearest_code_and_keeps_zeros_small(bits, step):
    values = random(4, 512, dtype=torch.float32)
    values[0], values[1, :9] = 0, 0
    errors = (decode_reference(encode(values, bits), bits) - values).abs()
    least = values.abs().amax(1, keepdim=True) / (480 * 128 if bits == 8 else 28 * 8)
    assert (errors <= torch.maximum(values.abs() * (step + 2**-7), least * 1.01)).all()


@pytest.mark.parametrize("kind", [FP8, torch.int8])
def test_every_byte_widens_exactly(kind):
    numbers = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(kind)
    codes, expected = numbers.view(torch.uint8) if kind == FP8 else numbers, numbers.float()
    result, real = torch.empty_like(expected), ~expected.isnan()
    _convert[(1,)](codes, result, False)
    assert torch.equal(result[real], expected[real])
    assert torch.equal(dequantize_8bit_reference(codes)[real], expected[real])


def test_every_half_narrows_as_torch_does_but_saturates():
    values = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).float()
    values = values.masked_fill(values.isnan(), 0)
    result = torch.empty_like(values, dtype=torch.uint8)
    _convert[(256,)](values, result, True)
    assert torch.equal(result, quantize_fp8_reference(values))
    assert result.view(FP8).float().abs().max() == 448


@each_dtype
@pytest.mark.parametrize("form", ["fp8", "int8"])
def test_dequantise(dtype, form):
    matrix = scaled(random(13, 700, dtype=dtype), form)
    assert torch.equal(dequantize(matrix, dtype), dequantize_reference(matrix, dtype))


def test_checksums_match_the_reference_at_any_size_and_alignment():
    wide = random(checksum.CHUNK_WORDS + 24, dtype=torch.float32)
    tensors = [wide, wide.half()[1:8], wide[:60].view(6, 10).T, wide[:3].char(), wide[0]]
    assert torch.equal(checksum.checksums(tensors), checksum.checksums_reference(tensors))


@pytest.mark.parametrize("edit", ["negate", "swap", "roll", "one-bit"])
@pytest.mark.parametrize("checksums", [checksum.checksums, checksum.checksums_without_triton])
def test_checksums_notice(edit, checksums):
    weights = random(4096, dtype=torch.float16)
    before = checksums([weights])
    if edit == "negate":
        weights.neg_()
    elif edit == "swap":
        weights[[0, 2]] = weights[[2, 0]]
    elif edit == "roll":
        weights.copy_(weights.roll(64))
    else:
        weights.view(torch.int16)[4095] ^= 1
    assert not torch.equal(checksums([weights]), before)


def test_a_cpus_checksums_cover_every_part_with_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(checksum, "THREAD_BYTES", 64)
    wide, results = torch.arange(100, dtype=torch.bfloat16), []
    tensors = [torch.nn.Parameter(wide), wide[1:8], wide[:60].view(6, 10).T, wide[0], wide[:0]]
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        results.append(checksum.checksums_without_triton(tensors))
    wide[-1] = 0
    assert torch.equal(*results)
    assert (checksum.checksums_without_triton(tensors) != results[0]).sum() == 1
