"""Products of 16-bit whole numbers, of which a processor adds up twice as many in a cycle as of floats.

The numbers travel in the vectors and arrays of simd.py, as bits: a float's 32 hold a pair of them, or one sum.
"""

from typing import Any

from llvmlite import ir
from numba import types

from gres_gym.kernels.simd import WIDTH, intrinsic, vector

_FLOATS, _WHOLES = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(32), WIDTH)
_HALVES, _WIDENED = (ir.VectorType(ir.IntType(bits), 2 * WIDTH) for bits in (16, 32))
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest whole number in a float's last bits.


@intrinsic
def paired(_: Any, first: Any, second: Any) -> Any:
    """Two vectors of numbers below 2**15 in size, rounded, as one of pairs."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low, high = (builder.bitcast(builder.fadd(x, _FLOATS([_ROUNDER] * WIDTH)), _WHOLES) for x in arguments)
        low, high = builder.and_(low, _WHOLES([0xFFFF] * WIDTH)), builder.shl(high, _WHOLES([16] * WIDTH))
        return builder.bitcast(builder.or_(low, high), _FLOATS)

    return vector(vector, vector), emit


@intrinsic
def plus_pairs(_: Any, sums: Any, pair: Any, pairs: Any) -> Any:
    """Add to each sum the dot product of one pair with that sum's own. LLVM makes one instruction of this."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, pair, pairs = arguments
        first = builder.insert_element(_FLOATS(ir.Undefined), pair, ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, _WHOLES(None))
        products = builder.mul(*(builder.sext(builder.bitcast(x, _HALVES), _WIDENED) for x in (spread, pairs)))
        halves = (builder.shuffle_vector(products, products, _WHOLES([*range(x, 2 * WIDTH, 2)])) for x in (0, 1))
        return builder.bitcast(builder.add(builder.bitcast(sums, _WHOLES), builder.add(*halves)), _FLOATS)

    return vector(vector, types.float32, vector), emit


@intrinsic
def as_floats(_: Any, sums: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(builder.bitcast(arguments[0], _WHOLES), _FLOATS)

    return vector(vector), emit
