"""The syntax tree of a function that is running."""

import ast
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from gres_gym.envs.tracing.values import UntraceableError

Definition = ast.FunctionDef | ast.Lambda


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _spelling(code: CodeType) -> list[Any]:
    """What an edit would change. The bytecode itself also depends on how a notebook splits its cells."""
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    kept = (step for step in steps if step.arg is not None and not isinstance(step.argval, CodeType))
    telling = ("LOAD", "STORE", "BINARY", "COMPARE")
    return [repr(step.argval) for step in kept if step.opname.startswith(telling)]


@lru_cache(32)
def _parsed(text: str) -> tuple[list[Definition], list[CodeType]]:
    tree = ast.parse(text)
    code = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], list(_nested(code))


def _start(node: Definition) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, (node.decorator_list[0] if node.decorator_list else node).lineno


def definition(function: FunctionType) -> Definition:
    running = function.__code__
    name, start = function.__qualname__, (running.co_name, running.co_firstlineno)
    linecache.checkcache(running.co_filename)
    if not (text := "".join(linecache.getlines(running.co_filename, function.__globals__))):
        raise UntraceableError(f"the source of {name} cannot be read; define it in a file or a notebook")
    nodes, codes = _parsed(text)
    nodes = [node for node in nodes if _start(node) == start]
    if len(nodes) > 1:
        raise UntraceableError(f"{name} shares its line with another lambda; give each a line of its own")
    spellings = [_spelling(code) for code in codes if (code.co_name, code.co_firstlineno) == start]
    # pytest rewrites the functions of a test file that assert.
    if not nodes or not (_spelling(running) in spellings or "@pytest_ar" in running.co_names):
        raise UntraceableError(f"{running.co_filename} was edited after {name} was imported; import it again")
    return nodes[0]
