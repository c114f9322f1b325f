"""Bringing what older releases stored up to today's format, as it is read. No other module knows of old formats."""

import ast
import logging
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from gres_gym.runs.values import OBJECT, encoded
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.state import State

FORMAT = 2
Data = dict[str, Any]

_RENAMED_SETTINGS = {"discount": "gamma", "trace_decay": "gae_lambda"}
# gres-plus adapted these to the env whatever they were. Today it adapts those that are unset.
_ADAPTED_DEFAULTS = {"gamma": 0.997, "gae_lambda": 0.82}
# What gres-plus no longer lets one set, with the default that each had. Stored requests keep them, as a record.
_RETIRED_SETTINGS = {
    "averaging": 0.7,
    "boldness": 0.9,
    "critic_effort": 3.0,
    "critic_memory": 3000,
    "damping": 0.2,
    "drift_steps": 200,
    "early_noise": 1.0,
    "hidden_scale": 0.5,
    "late_noise": 0.5,
    "noise_cost": 0.12,
    "sigma_decay": 0.5,
}


def migrated_journal_entry(algo: str, entry: Data) -> Data:
    """A line of a search's journal, which has no version. Only format 1 has the old names."""
    if algo != "gres-plus" or entry.get("param_name") not in _RENAMED_SETTINGS:
        return entry
    return entry | {"param_name": _RENAMED_SETTINGS[entry["param_name"]]}


def _renamed_settings(values: Data) -> Data:
    return {_RENAMED_SETTINGS.get(name, name): value for name, value in values.items()}


def migrated_settings(algo: str | None, settings: Data) -> Data:
    if algo != "gres-plus":
        return settings
    settings = _renamed_settings(settings)
    return settings | {name: None for name, usual in _ADAPTED_DEFAULTS.items() if settings.get(name) == usual}


def without_retired(algo: str | None, settings: Data, to_train: bool = True) -> Data:
    """Stored settings as today's method takes them. Whoever trains on is told what no longer applies."""
    retired = _RETIRED_SETTINGS if algo == "gres-plus" else {}
    lost = [f"{name}={settings[name]}" for name, usual in retired.items() if settings.get(name) not in (usual, None)]
    if lost and to_train:
        logging.getLogger("gres_gym").warning("gres-plus no longer has %s, so it trains without", ", ".join(lost))
    return {name: value for name, value in settings.items() if name not in retired}


def is_format_1_config(values: Data) -> bool:
    """A search's best.toml has no version, but format 1's for gres-plus has every setting of its day."""
    return values.get("algo") == "gres-plus" and {*_RENAMED_SETTINGS, "stall_seconds", "damping"} <= values.keys()


def _request(request: Data) -> Data:
    request = request | {"settings": migrated_settings(request["algo"], request["settings"])}
    if "group_size" in request["settings"]:  # An evolution method, all of which had dense noise.
        request["settings"] = request["settings"] | {"noise_rank": 0}
    needs = request.pop("needs")
    for name in ("env_kwargs", "eval_env_kwargs"):
        # What JSON could not hold became its repr, and there is no telling that from a string.
        is_lost = {key: name in needs and isinstance(x, str | list | dict) for key, x in request[name].items()}
        request[name] = {key: {OBJECT: repr(x)} if is_lost[key] else encoded(x) for key, x in request[name].items()}
    request["wrappers"] = [re.sub(r"^gymnasium\.wrappers\.\w+:", "", label) for label in request["wrappers"]]
    return request | {"train_wrappers": [], "env_module": None, "env_identity": None, "test_env_identity": None}


def _manifest(data: Data, tensors: State) -> tuple[Data, State]:
    return data | {"request": _request(data["request"]), "kept_policy_steps": None}, tensors


def _summary(data: Data, tensors: State) -> tuple[Data, State]:
    count = data["episodes"]
    unrecorded = dict.fromkeys(("mean_length", "termination_rate", "success_rate", "distinct_episodes"))
    error = data["std_return"] / math.sqrt(count - 1) if count > 1 else None
    return data | unrecorded | {"standard_error": error, "notes": []}, tensors


