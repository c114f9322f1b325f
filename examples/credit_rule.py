"""A credit rule of your own: a function from one group's scores to its members' fitness."""

from gres_gym import train


def mostly_team(scores):
    return 0.25 * scores + 0.75 * scores.mean()


run = train("gres", "CartPole-v1", steps=200_000, preset=False, settings={"credit": mostly_team})
print("return:", run.mean_return)
