import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from toys import Echo, weights

import gres_gym
from gres_gym import GresError, load, optimiser
from gres_gym.algorithms.arithmetic import Adam, centred_ranks, elite_weights, orthogonalised
from gres_gym.algorithms.trust_region_es import surrogate_gradient
from gres_gym.training import registry
from gres_gym.training.presets import preset_tasks

EVOLUTION = [name for name in registry.BUILT_IN if issubclass(registry.find_class(name), gres_gym.Method)]
OPTIMISERS = [name for name in EVOLUTION if name != "gres-plus"]
VARIANTS = [
    *((name, {}) for name in OPTIMISERS),
    ("gres", {"recombination": "elite", "sigma": 0.2}),
    ("cem", {"covariance": "full"}),
    ("cma-es", {"covariance": "diagonal"}),
    ("fd", {"estimator": "forward", "sigma": 0.1}),
    ("fd", {"estimator": "vanilla", "optimiser": "sgd", "learning_rate": 0.05, "population": 256}),
    ("fd", {"optimiser": "sgd", "learning_rate": 0.05, "orthogonal": True}),
    ("ars", {"top_directions": 4, "orthogonal": True}),
]
PEAK = np.array([1.0, -2.0, 0.5, 3.0, -1.0])


def bowl(x):
    return -np.sum((np.asarray(x) - PEAK) ** 2, axis=-1)


def optimise(search, function, generations):
    for _ in range(generations):
        search.tell(function(search.ask()))
    return search.parent


@pytest.mark.parametrize(("algo", "options"), VARIANTS)
def test_it_optimises_a_known_function_and_repeats_from_its_seed(algo, options):
    searches = [optimiser(algo, np.zeros(5), seed, decay_steps=8000, **options) for seed in (1, 1, 2)]
    ends = [optimise(search, bowl, 10) for search in searches]
    assert np.abs(optimise(searches[0], bowl, 300) - PEAK).max() < 0.3
    assert (ends[0] == ends[1]).all()
    assert (ends[0] != ends[2]).any()


@pytest.mark.parametrize(("algo", "options"), VARIANTS)
@pytest.mark.parametrize(
    "pattern", [[0.0], [-200.0], [1.0, 1.0, 1.0, 2.0], [np.nan, 1.0, np.inf, 2.0], [-np.inf], [np.nan]]
)
def test_it_survives_flat_tied_or_missing_fitness_and_still_learns(algo, options, pattern):
    search = optimiser(algo, np.zeros(5), **options)
    before = optimise(search, lambda members: np.resize(pattern, len(members)), 15)
    assert np.isfinite(before).all()
    assert bowl(optimise(search, bowl, 30)) > bowl(before)


@pytest.mark.parametrize(
    "algo", [name for name in registry.BUILT_IN if name not in ("sac", "td3")]
)  # Those need a Box.
def test_it_learns_a_tiny_task_and_repeats_from_its_seed(train, algo):
    quick = {
        "ppo": {"n_steps": 128, "learning_rate": 0.003},
        "dqn": {"hidden": 16, "gradient_steps": 1, "learning_rate": 0.01},
    }
    options = quick.get(algo, {})
    first, second = (train(algo, Echo, steps=5000 if algo in EVOLUTION else 1000, **options) for _ in range(2))
    assert first.mean_return == 8
    assert (weights(first) == weights(second)).all()


@pytest.mark.parametrize("algo", OPTIMISERS)
def test_it_learns_in_groups(train, algo):
    assert train(algo, Echo, steps=3000, group_size=4, turn_length=2).mean_return == 8


@pytest.mark.parametrize("algo", EVOLUTION)
def test_its_defaults_solve_cart_pole(train, algo):
    assert train(algo, "CartPole-v1", steps=500_000, eval_episodes=20).mean_return >= 475


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("fd", {"estimator": name, "group_size": size})
        for name in ("vanilla", "antithetic", "forward")
        for size in (1, 2)
    ]
    + [("orthogonal-es", {})],
)
def test_estimators_match_the_analytic_gradient(algo, options):
    search = optimiser(algo, np.add(PEAK, [0.3, -0.2, 0, 0.1, 0.4]), population=40_000, sigma=0.2, **options)
    members = search.ask()
    np.testing.assert_allclose(search.estimate(members, bowl(members)), [-0.6, 0.4, 0, -0.2, -0.8], atol=0.06)


