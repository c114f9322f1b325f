"""Your own torch module as the policy. The bank runs it for many members at once."""

from torch import nn

from gres_gym import load, train


class Gated(nn.Module):
    def __init__(self, observation_space, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.GLU(), nn.Linear(8, outputs))

    def forward(self, observations):
        return self.body(observations)


run = train("es", "CartPole-v1", steps=60_000, preset=False, settings={"policy": Gated, "eval_episodes": 10})
policy = load(run.dir, policy=Gated)  # A run folder holds no code, so the module is named again.
print("action:", policy.predict([0, 0, 0.1, 0])[0])
print("return:", run.mean_return)
