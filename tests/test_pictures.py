"""Pictures are pooled for gres-plus, and grids of category codes are left as they are."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from toys import Spot

from gres_gym import GresError, export, load
from gres_gym.policy.normaliser import Normaliser
from gres_gym.spaces.observations import ObservationCodec


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8, seed=0)


@pytest.mark.parametrize(
    ("shape", "blocks", "within"),
    [
        ((40, 40), (20, 2, 20, 2), (1, 3)),
        ((36, 36, 3), (12, 3, 12, 3, 3), (1, 3)),
        ((4, 80, 80), (4, 10, 8, 10, 8), (2, 4)),
        ((2, 32, 32, 3), (2, 8, 4, 8, 4, 3), (2, 4)),
    ],
)
def test_pooling_takes_the_mean_of_each_block(shape, blocks, within):
    space = spaces.Dict({"camera": picture(*shape), "joints": spaces.Box(-1, 1, (2,), seed=0)})
    codec, seen = ObservationCodec(space, pools=True), space.sample()
    expected = [*seen["camera"].reshape(blocks).mean(axis=within).ravel(), *seen["joints"]]
    tensors = {name: torch.asarray(np.stack([part * 0, part])) for name, part in seen.items()}
    for found in (codec.encode_one(seen), codec.checked(seen)[0][0], codec.encode(tensors)[1]):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_every_pixel_counts_where_blocks_do_not_divide_the_picture():
    codec = ObservationCodec(picture(23, 29), pools=True)
    features = codec.encode(np.eye(23 * 29, dtype=np.uint8))
    assert (features > 0).sum(axis=1).tolist() == [1] * 23 * 29
    np.testing.assert_allclose(features.sum(axis=0), 1, rtol=1e-6)


def test_gres_plus_learns_from_a_pooled_picture_and_exports_it(train):
    replaying, options = [], {"env_kwargs": {"length": 4}, "eval_episodes": 30, "workers": 1, "critic_width": 32}
    note = [lambda now: replaying.append(now.metrics["replaying"])]
    run = train("gres-plus", Spot, steps=2500, replay_ratio=16, callbacks=note, **options)
    policy, pictures = load(run), np.stack([Spot().reset(seed=seed)[0] for seed in range(20)])
    assert (policy.architecture.kind, replaying[-1], run.mean_return > 3.8) == ("pooled", 1, True)
    exported = onnxruntime.InferenceSession(export(run)).run(None, {"observation": pictures})[0]
    assert exported.tolist() == policy.predict(pictures)[0].tolist()


class Grid(Spot):
    def show(self):
        return super().show() // 255 * 5


def test_small_codes_are_neither_averaged_nor_scaled_as_brightness(train):
    seen = []
    train("gres-plus", Grid, steps=600, replay_ratio=0, callbacks=[lambda now: seen.append(now.policy())])
    assert seen[-1].architecture.kind == "mlp"
    assert seen[-1].scaling.scale.min() > 1 / 2.5  # No code from 0 to 5 has a larger deviation.


def test_a_stack_of_memories_is_no_picture():
    assert [ObservationCodec(picture(*shape)).has_pictures([]) for shape in ((4, 128), (4, 16, 16))] == [False, True]


@pytest.mark.parametrize(
    ("low", "high", "shape", "is_pooled"),
    [(0, 1, (4, 84, 84), True), (0, 255, (48, 48, 3), True), (0, 1, (60, 20), False), (-1, 1, (64, 64), False)],
)
def test_floats_are_a_picture_only_if_they_look_like_scaled_frames(low, high, shape, is_pooled):
    assert ObservationCodec(spaces.Box(low, high, shape)).has_pictures([]) == is_pooled


def test_a_scaled_frame_gives_the_policy_the_inputs_that_its_bytes_would():
    frames, inputs = np.random.default_rng(0).integers(256, size=(9, 48, 48), dtype=np.uint8), []
    frames[:, :12] = frames[:, :12] // 128  # So faint that the normaliser's floor decides.
    for space, seen in ((picture(48, 48), frames), (spaces.Box(0, 1, (48, 48)), frames / 255)):
        codec = ObservationCodec(space, pools=True)
        features, normaliser = codec.encode(seen).astype(np.float64), Normaliser(codec, np.zeros(1), seen)
        normaliser.add(len(features), np.stack([features.sum(0), (features**2).sum(0)]))
        inputs.append(normaliser.scaling().apply(features))
    np.testing.assert_allclose(*inputs, atol=1e-4)


def test_pooling_needs_a_picture(train):
    with pytest.raises(GresError, match="policy=pooled needs a uint8 picture"):
        train("gres-plus", "CartPole-v1", policy="pooled")
