"""Checkpointing without pickle: an object's state is its public numbers and arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gres_gym.arrays import like, to_numpy

State = dict[str, np.ndarray]


class Stateful:
    """Saves every public attribute that is a number, an array, a Stateful or a list of those.

    Create each in `__init__`, and keep lists at one length. Names that start with `_` are left out.
    """

    def state(self) -> State:
        state: State = {}
        for name, holder, key in self._slots():
            value = holder[key]
            state |= prefixed(name, value.state()) if isinstance(value, Stateful) else {name: to_numpy(value)}
        return state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for name, holder, key in self._slots():
            value = holder[key]
            if isinstance(value, Stateful):
                value.restore(section(name, state))
            elif hasattr(value, "dtype"):
                holder[key] = like(value, state[name]) if value.ndim else state[name][()]
            else:
                holder[key] = state[name].item() if not state[name].ndim else state[name]

    def _slots(self) -> Iterator[tuple[str, Any, Any]]:
        public: list[tuple[str, Any, Any]] = [
            (name, vars(self), name) for name in vars(self) if not name.startswith("_")
        ]
        for name, holder, key in public:
            value = holder[key]
            if isinstance(value, list):
                public.extend((f"{name}.{index}", value, index) for index in range(len(value)))
            elif isinstance(value, Stateful | int | float) or hasattr(value, "dtype"):
                yield name, holder, key


def prefixed(prefix: str, state: Mapping[str, np.ndarray]) -> State:
    return {f"{prefix}.{name}": value for name, value in state.items()}


def section(prefix: str, state: Mapping[str, np.ndarray]) -> State:
    return {name[len(prefix) + 1 :]: value for name, value in state.items() if name.startswith(f"{prefix}.")}
