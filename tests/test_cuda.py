"""Every method and every kind of env on CUDA: on the machine's GPU, or else on a stand-in."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from cuda_stand_in import any_gpu, cuda_stand_in
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from test_environments import Own
from test_methods import EVOLUTION
from test_rollout import NEEDS_GPU
from toys import Echo, Masked, Spoiled, Spot, weights

from gres_gym import GresError, export, load, resume
from gres_gym.population import torch_bank
from gres_gym.runs.folder import RunFolder
from gres_gym.study.pool import pinned, runs_at_once
from gres_gym.training.experiment import resolve
from gres_gym.training.request import Request


@pytest.fixture
def gpu(caplog):
    with any_gpu() as found:
        yield found
    assert not [record for record in caplog.get_records("call") if "steps are slower" in record.message]


def test_the_stand_in_refuses_what_cuda_refuses_and_counts_the_waits(gpu):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    for misuse in (there.numpy, lambda: there + here, lambda: there * np.ones(3), lambda: there.int() @ there.int()):
        with pytest.raises((TypeError, RuntimeError)):
            misuse()
    assert ((there * 2)[1:].device.type, gpu.syncs) == ("cuda", 0)
    assert (there.sum().item(), there.cpu().numpy().sum(), len(there[there > 0]), gpu.syncs) == (3, 3, 3, 3)


@pytest.mark.parametrize(
    ("algo", "options"),
    [*((algo, {}) for algo in EVOLUTION), ("gres", {"layering": True}), ("gres", {"recombination": "elite"})],
)
def test_every_method_makes_the_cpus_updates_on_a_compiled_env(train, caplog, algo, options):
    shared = {"steps": 700, "env_kwargs": {"max_episode_steps": 10}, "population": 24, "hidden": "8,8", **options}
    shared |= {"turn_length": 1, "decay_steps": 10**6}
    expected = weights(train(algo, "Pendulum-v1", **shared))
    with any_gpu() as gpu:
        run = train(algo, "Pendulum-v1", device="cuda", **shared)
    assert (run.device, gpu.operations > 300, caplog.text) == ("cuda", True, "")
    np.testing.assert_allclose(weights(run), expected, atol=0.05 if algo == "gres-plus" else 5e-3)


class OnTheGpu(gym.vector.VectorWrapper):
    def _there(self, values):
        return torch.as_tensor(values, device="cuda")

    def _info(self, info):
        finals = [np.zeros(1, np.float32) if x is None else x for x in info.get("final_obs", ())]
        kept = {"action_mask": info["action_mask"]} if "action_mask" in info else {}
        return {key: self._there(x) for key, x in (kept | ({"final_obs": np.stack(finals)} if finals else {})).items()}

    def reset(self, *, seed=None, options=None):
        observations, info = self.env.reset(seed=seed)
        return self._there(observations), self._info(info)

    def step(self, actions):
        assert actions.device.type == "cuda"
        *outcome, info = self.env.step(actions.cpu().numpy())
        return *map(self._there, outcome), self._info(info)


KINDS = {
    "gymnasium": (lambda: Echo, {}),
    "live": (Echo, {}),
    "masked": (lambda: Masked, {"policy": "recurrent", "action_noise": 0.1}),
    "pixels": (lambda: Spot, {}),
    "module": (lambda: Echo, {"policy": Own}),
    "numpy vector": (lambda: SyncVectorEnv([Masked] * 4), {"action_noise": 0.1}),
    "gpu vector": (lambda: OnTheGpu(SyncVectorEnv([Masked] * 4)), {"policy": "recurrent", "action_noise": 0.1}),
    "same step": (lambda: OnTheGpu(SyncVectorEnv([Echo] * 4, autoreset_mode=AutoresetMode.SAME_STEP)), {}),
    "faulty": (lambda: OnTheGpu(SyncVectorEnv([lambda: Spoiled(0.02)] * 4)), {}),
}


@pytest.mark.parametrize(
    ("kind", "algo"),
    [*product(KINDS, ["gres", "gres-plus"]), *product(["gymnasium", "numpy vector", "same step"], ["cem"])],
)
def test_every_kind_of_env_trains_resumes_and_deploys(train, gpu, algo, kind):
    make, options = KINDS[kind]
    env, module, seen = make(), options.get("policy") if kind == "module" else None, []
    small = {
        "brief_replay": True,
        "steps": 130,
        "turn_length": 2,
        "population": 8,
        "group_size": 8 if kind == "live" and algo == "gres-plus" else 2,
    }
    run = train(algo, env, device="cuda", callbacks=[lambda now: seen.append(now.policy())], **small, **options)
    longer = resume(run, env=env, steps=260, settings={"policy": module} if module else {})
    assert (longer.device.startswith("cuda"), longer.steps > run.steps, gpu.operations > 500) == (True, True, True)
    assert not seen[-1].acts_like(seen[0])
    for policy in (seen[-1], load(run, module)):
        space = policy.architecture.observations.space
        action = policy.predict(space.sample(), action_mask=np.ones(policy.architecture.actions.outputs))[0]
        assert policy.architecture.actions.space.contains(action)


@pytest.mark.parametrize("algo", ["gres", "gres-plus"])
def test_a_seed_gives_one_policy_on_the_gpu_also_after_a_resume(train, gpu, algo):
    options = {"env_kwargs": {"max_episode_steps": 10}, "population": 16, "turn_length": 2, "decay_steps": 640}
    options |= {"brief_replay": True}
    whole, half = (train(algo, "Pendulum-v1", device="cuda", steps=n, hidden="8", **options) for n in (640, 320))
    parents = [RunFolder(run.dir).checkpoint()[1]["learner.method.parent"] for run in (whole, resume(half, steps=640))]
    assert parents[0][-9:].any() and (parents[0] == parents[1]).all()


@NEEDS_GPU
@pytest.mark.parametrize("algo", ["ppo", "a2c", "dqn", "sac", "td3"])
def test_the_baselines_train_and_resume_on_the_gpu(train, algo):
    env = "Pendulum-v1" if algo in ("sac", "td3") else "CartPole-v1"
    run = train(algo, env, device="cuda", steps=4096 if algo == "ppo" else 300)
    longer = resume(run, steps=2 * run.steps)
    assert (longer.device, longer.steps) == ("cuda", 2 * run.steps)
    assert gym.make(env).action_space.contains(load(run).predict(gym.make(env).reset()[0])[0])


@NEEDS_GPU
@pytest.mark.parametrize("algo", ["es", "gres-plus"])
def test_a_jax_simulator_on_the_gpu_is_learnt_there(train, algo):
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    env = gym.make_vec("phys2d/CartPole-v1", 64, max_episode_steps=50)
    run = train(algo, env, steps=20_000)
    assert run.device.startswith("cuda") and run.mean_return > 40


def test_a_policy_from_the_gpu_exports_without_one(train):
    with any_gpu():
        run = train("es", Spot, device="cuda", steps=64, population=4)
    assert export(run).stat().st_size > 1000


@pytest.mark.parametrize(("algo", "options"), [("es", {}), ("gres", {}), ("gres", {"layering": True})])
@pytest.mark.parametrize("kind", ["compiled", "vector"])
def test_a_generation_waits_for_the_device_once(train, gpu, algo, options, kind):
    class Level(gym.vector.VectorEnv):
        num_envs, max_episode_steps, metadata = 8, 80, {"autoreset_mode": AutoresetMode.SAME_STEP}
        single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            self.clock = 0
            return torch.ones((8, 1), device="cuda"), {}

        def step(self, actions):
            self.clock += 1
            ended = torch.full((8,), self.clock == 80, device="cuda")
            return actions, actions[:, 0], ended & False, ended, {}

    env, waits = (
        {"env": Level()} if kind == "vector" else {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 80}},
        [],
    )

    def note(now):
        waits.append(gpu.syncs)
        return now.generation < 4

    train(algo, **env, device="cuda", steps=10**8, checkpoint_seconds=1e6, callbacks=[note], **options)
    assert np.diff(waits).tolist() == [1, 1, 1]


def test_gymnasium_envs_share_one_batch_on_a_gpu(train, gpu, monkeypatch):
    act, widths = torch_bank.TorchBank.act, set()
    monkeypatch.setattr(torch_bank.TorchBank, "act", lambda bank, x, *rest: widths.add(len(x)) or act(bank, x, *rest))
    train("es", Echo, device="cuda", steps=400, population=48)
    assert max(widths) == 48


def test_a_gpu_without_triton_runs_uncompiled(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for has_triton in (False, True):
        monkeypatch.setattr(torch_bank, "find_spec", lambda name, found=has_triton: found or None)
        assert torch_bank.can_compile("cuda") == has_triton


def test_the_memory_check_asks_the_device_that_will_hold_the_weights(train):
    with cuda_stand_in(free_bytes=10**8), pytest.raises(GresError, match=r"GiB on cuda.*4,096 lanes"):
        train("es", gym.make_vec("CartPole-v1", 4096), device="cuda", hidden="48,48,48")


def test_runs_that_auto_puts_on_a_gpu_go_one_at_a_time(gpu):
    for hidden, at_once in (("8", 4), ("2000,2000", 1)):
        with resolve(Request("es", "Pendulum-v1", settings={"hidden": hidden}, workers=1)) as experiment:
            assert runs_at_once([pinned(experiment, "auto")], cores=4) == at_once
