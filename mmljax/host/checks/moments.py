"""Quantile residuals that are known only to lie in a cell, and their moments under the model.

Dunn and Smyth (1996) draw a point from the cell of a discrete or censored value. The checks average over the
cell instead, so their verdict has no seed, and a row of weight 2 counts as two copies of it do.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

# A residual that is further out counts as this. It is far beyond any doubt, and its powers keep their digits.
FARTHEST = 100.0
# A narrower cell is as good as its middle, and a difference of densities across it would lose digits.
NARROW = 1e-3


@dataclass(frozen=True, eq=False)
class Residuals:
    """Each row's residual, which is standard normal if the model is right.

    Attributes:
        low, high: The ends of its cell. They are equal for an exact value.
        powers: The means of its first four powers over the cell, with the powers on the first axis.
        weights: The number of independent observations for which the row stands.
    """

    low: np.ndarray
    high: np.ndarray
    powers: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> "Residuals":
        low, high = np.clip([low, high], -FARTHEST, FARTHEST)
        return cls(low, high, _powers(low, high), weights)

    @property
    def count(self) -> float:
        return float(self.weights.sum())

    @property
    def is_exact(self) -> bool:
        return bool((self.high - self.low <= NARROW).all())

    @property
    def nearest(self) -> np.ndarray:
        """The point of each cell that is least at odds with the model."""
        return np.clip(0.0, self.low, self.high)

    def kept(self, rows: np.ndarray) -> "Residuals":
        return Residuals(self.low[rows], self.high[rows], self.powers[:, rows], self.weights[rows])

    def raw_moments(self) -> np.ndarray:
        return self.powers @ self.weights / self.count

    def central_moments(self) -> tuple[float, float, float]:
        """The second, third and fourth."""
        mean, second, third, fourth = self.raw_moments()
        return (
            second - mean**2,
            third - 3 * mean * second + 2 * mean**3,
            fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4,
        )


def _powers(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The raw moments of a standard normal that is truncated to each cell, by integration by parts."""
    middle = (low + high) / 2
    powers = np.cumprod([middle] * 4, axis=0)
    wide = high - low > NARROW
    # The distribution function is accurate only in the lower tail, so cells above zero are reflected.
    sign = np.where(middle[wide] > 0, -1.0, 1.0)
    ends = np.sort(sign * [low[wide], high[wide]], axis=0)
    below, above = special.log_ndtr(ends)
    log_mass = above + np.log1p(-np.exp(below - above))
    heights = np.exp(-(ends**2) / 2 - log_mass) / np.sqrt(2 * np.pi)
    moments = [np.zeros(len(sign)), np.ones(len(sign))]
    for order in range(4):
        moments.append(order * moments[-2] + heights[0] - heights[1])
        heights = heights * ends
    powers[:, wide] = np.cumprod([sign] * 4, axis=0) * moments[2:]
    return powers
