"""Traced numbers as machine code that computes them for a vector of lanes.

This goes straight to LLVM, by way of Numba's llvmlite. A small env takes a few hundredths of a second, so the code is
never stored, and cannot go stale.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, codegen, config

from gres_gym.envs.tracing.dynamics import key_parts, signed
from gres_gym.envs.tracing.values import Program, Step
from gres_gym.kernels.elementary import expansions
from gres_gym.kernels.simd import call, kernel
from gres_gym.seeding import MIXING

_TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
_I32, _I64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_LONGEST_BLOCK = 600
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_LOGIC = {"logical_and": "and_", "logical_or": "or_", "logical_not": "not_", "where": "select"}
_BITWISE = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
_INTRINSICS = {"absolute": "fabs", "floor": "floor", "trunc": "trunc", "rint": "rint", "sqrt": "sqrt", "fma": "fma"}


class Place(NamedTuple):
    """Where the numbers of one name are: number n of a lane is at `first + n · step + lane · lane_step`."""

    array: int
    """Which of the addresses that the code is called with."""
    dtype: str
    first: int
    step: int
    lane_step: int


class Output(NamedTuple):
    name: str
    number: int
    value: Any
    adds: bool = False
    """Add to what is there, in its own precision."""


class _Emitter:
    def __init__(self, places: Mapping[str, Place], precision: str, lanes: int) -> None:
        self.module, self._places, self._lanes = ir.Module(), places, lanes
        self._width, self._precision = 1 << (lanes - 1).bit_length(), precision
        self._float, self._integer = self._vector(_TYPES[precision]), self._vector(_I64)
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [_I64.as_pointer()]), "run")
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        arrays = {place.array for place in places.values()}
        self._addresses = {n: builder.load(builder.gep(function.args[0], [_I64(n)])) for n in sorted(arrays)}
        self.tables: dict[Any, Any] = {}

    def pace(self) -> None:
        """Start a new block now and then, since LLVM takes quadratic time over one. It would undo a plain jump."""
        builder = self.builder
        if len(builder.block.instructions) > _LONGEST_BLOCK:
            never = builder.icmp_signed("==", self._addresses[0], _I64(len(builder.function.blocks)))
            with builder.if_then(never, likely=False):
                builder.ret_void()

    def _vector(self, element: Any) -> Any:
        return ir.VectorType(element, self._width)

    def _spread(self, element: Any, value: Any) -> Any:
        return self._vector(element)([element(value)] * self._width)

    def _converted(self, value: Any, wanted: Any) -> Any:
        if value.type == wanted:
            return value
        return (self.builder.fpext if wanted.element == _DOUBLE else self.builder.fptrunc)(value, wanted)

    def _pointer(self, place: Place, number: int, lane: int = 0) -> Any:
        start = self.builder.inttoptr(self._addresses[place.array], _TYPES[place.dtype].as_pointer())
        return self.builder.gep(start, [_I64(place.first + number * place.step + lane * place.lane_step)])

    def _gathered(self, numbers: list[Any]) -> Any:
        vector = self._vector(numbers[0].type)(None)
        for lane, number in enumerate(numbers):
            vector = self.builder.insert_element(vector, number, _I32(lane))
        return vector

    def _each(self, vector: Any) -> list[Any]:
        return [self.builder.extract_element(vector, _I32(lane)) for lane in range(self._lanes)]

    def _load(self, name: str, number: int = 0) -> Any:
        builder, place = self.builder, self._places[name]
        if place.lane_step == 1:
            whole = self._vector(_TYPES[place.dtype]).as_pointer()
            return builder.load(builder.bitcast(self._pointer(place, number), whole), align=4)
        lanes = range(self._lanes if place.lane_step else 1)
        vector = self._gathered([builder.load(self._pointer(place, number, lane)) for lane in lanes])
        return vector if place.lane_step else builder.shuffle_vector(vector, vector, self._vector(_I32)(None))

    def store(self, output: Output, value: Any) -> None:
        builder, place = self.builder, self._places[output.name]
        value = self._converted(value, self._vector(_TYPES[place.dtype]))
        value = builder.fadd(self._load(output.name, output.number), value) if output.adds else value
        if place.lane_step == 1:
            builder.store(value, builder.bitcast(self._pointer(place, output.number), value.type.as_pointer()), align=4)
        else:
            for lane, number in enumerate(self._each(value)):
                builder.store(number, self._pointer(place, output.number, lane))

    def _call(self, name: str, arguments: Sequence[Any]) -> Any:
        signature = ir.FunctionType(arguments[0].type, [x.type for x in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def _whole(self, value: Any) -> Any:
        """0 for what does not fit, with which LLVM would be free to do anything."""
        usable = self.builder.fcmp_ordered(
            "<", self.compute(Step("absolute", (), None), [value]), self._constant(2.0**63)
        )
        return self.builder.select(usable, self.builder.fptosi(value, self._integer), self._integer(None))

    def _constant(self, value: float) -> Any:
        with np.errstate(over="ignore"):
            return self._spread(_TYPES[self._precision], float(np.dtype(self._precision).type(value)))

    def _uniform(self, key: tuple[int, int], count: Any) -> Any:
        builder, (*factors, first) = self.builder, key_parts(*key)
        bits = self._spread(_I64, first)
        for value, factor in zip((self._load("seed"), self._load("age"), count), factors, strict=True):
            bits = builder.add(bits, builder.mul(builder.fptosi(value, self._integer), self._spread(_I64, factor)))
        for shift, factor in MIXING:
            bits = builder.xor(bits, builder.lshr(bits, self._spread(_I64, shift)))
            bits = builder.mul(bits, self._spread(_I64, signed(factor)))
        # The top 52 bits as the mantissa of a number from 1 to 2.
        bits = builder.or_(builder.lshr(bits, self._spread(_I64, 12)), self._spread(_I64, 1023 << 52))
        unit = builder.fsub(builder.bitcast(bits, self._vector(_DOUBLE)), self._spread(_DOUBLE, 1 - 2.0**-53))
        if self._precision == "float64":
            return unit
        unit, largest = self._converted(unit, self._float), self._constant(1 - 2.0**-24)
        return builder.select(builder.fcmp_ordered("<", unit, largest), unit, largest)

    def _lookup(self, table: Any, positions: Any) -> Any:
        builder, values = self.builder, self.tables.setdefault(table, table.values)
        start = builder.inttoptr(_I64(values.ctypes.data), _DOUBLE.as_pointer())
        last = self._constant(np.nextafter(np.dtype(self._precision).type(len(values)), 0))  # Past 2**24, in float32.
        positions = builder.select(builder.fcmp_ordered("<", positions, last), positions, last)
        positions = self._each(builder.fptosi(positions, self._vector(_I32)))
        return self._converted(self._gathered([builder.load(builder.gep(start, [x])) for x in positions]), self._float)

    def _exponent_bits(self, operation: str, value: Any) -> Any:
        builder, format_ = self.builder, np.finfo(self._precision)
        integer, bias = ir.IntType(format_.bits), format_.maxexp - 1
        shift = self._spread(integer, format_.nmant)
        # Adding this puts a whole number into the lowest bits.
        magic = 2.0**format_.nmant
        if operation == "two_to":
            bits = builder.bitcast(builder.fadd(value, self._constant(magic + bias)), self._vector(integer))
            return builder.bitcast(builder.shl(bits, shift), self._float)
        bits = builder.lshr(builder.bitcast(value, self._vector(integer)), shift)
        bits = builder.or_(bits, builder.bitcast(self._constant(magic), self._vector(integer)))
        return builder.fsub(builder.bitcast(bits, self._float), self._constant(magic + bias))

    def compute(self, step: Step, xs: list[Any]) -> Any:
        builder, operation = self.builder, step.operation
        if operation in _ARITHMETIC:
            # In float64 each operation rounds as Python's does, so that a comparison falls on the same side.
            flags = ("contract", "arcp") if self._precision == "float32" else ()
            return getattr(builder, _ARITHMETIC[operation])(*xs, flags=flags)
        if operation in _LOGIC:
            return getattr(builder, _LOGIC[operation])(*xs)
        if operation in _BITWISE:
            return builder.sitofp(getattr(builder, _BITWISE[operation])(*map(self._whole, xs)), self._float)
        if operation in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[operation], *xs)
        if operation in _INTRINSICS:
            return self._call(f"llvm.{_INTRINSICS[operation]}.v{self._width}f{self._precision[-2:]}", xs)
        match operation:
            case "constant":
                return self._constant(step.detail)
            case "input":
                return self._converted(self._load(*step.detail), self._float)
            case "not_equal":
                return builder.fcmp_unordered("!=", *xs)
            case "number":
                return builder.select(xs[0], self._constant(1), self._constant(0))
            case "single":
                return self._converted(self._converted(xs[0], self._vector(_TYPES["float32"])), self._float)
            case "uniform":
                return self._uniform(step.detail, xs[0])
            case "lookup":
                return self._lookup(step.detail, xs[0])
            case "two_to" | "exponent":
                return self._exponent_bits(operation, xs[0])
        name = "pow" if operation == "power" else operation.replace("arc", "a")  # From the C library.
        lanes = zip(*(self._each(self._converted(x, self._vector(_DOUBLE))) for x in xs), strict=True)
        return self._converted(self._gathered([self._call(name, lane) for lane in lanes]), self._float)


@lru_cache(16)
def _engine(text: str) -> Any:
    """It owns the machine code."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    asked: Any = config  # The processor is the one that Numba compiles for.
    features = codegen.get_host_cpu_features() if asked.CPU_FEATURES is None else asked.CPU_FEATURES
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(asked.CPU_NAME or binding.get_host_cpu_name(), features, opt=2, jit=True)
    module = binding.parse_assembly(text)
    module.triple = binding.get_process_triple()
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class MachineCode:
    """A C function of an array of addresses. It reads all its inputs before it writes any output."""

    def __init__(self, outputs: Sequence[Output], places: Mapping[str, Place], precision: str, lanes: int) -> None:
        program = Program([output.value for output in outputs], expansions(precision))
        emitter, values = _Emitter(places, precision, lanes), list[Any]()
        for step in program.steps:
            values.append(emitter.compute(step, [values[n] for n in step.arguments]))
            emitter.pace()
        for output, number in zip(outputs, program.outputs, strict=True):
            emitter.store(output, values[number])
            emitter.pace()
        emitter.builder.ret_void()
        self._engine, self._tables = _engine(str(emitter.module)), emitter.tables
        self.address: int = self._engine.get_function_address("run")

    def __call__(self, addresses: np.ndarray) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)(addresses.ctypes.data)


@kernel
def call_for_each(code: int, addresses: np.ndarray) -> None:
    """Call the machine code at an address with each row of `addresses`."""
    for row in range(len(addresses)):
        call(code, addresses[row])
