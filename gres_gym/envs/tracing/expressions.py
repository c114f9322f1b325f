"""Python's expressions, evaluated on traced numbers. Whatever is fixed for the env is computed at once."""

import ast
import builtins
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gres_gym.envs.tracing.calls import call_library, is_installed
from gres_gym.envs.tracing.indexing import read
from gres_gym.envs.tracing.library import Filtered, contains
from gres_gym.envs.tracing.paths import Frame, Paths
from gres_gym.envs.tracing.structures import is_equal, is_traced, parts
from gres_gym.envs.tracing.values import UntraceableError, Value, both, negation, truth

# On anything else, and on arrays.
OPERATORS: dict[type, tuple[Callable[..., Any], np.ufunc]] = {
    ast.Add: (operator.add, np.add),
    ast.Sub: (operator.sub, np.subtract),
    ast.Mult: (operator.mul, np.multiply),
    ast.Div: (operator.truediv, np.divide),
    ast.FloorDiv: (operator.floordiv, np.floor_divide),
    ast.Mod: (operator.mod, np.remainder),
    ast.Pow: (operator.pow, np.power),
    ast.MatMult: (operator.matmul, np.matmul),
    ast.BitAnd: (operator.and_, np.bitwise_and),
    ast.BitOr: (operator.or_, np.bitwise_or),
    ast.BitXor: (operator.xor, np.bitwise_xor),
    ast.LShift: (operator.lshift, np.left_shift),
    ast.RShift: (operator.rshift, np.right_shift),
    ast.USub: (operator.neg, np.negative),
    ast.UAdd: (operator.pos, np.positive),
    ast.Invert: (operator.invert, np.invert),
    ast.Lt: (operator.lt, np.less),
    ast.LtE: (operator.le, np.less_equal),
    ast.Gt: (operator.gt, np.greater),
    ast.GtE: (operator.ge, np.greater_equal),
    ast.Eq: (is_equal, np.equal),
    ast.NotEq: (lambda a, b: negation(is_equal(a, b)), np.not_equal),
}
_MOST_EXPRESSIONS = 1_000_000


