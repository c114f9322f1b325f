"""Checkpointing without pickle: an object's state is numbers and arrays under keys that it declares."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from gres_gym.arrays import like, to_numpy

State = dict[str, np.ndarray]

CHUNKS = "chunks"
"""Arrays under `chunks.NAME.` never change once made. A checkpoint writes each NAME once, into a file of its own."""


class Stateful:
    """Each declared attribute is a number, an array, a Stateful or a list of those that keeps its length."""

    checkpoint_keys: ClassVar[Mapping[str, str]] = {}
    """From stored key to attribute or dotted path; a subclass's add to its parents'. The keys are in the run format."""

    def state(self) -> State:
        state: State = {}
        for key, holder, name in self._slots():
            value = holder[name]
            state |= prefixed(key, value.state()) if isinstance(value, Stateful) else {key: to_numpy(value)}
        return state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for key, holder, name in self._slots():
            value = holder[name]
            if isinstance(value, Stateful):
                value.restore(section(key, state))
            elif hasattr(value, "dtype"):
                holder[name] = like(value, state[key]) if value.ndim else state[key][()]
            else:
                holder[name] = state[key].item() if not state[key].ndim else state[key]

    def _attributes(self) -> dict[str, str]:
        return {key: name for cls in type(self).__mro__ for key, name in vars(cls).get("checkpoint_keys", {}).items()}

    def _slots(self) -> Iterator[tuple[str, Any, Any]]:
        slots: list[tuple[str, Any, Any]] = []
        for key, path in self._attributes().items():
            *parts, attribute = path.split(".")
            slots.append((key, vars(reduce(getattr, parts, self)), attribute))
        for key, holder, name in slots:
            value = holder[name]
            if isinstance(value, list):
                slots.extend((f"{key}.{index}", value, index) for index in range(len(value)))
            elif isinstance(value, Stateful | int | float) or hasattr(value, "dtype"):
                yield key, holder, name


def prefixed(prefix: str, state: Mapping[str, np.ndarray]) -> State:
    return {f"{prefix}.{name}": value for name, value in state.items()}


def section(prefix: str, state: Mapping[str, np.ndarray]) -> State:
    return {name[len(prefix) + 1 :]: value for name, value in state.items() if name.startswith(f"{prefix}.")}