def test_guided_es_estimates_the_gradient_times_its_covariance():
    guide, slope = np.array([0.6, 0.8, 0, 0, 0]), np.array([1.0, 0, 2, 0, -1])
    search = optimiser("guided-es", np.zeros(5), population=60_000, alpha=0.25, surrogate=lambda x: 7 * guide)
    members, covariance = search.ask(), 0.25 * np.eye(5) + 0.75 * 5 * np.outer(guide, guide)
    np.testing.assert_allclose(search.estimate(members, np.asarray(members) @ slope), covariance @ slope, atol=0.06)


def test_ars_takes_the_papers_step():
    search = optimiser("ars", np.zeros(5), population=12, top_directions=2, sigma=0.1, learning_rate=0.5)
    members = np.asarray(search.ask())
    returns = bowl(members).reshape(6, 2)
    top = np.argsort(-returns.max(1))[:2]
    search.tell(returns.ravel())
    step = sum((returns[k, 0] - returns[k, 1]) * members[2 * k] / 0.1 for k in top)
    np.testing.assert_allclose(search.parent, 0.5 / (2 * returns[top].std()) * step, atol=1e-5)


@pytest.mark.parametrize(("algo", "options"), [("cem", {}), ("gres", {"recombination": "elite"})])
def test_elite_methods_move_to_the_mean_of_the_best(algo, options):
    search = optimiser(algo, np.zeros(5), population=16, **options)
    members = np.asarray(search.ask())
    search.tell(bowl(members))
    np.testing.assert_allclose(search.parent, members[np.argsort(bowl(members))[-4:]].mean(0), atol=1e-6)


def test_cem_keeps_its_noise_floor_and_learns_a_correlation():
    search = optimiser("cem", np.zeros(2), covariance="full", population=200, noise_floor=0.1)
    optimise(search, lambda members: -np.abs(np.asarray(members) @ [1, -1]), 10)
    assert search.covariance[0, 1] > 0.5 * search.covariance[0, 0]
    assert np.linalg.eigvalsh(search.covariance).min() >= 0.1**2


def test_pgpe_clips_its_speed_and_narrows_the_sigma_that_matters():
    search = optimiser("pgpe", np.zeros(2), population=100, max_speed=0.15)
    for _ in range(60):
        before = search.parent
        optimise(search, lambda members: -((np.asarray(members)[:, 0] - 1) ** 2), 1)
        assert np.sqrt(np.mean((search.parent - before) ** 2)) < 0.15001
    assert search.sigma[0] < 0.7 * search.sigma[1]


def test_the_trust_region_gradient_matches_autograd():
    generator = torch.Generator().manual_seed(0)
    noise, advantages, moved = (torch.randn(shape, generator=generator) for shape in [(30, 6), (30, 1), (6,)])
    moved = (0.3 * moved).requires_grad_()
    ratios = (
        torch.distributions.Normal(moved, 1).log_prob(noise) - torch.distributions.Normal(0, 1).log_prob(noise)
    ).exp()
    torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).sum().backward()
    ours = surrogate_gradient(noise.numpy(), advantages.numpy()[:, 0], moved.detach().numpy(), 0.2)
    np.testing.assert_allclose(ours, moved.grad, atol=1e-5)


def test_cma_es_goes_separable_by_itself_and_says_so(train, caplog):
    run = train("cma-es", "MountainCar-v0", steps=64_000, hidden="32,32")
    assert "separable" in caplog.text
    assert run.steps > 57_600


