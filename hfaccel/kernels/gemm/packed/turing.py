"""What Turing runs in place of the instructions of `ptx` that came with Ampere.

Its tensor cores take half as many inputs at once, and only fp16. It has no bf16 arithmetic, so that
is done in fp32, where a bf16 number is the high half.
"""

from hfaccel.kernels.runtime import at_compile_time, tl


@at_compile_time
def for_card(instruction: str) -> str:
    """Return an `mma` or a bf16 `fma`, or code with the same operands that this card can run."""
    target = tl.target_info.current_target()
    if target is None or target.arch >= 80:
        return instruction

    def widen(name: str, pair: str) -> str:
        return f"shl.b32 {name}0, {pair}, 16; and.b32 {name}1, {pair}, 0xFFFF0000;"

    if instruction.startswith("fma"):
        lines = [
            ".reg .b32 a<2>, b<2>, c<2>;",
            widen("a", "$1"),
            widen("b", "$2"),
            widen("c", "$3"),
        ]
        for i in range(2):  # Round to even. The `min` keeps NaN from carrying into the sign.
            lines += [
                f"fma.rn.f32 c{i}, a{i}, b{i}, c{i}; min.s32 c{i}, c{i}, 0x7FC00000;",
                f"bfe.u32 a{i}, c{i}, 16, 1; add.u32 c{i}, c{i}, a{i}; add.u32 c{i}, c{i}, 0x7FFF;",
            ]
        return "{" + "\n".join([*lines, "prmt.b32 $0, c0, c1, 0x7632;"]) + "}"

    lines = [".reg .f32 d<4>;", *(f"mov.f32 d{i}, ${10 + i};" for i in range(4))]
    if "bf16" not in instruction:
        half = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        sums = "{d0, d1, d2, d3}"
        lines += [f"{half} {sums}, {{$4, $5}}, {{$8}}, {sums};"]
        lines += [f"{half} {sums}, {{$6, $7}}, {{$9}}, {sums};"]
    else:  # Lane 4 g + c fetches its rows from lanes 4 g on, and its columns from lanes 8 c on.
        lines += [
            ".reg .b32 rows, columns, lane, pair, a0_<2>, a1_<2>, b0_<2>, b1_<2>;",
            "mov.u32 lane, %laneid; and.b32 rows, lane, 28;",
            "and.b32 columns, lane, 3; shl.b32 columns, columns, 3;",
        ]
        for turn in range(8):
            lane, second = divmod(turn, 2)
            for i in range(2):
                for name, first_lane, offset, operand in (
                    (f"a{i}_", "rows", lane, 4 + 2 * second + i),
                    (f"b{i}_", "columns", 4 * i + lane, 8 + second),
                ):
                    lines.append(f"add.u32 lane, {first_lane}, {offset};")
                    lines.append(f"shfl.sync.idx.b32 pair, ${operand}, lane, 31, -1;")
                    lines.append(widen(name, "pair"))
            for k in range(2):
                lines += [f"fma.rn.f32 d{i}, a{i // 2}_{k}, b{i % 2}_{k}, d{i};" for i in range(4)]
    return "{" + "\n".join([*lines, *(f"mov.f32 ${i}, d{i};" for i in range(4))]) + "}"
