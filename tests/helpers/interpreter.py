"""Repairs to Triton's interpreter, which runs the kernels where there is no GPU."""

import sys

import numpy as np
import torch

from tests.helpers.ptx import run_inline_asm


def repair_interpreter():
    from triton.runtime import interpreter

    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    binary_op, patched_modules = interpreter.InterpreterBuilder.binary_op, set()

    def patch_with_index(tensor, scope):
        """Triton 3.6 turns a loop bound into an int in a way that numpy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def binary_op_with_booleans(self, *operands):
        """Triton labels a comparison with its operands' type, and 3.9 refuses that as a mask."""
        result = binary_op(self, *operands)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    def truncate_to_nearest(self, source, dtype):
        """The interpreter cuts fp32 off at bf16, where a card rounds."""
        if (source.dtype.scalar, dtype.scalar) != (interpreter.tl.float32, interpreter.tl.bfloat16):
            return self.cast_impl(source, dtype)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, dtype.scalar)

    def dot_in_order(self, a, b, acc, *options):
        """As tensor cores do, add half-precision products to the sum 16 at a time.

        numpy's order would depend on the shapes, and it has no bf16.
        """
        if a.dtype.scalar not in (interpreter.tl.float16, interpreter.tl.bfloat16):
            return dot(self, a, b, acc, *options)
        left, right = (
            x.data.astype(np.float64)
            if x.data.dtype == np.float16
            else (x.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
            for x in (a, b)
        )
        total = acc.data
        for k in range(0, len(right), 16):
            total = (total + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, acc.dtype.scalar)

    def patch_once_per_launch(function):
        """Triton patches its language again for each nested call, which is most of the time."""
        if sys._getframe(1).f_locals.get("self").__class__ is interpreter.GridExecutor:
            patched_modules.clear()
        elif function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    dot = interpreter.InterpreterBuilder.create_dot
    interpreter.InterpreterBuilder.create_dot = dot_in_order
    interpreter.InterpreterBuilder.create_inline_asm = run_inline_asm
    interpreter.tl.tuple.__radd__ = lambda self, other: (*other, *self)  # As the compiler allows.
    interpreter._patch_lang_tensor = patch_with_index
    interpreter._patch_lang = patch_once_per_launch
    interpreter.InterpreterBuilder.create_fp_trunc = truncate_to_nearest
    interpreter.InterpreterBuilder.binary_op = binary_op_with_booleans
