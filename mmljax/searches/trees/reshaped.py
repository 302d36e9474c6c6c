"""Leaves for real values that are far from normal.

Normal leaves would spend forks on skew, on heavy tails, on modes and on runs of one value, even in noise.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

from mmljax.core.errors import ModelError
from mmljax.host.data.datasets import Datasets
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.linear import Linear
from mmljax.searches.subsets.summed import Summed, dirichlet_evidence
from mmljax.searches.subsets.warps import Warp

# A warp is centred on one of these quantiles. At an end it is like a logarithm, and between them like a
# logarithm of both tails.
CENTRES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Its width is one of these multiples of the interquartile range of the distinct values.
WIDTHS = tuple(4.0**power for power in range(1, -5, -1))
# Values are atoms if each has this share of the rows, and so many times as many as any other value.
ATOM_SHARE = 0.05
ATOM_RATIO = 10
WARPS = len(CENTRES) * len(WIDTHS)
# A shape that saves less than this for each row, in nits, hardly changes a search and would double its time.
SHAPE_GAIN = 0.01
# Each mode adds three statistics to every row, and so to the time.
MOST_MODES = 8
# Modes are sought under a prior that expects this share of the whole spread, which does not blur tight ones.
MODE_NOISE = 2.0**-6


def atoms_of(y: np.ndarray) -> np.ndarray:
    """The values that occur far too often for any density, as zero does in spending, or a scale's ends."""
    distinct, counts = np.unique(y, return_counts=True)
    order = np.argsort(-counts)
    counts = counts[order]
    # Two values must be left to give the density a spread.
    stands_out = counts[:-2] >= np.maximum(ATOM_SHARE * len(y), ATOM_RATIO * counts[1:-1])
    return np.sort(distinct[order[: np.flatnonzero(stands_out).max(initial=-1) + 1]])


class Shape(NamedTuple):
    """How values are coded: as one of the `atoms`, or else as normal within a mode after any `warp`.

    A fitted value's mode is the number of `borders` below it. The message names each value's mode, so it need
    not state the borders.
    """

    atoms: np.ndarray
    warp: Warp | None = None
    borders: tuple[float, ...] = ()

    def __str__(self) -> str:
        notes = [f"The value {atom:.6g} has a probability of its own, and no density." for atom in self.atoms]
        law = f"mixtures of {len(self.borders) + 1} normals" if self.borders else "normal"
        if self.warp:
            notes += [f"The leaves are {law} in {self.warp.describe('y')}."]
        elif self.borders:
            notes += [f"The leaves are {law}."]
        return " ".join(notes)


