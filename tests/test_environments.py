import copy
import shutil
import threading

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import AnySpaces, Counting, Echo, Masked, Recall, Reusing, Spot, Uneven, weights

from gres_gym import GresError, evaluate, export, load, resume
from gres_gym.spaces.actions import ActionCodec
from gres_gym.spaces.observations import ObservationCodec

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
bounds = st.sampled_from([(-1, 1), (0, 500), (-3, 0.1), (2, 2), (0, np.inf), (-np.inf, -4), (-np.inf, np.inf)])
leaf_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-5, 5)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.sampled_from(
        [spaces.MultiDiscrete([2, 3], start=[-1, 4]), spaces.MultiDiscrete([[2, 1], [3, 2]], dtype=np.int32)]
    ),
    st.builds(
        lambda b, shape, dtype: spaces.Box(*b, shape, dtype), bounds, shapes, st.sampled_from([np.float32, np.float64])
    ),
    st.builds(
        lambda shape, dtype: spaces.Box(1, 9, shape, dtype), shapes, st.sampled_from([np.int64, np.uint8, np.int16])
    ),
    st.just(spaces.Box(np.float32([0, -np.inf, -1]), np.float32([np.inf, np.inf, 7]))),
    st.just(spaces.Box(0, 1, (2,), bool)),
)
any_space = st.recursive(
    leaf_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.lists(parts, min_size=1, max_size=3).map(lambda x: spaces.Dict(list(zip("zab", x, strict=False))))
    ),
    max_leaves=4,
).map(copy.deepcopy)


def flat(space, value):
    return spaces.flatten(space, value).astype(float)


@settings(max_examples=150)
@given(any_space, st.sampled_from([0.0, 1.0, 1e3, 1e38]))
def test_any_outputs_give_members_of_the_space_and_flattening_is_gymnasiums(space, size):
    codec = ActionCodec(space)
    values = codec.decide(size * np.random.default_rng(0).uniform(-1, 1, (4, codec.outputs)), codec.slots)
    actions = codec.each(values)
    assert all(space.contains(action) for action in actions)
    expected = np.float32([spaces.flatten(space, action) for action in actions])
    assert (ObservationCodec(space).encode(codec.batch(values)) == expected).all()


@pytest.mark.parametrize(
    ("algo", "options", "examples"),
    [
        ("gres", {}, 20),
        ("gres-plus", {"turn_length": 2, "brief_replay": True}, 15),
        ("es", {"bank": "torch"}, 10),
        ("a2c", {"steps": 20}, 15),
        ("es", {"vector": True}, 15),
    ],
)
def test_any_spaces_train_save_and_predict(train, algo, options, examples):
    @settings(max_examples=examples)
    @given(any_space, any_space)
    def check(seen, acted):
        def make():
            return AnySpaces(copy.deepcopy(seen), acted)

        env = SyncVectorEnv([make] * 3) if "vector" in options else make
        policy = load(train(algo, env, **{"steps": 600} | {k: v for k, v in options.items() if k != "vector"}).dir)
        batch = batch_space(seen, 3)
        batch.seed(0)
        observations = batch.sample()
        together = list(iterate(batch_space(acted, 3), policy.predict(observations)[0]))
        for observation, action in zip(iterate(batch, observations), together, strict=True):
            alone = policy.predict(observation)[0]
            assert acted.contains(alone)
            assert acted.contains(policy.predict(observation, deterministic=False)[0])
            np.testing.assert_allclose(flat(acted, alone), flat(acted, action))

    check()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Dict(a=spaces.Graph(spaces.Discrete(2), None)),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_other_spaces_are_refused_by_name(train, space):
    with pytest.raises(GresError, match=r"(Text|Sequence|Graph|OneOf) spaces"):
        train("es", AnySpaces(space, spaces.Discrete(2)))


@pytest.mark.parametrize("algo", ["gres", "gres-plus"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_action_masks_are_obeyed(train, algo, mode):
    env = SyncVectorEnv([Masked] * 4, autoreset_mode=mode) if mode else Masked
    run = train(algo, env, steps=6000, turn_length=2, action_noise=0.3)
    assert run.mean_return > 8
    for allowed in range(5):
        assert load(run.dir).predict([1.0], action_mask=np.eye(5)[allowed])[0] == allowed - 2
    assert load(run.dir).predict(np.ones((5, 1)), action_mask=np.eye(5))[0].tolist() == [-2, -1, 0, 1, 2]


def test_masks_take_gymnasiums_nested_form():
    codec = ActionCodec(spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1), c=spaces.MultiBinary(3)))
    mask = {"a": (np.int8([0, 1]), np.int8([1, 0, 1])), "b": None, "c": np.int8([0, 1, 2])}
    assert codec.allowed(mask).tolist() == [0, 1, 1, 0, 1, 1, 1, 0, 0, 1, 1, 1]
    with pytest.raises(GresError, match="does not fit"):
        codec.allowed(np.ones(3))


@pytest.mark.parametrize("algo", ["gres", "gres-plus", "a2c"])
def test_episodes_of_one_step(train, algo):
    assert (
        train(algo, Echo, env_kwargs={"length": 1}, steps=1000 if algo == "a2c" else 5000, eval_episodes=20).mean_return
        == 1
    )


