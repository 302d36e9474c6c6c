"""Leaves for real values that are far from normal.

Normal leaves would spend forks on skew, on heavy tails and on runs of one value, even in pure noise.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mmljax.core.errors import ModelError
from mmljax.host.data.datasets import Datasets
from mmljax.searches.subsets.linear import Linear
from mmljax.searches.subsets.summed import Summed, dirichlet_evidence

# A warp is centred on one of these quantiles. At an end it is like a logarithm, and between them like a
# logarithm of both tails.
CENTRES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Its width is one of these multiples of the interquartile range of the distinct values.
WIDTHS = tuple(4.0**power for power in range(1, -5, -1))
# A value is an atom if it has this share of the rows, and so many times as many as any other value.
ATOM_SHARE = 0.05
ATOM_RATIO = 10
# Over a cell this narrow a warp's slope is all but constant, and a difference would lose its digits.
NARROW = 1e-4


class Warp(NamedTuple):
    """`asinh((y - centre) / width)`, which is straight within a width of the centre."""

    centre: float
    width: float

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return np.arcsinh((y - self.centre) / self.width)

    def slope(self, y: np.ndarray, step: float = 0.0) -> np.ndarray:
        """Its mean over the cell of each value that was rounded to this `step`."""
        at_point = 1 / np.hypot(y - self.centre, self.width)
        if not step:
            return at_point
        low, high = (np.arcsinh((y - self.centre + half) / self.width) for half in (-step / 2, step / 2))
        return np.where(step * at_point < NARROW, at_point, (high - low) / step)


def warps_for(y: np.ndarray) -> list[Warp]:
    spread = np.ptp(np.quantile(np.unique(y), [0.25, 0.75]))
    return [
        Warp(centre, width * spread) for centre, width in itertools.product(np.quantile(y, CENTRES), WIDTHS)
    ]


def atom_of(y: np.ndarray) -> float:
    """The value that occurs far too often for any density, as zero does in spending; or else NaN."""
    distinct, counts = np.unique(y, return_counts=True)
    if len(distinct) < 3:
        return math.nan
    second, first = np.sort(counts)[-2:]
    return distinct[counts.argmax()] if first >= max(ATOM_SHARE * len(y), ATOM_RATIO * second) else math.nan


class Reshaped(Summed):
    """A value is the `atom`, with a probability of uniform prior; or else is normal after any `warp`.

    The statistics are those of `Linear`, whether it is the atom, and minus the log of the warp's slope.
    `noise` and `step` are as for `Linear`.
    """

    def __init__(self, y: np.ndarray, warp: Warp | None, atom: float, *, noise: float, step: float) -> None:
        self.y = y
        self.warp = warp
        self.atom = atom
        self.n = len(y)
        self.parameters = 2 if math.isnan(atom) else 3
        others = y[y != atom]
        self._linear = Linear(warp(others) if warp else others, noise=noise)
        self.statistics = self.statistics_of(y, step)

    def statistics_of(self, y: np.ndarray, step: float = 0.0) -> np.ndarray:
        slopes = self.warp.slope(y, step) if self.warp else np.ones(len(y))
        normal = self._linear.statistics_of(self.warp(y) if self.warp else y)
        normal[:, -1] += (step * slopes / self._linear.spread) ** 2 / 12
        is_other = y != self.atom
        return np.column_stack([normal * is_other[:, None], ~is_other, -np.log(slopes) * is_other])

    def sizes(self, totals: np.ndarray) -> np.ndarray:
        return totals[..., 0] + totals[..., -2]

    def evidence(self, totals: np.ndarray) -> np.ndarray:
        of_atom = 0 if math.isnan(self.atom) else dirichlet_evidence(totals[..., [0, -2]])
        return self._linear.evidence(totals[..., :-2]) + of_atom + totals[..., -1]

    def dataset(self) -> Datasets:
        raise ModelError(
            "The leaves are of a reshaped `y`, and no model of the catalogue matches them. For their fits, "
            "give the tree a `leaf`, such as models.lognormal() or models.normal()."
        )
