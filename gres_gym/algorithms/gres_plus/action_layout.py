"""Actions as the action critic sees them: a Box's numbers are inputs to it, and a choice's options are outputs."""

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.spaces.actions import CENTRE, FIRST_OUTPUT, LOW, OPTIONS, REACH, ActionCodec, mask_bias


class ActionLayout:
    def __init__(self, codec: ActionCodec, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        counts = codec.slots[:, OPTIONS].astype(int)
        slot_of = np.repeat(np.arange(len(counts)), np.maximum(counts, 1))
        numbers, options = np.flatnonzero(~codec.is_choice), np.flatnonzero(codec.is_choice)
        self.numbers, self.options = like(reference, numbers), like(reference, options)
        """Which of the policy's outputs are a Box's numbers, and which are options."""
        self.limits = like(reference, codec.output_limits()[:, numbers])
        self._order = like(reference, np.argsort(np.concatenate([numbers, options])))

        self._number_slots, self._option_slots = like(reference, slot_of[numbers]), like(reference, slot_of[options])
        boxes, choices = codec.slots[slot_of[numbers]], codec.slots[slot_of[options]]
        self._centres, self._reaches = like(reference, boxes[:, CENTRE]), like(reference, boxes[:, REACH].clip(1e-30))
        self._option_values = like(reference, choices[:, LOW] + options - choices[:, FIRST_OUTPUT])
        self._shares = like(reference, (1 / choices[:, OPTIONS]).astype(np.float32))

        # One row of options for each choice. Short rows repeat their last, which changes no maximum.
        counts = counts[counts > 0, None]
        rivals = np.cumsum(counts)[:, None] - counts + np.minimum(np.arange(counts.max(initial=1)), counts - 1)
        self._rivals = like(reference, rivals)
        self._choice_of = like(reference, np.repeat(np.arange(len(counts)), counts[:, 0]))

    def encode(self, actions: Array) -> tuple[Array, Array]:
        """From slot values, the numbers in the units of the policy's outputs, and 1 for each option that was taken."""
        xp = namespace(actions)
        numbers = (actions[:, self._number_slots] - self._centres) / self._reaches
        taken = actions[:, self._option_slots] == self._option_values
        return xp.astype(numbers, xp.float32), xp.astype(taken, xp.float32)

    def clipped(self, numbers: Array) -> Array:
        xp = namespace(numbers)
        return xp.minimum(xp.maximum(numbers, self.limits[0]), self.limits[1])

    def joined(self, numbers: Array, options: Array) -> Array:
        """The two side by side, in the order of the policy's outputs."""
        return namespace(numbers).concat([numbers, options], axis=1)[:, self._order]

    def readout(self, taken: Array) -> Array:
        """Weights on the critic's outputs: the state's value, plus each choice's advantage over its mean option."""
        xp = namespace(taken)
        ones = xp.ones((len(taken), 1), dtype=taken.dtype, device=taken.device)
        return xp.concat([ones, taken - self._shares], axis=1)

    def regrets(self, outputs: Array, forbidden: Array) -> Array:
        """From the critic's outputs, how far each option falls short of the best one that its choice allows."""
        advantages = outputs[..., 1:]
        best = namespace(outputs).max((advantages + mask_bias(~forbidden))[..., self._rivals], axis=-1)
        # A mask that allows nothing must not make a value of −1e30.
        return namespace(outputs).where(best > -1e29, best, 0.0)[..., self._choice_of] - advantages

    def best_values(self, outputs: Array, forbidden: Array) -> Array:
        """From the critic's outputs, the value with the best allowed option in every choice."""
        if not len(self.options):
            return outputs[..., 0]
        return outputs[..., 0] + self.regrets(outputs, forbidden) @ self._shares
