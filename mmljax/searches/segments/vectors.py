"""Segments of vectors: one kind in each of their uncorrelated coordinates, or with their own covariance."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.special import multigammaln

import mmljax.models as models
from mmljax.core.errors import DataError
from mmljax.core.length import LOG_TAU
from mmljax.core.settings import in_float64
from mmljax.host.data.datasets import one_dataset
from mmljax.host.results import Fit
from mmljax.searches.segments.given import refuse_wide
from mmljax.searches.segments.joint import Joint, Part
from mmljax.searches.segments.kind import Coder, Description, Kind, Window
from mmljax.searches.segments.normal import Standardised, least_step, normal_kinds
from mmljax.searches.segments.shapes import WARPED, warp_for
from mmljax.searches.subsets.base import TWO_PART, of_spans
from mmljax.searches.subsets.fitted import FittedSubsets
from mmljax.searches.subsets.linear import Whitening, recorded_step

# The running sums of a line with a lag.
WIDEST = 9
# A covariance for each segment is tried up to this many columns, since its time grows as their cube.
MAX_CORRELATED = 10


class Correlated(Coder):
    """Each segment has a mean and a covariance, under a normal-inverse-Wishart prior."""

    name = "a level and a covariance"

    def __init__(self, coordinates: list[Standardised]) -> None:
        self.values = np.array([one.values for one in coordinates])
        self.d, self.n = self.values.shape
        self.width = self.d * (self.d + 1)
        self.cost = self.n * sum(math.log(one.spread) for one in coordinates)
        steps = np.array([max(one.step, least_step(one.values, self.n)) for one in coordinates])
        self._rounding = np.diag(steps**2 / 12)
        self.noise = np.diag([one.noise**2 for one in coordinates]) + self._rounding
        self.precision = np.diag(self.noise).min()
        rows = np.arange(self.n + 1)
        gammas = multigammaln((self.d + rows) / 2, self.d)
        determinants = np.log1p(rows / self.precision) - np.linalg.slogdet(self.noise)[1]
        stated = self.d * np.minimum(rows, (self.d + 3) / 2)
        self._by_rows = (
            self.d * (rows * math.log(math.pi) + determinants) / 2 + gammas[0] - gammas + TWO_PART * stated
        )

    def window(self, pivot: int, stop: int) -> Window:
        values = self.values[:, :stop]
        return Window.of([*values, *(values[:, None] * values).reshape(-1, stop)], pivot)

    def _scatter(self, totals: np.ndarray, rows: np.ndarray, precision: float) -> np.ndarray:
        sums, products = np.split(np.moveaxis(totals, 0, -1), [self.d], -1)
        rows = rows[..., None, None]
        explained = sums[..., None] * sums[..., None, :] / (rows + precision)
        return products.reshape(explained.shape) - explained + rows * self._rounding

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows = np.maximum(stops - starts, 0)
        scatter = self.noise + self._scatter(window.totals(starts, stops), rows, self.precision)
        return self._by_rows[rows] + (self.d + rows) / 2 * np.linalg.slogdet(scatter)[1]

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows = stops - start
        scatter = self._scatter(window.totals(start, stops), rows, 0)
        return rows * (self.d * (LOG_TAU + 1 - np.log(rows)) + np.linalg.slogdet(scatter)[1]) / 2


class Vectors(Joint):
    """Its estimates are those of the `table`'s own columns."""

    def __init__(self, kinds: Sequence[Coder], cost: float, table: pd.DataFrame, scale: str) -> None:
        name = f"{kinds[0].name}, in {table.shape[1]} dimensions{scale}"
        super().__init__(list(map(Part.of, kinds)), name, cost)
        self.columns = table

    def components(self, edges: np.ndarray) -> list[Fit]:
        with in_float64():
            subsets = FittedSubsets(
                one_dataset(models.multivariate_normal(self.columns.shape[1]), self.columns)
            )
        return subsets.components(of_spans(edges[:-1], edges[1:], self.n))

    def describe(self, start: int, stop: int) -> Description:
        estimates = self.columns.iloc[start:stop].agg(["mean", "std"]).set_axis(["mean", "sd"])
        return {
            f"{name}[{column}]": value for name, row in estimates.iterrows() for column, value in row.items()
        }


def _kinds(
    table: pd.DataFrame, times: np.ndarray, values: np.ndarray, steps: np.ndarray, scale: str
) -> list[Kind]:
    """The coordinates are those in which neither the values nor their first differences are correlated."""
    n, d = values.shape
    refuse_wide(n, WIDEST * d, f"{d:,} columns")
    try:
        whitening = Whitening.of(values)
    except DataError:
        raise DataError(
            f"A column of `y` is constant or follows from the others, as some must unless its {n:,} rows "
            f"outnumber its {d:,} columns. Leave such columns out. Each row of `y` is one time."
        ) from None
    differences = np.diff(whitening(values), axis=0)
    whitening = whitening._replace(matrix=whitening.matrix @ np.linalg.eigh(differences.T @ differences)[1])
    steps = np.linalg.norm(steps[:, None] * whitening.matrix, axis=0)
    cost = -n * np.linalg.slogdet(whitening.matrix)[1]
    columns = zip(whitening(values).T, steps, strict=True)
    coordinates = [Standardised.of(column, times, step) for column, step in columns]
    # Each angle of the axes is stated to within about 1/√n. A covariance needs no axes.
    axes = d * (d - 1) / 4 * math.log(n)
    kinds = [
        Vectors(alike, cost + axes, table, scale)
        for alike in zip(*map(normal_kinds, coordinates), strict=True)
    ]
    return (
        [*kinds, Vectors([Correlated(coordinates)], cost, table, scale)] if d <= MAX_CORRELATED else [*kinds]
    )


def vector_kinds(table: pd.DataFrame, times: np.ndarray) -> list[Kind]:
    values = table.to_numpy()
    return _kinds(table, times, values, np.array(list(map(recorded_step, values.T))), "")


def warped_vector_kinds(table: pd.DataFrame, times: np.ndarray) -> tuple[list[Kind], float]:
    """The kinds if any columns repay a warp, and the cost of the warps. No column may be constant."""
    values = table.to_numpy(copy=True)
    steps = np.array(list(map(recorded_step, values.T)))
    cost = len(steps) * math.log(2)
    for place, column in enumerate(values.T):
        warp, stated = warp_for(column, steps[place])
        if warp is not None:
            cost += stated - np.log(warp.slope(column)).sum()
            steps[place] *= warp.slope(column).max()
            column[:] = warp(column)
    if not np.array_equal(values, table):
        # Warps may make columns collinear, as they do a column and its square.
        with suppress(DataError):
            return _kinds(table, times, values, steps, WARPED), cost
    return [], cost
