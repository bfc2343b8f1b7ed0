"""Adjustments to Triton's interpreter, which only the engines' CPU emulations use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


@functools.cache
def adjust_interpreter() -> None:
    if not triton.knobs.runtime.interpret:
        return
    _correct_narrow_floats()
    _skip_needless_work()
    _allow_rows_of_nans()
    # The interpreter has no libdevice. int8 quantizers round with it, and a sampler takes logs.
    for module in (libdevice, cuda.libdevice):
        module.round = lambda x: tl.where(x < 0, tl.ceil(x - 0.5), tl.floor(x + 0.5))
        module.log1p = lambda x: tl.log(1 + x)


def _skip_needless_work() -> None:
    """Turn off work that changes no result, which more than halves the time of a launch."""
    # Overflow checks feed device assertions, which are off outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a helper such as `tl.cdiv` patches the language anew. Once per launch will do.
    function_class, patched_for = interpreter.InterpretedFunction, set[str]()
    launch, call = function_class.run, function_class.__call__

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched_for.clear()
        return launch(self, *args, **kwargs)

    def call_helper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ in patched_for:
            return self.rewrite()(*args, **kwargs)
        patched_for.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function_class.run, function_class.__call__ = run, call_helper


def _allow_rows_of_nans() -> None:
    """Let `argmax` of a row of NaNs give some index, as on a GPU, where numpy would raise.

    vLLM's warmup samples from padding, whose rows hold whatever was in the memory before.
    """
    min_max = interpreter.ReduceOps.min_max

    def tolerant(self: Any, values: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        def index_of(data: Any, axis: int, keepdims: bool) -> Any:
            is_empty = np.isnan(data).all(axis=axis, keepdims=True)
            return idx_reduce_op(np.where(is_empty, 0, data), axis=axis, keepdims=keepdims)

        return min_max(self, values, val_reduce_op, idx_reduce_op and index_of)

    interpreter.ReduceOps.min_max = tolerant


def _correct_narrow_floats() -> None:
    """Make the interpreter compute bfloat16 and fp8 in float32, and let torch narrow the result.

    By itself it keeps those types as unsigned integers and does arithmetic on the integers. It also
    rounds wrongly when it narrows.
    """
    builder = InterpreterBuilder
    dot, binary_op = builder.create_dot, builder.binary_op

    def widened_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, _widen(left), _widen(right), *rest)

    def widened_binary_op(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary_op(self, _widen(left), _widen(right), operation)
        is_number = left.dtype.scalar in _NARROW and result.data.dtype != bool
        return _narrow(result, left.dtype.scalar) if is_number else result

    def through_float32(convert: Callable[..., Any]) -> Callable[..., Any]:
        def converted(self: Any, source: Any, target: Any, *rest: Any) -> Any:
            if target.scalar in _NARROW:
                return _narrow(_widen(source), target.scalar)
            if source.dtype.scalar in _NARROW:
                return self.cast_impl(_widen(source), target)
            return convert(self, source, target, *rest)

        return converted

    builder.create_dot, builder.binary_op = widened_dot, widened_binary_op
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(builder, name, through_float32(getattr(builder, name)))


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar not in _NARROW:
        return handle
    values = torch.tensor(np.array(handle.data)).view(_NARROW[handle.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _narrow(handle: Any, dtype: Any) -> Any:
    number_type, storage_type = _NARROW[dtype]
    values = torch.tensor(np.array(handle.data, dtype=np.float32)).to(number_type)
    return TensorHandle(values.view(storage_type).numpy(), dtype)
