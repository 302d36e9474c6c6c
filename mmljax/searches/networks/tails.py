"""Counts that a network takes as labels, which new rows may exceed."""

import math
from typing import NamedTuple

import numpy as np

from mmljax.searches.trees.readings import FEW_CODES, ROWS_FOR_A_CODE

# Among more than `FEW_CODES` numbers, the greatest ends a tail if it has no more than this share of the rows.
THIN = 0.02


def looks_open(numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the greatest of these whole `numbers` is so rare that the next may be absent only by chance."""
    rare = max(ROWS_FOR_A_CODE, THIN * counts.sum() * (len(numbers) > FEW_CODES))
    return len(numbers) > 2 and numbers[0] >= 0 and counts[-1] <= min(rare, counts.max() / 2)


class Tails(NamedTuple):
    """A label stands for one of the `numbers`, and for each unseen count to which that is the nearest.

    The number's own weight is one more than its count. An unseen one's is 1/2, 1/4, ... by its distance.
    """

    numbers: np.ndarray
    counts: np.ndarray

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest count of each label."""
        borders = (self.numbers[:-1] + self.numbers[1:]) // 2
        return np.append(0, borders + 1), np.append(borders, np.inf)

    def _weights(self) -> np.ndarray:
        """For each label, in all: those below its number, of the number, and above."""
        lows, highs = self._bounds()
        return np.column_stack(
            [1 - 0.5 ** (self.numbers - lows), self.counts + 1, 1 - 0.5 ** (highs - self.numbers)]
        )

    def log_prob(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """That of each count, given its label."""
        distances = np.abs(values - self.numbers[codes])
        logs = np.where(distances > 0, -math.log(2) * distances, np.log(self.counts[codes] + 1))
        return logs - np.log(self._weights().sum(1))[codes]

    def draw(self, codes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A count for each label."""
        below, own, above = self._weights()[codes].T
        drawn = random.uniform(-below, own + above)
        # The weights within a distance d of the number, on one side, sum to 1 - 2^-d.
        beyond = np.maximum(np.maximum(-drawn, drawn - own), 0)
        return self.numbers[codes] + np.sign(drawn) * np.ceil(-np.log2(1 - beyond))
