"""Better seeded resets for two of the common envs. Neither changes the task."""

from typing import Any

import gymnasium as gym
import numpy as np

from gres_gym import internals


class QuickAtariReset(gym.Wrapper):
    """A seeded reset of ale-py's reloads the ROM, at twenty times the cost. This restores the loaded console."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._loaded: bytes | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            game: Any = self.unwrapped
            if self._loaded is None:
                game.seed_game(0)
                game.load_game()
                self._loaded = game.clone_state(include_rng=True).serialize()
            game.np_random = np.random.default_rng(seed)
            game.restore_state(internals.reseeded_atari_state(self._loaded, game.np_random))
        return self.env.reset(options=options)


class FreshWorld(gym.Wrapper):
    """BipedalWalker keeps its Box2D world, whose history changes the order of contacts, and so the next episode."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        walker: Any = self.unwrapped
        if seed is not None and walker.terrain:
            walker.world.contactListener = None
            for body in (*walker.terrain, walker.hull, *walker.legs):
                walker.world.DestroyBody(body)
            walker.world, walker.terrain = type(walker.world)(), []
        return self.env.reset(seed=seed, options=options)


BY_CLASS = {"ale_py.env.AtariEnv": QuickAtariReset, "gymnasium.envs.box2d.bipedal_walker.BipedalWalker": FreshWorld}


def with_better_reset(env: Any) -> Any:
    wrapper = BY_CLASS.get(f"{type(env).__module__}.{type(env).__name__}")
    return wrapper(env) if wrapper else env
