"""The PTX instructions of `hfaccel.kernels.gemm.packed.ptx`, in numpy, for Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import torch


def run_inline_asm(builder, code, constraints, values, types, is_pure, pack):
    from triton.runtime import interpreter

    name, operands = code.split()[0], [value.data for value in values]
    dtype = torch.bfloat16 if "bf16" in name else torch.float16
    if name.startswith("ld.global"):
        address, words = operands[0], np.zeros(operands[0].shape, np.int32)
        assert not (address % (4 * len(types))).any(), "a card would fault on this misaligned load"
        load, everywhere = interpreter._interpreter.load, np.ones(address.shape, bool)
        results = [load(address + 4 * i, everywhere, words, words.dtype) for i in range(len(types))]
    elif name == "prmt.b32":
        results = [permute(*operands)]
    elif name == "lop3.b32" and code.endswith("0xEA;"):
        results = [operands[0] & operands[1] | operands[2]]
    elif name.startswith("fma.rn."):
        a, b, c = (halves(word, dtype) for word in operands)
        results = [(a * b + c).to(dtype).view(torch.int32)[:, 0].numpy()]
    else:
        assert name.startswith("mma.sync.aligned.m16n8k16.row.col.f32."), code
        results = mma([halves(word, dtype) for word in operands[:6]], operands[6:])
    handles = [
        interpreter.TensorHandle(x, kind.scalar) for x, kind in zip(results, types, strict=True)
    ]
    return SimpleNamespace(get_result=handles.__getitem__)


def halves(words, dtype):
    return torch.from_numpy(np.array(words)).view(dtype).view(-1, 2).double()


def permute(low, high, selector):
    source = np.stack([low, high], 1).view(np.int8)
    nibbles = selector[:, None] >> np.arange(0, 16, 4)
    chosen = np.take_along_axis(source, nibbles & 7, 1)
    return np.where(nibbles & 8, chosen >> 7, chosen).view(np.int32)[:, 0]


def mma(pairs, acc):
    """Lane 4 g + c holds row or column g, and inputs 2 c, 2 c + 1, 2 c + 8 and 2 c + 9."""
    a0, a1, a2, a3, b0, b1 = (pair.view(-1, 8, 8) for pair in pairs)
    a = torch.cat([torch.cat([a0, a2], 2), torch.cat([a1, a3], 2)], 1)
    product = (a @ torch.cat([b0, b1], 2).mT).view(-1, 2, 32, 2).numpy()
    return [(acc[i] + product[:, i // 2, :, i % 2].ravel()).astype(np.float32) for i in range(4)]
