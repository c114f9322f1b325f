"""What a Stable-Baselines3 user brings along: models, VecEnvs and habits."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from jupyter_client.manager import start_new_kernel
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from test_baselines import QUICK, Aim, MaskedByMethod, Reporting
from toys import AnySpaces, Echo, Masked, Recall

import gres_gym
from gres_gym import GresError, compare, evaluate, export, from_sb3, load, resume

VECTOR, LOPSIDED = spaces.Box(-30, 50, (3,)), spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
MIXED = spaces.Dict(a=VECTOR, b=spaces.MultiDiscrete([2, 3]), c=spaces.Box(0, 100, (2, 2)), d=spaces.Discrete(3))


def scrambled(kind, seen, acted, normalising=None, network=None, **options):
    """A model whose every weight matters, and the VecNormalize around its env, if any."""
    env = DummyVecEnv([lambda: AnySpaces(seen, acted)])
    if normalising is not None:
        env = VecNormalize(env, **normalising)
        env.seed(0)
        for _ in range(5):
            env.reset()
    options |= {"buffer_size": 10} if kind in (SAC, TD3, DQN) else {}
    policy = "MultiInputPolicy" if isinstance(seen, spaces.Dict) else "MlpPolicy"
    model = kind(policy, env, seed=0, policy_kwargs={"net_arch": [12, 7]} | (network or {}), **options)
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
    return model, model.get_vec_normalize_env()


@pytest.mark.parametrize(
    ("kind", "seen", "acted", "options"),
    [
        (PPO, VECTOR, LOPSIDED, {"normalising": {"clip_obs": 1.5}}),
        (PPO, VECTOR, LOPSIDED, {"use_sde": True, "network": {"squash_output": True}}),
        (PPO, MIXED, spaces.MultiDiscrete([3, 2]), {"normalising": {"norm_obs_keys": ["a"]}}),
        (PPO, spaces.Box(0, 255, (7, 5, 3), np.uint8), spaces.MultiDiscrete([4] * 6), {}),
        (A2C, spaces.Discrete(9), spaces.MultiBinary(3), {"network": {"net_arch": {"pi": [], "vf": [5]}}}),
        (SAC, VECTOR, LOPSIDED, {"normalising": {}}),
        (SAC, VECTOR, LOPSIDED, {"use_sde": True}),
        (TD3, VECTOR, LOPSIDED, {"normalising": {"norm_obs": False}, "network": {"activation_fn": torch.nn.Tanh}}),
        (DQN, MIXED, spaces.Discrete(4), {}),
    ],
)
def test_a_loaded_model_becomes_a_policy_with_the_same_actions(kind, seen, acted, options):
    model, normaliser = scrambled(kind, seen, acted, **options)
    model.save("model.zip")
    policy, batch = from_sb3(kind.load("model.zip"), normaliser), batch_space(seen, 60)
    batch.seed(1)
    observations = batch.sample()
    theirs = model.predict(normaliser.normalize_obs(observations) if normaliser else observations, deterministic=True)
    assert len(np.unique(theirs[0], axis=0)) > 1
    np.testing.assert_allclose(policy.predict(observations)[0], theirs[0], atol=1e-4)
    assert from_sb3(model).acts_like(policy)
    assert evaluate(policy, env=lambda: AnySpaces(seen, acted), episodes=2).episodes == 2


def test_a_maskable_model_keeps_its_need_for_masks():
    model = scrambled(MaskablePPO, VECTOR, spaces.Discrete(4))[0]
    policy, observation = from_sb3(model), np.float32([1, 2, 3])
    mask = np.arange(4) != model.predict(observation, deterministic=True)[0]
    theirs = model.predict(observation, deterministic=True, action_masks=mask)[0]
    assert policy.predict(observation, action_mask=mask)[0] == theirs
    with pytest.raises(GresError, match="trained with action masks"):
        policy.predict(observation)


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 1 - super()._predict(observation, deterministic)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ["model.zip"], r"never opens.*PPO.load\('model.zip'\)"),
        (lambda: [PPO("MlpPolicy", Echo()), "vec.pkl"], "VecNormalize.load"),
        (lambda: [PPO("MlpPolicy", Echo()).policy], "give a Stable-Baselines3 model"),
        (lambda: [PPO("MlpPolicy", Echo(), policy_kwargs={"activation_fn": torch.nn.ELU})], "Linear, ELU"),
        (lambda: [PPO(Contrary, Echo())], "other actions"),
        (lambda: [RecurrentPPO("MlpLstmPolicy", Echo())], "recurrent"),
        (lambda: [PPO("MlpPolicy", Echo()), scrambled(PPO, VECTOR, LOPSIDED, {})[1]], "not for the model"),
    ],
)
def test_what_cannot_be_converted_is_refused(make, message):
    with pytest.raises(GresError, match=message):
        from_sb3(*make())


@pytest.mark.parametrize(
    ("kind", "algo"), [(PPO, "gres-plus"), (PPO, "sac"), (SAC, "es"), (SAC, "ppo"), (SAC, "td3"), (DQN, "dqn")]
)
def test_fine_tuning_starts_from_the_models_own_actions(train, kind, algo):
    """Also across algorithms that clip their outputs and those that squash them."""
    acted, taken = spaces.Discrete(4) if kind is DQN else LOPSIDED, []
    start = from_sb3(scrambled(kind, VECTOR, acted, {"clip_obs": 1.5})[0])

    class Noting(AnySpaces):
        def reset(self, **options):
            self.seen, info = super().reset(**options)
            return self.seen, info

        def step(self, action):
            taken.append((self.seen, action))
            self.seen, *rest = super().step(action)
            return self.seen, *rest

    still = {
        "ppo": {"n_steps": 64, "log_std_init": -20},
        "td3": {"learning_starts": 0, "noise_std": 0, "batch_size": 2},
        "dqn": {"learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0},
        "es": {"sigma": 1e-6},
    }
    first, options = [], {"learning_rate": 1e-9, "steps": 2000, "workers": 1} | still.get(algo, {})
    stop = [lambda now: first.extend([now.policy(), taken[-now.steps :]]) or False]
    run = train(algo, lambda: Noting(VECTOR, acted), init=start, callbacks=stop, **options)
    observations, actions = map(np.array, zip(*first[1], strict=True))
    for policy in (first[0], load(run)):  # The normaliser has moved a little.
        np.testing.assert_allclose(policy.predict(observations)[0], start.predict(observations)[0], atol=0.05)
    if algo in still:  # Without noise, these are also the actions that training took.
        np.testing.assert_allclose(actions, start.predict(observations)[0], atol=0.02)


def test_a_converted_policy_is_exported():
    policy, observations = from_sb3(scrambled(TD3, VECTOR, LOPSIDED, {})[0]), np.float32([[1, 2, 3], [-9, 0, 40]])
    exported = onnxruntime.InferenceSession(export(policy, out="td3.onnx")).run(None, {"observation": observations})
    np.testing.assert_allclose(exported[0], policy.predict(observations)[0], atol=1e-4)


@pytest.mark.parametrize("algo", ["gres-plus", "ppo"])
def test_a_vec_env_trains_without_its_vec_normalize_and_gets_it_back(train, algo):
    normaliser = VecNormalize(DummyVecEnv([Reporting] * 4))
    env, seen = VecMonitor(normaliser), []
    options = {"steps": 1024, **QUICK[algo]} if algo in QUICK else {"steps": 6000, "turn_length": 2}
    run = train(algo, env, callbacks=[lambda now: seen.append(now.metrics)], **options)
    assert (run.mean_return, run.termination_rate, run.success_rate, seen[-1]["info/clock"]) == (8, 1, 1, 8)
    assert "VecNormalize left out" in run.notes[-1]
    assert evaluate(load(run), env=Echo, episodes=5).mean_return == 8
    assert env.venv is normaliser
    assert normaliser.obs_rms.count < 1


def test_a_vec_envs_other_wrappers_stay(train):
    def make():
        return VecFrameStack(VecNormalize(make_vec_env(Recall, 8)), 4)

    assert train("es", make, steps=3000, eval_episodes=20).mean_return == 1


@pytest.mark.parametrize("make", [Masked, MaskedByMethod])
def test_a_vec_envs_masks_are_obeyed(train, make):
    assert load(train("gres-plus", DummyVecEnv([make] * 3), steps=600, turn_length=2)).masked


def test_a_vec_env_in_processes_gives_its_id_and_time_limit_and_scores_as_one_env_does(train):
    def make():  # A spec with a lambda in it cannot leave its process.
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1", max_episode_steps=9), lambda reward: reward)

    env = SubprocVecEnv([make] * 2, start_method="fork")
    run = train("es", env, steps=600)
    assert (run.env, run.episode_cap, run.mean_length, run.termination_rate) == ("Pendulum-v1", None, 9, 0)
    alone = evaluate(load(run), env=make, episodes=4).returns
    assert evaluate(load(run), env=env, episodes=4).returns == pytest.approx(alone)
    env.close()


def test_a_run_knows_its_vec_env_from_another(train):
    run = train("es", make_vec_env(Echo, 2), steps=600)
    with pytest.raises(GresError, match="another env"):
        resume(run, steps=1200, env=make_vec_env(Echo, 2, env_kwargs={"length": 5}))
    assert resume(run, steps=1200, env=make_vec_env(Echo, 2)).steps > run.steps


def test_a_factory_that_returns_one_vec_env_is_not_taken_for_two(train):
    env, seen = make_vec_env(Echo, 2), []
    train("a2c", lambda: env, steps=400, watch=True, callbacks=[lambda now: seen.append(now.metrics["episode_length"])])
    assert {round(length, 6) for length in seen if length} == {8}


def make_aim():
    return Aim()


@pytest.mark.parametrize("name", ["test_sb3_users:make_aim", "test_baselines:Aim"])
def test_an_env_is_named_by_its_factory_or_class(train, name):
    assert train("es", name, steps=300).mean_length == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gres_gym.train(env="highway-fast-v0"), "my_module:highway-fast-v0"),
        (lambda: gres_gym.train("Battery-v0"), r"first argument is the algorithm.*train\(env='Battery-v0'\)"),
        (lambda: gres_gym.train(env="Echo-v0", init="model.zip"), r"(?s)load\('model.zip'\).*init=gres_gym.from_sb3"),
        (lambda: gres_gym.train(env="Echo-v0", init=PPO("MlpPolicy", Echo())), "from_sb3"),
    ],
)
def test_errors_point_the_way(call, message):
    with pytest.raises(GresError, match=message):
        call()


def test_compare_takes_a_list_of_seeds():
    found = compare("es", "Echo-v0", seeds=[7, 3], steps=300, cores=1)
    assert [entry.run.seed for entry in found.rows[0].entries] == [3, 7]


class Unseen(Echo):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        raise RuntimeError("no GL context")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lack a display")
def test_a_video_that_fails_costs_no_score_and_names_the_fix(train, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    score = evaluate(train("es", Unseen, steps=3000), env=Unseen, video="episode.mp4")
    assert (score.mean_return, score.video, list(Path().glob("*.mp4"))) == (8, None, [])
    assert "no GL context" in score.notes[-1]
    assert "xvfb-run" in score.notes[-1]


@pytest.mark.slow
def test_a_notebook_shows_progress_and_then_a_table_with_its_curve(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    manager, client = start_new_kernel(startup_timeout=120)

    def cell(code):
        """The HTML of each progress update, and of the cell's value."""
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=240)["content"]
        assert reply["status"] == "ok", json.dumps(reply)
        kinds = ("update_display_data", "execute_result")
        return [[x["content"]["data"]["text/html"] for x in messages if x["msg_type"] == kind] for kind in kinds]

    try:
        cell("from gres_gym import *; from toys import Echo; Odd = type('<b>x', (Echo,), {})")
        updates, (page,) = cell("train('es', Odd, steps=3000, watch=True, workers=1)")
        assert "steps/s" in "".join(updates)
        assert "evaluating the policy" in "".join(updates)
        assert "<td>es</td><td>&lt;b&gt;x</td><td>8</td>" in page
        updates, (comparison,) = cell("compare(['es', 'ars'], Odd, seeds=1, steps=600, cores=1)")
        assert "1 of 2 runs" in "".join(updates)
        assert "<td>ars</td>" in comparison
        assert all("data:image/png" in html and "<b>" not in html for html in (page, comparison))
        assert cell("train('es', Odd, steps=600, progress=False);") == [[], []]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
