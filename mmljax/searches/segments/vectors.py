"""Segments of vectors, which are of one kind in each of their uncorrelated coordinates."""

import math

import numpy as np
import pandas as pd

import mmljax.models as models
from mmljax.core.errors import DataError
from mmljax.core.settings import in_float64
from mmljax.host.data.datasets import one_dataset
from mmljax.host.results import Fit
from mmljax.searches.segments.given import refuse_wide
from mmljax.searches.segments.joint import Joint, Part
from mmljax.searches.segments.kind import Description, Kind
from mmljax.searches.segments.normal import Normal, Standardised, normal_kinds
from mmljax.searches.subsets.base import of_spans
from mmljax.searches.subsets.fitted import FittedSubsets
from mmljax.searches.subsets.linear import Whitening, recorded_step

# The running sums of a line with a lag.
WIDEST = 9


class Vectors(Joint):
    """Its estimates are those of the `table`'s own columns."""

    def __init__(self, kinds: tuple[Normal, ...], cost: float, table: pd.DataFrame) -> None:
        super().__init__(list(map(Part.of, kinds)), f"{kinds[0].name}, in {len(kinds)} dimensions", cost)
        self.columns = table

    def components(self, edges: np.ndarray) -> list[Fit]:
        with in_float64():
            subsets = FittedSubsets(one_dataset(models.multivariate_normal(), self.columns))
        return subsets.components(of_spans(edges[:-1], edges[1:], self.n))

    def describe(self, start: int, stop: int) -> Description:
        estimates = self.columns.iloc[start:stop].agg(["mean", "std"]).set_axis(["mean", "sd"])
        return {
            f"{name}[{column}]": value for name, row in estimates.iterrows() for column, value in row.items()
        }


def vector_kinds(table: pd.DataFrame, times: np.ndarray) -> list[Kind]:
    """The coordinates are those in which neither the values nor their first differences are correlated."""
    values = table.to_numpy()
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
    steps = np.linalg.norm(np.array(list(map(recorded_step, values.T)))[:, None] * whitening.matrix, axis=0)
    # Each angle of the axes is stated to within about 1/√n.
    cost = d * (d - 1) / 4 * math.log(n) - n * np.linalg.slogdet(whitening.matrix)[1]
    coordinates = zip(whitening(values).T, steps, strict=True)
    each = [normal_kinds(Standardised.of(coordinate, times, step)) for coordinate, step in coordinates]
    return [Vectors(kinds, cost, table) for kinds in zip(*each, strict=True)]