class Reshaped(Summed):
    """The probabilities of the `shape`'s atoms and modes have a uniform prior, and each mode is a `Linear`.

    The statistics are those of each mode, then whether it is each atom, then minus the log of the warp's
    slope. `noise` and `step` are as for `Linear`.
    """

    def __init__(self, y: np.ndarray, shape: Shape, *, noise: float, step: float) -> None:
        self.y = y
        self.shape = shape
        self.step = step
        self.n = len(y)
        self.modes = len(shape.borders) + 1
        self.parameters = 3 * self.modes + len(shape.atoms) - 1
        self.linear = Linear(self._warped(y[~np.isin(y, shape.atoms)]), noise=noise)
        self.statistics = self._statistics_of(y, np.searchsorted(shape.borders, y), step)

    def _warped(self, y: np.ndarray) -> np.ndarray:
        return self.shape.warp(y) if self.shape.warp else y

    def _statistics_of(self, y: np.ndarray, modes: np.ndarray, step: float = 0.0) -> np.ndarray:
        slopes = self.shape.warp.slope(y, step) if self.shape.warp else np.ones(len(y))
        normal = self.linear.statistics_of(self._warped(y))
        normal[:, -1] += (step * slopes / self.linear.spread) ** 2 / 12
        is_atom = y[:, None] == self.shape.atoms
        is_other = ~is_atom.any(1)
        by_mode = [normal * (is_other & (modes == mode))[:, None] for mode in range(self.modes)]
        return np.column_stack([*by_mode, is_atom, -np.log(slopes) * is_other])

    def _parts(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The totals of each mode, on a new axis; and the counts of the modes and the atoms."""
        by_mode = totals[..., : 3 * self.modes].reshape(*totals.shape[:-1], self.modes, 3)
        return by_mode, np.concatenate([by_mode[..., 0], totals[..., 3 * self.modes : -1]], axis=-1)

    def sizes(self, totals: np.ndarray) -> np.ndarray:
        return self._parts(totals)[1].sum(-1)

    def evidence(self, totals: np.ndarray) -> np.ndarray:
        by_mode, counts = self._parts(totals)
        of_parts = dirichlet_evidence(counts) if counts.shape[-1] > 1 else 0
        return self.linear.evidence(by_mode).sum(-1) + of_parts + totals[..., -1]

    def of_all(self) -> float:
        """The length with all the rows in one leaf."""
        return float(self.of_totals(self.statistics.sum(0)))

    def log_density(self, totals: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The posterior predictive one of new values, each of which may have come from any mode."""
        by_mode = [
            self.log_predictive(totals, self._statistics_of(y, np.full(len(y), mode)))
            for mode in range(self.modes)
        ]
        return np.where(np.isin(y, self.shape.atoms), by_mode[0], logsumexp(by_mode, axis=0))

    def dataset(self) -> Datasets:
        raise ModelError(
            "The leaves are of a reshaped `y`, and no model of the catalogue matches them. For their fits, "
            "give the tree a `leaf`, such as models.lognormal() or models.normal()."
        )


def best_warp(y: np.ndarray, step: float) -> Warp | None:
    """The one under which `y` is most nearly normal, unless it saves too little."""
    spread = np.ptp(np.quantile(np.unique(y), [0.25, 0.75]))

    def length(warp: Warp | None) -> float:
        """Minus the greatest log-likelihood, but for a constant."""
        values = warp(y) if warp else y / np.ptp(y)
        slopes = warp.slope(y, step) if warp else np.full(len(y), 1 / np.ptp(y))
        variance = values.var() + np.mean((step * slopes) ** 2) / 12
        return float(len(y) * np.log(variance) / 2 - np.log(slopes).sum())

    # A bend within one cell of rounding would make the density at a value far exceed its mean over the cell.
    widths = np.maximum(spread * np.array(WIDTHS), step)
    choices = itertools.product(np.quantile(y, CENTRES).tolist(), np.unique(widths).tolist())
    best = min(itertools.starmap(Warp, choices), key=length)
    return best if length(None) - length(best) > math.log(WARPS) + SHAPE_GAIN * len(y) else None


def with_modes(y: np.ndarray, shape: Shape, step: float) -> Shape:
    """The `shape` with the borders that make the message of `y` shortest, as they are added one by one."""
    others = np.sort(y[~np.isin(y, shape.atoms)])
    whole = Reshaped(others, shape, noise=MODE_NOISE, step=step)
    # A border may lie in any gap between two values.
    ends = np.flatnonzero(np.append(np.diff(others) > 0, True))
    running = np.vstack([np.zeros(3), whole.statistics[:, :3].cumsum(0)[ends]])

    def of_modes(totals: np.ndarray) -> np.ndarray:
        """Their lengths, each with its term of the Dirichlet's."""
        return whole.linear.of_totals(totals) + TWO_PART - gammaln(totals[:, 0] + 1)

    edges = np.array([0, len(ends)])
    found = {}
    while True:
        modes = len(edges) - 1
        lengths = of_modes(np.diff(running[edges], axis=0))
        borders = tuple(others[ends[edges[1:-1] - 1]].tolist())
        found[borders] = lengths.sum() + gammaln(len(others) + modes) - gammaln(modes)
        if modes == min(MOST_MODES, len(ends)):
            return shape._replace(borders=min(found, key=found.__getitem__))
        cuts = np.delete(np.arange(len(running)), edges)
        within = edges.searchsorted(cuts) - 1
        parted = of_modes(running[cuts] - running[edges[within]])
        parted += of_modes(running[edges[within + 1]] - running[cuts])
        edges = np.union1d(edges, cuts[(parted - lengths[within]).argmin()])