def test_shared_arithmetic_matches_other_libraries():
    rng = np.random.default_rng(0)
    tied = rng.integers(5, size=21).astype(float)
    np.testing.assert_allclose(centred_ranks(tied), (scipy.stats.rankdata(tied) - 1) / 20 - 0.5, atol=1e-12)
    np.testing.assert_allclose(elite_weights(np.array([3.0, 1, 2, 2]), 0.5), [0.5, 0, 0.25, 0.25])

    rows = rng.standard_normal((7, 5), np.float32)
    gram = orthogonalised(rows)[:5] @ orthogonalised(rows)[:5].T
    np.testing.assert_allclose(gram, np.diag((rows[:5] ** 2).sum(1)), atol=1e-4)

    ours, position, theirs = Adam(np.zeros(5), 0.5), np.zeros(5), torch.zeros(5, requires_grad=True)
    adam = torch.optim.Adam([theirs], 0.1, betas=(0.5, 0.99), maximize=True)
    for gradient in rows:
        position, theirs.grad = position + ours.direction(gradient, 0.1), torch.tensor(gradient)
        adam.step()
    np.testing.assert_allclose(position, theirs.detach(), atol=1e-5)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_gres_reduced_to_es_is_es_bit_for_bit(train, backend):
    shared = {"steps": 10_000, "backend": backend}
    reduced = train("gres", "CartPole-v1", group_size=1, layering=False, recombination="gradient", **shared)
    assert (weights(reduced) == weights(train("es", "CartPole-v1", **shared))).all()


@pytest.mark.parametrize("recombination", ["gradient", "elite"])
@pytest.mark.parametrize("options", [{}, {"group_size": 1, "population": 2}, {"group_size": 3}, {"group_size": 7}])
def test_under_layering_every_layer_moves(train, recombination, options):
    seen = []
    run = train("gres", "Pendulum-v1", steps=20_000, hidden="8,8,8,8", layering=True, recombination=recombination,
                callbacks=[lambda now: seen.append(now.policy().parameters)], **options)  # fmt: skip
    layers = np.split(seen[-1] - seen[0], load(run.dir).architecture.network.bounds[1:-1])
    assert [layer.any() for layer in layers] == [True] * 5
    assert f'"group_size": {options.get("group_size", 5)}' in (run.dir / "run.json").read_text()


def test_members_without_a_turn_do_not_steer_the_search(train):
    """Rewards are negative and an episode is one turn long, so three members in four score zero."""
    for recombination in ("gradient", "elite"):
        run = train(
            "gres",
            Echo,
            env_kwargs={"offset": -2},
            steps=6000,
            turn_length=8,
            credit="own",
            recombination=recombination,
        )
        assert run.mean_return == -8


def test_the_headline_command_swings_the_pendulum_up(train):
    env = gym.make("Pendulum-v1")
    env.reset(seed=0)
    assert evaluate_policy(load(train("gres", "Pendulum-v1", preset=True).dir), env, 100, warn=False)[0] > -200


@pytest.mark.parametrize(("env", "threshold"), [("MountainCarContinuous-v0", 90), ("Acrobot-v1", -100)])
@pytest.mark.parametrize("layering", [False, True])
@pytest.mark.parametrize("recombination", ["gradient", "elite"])
def test_gres_solves_the_papers_classic_tasks(train, env, threshold, layering, recombination):
    run = train(
        "gres",
        env,
        preset=True,
        seed=1,
        layering=layering,
        recombination=recombination,
        eval_episodes=50,
        validation_episodes=10,
    )
    assert run.mean_return >= threshold


@pytest.mark.parametrize("algo", list(registry.BUILT_IN))
def test_presets_are_valid_and_name_real_envs(algo):
    from gres_gym.algorithms.settings import validate
    from gres_gym.training.presets import find_preset

    for env_id in preset_tasks(algo):
        preset = find_preset(algo, gym.spec(env_id).id)
        resolved = validate(registry.find(algo).Settings, preset.settings).model_dump(mode="json")
        assert preset.settings.items() <= resolved.items()
        assert preset.steps > 0


def test_ask_and_tell_misuse_is_named():
    search = optimiser("es", np.zeros(3))
    with pytest.raises(GresError, match="follows ask"):
        search.tell([1.0])
    search.ask()
    with pytest.raises(GresError, match="32 numbers"):
        search.tell([1.0])
    with pytest.raises(GresError, match="ppo learns from"):
        optimiser("ppo", np.zeros(3))
