"""The probabilities of new sequences under a machine, with room for what it has never seen."""

import math
import sys

import numpy as np

from mmljax.searches.automata.moves import Machine, arrivals
from mmljax.searches.automata.sequences import END

# A new symbol is taken for one of as many as Unicode has. So its name does not matter, and yet the
# probabilities of all strings sum to at most 1.
NEW_SYMBOLS = sys.maxunicode + 1


def arc_probabilities(counts: np.ndarray) -> np.ndarray:
    """The posterior means, under the uniform prior on each state's arcs."""
    weights = counts + (counts > 0)
    return weights / weights.sum(1, keepdims=True)


class Predictor:
    """A state may escape to any code for which it has no arc. The last code stands for every new symbol.

    Attributes:
        by_arc, by_escape: The probability of each code in each state. One of the two is 0.
        landings: For each code, the probability of each state after an escape.
    """

    def __init__(self, machine: Machine) -> None:
        counts = np.pad(machine.counts, ((0, 0), (0, 1)))
        self.targets = np.pad(machine.targets, ((0, 0), (0, 1)))
        # As Good and Turing found, what is unseen is about as likely as all that was seen just once.
        unseen = 1 + (counts == 1).sum(1, keepdims=True)
        escape = unseen / (unseen + (counts + (counts > 0)).sum(1, keepdims=True))
        frequencies = counts.sum(0)
        frequencies[-1] = 1 + (frequencies[END + 1 :] == 1).sum()
        lacking = frequencies * (counts == 0)
        self.by_arc = (1 - escape) * arc_probabilities(counts)
        self.by_escape = escape * lacking / lacking.sum(1, keepdims=True)
        self.by_escape[:, -1] /= NEW_SYMBOLS
        # An escape leads where its symbol led from other states or, with the weight of one use, anywhere.
        landings = arrivals(self.targets, counts) + counts.sum(1) / counts.sum()
        self.landings = landings / landings.sum(1, keepdims=True)
        self._chances = self.by_arc.tolist()
        self._targets = self.targets.tolist()

    def log_prob(self, codes: list[int]) -> float:
        """Of one sequence, with its `END`."""
        state = 0
        total = 0.0
        for position, code in enumerate(codes):
            chance = self._chances[state][code]
            if not chance:
                return total + self._forward(state, codes[position:])
            total += math.log(chance)
            state = self._targets[state][code]
        return total

    def _forward(self, state: int, codes: list[int]) -> float:
        """After an escape the state is uncertain, and the forward algorithm sums over it."""
        belief = 1.0 * (np.arange(len(self.targets)) == state)
        total = 0.0
        for code in codes:
            followed = np.bincount(self.targets[:, code], belief * self.by_arc[:, code], len(belief))
            joint = followed + belief @ self.by_escape[:, code] * self.landings[code]
            chance = joint.sum()
            total += math.log(chance)
            belief = joint / chance
        return total
