"""Python's statements and functions, run on traced numbers. Loops are unrolled, and calls are followed."""

import ast
import inspect
import linecache
from collections.abc import Collection, Iterable
from functools import partial, reduce
from itertools import repeat
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from gres_gym.envs import functional
from gres_gym.envs.tracing.calls import call_library, is_installed
from gres_gym.envs.tracing.expressions import Expressions
from gres_gym.envs.tracing.indexing import read, write
from gres_gym.envs.tracing.paths import Frame, Path
from gres_gym.envs.tracing.source import Definition, definition
from gres_gym.envs.tracing.values import UntraceableError, Value, either, negation, truth
from gres_gym.errors import UsageError

_DEEPEST_CALLS, _MOST_BREAKS = 30, 500


class _Closure:
    """A function that traced code defined."""

    def __init__(self, interpreter: "Interpreter", node: Definition) -> None:
        self._interpreter, self._node, self._frame = interpreter, node, interpreter.frames[-1]
        spec = node.args
        if spec.vararg or spec.kwarg or spec.kwonlyargs or getattr(node, "decorator_list", None):
            raise UntraceableError("an inner function takes only plain arguments, and no decorator; move it out")
        names = [x.arg for x in (*spec.posonlyargs, *spec.args)]
        defaults = dict(zip(names[::-1], map(interpreter.visit, spec.defaults[::-1]), strict=False))
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        self._signature = inspect.Signature([inspect.Parameter(x, kind, default=defaults.get(x, empty)) for x in names])

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        bound = self._signature.bind(*arguments, **named)
        bound.apply_defaults()
        return self._interpreter.run(self._node, Frame(self._frame.function, dict(bound.arguments), self._frame))


