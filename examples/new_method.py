"""A new method in one file. From a shell: gres-gym train --algo new_method:SignES --env CartPole-v1"""

import numpy as np

from gres_gym import EpisodeSettings, Method, register, train


class SignSettings(EpisodeSettings):
    step: float = 0.1
    """How far every weight moves in a generation."""


@register("sign-es")
class SignES(Method):
    """Moves each weight a fixed step, in the direction that recent generations vote for."""

    Settings = SignSettings

    def setup(self):
        self.votes = np.zeros_like(self.parent)  # Arrays made here are checkpointed.

    def update(self, population, fitness):
        plus, minus = population.pairs(fitness)
        self.votes = 0.5 * self.votes + population.combine_pairs(np.sign(plus - minus))
        self.parent = self.parent + self.settings.step * np.sign(self.votes)


if __name__ == "__main__":
    print("return:", train("sign-es", "CartPole-v1", steps=300_000, settings={"step": 0.2}).mean_return)
