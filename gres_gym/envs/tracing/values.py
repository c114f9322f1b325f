"""Traced numbers: each stands for one number in every lane, and remembers how it is computed.

Operations have NumPy's names. Whole numbers are held as floats, and a flag is a mask.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

KINDS = (bool, int, float)
NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
FUNCTIONS = {"sqrt", "exp", "expm1", "log", "log1p", "erf", "sinh", "cosh", "tanh"}
FUNCTIONS |= {"sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"}
_FOLDS: dict[str, Any] = {"erf": math.erf, "single": np.float32, "number": int, "fma": lambda a, b, c: a * b + c}


class UntraceableError(Exception):
    """Says why, and what to write instead. The interpreter adds the line."""


class Value:
    __slots__ = ("arguments", "detail", "kind", "operation")
    __hash__ = object.__hash__
    shape, ndim, size = (), 0, 1

    def __init__(self, operation: str, arguments: Sequence[Any], kind: type, detail: Any = None) -> None:
        self.operation, self.arguments, self.kind, self.detail = operation, arguments, kind, detail

    def _refuse(self) -> Any:
        raise UntraceableError(
            "this needs a number that is fixed for the env, but gets one that depends on the state, action or rng; "
            "write it with ifs, arithmetic and loops over fixed ranges, which may break"
        )

    __bool__ = __index__ = __float__ = __int__ = _refuse

    def __deepcopy__(self, _: Any) -> "Value":
        return self


def kind_of(x: Any) -> type:
    if isinstance(x, Value):
        return x.kind
    if not isinstance(x, NUMBERS):
        raise UntraceableError(f"a {type(x).__name__} stands where a number is needed")
    return bool if isinstance(x, bool | np.bool_) else int if isinstance(x, int | np.integer) else float


def widest(*values: Any, least: type = bool) -> type:
    return max([least, *map(kind_of, values)], key=KINDS.index)


def is_fixed(x: Any, value: float) -> bool:
    return not isinstance(x, Value) and x == value


def _made(operation: str, kind: type, *arguments: Any) -> Any:
    if any(isinstance(x, Value) for x in arguments):
        return Value(operation, arguments, kind)
    with np.errstate(all="ignore"):
        operands = arguments if "bitwise" in operation else map(float, arguments)
        return kind((_FOLDS.get(operation) or getattr(np, operation))(*operands))


def apply(operation: str, kind: type, *arguments: Any) -> Any:
    """An operation on numbers. It is done at once if none of them is traced."""
    return _made(operation, kind, *(cast(x, widest(x, least=int)) for x in arguments))


def cast(x: Any, kind: type) -> Any:
    """As `bool`, `int` and `float` do it."""
    if kind_of(x) is kind or not isinstance(x, Value):
        return x if isinstance(x, Value) else kind(x)
    if kind is bool:
        return apply("not_equal", bool, x, 0)
    return Value("number" if x.kind is bool else "trunc" if kind is int else "same", (x,), kind)


def truth(x: Any) -> Any:
    if isinstance(x, np.ndarray) and x.size == 1:
        x = x.item()
    return cast(x, bool) if isinstance(x, Value) else bool(x)


def both(a: Any, b: Any) -> Any:
    a, b = truth(a), truth(b)
    return a and b if isinstance(a, bool) else b and a if isinstance(b, bool) else Value("logical_and", (a, b), bool)


def either(a: Any, b: Any) -> Any:
    a, b = truth(a), truth(b)
    return a or b if isinstance(a, bool) else b or a if isinstance(b, bool) else Value("logical_or", (a, b), bool)


def negation(a: Any) -> Any:
    return Value("logical_not", (a,), bool) if isinstance(a := truth(a), Value) else not a


def where(condition: Any, a: Any, b: Any) -> Any:
    condition, kind = truth(condition), widest(a, b)
    if not isinstance(condition, Value):
        return a if condition else b
    if a is b or (not isinstance(b, Value) and is_fixed(a, b)):
        return cast(a, kind)
    if kind is bool:
        return either(both(condition, a), both(negation(condition), b))
    return Value("where", (condition, cast(a, kind), cast(b, kind)), kind)


def _arithmetic(operation: str, neutral: int, commutes: bool) -> Callable[[Any, Any], Any]:
    def compute(a: Any, b: Any) -> Any:
        kind = float if operation == "divide" else widest(a, b, least=int)
        if is_fixed(b, neutral) or (commutes and is_fixed(a, neutral)):
            return cast(a if is_fixed(b, neutral) else b, kind)
        return apply(operation, kind, a, b)

    return compute


def floor_divide(a: Any, b: Any) -> Any:
    kind = widest(a, b, least=int)
    return apply("floor", int, a / b) if kind is int else apply("rint", float, (a - remainder(a, b)) / b)


def remainder(a: Any, b: Any) -> Any:
    if widest(a, b, least=int) is int:
        return a - b * floor_divide(a, b)
    # The fused product is exact, so that 1.0 % 0.1 is just under 0.1, as in Python.
    rest = apply("fma", float, -apply("floor", float, a / b), b, a)
    return where(rest * b < 0, rest + b, rest)


def power(a: Any, b: Any) -> Any:
    if is_fixed(b, 0.5):
        return apply("sqrt", float, a)
    if isinstance(b, Value) or b not in range(-8, 9):
        return apply("power", widest(a, b, least=int) if isinstance(b, Value) or b > 0 else float, a, b)
    product = cast(math.prod([a] * abs(int(b))), widest(a, b, least=int))
    return product if b >= 0 else 1 / product


def _bitwise(name: str, on_flags: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: on_flags(a, b) if widest(a, b) is bool else apply(f"bitwise_{name}", int, a, b)


def _comparison(operation: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: apply(operation, bool, a, b)


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: function(*xs) if all(isinstance(x, (Value, *NUMBERS)) for x in xs) else NotImplemented


_REVERSIBLE = {
    "add": _arithmetic("add", 0, True),
    "sub": _arithmetic("subtract", 0, False),
    "mul": _arithmetic("multiply", 1, True),
    "truediv": _arithmetic("divide", 1, False),
    "floordiv": floor_divide,
    "mod": remainder,
    "pow": power,
    "and": _bitwise("and", both),
    "or": _bitwise("or", either),
    "xor": _bitwise("xor", _comparison("not_equal")),
    "lshift": lambda a, b: a * 2**b,
    "rshift": lambda a, b: a // 2**b,
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_REVERSIBLE,
    **{f"r{name}": _swapped(function) for name, function in _REVERSIBLE.items()},
    "lt": _comparison("less"),
    "le": _comparison("less_equal"),
    "gt": _swapped(_comparison("less")),
    "ge": _swapped(_comparison("less_equal")),
    "eq": _comparison("equal"),
    "ne": _comparison("not_equal"),
    "neg": lambda a: apply("negative", widest(a, least=int), a),
    "pos": lambda a: a,
    "abs": lambda a: apply("absolute", widest(a, least=int), a),
    "invert": lambda a: negation(a) if a.kind is bool else -1 - a,
}
for _name, _function in _OPERATORS.items():
    setattr(Value, f"__{_name}__", _on_numbers(_function))


def given(name: str, index: int = 0, kind: type = float) -> Any:
    """A number that the caller of a program supplies."""
    value = Value("input", (), int if kind is bool else kind, (name, index))
    return cast(value, kind)


class Step(NamedTuple):
    operation: str
    arguments: tuple[int, ...]
    """Earlier steps."""
    detail: Any


class Program:
    """What some traced numbers take to compute, in order, with nothing done twice."""

    def __init__(self, outputs: Sequence[Any], expansions: dict[str, Callable[..., Any]] | None = None) -> None:
        """`expansions` spell some operations in terms of others."""
        self.steps: list[Step] = []
        self._expansions, self._numbers = expansions or {}, dict[Any, int]()
        self._known: dict[Value, int] = {}
        self.outputs = [self._number(cast(x, float)) for x in outputs]

    def _number(self, root: Any) -> int:
        if not isinstance(root, Value):
            return self._add("constant", (), float(root))
        for value in self._unknown(root):
            arguments = tuple(map(self._number, value.arguments))
            if value.operation == "same":
                self._known[value] = arguments[0]
            elif value.operation in self._expansions:
                self._known[value] = self._number(self._expansions[value.operation](*value.arguments))
            else:
                self._known[value] = self._add(value.operation, arguments, value.detail)
        return self._known[root]

    def _unknown(self, root: Value) -> Iterator[Value]:
        """Arguments first. Recursion would overflow on a long loop."""
        stack = [root]
        while stack:
            waiting = [x for x in stack[-1].arguments if isinstance(x, Value) and x not in self._known]
            if waiting:
                stack += reversed(waiting)
            elif (value := stack.pop()) not in self._known:
                yield value

    def _add(self, operation: str, arguments: tuple[int, ...], detail: Any) -> int:
        step = Step(operation, arguments, detail)
        if (number := self._numbers.setdefault(step, len(self.steps))) == len(self.steps):
            self.steps.append(step)
        return number