class Interpreter(Expressions):
    def __init__(self, packages: Collection[str]) -> None:
        """Functions of `packages` are followed even where they are installed."""
        super().__init__()
        self._packages, self._definitions = packages, dict[Any, Definition]()

    def trace(self, counts: list[Any], function: Any, *arguments: Any) -> tuple[Any, Any]:
        """The result, and where plain Python would have raised. `counts` is a list that the call may change."""
        self.frames, self.live, self.failed = [Frame(None, {"counts": counts, "arguments": arguments})], True, False
        try:
            result = self.call(function, *arguments)
            if self.live is False:
                raise UntraceableError("every path through it raises")
        except Exception as error:
            raise UsageError(self._located(error)) from error
        return result, self.failed

    def _located(self, error: Exception) -> str:
        reason = str(error) if isinstance(error, UntraceableError) else f"{type(error).__name__}: {error}"
        frames = [x for x in self.frames[1:] if x.function.__module__ != functional.__name__]
        if not frames:
            return f"cannot compile the env: {reason}; or train with backend=gymnasium"
        file, line = frames[-1].function.__code__.co_filename, frames[-1].line
        text = linecache.getline(file, line).strip()
        return f"cannot compile {file}, line {line}:\n    {text}\n{reason}; or train with backend=gymnasium"

    def call(self, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if isinstance(function, _Closure):
            return function(*arguments, **named)
        if isinstance(function, partial):
            return self.call(function.func, *self.fix(function.args), *arguments, **function.keywords | named)
        if function is map:
            return [self.call(arguments[0], *items) for items in zip(*arguments[1:], strict=False)]
        if isinstance(function, MethodType) and self._is_followed(function.__func__):
            return self.call(function.__func__, function.__self__, *arguments, **named)
        if not isinstance(function, FunctionType) and self._is_followed(getattr(function, "__wrapped__", None)):
            function = function.__wrapped__  # Under a cache, or Numba's njit.
        if self._is_followed(method := inspect.getattr_static(type(function), "__call__", None)):
            return self.call(method, function, *arguments, **named)
        if not self._is_followed(function):
            if callable(named.get("key")):
                named["key"] = partial(self.call, named["key"])
            return call_library(self, function, *arguments, **named)
        if function.__code__ not in self._definitions:
            self._definitions[function.__code__] = definition(function)
        self.fix((function.__defaults__, function.__kwdefaults__))
        bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **named)
        bound.apply_defaults()
        return self.run(self._definitions[function.__code__], Frame(function, dict(bound.arguments)))

    def _is_followed(self, function: Any) -> bool:
        if not isinstance(function, FunctionType):
            return False
        module = function.__module__ or ""
        if module.startswith(__package__) or function in (functional.copied, functional.takes_params.__wrapped__):
            return False
        return module.partition(".")[0] in self._packages or not is_installed(function)

    def run(self, node: Definition, frame: Frame) -> Any:
        if len(self.frames) > _DEEPEST_CALLS:
            raise UntraceableError("calls nest too deeply; write the recursion as a loop over a fixed range")
        live, frame.exits["return"], frame.line = self.live, [], node.lineno
        self.frames.append(frame)
        if isinstance(node, ast.Lambda):
            result = self.visit(node.body)
        else:
            self._block(node.body)
            if self.live is not False:
                self.leave("return")
            variables, result = frame.variables, self.join(frame.exits["return"])
            lost = UntraceableError("an inner function outlives a call that returns in several places; move it out")
            frame.variables = variables if len(frame.exits["return"]) == 1 else dict.fromkeys(variables, lost)
        self.frames.pop()
        # The lanes that raised are marked as failed, so it does no harm to take them along.
        self.live = self.live if self.live is False else live
        return result

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.live is not False:
                self.visit(statement)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frames[-1].variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            values, stars = list(value), [n for n, x in enumerate(target.elts) if isinstance(x, ast.Starred)]
            for first in stars:
                last = len(values) - (len(target.elts) - first - 1)
                values[first:last] = [values[first:last]]
            for part, item in zip(target.elts, values, strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)
        elif isinstance(target, ast.Subscript):
            self._write(*self.place(target), value)
        elif isinstance(target, ast.Attribute):
            self.check_changeable(owner := self.visit(target.value))
            setattr(owner, target.attr, value)

    def _write(self, container: Any, index: Any, value: Any) -> None:
        self.check_changeable(container)
        write(container, index, value, self.fail)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):
            container, index = self.place(node.target)
            old = read(container, index, self.fail)
            self._write(container, index, self.operate(node.op, old, self.visit(node.value)))
            return
        old = self.visit(node.target)
        new = self.operate(node.op, old, self.visit(node.value))
        if isinstance(old, list | np.ndarray):
            self._write(old, slice(None) if isinstance(old, list) else ..., new)
        else:
            self.assign(node.target, new)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Lambda(self, node: ast.Lambda) -> _Closure:
        return _Closure(self, node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.frames[-1].variables[node.name] = _Closure(self, node)

    def visit_If(self, node: ast.If) -> None:
        self.branch(self.visit(node.test), partial(self._block, node.body), partial(self._block, node.orelse))

    def visit_Match(self, node: ast.Match) -> None:
        subject = self.visit(node.subject)

        def matches(pattern: ast.pattern) -> Any:
            if isinstance(pattern, ast.MatchOr):
                return reduce(either, map(matches, pattern.patterns))
            if isinstance(pattern, ast.MatchValue):
                return self.operate(ast.Eq(), subject, self.visit(pattern.value))
            if isinstance(pattern, ast.MatchAs) and not pattern.name:
                return True
            raise UntraceableError("a case can only match values or _; write it with ifs")

        def try_cases(cases: list[ast.match_case]) -> None:
            if cases:
                guard = cases[0].guard
                hit = self.branch(
                    matches(cases[0].pattern), lambda: not guard or truth(self.visit(guard)), lambda: False
                )
                self.branch(hit, partial(self._block, cases[0].body), partial(try_cases, cases[1:]))

        try_cases(node.cases)

    def visit_Return(self, node: ast.Return) -> None:
        result = node.value and self.visit(node.value)
        if self.live is not False:
            self.leave("return", result)

    def visit_Break(self, node: ast.Break) -> None:
        self.leave("break")

    def visit_Continue(self, node: ast.Continue) -> None:
        self.leave("continue")

    def visit_Raise(self, node: ast.Raise) -> None:
        self.fail()
        self.live = False

    def visit_Assert(self, node: ast.Assert) -> None:
        self.fail(negation(self.visit(node.test)))

    def visit_For(self, node: ast.For) -> None:
        self._loop(node, self.visit(node.iter))

    def visit_While(self, node: ast.While) -> None:
        self._loop(node, repeat(None))

    def _loop(self, node: ast.For | ast.While, items: Iterable[Any]) -> None:
        exits = self.frames[-1].exits
        outer, exits["break"] = dict(exits), []
        for item in items:
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            elif isinstance(goes_on := truth(self.visit(node.test)), Value) or len(exits["break"]) > _MOST_BREAKS:
                raise UntraceableError(
                    "how often this loop runs depends on the state, action or rng; "
                    "write it as `for _ in range(most)`, with a break"
                )
            elif not goes_on:
                break
            exits["continue"] = []
            self._block(node.body)
            self._rejoin(exits["continue"])
            if self.live is False:
                break
        broken = exits["break"]
        exits |= outer
        self._block(node.orelse)
        self._rejoin(broken)

    def _rejoin(self, paths: list[Path]) -> None:
        if paths:
            self.join(paths + ([] if self.live is False else [self.here()]))
