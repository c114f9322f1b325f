"""A Numba type for 16 float32 numbers that are computed on at once.

Numba vectorises a loop well only when it knows its length, which would mean compiling again for
each layer width. With this type one cached kernel serves every network. LLVM splits the vectors
to fit the processor.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from gres_gym.internals import WITHOUT_REFERENCE_COUNTS, only_inlined, quick_to_compile
from gres_gym.kernels.cache import cached

# Numba's own annotations omit some options, and count an intrinsic's typing context as an argument.
intrinsic: Callable[[Any], Any] = extending.intrinsic
overload_method: Any = extending.overload_method

WIDTH = 16
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True, **WITHOUT_REFERENCE_COUNTS}


def kernel(function: Callable[..., Any]) -> Any:
    """For Python and other kernels to call."""
    return quick_to_compile(cached(nogil=True, **_OPTIONS)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """For kernels alone to call. It is much quicker to compile."""
    return only_inlined(function, **_OPTIONS)


class VectorType(types.Type):
    pass


vector = VectorType("float32x16")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _spread(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == vector:
        return value
    number = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _call(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, **options)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """16 numbers from a contiguous float32 array, starting at a flat index. Bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def peek(_: Any, array: Any, index: Any) -> Any:
    """One number at a flat index, without the test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments))

    return array.dtype(array, types.intp), emit


@intrinsic
def copy(
    _: Any, count: Any, source: Any, first: Any, step: Any, target: Any, target_first: Any, target_step: Any
) -> Any:
    """`count` numbers between two contiguous arrays, by flat indices. As a loop in Numba, it is slow to compile."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with cgutils.for_range(builder, arguments[0]) as loop:
            ends = []
            for kind, (array, start, stride) in ((source, arguments[1:4]), (target, arguments[4:])):
                data = context.make_array(kind)(context, builder, array).data
                ends.append(builder.gep(data, [builder.add(start, builder.mul(loop.index, stride))]))
            builder.store(context.cast(builder, builder.load(ends[0]), source.dtype, target.dtype), ends[1])

    return types.void(types.intp, source, types.intp, types.intp, target, types.intp, types.intp), emit


@intrinsic
def call(_: Any, address: Any, array: Any) -> Any:
    """Call the C function at an address, with a pointer to an array's data."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[1]).data
        builder.call(builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), [data.type]).as_pointer()), [data])

    return types.void(types.intp, array), emit


@intrinsic
def zeros(_: Any) -> Any:
    return vector(), lambda context, builder, signature, arguments: _VECTOR(None)


@intrinsic
def total(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = ir.FloatType()(-0.0)
        return _call(builder, "vector.reduce.fadd", zero.type, [zero, arguments[0]], fastmath=("reassoc",))

    return types.float32(vector), emit


@intrinsic
def greatest(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "vector.reduce.fmax", ir.FloatType(), [*arguments])

    return types.float32(vector), emit


def _define(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda left, right: vector if vector in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_spread(context, builder, value, kind) for value, kind in operands))

    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *operands)(lower)


def _choose(symbol: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


_define(operator.add, lambda builder, a, b: builder.fadd(a, b))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
# The larger and the smaller.
_define(operator.or_, _choose(">"))
_define(operator.and_, _choose("<"))


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    choose = wraps(function)(lambda *arguments: function)
    overload_method(VectorType, function.__name__, jit_options={"fastmath": {"contract"}})(choose)
    return function


@_method
def clamp(x: Any, low: Any, high: Any) -> Any:
    return (x | low) & high


@_method
def tanh(x: Any) -> Any:
    """A rational fit, exact to float32 rounding."""
    x = (x | -8.0) & 8.0
    q = x * x
    above = 1 + q * (0.134437402 + q * (3.57069485e-3 + q * (2.18796483e-5 + q * 1.52091024e-8)))
    below = 1 + q * (0.467770680 + q * (2.61610145e-2 + q * (3.40980937e-4 + q * 8.51384715e-7)))
    return x * above / below
