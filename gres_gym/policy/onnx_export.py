"""A policy as an ONNX graph, from raw observations to actions."""

import copy
import logging
import warnings
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces

from gres_gym.errors import GresError
from gres_gym.policy.policy import Policy
from gres_gym.spaces.actions import FORBIDDEN
from gres_gym.spaces.structure import nest, pick

_CHECKED_OBSERVATIONS = 200


class _Graph(torch.nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.weights, self.slots = (torch.tensor(policy.parameters), torch.tensor(policy.architecture.actions.slots))
        self.scaling = policy.scaling._replace(
            mean=torch.tensor(policy.scaling.mean), scale=torch.tensor(policy.scaling.scale)
        )

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        architecture, given = self.policy.architecture, iter(inputs)
        flat = architecture.observations.encode(nest(architecture.observations.space, given))
        recurrent = next(given) if architecture.network.state_size else flat
        (*_, outputs), recurrent = architecture.network.forward(self.weights, self.scaling.apply(flat), recurrent)
        if self.policy.masked:
            outputs = torch.where(next(given), outputs, FORBIDDEN)
        actions = architecture.actions.leaf_batches(architecture.actions.decide(outputs, self.slots))
        return (*actions, recurrent) if architecture.network.state_size else tuple(actions)


def _names(stem: str, leaves: list[Any]) -> list[str]:
    return [".".join([stem, *map(str, path)]) for path, _ in leaves]


def _sample_inputs(policy: Policy) -> dict[str, np.ndarray]:
    """Observations like those of training, so that the check is not decided by clipping."""
    codec, rng, count = policy.architecture.observations, np.random.default_rng(0), _CHECKED_OBSERVATIONS
    inputs, raw, first = {}, 0, 0
    for name, (path, leaf), size in zip(_names("observation", codec.leaves), codec.leaves, codec.sizes, strict=True):
        own, origin = slice(first, first + size), codec.origin[raw : raw + spaces.flatdim(leaf)]
        first, raw = first + size, raw + len(origin)
        if isinstance(leaf, spaces.Box) and path not in codec.blocks:
            values = rng.normal(origin + policy.scaling.mean[own], 1 / policy.scaling.scale[own], (count, size))
            inputs[name] = values.reshape(count, *leaf.shape).clip(leaf.low, leaf.high).astype(leaf.dtype)
        else:
            (leaf := copy.deepcopy(leaf)).seed(0)
            inputs[name] = np.stack([leaf.sample() for _ in range(count)])
    if recurrent := policy.architecture.network.state_size:
        inputs["state"] = rng.uniform(-1, 1, (count, recurrent)).astype(np.float32)
    if policy.masked:
        is_choice = policy.architecture.actions.is_choice
        inputs["action_mask"] = (rng.random((count, len(is_choice))) < 0.8) | ~is_choice
    return inputs


def _check(policy: Policy, model: bytes, inputs: dict[str, np.ndarray]) -> None:
    architecture = policy.architecture
    outputs = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)
    observations = nest(architecture.observations.space, iter(inputs.values()))
    state = (inputs["state"],) if "state" in inputs else None
    actions, next_state = policy.predict(observations, state, action_mask=inputs.get("action_mask"))
    expected = [pick(actions, path) for path, _ in architecture.actions.leaves] + list(next_state or ())
    for theirs, ours in zip(outputs, expected, strict=True):
        tolerance = 1e-3 * max(1.0, float(np.abs(ours).max())) if ours.dtype.kind == "f" else 0
        # Rounding may tip a near tie between two options, so a rare difference is no fault.
        if theirs.shape != ours.shape or np.mean(np.abs(theirs.astype(float) - ours) > tolerance) > 0.01:
            raise GresError("onnxruntime and predict disagree, so nothing was written; use load() for this policy")


def onnx_model(policy: Policy) -> bytes:
    """The file's contents, once they have been checked against `predict`."""
    inputs = _sample_inputs(policy)
    output_names = _names("action", policy.architecture.actions.leaves) + ["next_state"] * ("state" in inputs)
    batch, exporter_log = torch.export.Dim("batch"), logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Graph(policy).eval(), ([torch.from_numpy(x) for x in inputs.values()],),
                input_names=list(inputs), output_names=output_names,
                dynamic_shapes=([{0: batch} for _ in inputs],), dynamo=True, verbose=False,
            )  # fmt: skip
    finally:
        exporter_log.setLevel(level)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which name folders of the user's machine.
    model = program.model_proto.SerializeToString()
    _check(policy, model, inputs)
    return model