class Expressions(Paths):
    """One method for each kind of node, named after it as in `ast.NodeVisitor`."""

    _evaluated = 0

    def call(self, function: Any, /, *arguments: Any, **named: Any) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def visit(self, node: Any) -> Any:
        self._evaluated += 1
        if self._evaluated > _MOST_EXPRESSIONS:
            raise UntraceableError("with its loops unrolled, a step is too long; use shorter loops")
        frame, method = self.frames[-1], getattr(self, f"visit_{type(node).__name__}", None)
        outer, frame.line = frame.line, node.lineno
        if method is None:
            raise UntraceableError(
                f"Python's {type(node).__name__} has no compiled version; write it with ifs and loops"
            )
        result, frame.line = method(node), outer
        return result

    def operate(self, operation: ast.AST, *operands: Any) -> Any:
        if isinstance(operation, ast.Not):
            return negation(*operands)
        if isinstance(operation, ast.In | ast.NotIn):
            found = contains(*operands[::-1]) if is_traced(operands) else operands[0] in operands[1]
            return found if isinstance(operation, ast.In) else negation(found)
        if isinstance(operation, ast.Is | ast.IsNot):
            if is_traced(operands) and not any(x is None for x in operands):
                raise UntraceableError("`is` cannot compare numbers that change; use ==")
            return (operands[0] is operands[1]) == isinstance(operation, ast.Is)
        plain, on_arrays = OPERATORS[type(operation)]
        if any(isinstance(x, np.ndarray) for x in operands):
            return call_library(self, on_arrays, *operands)
        return plain(*operands)

    def _spread(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            yield from self.visit(node.value) if isinstance(node, ast.Starred) else [self.visit(node)]

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        frame: Frame | None = self.frames[-1]
        while frame and node.id not in frame.variables:
            frame = frame.outer
        if frame:
            if isinstance(value := frame.variables[node.id], UntraceableError):
                raise value
            return value
        function = self.frames[-1].function
        if node.id in function.__code__.co_freevars:
            return self.fix(function.__closure__[function.__code__.co_freevars.index(node.id)].cell_contents)
        for names in (function.__globals__, vars(builtins)):
            if node.id in names:
                return self.fix(names[node.id])
        raise NameError(f"name {node.id!r} is not defined")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), node.attr
        getter = getattr(getattr(type(owner), name, None), "fget", None)
        if hasattr(getter, "__code__") and not is_installed(getter):
            return self.call(getter, owner)
        if isinstance(owner, Value) and name not in ("shape", "ndim", "size"):
            return getattr(np.array(owner, object), name)
        if name == "dtype" and isinstance(owner, np.ndarray) and owner.dtype == object:
            return np.dtype(getattr(owner.flat[0], "kind", type(owner.flat[0])))
        value = getattr(owner, name)
        return value if parts(owner) is not None else self.fix(value)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self.part(*self.place(node))

    def place(self, node: ast.Subscript) -> tuple[Any, Any]:
        """The container and the index. On an array, `grid[i][j]` is taken as `grid[i, j]`."""
        if isinstance(node.value, ast.Subscript):
            outer, first = self.place(node.value)
            if isinstance(outer, np.ndarray) and isinstance(first, Value):
                rest = self.visit(node.slice)
                return outer, (first, *rest) if isinstance(rest, tuple) else (first, rest)
            return self.part(outer, first), self.visit(node.slice)
        return self.visit(node.value), self.visit(node.slice)

    def part(self, container: Any, index: Any) -> Any:
        value = read(container, index, self.fail)
        if isinstance(value, np.ndarray) and value.dtype != object and not np.may_share_memory(value, container):
            return value.astype(object) if isinstance(container, np.ndarray) else value
        if isinstance(index, Value) or (
            isinstance(index, tuple) and is_traced(index)
        ):  # A copy, where Python's is not.
            self.fix(value, "this part was picked by an index that changes; write to the whole, as in grid[i, j] = x")
        return value

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._spread(node.elts))

    def visit_List(self, node: ast.List) -> list[Any]:
        return list(self._spread(node.elts))

    def visit_Set(self, node: ast.Set) -> Any:
        return call_library(self, set, list(self._spread(node.elts)))

    def visit_Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= self.visit(value) if key is None else {self.visit(key): self.visit(value)}
        if is_traced(list(result)):
            raise UntraceableError("a dict's keys must be fixed; use a list of pairs")
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.operate(node.op, self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node.op, self.visit(node.left), self.visit(node.right))

    def visit_BoolOp(self, node: ast.BoolOp, first: int = 0) -> Any:
        value = self.visit(node.values[first])
        if first == len(node.values) - 1:
            return value
        is_and = isinstance(node.op, ast.And)
        stop = not is_and if isinstance(value, Value) and value.kind is bool else value
        sides: list[Any] = [partial(self.visit_BoolOp, node, first + 1), lambda: stop]
        return self.branch(value, *sides if is_and else sides[::-1])

    def visit_Compare(self, node: ast.Compare) -> Any:
        def compare(left: Any, n: int) -> Any:
            right = self.visit(node.comparators[n])
            result = self.operate(node.ops[n], left, right)
            return (
                result if n + 1 == len(node.ops) else self.branch(result, lambda: compare(right, n + 1), lambda: False)
            )

        return compare(self.visit(node.left), 0)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.branch(self.visit(node.test), partial(self.visit, node.body), partial(self.visit, node.orelse))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.visit(node.value))
        return value

    def visit_Call(self, node: ast.Call) -> Any:
        function, frame = self.visit(node.func), self.frames[-1]
        if function is print:
            return None
        if function is super and not node.args:
            own = (
                self.visit(ast.Name(x, lineno=node.lineno))
                for x in ("__class__", frame.function.__code__.co_varnames[0])
            )
            return super(*own)
        arguments, named = list(self._spread(node.args)), dict[str, Any]()
        for keyword in node.keywords:
            named |= {keyword.arg: self.visit(keyword.value)} if keyword.arg else self.visit(keyword.value)
        return self.call(function, *arguments, **named)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        frame, kept, values = self.frames[-1], list[Any](), list[Any]()

        def loop(depth: int, condition: Any, tests: list[ast.expr]) -> None:
            if tests:
                passes = truth(self.visit(tests[0]))
                self.branch(passes, lambda: loop(depth, both(condition, passes), tests[1:]))
            elif depth == len(node.generators):
                values.append(self.visit(node.elt))
                kept.append(condition)
            else:
                for item in self.visit((generator := node.generators[depth]).iter):
                    self.assign(generator.target, item)
                    loop(depth + 1, condition, generator.ifs)

        self.frames.append(Frame(frame.function, {}, frame, node.lineno))
        loop(0, True, [])
        self.frames.pop()
        return Filtered(kept, values) if is_traced(kept) else values

    visit_GeneratorExp = visit_ListComp

    def visit_DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        pair = ast.Tuple([node.key, node.value], lineno=node.lineno)
        return dict(self.visit_ListComp(ast.ListComp(pair, node.generators, lineno=node.lineno)))
