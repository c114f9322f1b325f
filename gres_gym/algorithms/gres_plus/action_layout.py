"""Actions as the action critic sees them: a Box's numbers are inputs to it, and a choice's options are outputs."""

import numpy as np

from gres_gym.kernels.replay import fill_regrets
from gres_gym.spaces.actions import CENTRE, FIRST_OUTPUT, LOW, OPTIONS, REACH, ActionCodec


class ActionLayout:
    def __init__(self, codec: ActionCodec) -> None:
        counts = codec.slots[:, OPTIONS].astype(int)
        slot_of = np.repeat(np.arange(len(counts)), np.maximum(counts, 1))
        numbers, options = np.flatnonzero(~codec.is_choice), np.flatnonzero(codec.is_choice)
        self.numbers, self.options = numbers, options
        """Which of the policy's outputs are a Box's numbers, and which are options."""
        self.limits = codec.output_limits()[:, numbers]
        self._order = np.argsort(np.concatenate([numbers, options]))

        self._number_slots, self._option_slots = slot_of[numbers], slot_of[options]
        boxes, choices = codec.slots[slot_of[numbers]], codec.slots[slot_of[options]]
        self._centres, self._reaches = boxes[:, CENTRE], boxes[:, REACH].clip(1e-30)
        self._option_values = choices[:, LOW] + options - choices[:, FIRST_OUTPUT]
        self._shares = (1 / choices[:, OPTIONS]).astype(np.float32)

        self._edges = np.append(0, np.cumsum(counts[counts > 0]))  # Where each choice's options start and end.

    def encode(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From slot values, the numbers in the units of the policy's outputs, and 1 for each option that was taken."""
        numbers = (actions[:, self._number_slots] - self._centres) / self._reaches
        taken = actions[:, self._option_slots] == self._option_values
        return np.astype(numbers, np.float32), np.astype(taken, np.float32)

    def clipped(self, numbers: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(numbers, self.limits[0]), self.limits[1])

    def joined(self, numbers: np.ndarray, options: np.ndarray) -> np.ndarray:
        """The two side by side, in the order of the policy's outputs."""
        return np.concat([numbers, options], axis=1)[:, self._order]

    def readout(self, taken: np.ndarray) -> np.ndarray:
        """Weights on the critic's outputs: the state's value, plus each choice's advantage over its mean option."""
        return np.concat([np.ones((*taken.shape[:-1], 1), np.float32), taken - self._shares], axis=-1)

    def regrets(self, outputs: np.ndarray, forbidden: np.ndarray) -> np.ndarray:
        """From the critic's outputs, how far each option falls short of the best one that its choice allows."""
        stack = outputs.reshape(-1, *outputs.shape[-2:])
        regrets = np.empty((len(stack), *forbidden.shape), outputs.dtype)
        fill_regrets(stack, forbidden, self._edges, regrets)
        return regrets.reshape(*outputs.shape[:-1], -1)

    def best_values(self, outputs: np.ndarray, forbidden: np.ndarray) -> np.ndarray:
        """From the critic's outputs, the value with the best allowed option in every choice."""
        if not len(self.options):
            return outputs[..., 0]
        return outputs[..., 0] + self.regrets(outputs, forbidden) @ self._shares
