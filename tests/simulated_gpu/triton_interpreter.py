"""Runs Triton kernels in Triton's own interpreter, in place in the simulated GPU's memory."""

import ast
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from tests.simulated_gpu import counters


def install():
    interpreter = sys.modules["triton.runtime.interpreter"]
    # The interpreter would copy each argument to the host and back. That counts as traffic, and loses what a kernel
    # writes through a table of pointers.
    interpreter.GridExecutor._init_args_hst = lambda _executor, arguments, options: (arguments, options)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    _patch_language_once(interpreter)
    _index_by_arrays_of_one_number(interpreter)
    _compute_bfloat16(interpreter)
    interpreter.ASTTransformer.visit_For = _with_a_tensor_to_count
    _count_launches(interpreter.GridExecutor)
    # NVIDIA's compiler also takes these ways to multiply in float32, which FLA asks for.
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    builder.options = replace(builder.options, allowed_dot_input_precisions=precisions)
    # There is no card on which to time a kernel's configurations, so the first one wins.
    sys.modules["triton.runtime.autotuner"].Autotuner._bench = lambda *_args, **_kwargs: [0.0]


def _with_a_tensor_to_count(transformer, loop):
    """Makes a loop's counter a tensor where the body casts it, as it is when compiled. The interpreter's is an int."""
    counter = ast.unparse(loop.target)
    if f"{counter}.to(" in ast.unparse(loop):
        loop.body.insert(0, ast.parse(f"{counter} = {counter}").body[0])  # The transformer converts what is assigned.
    return transformer.generic_visit(loop)


def _count_launches(executor):
    run = executor.__call__

    def count_and_run(self, *args, **kwargs):
        counters.count("launches", f"triton.{self.fn.__name__}")
        return run(self, *args, **kwargs)

    executor.__call__ = count_and_run


def _patch_language_once(interpreter):
    """It patches `triton.language` for each call of a function and undoes that, which is slower than most kernels."""
    interpreter._patch_lang = cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda _scope: None


def _index_by_arrays_of_one_number(interpreter):
    """The bare GPU machine's Triton calls `int` on such an array, which its NumPy refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _compute_bfloat16(interpreter):
    """NumPy has no bfloat16. The interpreter holds its bits as integers, multiplies those, and truncates to round."""
    builder = interpreter.InterpreterBuilder
    language = interpreter.tl
    cast = builder.cast_impl
    dot = builder.create_dot
    binary = builder.binary_op

    def widened(handle):
        if handle.dtype.scalar != language.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), language.float32)

    def rounded(handle):
        numbers = torch.from_numpy(np.array(handle.data, dtype=np.float32))
        return interpreter.TensorHandle(numbers.bfloat16().view(torch.uint16).numpy(), language.bfloat16)

    def cast_impl(self, source, target):
        if target.scalar == language.bfloat16:
            return rounded(widened(source))
        return cast(self, widened(source), target)

    def binary_op(self, left, right, operation):
        result = binary(self, widened(left), widened(right), operation)
        is_bfloat16 = left.dtype.scalar == language.bfloat16 and result.data.dtype != np.bool_
        return rounded(result) if is_bfloat16 else result

    builder.cast_impl = cast_impl
    builder.binary_op = binary_op
    builder.create_dot = lambda self, left, right, *rest: dot(self, widened(left), widened(right), *rest)
    builder.get_bf16 = lambda self, number: rounded(self.get_fp32(number))
