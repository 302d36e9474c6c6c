"""The ways in which `y` may be read, each with the priors among which a tree chooses."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betaln
from scipy.stats import rankdata

from mmljax.core.dataset import tree_take
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.host.data.columns import Column
from mmljax.host.data.conversion import are_whole
from mmljax.host.data.datasets import Datasets
from mmljax.searches.subsets.base import Subsets
from mmljax.searches.subsets.choice import subsets_for
from mmljax.searches.subsets.linear import Linear, recorded_step
from mmljax.searches.subsets.summed import Counts, Labels, Overdispersed
from mmljax.searches.trees.growth import scores_of
from mmljax.searches.trees.reshaped import (
    MOST_MODES,
    SHAPE_GAIN,
    WARPS,
    Reshaped,
    Shape,
    atoms_of,
    best_warp,
    with_modes,
)

# The priors are a factor of 2 apart, which is as finely as a few dozen leaves can tell them. A search starts
# from the first of each kind. The Dirichlet's alpha runs from nearly even leaves to nearly pure ones.
ALPHAS = (0.5, *(2.0**power for power in range(3, -7, -1) if power != -1))
# The noise runs from the whole spread of `y` down to what sums of squares can resolve in float64.
NOISES = (0.5, *(2.0**-power for power in range(20) if power != 1))
# The negative binomial's size runs from counts that are nearly all zero to nearly Poisson ones.
SIZES = tuple(2.0**power for power in range(8, -5, -1))

# Each row has a statistic for each label.
MAX_LABELS = 1000
# Whole numbers may be codes of labels if they have at most so many values, and so many rows for each.
MOST_CODES = 32
ROWS_FOR_A_CODE = 5
# With more values than this, a thin upper tail shows that they are not codes.
FEW_CODES = 4
# Beyond this a count's log-factorial loses the digits that tell forks apart.
LARGEST_COUNT = 1e6
# The slopes on at most so many of a leaf's columns guide the search for partitions and interactions.
MOST_SLOPES = 8


class Reading(NamedTuple):
    """A model for the leaves, which the tree may have to choose.

    Attributes:
        kind: What it takes `y` for: "labels", "counts" or "real values"; or else the name of the model.
        subsets: From one of the `priors` to the subsets under it.
        scores: As for `Predictors`.
        priors: The cost of choosing each.
        prior_name: What the `priors` are values of.
        cost: That of anything that the reading must state besides.
        cells: What turns a density's length into a probability's, for comparing with other readings.
    """

    kind: str
    subsets: Callable[[float], Subsets]
    scores: np.ndarray
    priors: Mapping[float, float] = MappingProxyType({1.0: 0.0})
    prior_name: str = ""
    cost: float = 0.0
    cells: float = 0.0


def _evenly(priors: Sequence[float]) -> dict[float, float]:
    return dict.fromkeys(priors, math.log(len(priors)))


def _as_labels(codes: np.ndarray, labels: Sequence[Hashable]) -> Reading:
    if len(labels) > MAX_LABELS:
        raise DataError(f"`y` has {len(labels):,} labels, and a tree takes at most {MAX_LABELS:,}.")
    subsets = partial(Labels, codes.astype(int), labels)
    priors = _evenly(ALPHAS if len(labels) > 1 else [1.0])
    return Reading("labels", subsets, scores_of(subsets(1.0)), priors, "alpha")


def _numeric_scores(y: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
    """The ranks of the residuals, their distance from the middle, and their products with any `columns`."""
    if columns is None or not columns.size:
        columns = np.zeros((len(y), 0))
    else:
        columns = columns - columns.mean(0)
        columns = columns / np.where(columns.std(0) > 0, columns.std(0), 1)
        y = (y - y.mean()) / (y.std() or 1)
        y = (y - columns @ np.linalg.lstsq(columns, y)[0]).astype(np.float32)
    ranks = (rankdata(y) - 0.5) / len(y) - 0.5
    slopes = ranks[:, None] * columns
    slopes = slopes[:, np.argsort(-slopes.var(0))[:MOST_SLOPES]]
    return np.column_stack([ranks, np.abs(ranks), slopes])


def _as_real(y: np.ndarray, columns: np.ndarray | None = None, names: Sequence[Hashable] = ()) -> Reading:
    if not np.ptp(y):
        raise DataError("`y` is constant, so it has no spread from which to take the scale of a prior.")
    step = recorded_step(y)

    def subsets(noise: float) -> Linear:
        return Linear(y, columns, names, noise=noise, step=step)

    return Reading("real values", subsets, _numeric_scores(y, columns), _evenly(NOISES), "noise")


def real_readings(y: np.ndarray, cell: float = 1.0) -> list[Reading]:
    """Real values as they are, then warped, then in modes, if each shortens the message with one leaf.

    `cell` is the width by which a density becomes a probability.
    """
    plain = Shape(atoms_of(y))
    others = y[~np.isin(y, plain.atoms)]
    normal = _as_real(y)._replace(cells=-len(others) * math.log(cell))
    step = recorded_step(others)

    def cost(shape: Shape) -> float:
        """The plain shape has half of the probability, the warps a quarter, and those with modes the rest."""
        if shape.borders:
            return math.log(4 * (MOST_MODES - 1) * (WARPS + 1))
        return math.log(4 * WARPS if shape.warp else 2)

    def reading(shape: Shape) -> Reading:
        if shape is plain and not len(shape.atoms):
            return normal._replace(cost=cost(shape))
        return normal._replace(
            subsets=lambda noise: Reshaped(y, shape, noise=noise, step=step), cost=cost(shape)
        )

    def of_all(shape: Shape) -> float:
        # One far mode makes the spread of `y` many times that of any mode.
        return cost(shape) + min(Reshaped(y, shape, noise=noise, step=step).of_all() for noise in NOISES[::4])

    warp = best_warp(others, step)
    shapes = [plain, plain._replace(warp=warp)] if warp else [plain]
    modal = [found for shape in shapes if (found := with_modes(y, shape, step)).borders]
    if modal and min(map(of_all, modal)) < of_all(shapes[-1]) - SHAPE_GAIN * len(y):
        shapes.append(min(modal, key=of_all))
    return list(map(reading, shapes))


def _as_counts(y: np.ndarray) -> Reading:
    def subsets(size: float) -> Counts:
        return Counts(y) if size == math.inf else Overdispersed(y, size)

    # Poisson leaves would memorise overdispersed counts, so the search starts from the size of them all.
    def of_all(size: float) -> float:
        counts = subsets(size)
        return float(counts.of_totals(counts.statistics.sum(0)))

    # The Poisson, whose size is infinite, has half of the probability.
    costs = {math.inf: math.log(2)} | dict.fromkeys(SIZES, math.log(2 * len(SIZES)))
    first = min(costs, key=of_all)
    return Reading("counts", subsets, _numeric_scores(y), {first: costs[first]} | costs, "size")


def _of_whole_numbers(y: np.ndarray) -> list[Reading]:
    distinct, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    k = len(distinct)
    if k <= 2:
        return [_as_labels(codes, [int(value) for value in distinct])]
    step = math.gcd(*(int(gap) for gap in np.unique(np.diff(distinct))))
    readings = real_readings(y, step)
    if distinct[0] >= 0 and distinct[-1] <= LARGEST_COUNT and step == 1:
        readings.insert(0, _as_counts(y))
    tails_off = k > FEW_CODES and counts[-2:].sum() < len(y) / k
    if k <= min(MOST_CODES, len(y) / ROWS_FOR_A_CODE) and not tails_off:
        # Like the others, this reading has the ends and the step for nothing. It names the values between.
        between = (distinct[-1] - distinct[0]) / step - 1
        cost = -math.log(between + 1) - betaln(between - k + 3, k - 1)
        readings.append(_as_labels(codes, [int(value) for value in distinct])._replace(cost=float(cost)))
    return readings


def default_readings(y: Column) -> list[Reading]:
    """The readings of a `y` for which no leaf was given."""
    if y.labels is not None:
        if len(np.unique(y.values)) == len(y.values) > MOST_CODES:
            raise DataError("`y` has a different label in every row, so there is nothing to learn of any.")
        return [_as_labels(y.values, y.labels)]
    # Every float beyond this is whole.
    is_whole = are_whole(y.values) and np.abs(y.values).max() < 2**53
    return _of_whole_numbers(y.values) if is_whole else real_readings(y.values)


def reading_for(model: Model, whole: Datasets, *, are_labels: bool) -> Reading:
    """That of a leaf which the user gave."""
    subsets = subsets_for(model, whole)
    name = whole.model.name or "the given model"
    if isinstance(subsets, Linear):
        return _as_real(subsets.y, subsets.columns, subsets.names)._replace(kind=name)
    if isinstance(subsets, Labels):
        return Reading(name, lambda _: subsets, scores_of(subsets))
    y, x, _ = tree_take(whole.groups[0].example, slice(subsets.n))
    if are_labels and len(np.unique(y)) > 2:
        return Reading(name, lambda _: subsets, 1.0 * (y.reshape(-1, 1) == np.unique(y)))
    padding = whole.model.padding
    columns = None if padding is None else np.asarray(padding.columns(x, (subsets.n,))).reshape(subsets.n, -1)
    # A missing or unbounded value is placed among the others, since a score is only a guide.
    values = pd.DataFrame(np.reshape(y, (subsets.n, -1))).replace([-np.inf, np.inf], np.nan)
    known = values.fillna(values.median()).fillna(0).to_numpy(float).T
    return Reading(name, lambda _: subsets, np.hstack([_numeric_scores(one, columns) for one in known]))