@pytest.mark.parametrize("algo", ["gres", "gres-plus"])
def test_endless_episodes_are_capped_and_the_cap_is_stated(train, algo):
    run = train(algo, Echo, env_kwargs={"length": -1}, steps=20_000, episode_cap=100, brief_replay=True)
    assert (run.mean_return, run.capped_episodes, run.episode_cap) == (100, 5, 100)


@pytest.mark.parametrize("algo", ["gres", "gres-plus", "a2c"])
def test_a_reused_observation_buffer_changes_nothing(train, algo):
    steps = 200 if algo == "a2c" else 3000
    assert (weights(train(algo, Reusing, steps=steps)) == weights(train(algo, Echo, steps=steps))).all()


@pytest.mark.parametrize("env", [Uneven, SyncVectorEnv([Uneven] * 7)])
def test_evaluation_does_not_favour_short_episodes(train, env):
    assert train("es", env, steps=4000, eval_episodes=300).mean_return == pytest.approx(50, abs=8)


@pytest.mark.parametrize("algo", ["es", "gres", "gres-plus", "cma-es", "a2c"])
@pytest.mark.parametrize("kind", ["factory", "live", "vector"])
def test_steps_are_a_ceiling_and_are_the_steps_really_taken(train, algo, kind):
    def make():
        return Counting(Uneven())

    env = {"factory": make, "live": make(), "vector": SyncVectorEnv([make] * 5)}[kind]
    if (algo, kind) == ("a2c", "vector"):
        with pytest.raises(GresError, match="cannot use a vector env"):
            train(algo, env)
        return
    Counting.steps, budget = 0, 503 if algo == "a2c" else 9001
    run = train(algo, env, steps=budget, watch=True, brief_replay=True)
    assert 0.7 * budget < run.steps <= budget
    assert run.steps + run.eval_steps == Counting.steps


def test_a_rollout_longer_than_the_budget_shows_its_true_count(train):
    assert train("ppo", Echo, steps=10, n_steps=128).steps == 128


@pytest.mark.parametrize("algo", ["gres", "gres-plus", "a2c"])
def test_one_live_instance_is_evaluated_between_episodes_and_left_open(train, algo):
    class Precious(Echo):
        lock, clock, closed = threading.Lock(), 7, False

        def reset(self, **options):
            self.interrupted = getattr(self, "interrupted", 0) + (self.clock not in (0, 7))
            return super().reset(**options)

        def close(self):
            self.closed = True

    env = Precious(length=7)
    run = train(
        algo, env, steps=1500 if algo == "a2c" else 12_000, watch=True, **({} if algo == "a2c" else {"turn_length": 2})
    )
    assert (run.mean_return, env.closed) == (7, False)
    assert env.interrupted <= (algo == "gres")  # The budget may cut the last episode.


def test_a_factory_that_returns_one_instance_is_refused(train):
    env = Echo()
    with pytest.raises(GresError, match="same env twice"):
        train("es", lambda: env)


def test_evaluation_inherits_kwargs_and_wrappers_unless_told_otherwise(train):
    def doubled(env):
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    options = {"steps": 4000, "env_kwargs": {"length": 5, "offset": 1}, "wrappers": [doubled]}
    assert train("es", "Echo-v0", **options).mean_return == 20
    run = train("es", "Echo-v0", eval_env_kwargs={"length": 7}, **options)
    assert run.mean_return == evaluate(run.dir, wrappers=[doubled]).mean_return == 28
    assert evaluate(run.dir, wrappers=[doubled], env_kwargs={"length": 3}).mean_return == 12


@pytest.mark.parametrize("algo", ["gres", "gres-plus"])
def test_a_recurrent_policy_learns_what_needs_memory(train, algo):
    options = {"steps": 30_000, "turn_length": 2, "eval_episodes": 60, "hidden": 16, "brief_replay": True}
    assert train(algo, Recall, policy="recurrent", **options).mean_return == 1
    assert train(algo, Recall, **options).mean_return < 0.7


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("es", {"steps": 8000}),
        ("gres-plus", {"steps": 20_000, "turn_length": 2, "policy": "cnn"}),
        ("a2c", {"steps": 3000, "n_envs": 4}),
    ],
)
def test_a_convolutional_policy_learns_from_pixels(train, algo, options):
    run = train(algo, Spot, env_kwargs={"length": 4}, eval_episodes=30, **options)
    assert load(run.dir).architecture.kind == "cnn"
    assert run.mean_return > 3.6


