"""A Policy as one safetensors file. docs/run-format.md describes it."""

from pathlib import Path
from typing import Any

from gres_gym.errors import UsageError
from gres_gym.imports import naming_hint
from gres_gym.policy.architecture import KINDS, Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.policy.policy import Policy
from gres_gym.runs.storage import read_tensors, write_tensors
from gres_gym.spaces.structure import describe, rebuild
from gres_gym.state import prefixed, section


def write_policy(path: Path, policy: Policy) -> None:
    architecture = policy.architecture
    data = {
        "observation_space": describe(architecture.observations.space),
        "action_space": describe(architecture.actions.space),
        "policy": architecture.kind,
        "hidden": list(architecture.hidden),
        "activation": architecture.activation,
        "squash": architecture.actions.squash,
        "observation_limit": policy.scaling.limit,
        "masked": policy.masked,
    }
    tensors = {
        "parameters": policy.parameters,
        "observation_origin": architecture.observations.origin,
        "observation_mean": policy.scaling.mean,
        "observation_scale": policy.scaling.scale,
        "action_noise": policy.action_noise,
    }
    write_tensors(path, data, tensors | prefixed("constants", architecture.network.constants()))


def read_policy(path: Path, module: Any = None) -> Policy:
    data, tensors = read_tensors(path, "policy")
    kind, parameters = data["policy"], tensors["parameters"]
    if kind not in KINDS and not callable(module):
        raise UsageError(
            "this policy is your own module, and nothing named in a run folder is imported; "
            + naming_hint([("--set", f"policy={kind}")], ["policy"])
        )
    architecture = Architecture(
        rebuild(data["observation_space"]),
        rebuild(data["action_space"]),
        kind if kind in KINDS else module,
        tuple(data["hidden"]),
        data["activation"],
        squash=data["squash"],
        origin=tensors["observation_origin"],
    )
    constants = section("constants", tensors)
    if architecture.size != len(parameters) or constants.keys() != architecture.network.constants().keys():
        raise UsageError(
            f"{architecture.kind} ({architecture.size} parameters) does not fit the saved policy "
            f"({len(parameters)}); give the module that was trained, {kind}"
        )
    architecture.network.restore_constants(constants)
    scaling = Scaling(tensors["observation_mean"], tensors["observation_scale"], data["observation_limit"])
    return Policy(architecture, parameters, scaling, tensors["action_noise"], data["masked"])
