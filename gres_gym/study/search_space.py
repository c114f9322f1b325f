"""Which settings `tune` searches, and over what."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gres_gym.errors import UsageError, unknown


class Range(NamedTuple):
    low: float
    high: float


_CHOICES: dict[str, list[Any]] = {
    "population": [8, 16, 32, 64, 128, 256],
    "turn_length": [2, 5, 10, 20, 50],
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0],
    "drift": [0.15, 0.3, 0.5],
    "momentum": [0.0, 0.5, 0.8],
    "elite_share": [0.1, 0.25, 0.5],
    "n_steps": [8, 32, 128, 512, 2048],
    "n_epochs": [4, 10, 20],
    "ent_coef": [0.0, 0.001, 0.01],
}
# gres-plus looks further ahead than the baselines, and trusts its critic more.
_WITH_TURNS: dict[str, list[Any]] = {"gamma": [0.97, 0.99, 0.997, 0.999], "gae_lambda": [0.6, 0.7, 0.82, 0.93]}
# Their right size differs between algorithms, so these are searched around the starting value.
_FACTORS = {"learning_rate": 8, "sigma": 4}


def _parse(name: str, choice: Any) -> Range | list[Any]:
    if not isinstance(choice, str):
        return list(choice)
    if ":" not in choice:
        return choice.split(",")
    try:
        low, high = (int(x) if x.strip().lstrip("-").isdigit() else float(x) for x in choice.split(":"))
    except ValueError:
        low = high = 0
    if not low < high:
        raise UsageError(f"cannot search {name}={choice!r}; write a range as 0.1:2, or values as a,b,c")
    return Range(low, high)


def search_space(start: Mapping[str, Any], fixed: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    space: dict[str, Any] = {
        name: Range(start[name] / x, start[name] * x) for name, x in _FACTORS.items() if name in start
    }
    choices = _CHOICES | (_WITH_TURNS if "turn_length" in start else {})
    space |= {name: values for name, values in choices.items() if name in start}
    if start.get("ent_coef", 0) is None:  # SAC learns it.
        del space["ent_coef"]
    if start.get("group_size", 1) > 1:
        space["group_size"] = [2, 4, 8]
    elif "group_size" not in asked:
        space.pop("turn_length", None)
    if start.get("recombination") == "gradient" and "recombination" not in asked:
        del space["elite_share"]
    space = {name: values for name, values in space.items() if name not in fixed}
    for name, choice in asked.items():
        if name not in start:
            raise unknown("setting", name, start)
        space[name] = _parse(name, choice)
    if not space:
        raise UsageError("every setting is fixed, so there is nothing to search; add one with --search KEY=LOW:HIGH")
    return space


def suggest(trial: Any, space: Mapping[str, Any]) -> dict[str, Any]:
    for name, values in space.items():
        if not isinstance(values, Range):
            trial.suggest_categorical(name, values)
        elif isinstance(values.low, int) and isinstance(values.high, int) and values.high - values.low > 2:
            trial.suggest_int(name, *values, log=values.low > 0)
        else:
            trial.suggest_float(name, *values, log=values.low > 0)
    return dict(trial.params)


def middle(choices: Sequence[Mapping[str, Any]], space: Mapping[str, Any]) -> dict[str, Any]:
    """Each range's median among the choices, and each list's commonest value."""
    return {
        name: (statistics.median_low if isinstance(values, Range) else statistics.mode)([x[name] for x in choices])
        for name, values in space.items()
    }