def _policy(data: Data, tensors: State) -> tuple[Data, State]:
    return data | {"squash": False}, tensors | {"observation_origin": np.zeros(len(tensors["observation_mean"]))}


_CMA_KEYS = {
    "_mean": "mean",
    "_sigma": "sigma",
    "_C": "covariance",
    "_B": "eigenvectors",
    "_D": "deviations",
    "_p_sigma": "sigma_path",
    "_pc": "covariance_path",
    "_g": "generation",
}
_CHECKPOINT_KEYS = {
    r"judge\.next_look": "selector.next_validation",
    r"judge\.best_returns": None,
    r"judge\.": "selector.",
    r"evaluator\.dropped": "selector.evaluator.failed",
    r"evaluator\.": "selector.evaluator.",
    r"dropped$": "recent.dropped",
    r"(episodes|returns|lengths|tried|faults)$": r"recent.\1",
    r"learner\.(open_totals|arena)\..*": None,
    **{rf"learner\.method\.{old}$": f"learner.method.cma.{new}" for old, new in _CMA_KEYS.items()},
}


def _checkpoint(data: Data, tensors: State) -> tuple[Data, State]:
    state = {}
    for key, value in tensors.items():
        pattern = next((pattern for pattern in _CHECKPOINT_KEYS if re.match(pattern, key)), None)
        if pattern is None:
            state[key] = value
        elif (replacement := _CHECKPOINT_KEYS[pattern]) is not None:
            state[re.sub(f"^{pattern}", replacement, key)] = value
    if "learner.method.advantages.pays_at_end" in state:
        # gres-plus has changed, so it goes on from its policy, normaliser and counters.
        kept = {f"learner.method.{name}": state[f"learner.method.{name}"] for name in ("generation", "steps")}
        kept["learner.method.parent"] = state["learner.method.average"]
        state = {key: value for key, value in state.items() if not key.startswith("learner.method.")} | kept
    return data | {"chunks": []}, state


def with_normaliser_floors(state: State, codec: ObservationCodec) -> State:
    """Format 1 left the floors out of a checkpoint, as the space alone gave them. The policy is used to those."""
    if "learner.normaliser.sums" not in state or "learner.normaliser.least_variance" in state:
        return state

    def floor(leaf: Any) -> float:
        if isinstance(leaf, Box) and np.issubdtype(leaf.dtype, np.floating):
            return 1e-6
        return 25.0 if isinstance(leaf, Box) and leaf.dtype == np.uint8 and leaf.high.min() == 255 else 0.1

    floors = np.repeat([floor(leaf) for _, leaf in codec.leaves], codec.sizes)
    return state | {"learner.normaliser.least_variance": floors**2}


def _comparison(data: Data, tensors: State) -> tuple[Data, State]:
    def respelled(text: str) -> str:
        return re.sub(r"(?<![\w-])(discount|trace_decay)=", lambda found: f"{_RENAMED_SETTINGS[found[1]]}=", text)

    cells = [cell | {"request": _request(cell["request"]), "name": respelled(cell["name"])} for cell in data["cells"]]
    flags = r"(--set|--vary) (gres-plus\.)?(discount|trace_decay)="
    command = re.sub(flags, lambda found: f"{found[1]} gres-plus.{_RENAMED_SETTINGS[found[3]]}=", data["command"])
    return {"command": command, "cells": cells}, tensors


def _search(data: Data, tensors: State) -> tuple[Data, State]:
    space = ast.literal_eval(re.sub(r"Range\(low=([^,]+), high=([^)]+)\)", r"{'low': \1, 'high': \2}", data["space"]))
    is_plus = data["request"]["algo"] == "gres-plus"
    space = encoded(_renamed_settings(space) if is_plus else space)
    return data | {"request": _request(data["request"]), "space": space}, tensors


_FROM_FORMAT_1: dict[str, Callable[[Data, State], tuple[Data, State]]] = {
    "manifest": _manifest,
    "summary": _summary,
    "policy": _policy,
    "checkpoint": _checkpoint,
    "comparison": _comparison,
    "search": _search,
}


def migrated(kind: str, version: int, data: Data, tensors: State) -> tuple[Data, State]:
    return _FROM_FORMAT_1[kind](data, tensors) if version == 1 else (data, tensors)
