"""A fork of a tree, and the code that names it. The receiver knows `x`, and so knows each node's rows."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmljax.searches.subsets.base import log_choose

# Each node says whether it is a fork or a leaf. At even odds the probabilities of all shapes sum to 1.
NODE = math.log(2)
# Where cells are missing, they go left of a cut, or right of it, or are parted from all the others.
PLACES_FOR_MISSING = 3
# A cut is just past the middle of its gap, so that a value at the middle goes left in any units.
MIDDLE = 0.5 + 1e-6


class Fork(NamedTuple):
    """A test of one column, which sends each row left or right.

    Attributes:
        column: Its position.
        cost: That of naming the column and the test.
        missing: 1 if missing cells go left, 0 if they go right, and NaN if the node had none.
        gap: For a cut, the nearest values on its left and on its right. Both are minus infinity if the
            missing cells alone go left.
        levels: For labels without an order, the codes that go left and those that go right.
        slack: What is saved, if both branches are leaves, by summing over the column's cuts and naming none.
        blur: Rising values, and for each the probability that the cut lies above it, if that was worked out.
    """

    column: int
    cost: float
    missing: float
    gap: tuple[float, float] = (-math.inf, -math.inf)
    levels: tuple[np.ndarray, np.ndarray] | None = None
    slack: float = 0.0
    blur: tuple[np.ndarray, np.ndarray] | None = None

    def goes_left(self, values: np.ndarray) -> np.ndarray:
        """1 or 0 for each value, or NaN for one of a kind that the node never saw."""
        if self.levels is None:
            low, high = self.gap
            sides = (values <= low) | (values < min(high, low * (1 - MIDDLE) + high * MIDDLE))
        else:
            left, right = (np.isin(values, codes) for codes in self.levels)
            sides = np.where(left | right, left, np.nan)
        return np.where(np.isnan(values), self.missing, sides)

    def left_shares(self, values: np.ndarray) -> np.ndarray:
        """As `goes_left`, but a value within the `blur` goes partly each way."""
        if self.blur is None:
            return self.goes_left(values)
        return np.where(np.isnan(values), self.missing, np.interp(values, *self.blur))


def roundness(cuts: np.ndarray, distinct: int) -> np.ndarray:
    """The greatest power of 2 that divides the number of distinct values from a cut to the nearer end.

    A cut is the number of the node's `distinct` values that lie on its left.
    """
    nearer = np.minimum(cuts, distinct - cuts)
    return nearer & -nearer


@lru_cache(maxsize=4096)
def _total_roundness(distinct: int) -> int:
    halves = ((distinct - 1) // 2, distinct // 2)
    return sum(half + sum((half >> bit + 1) << bit for bit in range(half.bit_length())) for half in halves)


def cut_costs(cuts: np.ndarray, distinct: int) -> np.ndarray:
    """A cut is as probable as it is round, so each halving of its precision saves a bit."""
    return np.log(_total_roundness(distinct) / roundness(cuts, distinct))


def partition_costs(left: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """That of parting `left` of the `levels` from the rest: the smaller part's size, and then its members."""
    choices = log_choose(levels, left)
    return np.log(levels // 2) + choices - math.log(2) * (2 * left == levels)
