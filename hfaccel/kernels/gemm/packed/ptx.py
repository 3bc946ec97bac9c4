"""The few PTX instructions that packed weights are unpacked and multiplied with.

`tl.dot` sends an operand that was computed through shared memory, and at four bits a weight that
takes longer than reading it did. So this code says what each thread does. Every tensor has one
element per thread, and several registers are a tuple. A *pair* is an int32 that holds two
half-precision numbers, the first in its low bits.
"""

from __future__ import annotations

from hfaccel.kernels.gemm.packed.turing import for_card
from hfaccel.kernels.runtime import jit, tl


@jit()
def load_vector(
    pointer: tl.tensor,
    COUNT: tl.constexpr,
    ONCE: tl.constexpr = False,
    CONSTANT: tl.constexpr = False,
) -> tl.tuple:
    """Load a power of two of int32, which are aligned to their size or to 16 bytes.

    ONCE bypasses L1. With CONSTANT, the compiler may move the load and merge equal ones.
    """
    hint: tl.constexpr = ".L1::no_allocate.L2::128B" if ONCE and COUNT == 4 else ""
    load: tl.constexpr = "ld.global.nc" if CONSTANT else "ld.global" + hint
    address, words = pointer.to(tl.pointer_type(tl.int32)), ()
    for start in tl.static_range(0, COUNT, 4):
        if COUNT == 1:
            words += (
                tl.inline_asm_elementwise(
                    load + ".b32 $0, [$1];", "=r,l", [address], tl.int32, CONSTANT, 1
                ),
            )
        elif COUNT == 2:
            words += tl.inline_asm_elementwise(
                load + ".v2.b32 {$0, $1}, [$2];",
                "=r,=r,l",
                [address],
                (tl.int32, tl.int32),
                CONSTANT,
                1,
            )
        else:
            words += tl.inline_asm_elementwise(
                load + ".v4.b32 {$0, $1, $2, $3}, [$4];",
                "=r,=r,=r,=r,l",
                [address + start],
                (tl.int32, tl.int32, tl.int32, tl.int32),
                CONSTANT,
                1,
            )
    return words


@jit()
def load_constant(pointer: tl.tensor) -> tl.tensor:
    """Load an fp32 that no kernel of the step writes."""
    return load_vector(pointer, 1, CONSTANT=True)[0].to(tl.float32, bitcast=True)


@jit()
def permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Pick four of eight bytes, by the selector's low nibbles. Adding 8 gives a byte's sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@jit()
def mask_and_set(word: tl.tensor, keep: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Compute word & keep | bits, in one instruction."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [word, keep, bits], tl.int32, True, 1
    )


@jit()
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Compute a * b + c on pairs. It is the only bf16 arithmetic that Ampere has."""
    if tl.float16 == DTYPE:
        result = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
        )
    else:
        code: tl.constexpr = for_card("fma.rn.bf16x2 $0, $1, $2, $3;")
        result = tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    return result


@jit()
def multiply(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return multiply_add(a, b, -0x7FFF8000, DTYPE)  # Adding -0 changes nothing.


@jit()
def subtract(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return multiply_add(b, -0x43FF4400 if tl.float16 == DTYPE else -0x407F4080, a, DTYPE)  # -1


@jit()
def pair_of(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round a number to DTYPE, and repeat it."""
    bits = value.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
    return permute(bits, bits, 0x1010)


@jit()
def mma(a: tl.tuple, b: tl.tuple, acc: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Add a [16, 16] by [16, 8] product to `acc`, on a warp's tensor cores.

    Lane 4 g + c has four of the 16 inputs, in two pairs. `b` has them for column g. `a` has the
    first pair for rows g and g + 8, then the second. `acc` has columns 2 c and 2 c + 1 of row g,
    then of row g + 8.
    """
    operands = [a[0], a[1], a[2], a[3], b[0], b[1], acc[0], acc[1], acc[2], acc[3]]
    kind: tl.constexpr = "f16.f16" if tl.float16 == DTYPE else "bf16.bf16"
    return tl.inline_asm_elementwise(
        for_card(
            "mma.sync.aligned.m16n8k16.row.col.f32."
            + kind
            + ".f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        ),
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        operands,
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )
