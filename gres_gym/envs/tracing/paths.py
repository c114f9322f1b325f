"""Both sides of a branch are run, one after the other, and their variables and containers are then merged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from gres_gym.envs.tracing.structures import is_record, merged, parts
from gres_gym.envs.tracing.values import UntraceableError, Value, both, either, negation, truth

_OUTSIDE_THE_STATE = "this changes something that outlasts the step; keep whatever changes in the state"


class Path(NamedTuple):
    """Where traced code stands in the lanes for which `live` holds."""

    live: Any
    variables: dict[str, Any]
    contents: dict[int, tuple[Any, Any]]
    """Each container that can change, and a copy of what it holds."""
    result: Any


@dataclass
class Frame:
    function: Any
    """The plain function whose text is being run. It has the globals."""
    variables: dict[str, Any]
    outer: "Frame | None" = None
    line: int = 0
    exits: dict[str, list[Path]] = field(default_factory=dict)
    """The paths that have left by return, break and continue."""


def owner(container: Any) -> Any:
    while isinstance(container, np.ndarray) and isinstance(container.base, np.ndarray):
        container = container.base
    return container


def _held(container: Any) -> Any:
    if is_record(container):
        return {part.name: getattr(container, part.name) for part in fields(container)}
    return container.copy()


def _refill(container: Any, contents: Any) -> None:
    if is_record(container):
        for name, value in contents.items():
            object.__setattr__(container, name, value)
    elif isinstance(container, dict):
        container.clear()
        container.update(contents)
    else:
        container[... if isinstance(container, np.ndarray) else slice(None)] = contents


class Paths:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.live: Any = True
        self.failed: Any = False
        """Where plain Python would have raised."""
        self._fixed: dict[int, tuple[Any, str]] = {}

    def fail(self, condition: Any = True) -> None:
        self.failed = either(self.failed, both(self.live, condition))

    def fix(self, x: Any, reason: str = _OUTSIDE_THE_STATE) -> Any:
        """Refuse changes to `x`, and to what it holds, from now on."""
        if (isinstance(x, tuple | list | dict | np.ndarray) or is_record(x)) and id(owner(x)) not in self._fixed:
            self._fixed[id(owner(x))] = owner(x), reason
            for part in () if isinstance(x, np.ndarray) else parts(x) or ():
                self.fix(part, reason)
        return x

    def is_fixed(self, x: Any) -> bool:
        return id(owner(x)) in self._fixed

    def check_changeable(self, x: Any) -> None:
        if not (isinstance(x, list | dict) or is_record(x) or (isinstance(x, np.ndarray) and x.dtype == object)):
            raise UntraceableError(_OUTSIDE_THE_STATE)
        if self.is_fixed(x):
            raise UntraceableError(self._fixed[id(owner(x))][1])

    def _changeable(self, roots: Iterable[Any]) -> dict[int, Any]:
        found, stack = dict[int, Any](), list(roots)
        while stack:
            x = stack.pop()
            if isinstance(x, Value | float | int) or self.is_fixed(x):
                continue
            if isinstance(x, np.ndarray):
                found |= {id(owner(x)): owner(x)} if x.dtype == object else {}
            elif id(x) not in found and (inner := parts(x)) is not None:
                found |= {} if isinstance(x, tuple) else {id(x): x}
                stack += inner
        return found

    def _roots(self) -> list[Any]:
        return [value for frame in self.frames for value in frame.variables.values()]

    def here(self, result: Any = None) -> Path:
        contents = {key: (x, _held(x)) for key, x in self._changeable([result, *self._roots()]).items()}
        return Path(self.live, dict(self.frames[-1].variables), contents, result)

    def go_to(self, path: Path) -> Any:
        self.live, self.frames[-1].variables = path.live, dict(path.variables)
        for container, contents in path.contents.values():
            _refill(container, contents)
        return path.result

    def branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> Any:
        if not isinstance(condition := truth(condition), Value):
            return then() if condition else otherwise()
        before, paths, is_whole = self.here(), [], True
        for test, run in ((condition, then), (negation(condition), otherwise)):
            self.go_to(before._replace(live=(entered := both(before.live, test))))
            result = run()
            is_whole &= self.live is entered
            paths += [] if self.live is False else [self.here(result)]
        if len(paths) < 2:
            return self.join(paths)
        live = before.live if is_whole else either(paths[0].live, paths[1].live)
        return self._merge(condition, paths[0], paths[1], live)

    def leave(self, way: str, result: Any = None) -> None:
        frame, variables = self.frames[-1], self.frames[-1].variables
        frame.variables = {} if way == "return" else variables  # Nothing is gained by merging dead variables.
        frame.exits[way].append(self.here(result))
        frame.variables, self.live = variables, False

    def join(self, paths: list[Path]) -> Any:
        """Go on in the lanes of all these paths."""
        if not paths:
            self.live = False
            return None
        result = self.go_to(paths[-1])
        for path in reversed(paths[:-1]):
            result = self._merge(path.live, path, self.here(result), either(path.live, self.live))
        return result

    def _merge(self, condition: Any, ours: Path, theirs: Path, live: Any) -> Any:
        made: list[tuple[Any, ...]] = []

        def merge(a: Any, b: Any) -> Any:
            return merged(condition, a, b, lambda *containers: made.append(containers))

        self.go_to(ours)
        self.go_to(theirs)
        for key, (container, contents) in reversed(ours.contents.items()):
            if key in theirs.contents and not _is_same(contents, theirs.contents[key][1]):
                _refill(container, merge(contents, theirs.contents[key][1]))
        variables = ours.variables | theirs.variables
        for name in [name for name in ours.variables if name in theirs.variables]:
            try:
                variables[name] = merge(ours.variables[name], theirs.variables[name])
            except UntraceableError as error:  # It matters only if the variable is read again.
                variables[name] = error
        self.live, self.frames[-1].variables, result = live, variables, merge(ours.result, theirs.result)
        # A change to a merged container would have to reach whichever of the two it stands for.
        in_use = self._changeable([result, *self._roots()]) if made else {}
        for container, *sources in made:
            shared = [x for x in sources if id(owner(x)) in in_use or self.is_fixed(x)]
            for x in (container, *shared) if shared and not isinstance(container, tuple) else ():
                self.fix(x, "which array or list this changes depends on a branch; change a copy of it")
        return result


def _is_same(a: Any, b: Any) -> bool:
    ours, theirs = parts(a) or [], parts(b) or []
    return len(ours) == len(theirs) and all(x is y for x, y in zip(ours, theirs, strict=True))