@pytest.mark.parametrize(
    ("algo", "game", "options"),
    # In so few steps, Breakout gives members unequal returns, and Pong surely gives some step a reward.
    [
        ("gres", "Breakout", {"population": 8}),
        ("gres-plus", "Pong", {"population": 8, "group_size": 4, "turn_length": 5}),
    ],
)
def test_an_atari_game_trains_and_reloads(train, algo, game, options):
    pytest.importorskip("ale_py")
    wrappers, seen = ["GrayscaleObservation"], []
    run = train(algo, f"ALE/{game}-v5", steps=400, env_kwargs={"max_episode_steps": 100}, wrappers=wrappers, workers=1,
                eval_episodes=1, callbacks=[lambda now: seen.append(now.policy())], **options)  # fmt: skip
    frames = np.random.default_rng(0).integers(256, size=(20, 210, 160), dtype=np.uint8)
    assert (load(run.dir).predict(frames)[0] == seen[-1].predict(frames)[0]).all()
    assert (seen[0].parameters != seen[-1].parameters).any()
    assert evaluate(run.dir, episodes=1, wrappers=wrappers).episodes == 1


class Own(torch.nn.Module):
    def __init__(self, observation_space, outputs):
        super().__init__()
        self.register_buffer("projection", torch.randn(observation_space.shape[0], 6))
        self.head = torch.nn.Linear(6, outputs)

    def forward(self, observations):
        return self.head(torch.sin(observations @ self.projection))


@pytest.mark.parametrize("algo", ["gres", "gres-plus", "cem"])
def test_a_users_module_learns_and_reloads_with_its_buffers(train, algo):
    run = train(algo, "Echo-v0", steps=5000, policy=Own, turn_length=2, seed=5)
    assert run.mean_return == evaluate(run.dir, policy=Own, episodes=10).mean_return == 8
    with pytest.raises(GresError, match="--set policy=test_environments:Own"):
        load(run.dir)


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("ppo", "Pendulum-v1", {"rescale_actions": False, "normalise": True, "use_sde": True}),
        ("ppo", "CartPole-v1", {"activation": "relu", "normalise": False}),
        ("a2c", Spot, {}),
    ],
)
def test_a_saved_baseline_acts_as_stable_baselines3_does(train, algo, env, options):
    learners = []
    run = train(
        algo,
        env,
        steps=256,
        n_steps=64,
        learning_rate=0.01,
        callbacks=[lambda now: learners.append(now.policy.__self__)],
        **options,
    )
    model, policy = learners[-1]._model, load(run.dir)
    space = batch_space(policy.architecture.observations.space, 50)
    space.seed(0)
    observations = space.sample()
    seen = observations.reshape(50, -1) / (255 if env is Spot else 1)
    seen = model.env.normalize_obs(seen) if options.get("normalise") else seen
    np.testing.assert_allclose(policy.predict(observations)[0], model.predict(seen, deterministic=True)[0], atol=1e-4)


@pytest.mark.parametrize("algo", ["es", "a2c"])
def test_init_starts_from_a_saved_policy(train, algo):
    first = train("es", "CartPole-v1", steps=100_000, hidden="9")
    normalising = {"normalise": True, "learning_rate": 1e-5}
    assert (
        train(algo, "CartPole-v1", steps=100, init=first.dir, **normalising).mean_return > 0.9 * first.mean_return > 300
    )
    with pytest.raises(GresError, match="observation space"):
        train(algo, "Acrobot-v1", init=first.dir)


def test_a_run_resumes_after_the_one_it_started_from_is_gone(train):
    first = train("es", "Echo-v0", steps=3000)
    second = train("gres", "Echo-v0", steps=64, init=first.dir)
    shutil.rmtree(first.dir)
    assert resume(second.dir, steps=128).mean_return == 8


MIXED = spaces.Dict(
    where=spaces.Box(-5, 5, (2, 2), np.float64), mode=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("Pendulum-v1", {"policy": "toeplitz"}),
        (Masked, {"policy": "recurrent"}),
        (Spot, {}),
        ("CartPole-v1", {"policy": Own}),
        (lambda: AnySpaces(copy.deepcopy(MIXED), spaces.Tuple([MIXED, spaces.Box(0, 9, (2,), np.int64)])), {}),
    ],
)
def test_the_onnx_file_acts_as_predict_does_on_a_real_episode(train, env, options):
    from gres_gym.spaces.structure import leaves, pick

    run, module = (
        train("es", env, steps=1200, population=4, **options),
        options.get("policy") if env == "CartPole-v1" else None,
    )
    session, policy = onnxruntime.InferenceSession(export(run.dir, module)), load(run.dir, module)
    env = gym.make(env) if isinstance(env, str) else env()
    (observation, info), state, memory = env.reset(seed=0), None, np.zeros((1, 32), np.float32)
    for _ in range(3):
        values = [np.asarray(pick(observation, path), leaf.dtype)[None] for path, leaf in leaves(env.observation_space)]
        values += [memory, info["action_mask"][None] > 0] if info else []
        outputs = session.run(
            None, {spec.name: value for spec, value in zip(session.get_inputs(), values, strict=True)}
        )
        (action, state), memory = policy.predict(observation, state, action_mask=info.get("action_mask")), outputs[-1]
        for (path, _), output in zip(leaves(env.action_space), outputs, strict=False):
            np.testing.assert_allclose(output[0], pick(action, path), atol=1e-4)
        observation, _, _, _, info = env.step(action)


def test_predict_names_a_wrong_shape(train):
    with pytest.raises(GresError, match=r"shape \(3,\); pass \(4,\)"):
        load(train("es", "CartPole-v1", steps=100).dir).predict(np.zeros(3))
