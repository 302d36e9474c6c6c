"""The rows of a fit that are checked, what each one's weight is worth, and their residuals."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Data, map_in_order
from mmljax.core.model import Model
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.settings import cached_property
from mmljax.core.typing import PyTree
from mmljax.host.data.groupings import column_of
from mmljax.host.predictive.margins import TABLE_ELEMENTS, row_cost
from mmljax.host.predictive.residuals import Cells, cells_given, conditions_of

# In so many rows, a misfit that is just large enough to be reported is already about 6 standard errors.
MAX_ROWS = 4096
# Each row of a model that has only a density costs an integral, so fewer are checked.
MAX_INTEGRATED = 1024
# Wide rows are sampled down to about this many values, but not below `MIN_ROWS`.
MAX_VALUES = 2**17
MIN_ROWS = 512
# A sample is joined by this many of the least and of the greatest values, as candidates for outliers.
EXTREMES = 16


def _kept(data: Data, rows: np.ndarray | None) -> Data:
    """Some rows; or with None, all of them behind a new first axis."""
    return Data(*(map_in_order(lambda leaf: leaf[rows], part) for part in data))


def as_table(tree: object, count: int) -> np.ndarray:
    """Every array of `count` rows, side by side."""
    return np.hstack([np.zeros((count, 0)), *(leaf.reshape(count, -1) for leaf in jax.tree.leaves(tree))])


class Chosen(NamedTuple):
    """Whether each row is in the random sample, and in the stretch that is checked for order."""

    at_random: np.ndarray
    in_order: np.ndarray


@dataclass(frozen=True, eq=False)
class CheckedRows:
    """Some or all of a fit's rows.

    Attributes:
        whole, data: The dataset, with its padding; and these rows of it.
        places: Where they stand in the dataset.
        total: The number of rows that were fitted.
        accuracy: The width to which the user said that the values were recorded.
    """

    model: Model
    whole: Data
    data: Data
    places: np.ndarray
    chosen: Chosen
    total: int
    accuracy: np.ndarray | None
    _conditions: dict[bytes, PyTree]
    _cells: dict[Hashable, Cells] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Model, values: np.ndarray, data: Data, accuracy: np.ndarray | None, most: int = MAX_ROWS
    ) -> "CheckedRows":
        used = np.flatnonzero(data.weights > 0)[model.unrounded.lead :]
        whole = _kept(data, None)
        conditions = conditions_of(model, values[None], whole)
        shape = data.y.shape[1 : -1 if model.uncensored else None]
        if row_cost(model, shape, conditions) >= TABLE_ELEMENTS:
            most = MAX_INTEGRATED
        most = min(most, max(MIN_ROWS, MAX_VALUES // data.y[0].size))
        at_random = in_order = places = used
        if len(used) > most:
            at_random = np.random.default_rng(0).choice(used, most, replace=False)
            in_order = used[(len(used) - most) // 2 :][:most]
            places = np.union1d(at_random, in_order)
            if data.y.ndim == 1:
                ranked = np.argpartition(data.y[used], [EXTREMES, -EXTREMES])
                places = np.union1d(places, used[np.r_[ranked[:EXTREMES], ranked[-EXTREMES:]]])
        chosen = Chosen(np.isin(places, at_random), np.isin(places, in_order))
        known = {values.tobytes(): map_in_order(lambda leaf: leaf[:, places], conditions)}
        return cls(model, data, _kept(data, places), places, chosen, len(used), accuracy, known)

    @cached_property
    def y(self) -> np.ndarray:
        """A column for each element. A censored value stands at a finite end."""
        y = self.data.y
        if self.model.uncensored is not None:
            low, high = ends_of(y)
            y = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, np.nan))
        return y.reshape(len(y), -1)

    @cached_property
    def x(self) -> np.ndarray:
        return as_table(self.data.x, len(self.y))

    @cached_property
    def is_table(self) -> bool:
        """Whether the weights are frequencies: equal rows are merged, and patterns of covariates recur."""
        weights = self.data.weights
        if np.any(weights != np.round(weights)) or weights.max() <= 1:
            return False
        rows = np.hstack([as_table(self.data.y, len(weights)), self.x])
        patterns = len(np.unique(self.x, axis=0)) if self.x.size else 1
        if len(np.unique(rows, axis=0)) < len(rows) or 2 * patterns > len(rows):
            return False
        # Values that recur lie on a grid, where the same gap comes up again and again.
        gaps = np.diff(np.unique(self.y[:, 0]))
        return len(gaps) < 2 or bool(np.isclose(gaps, gaps.min(), rtol=0.01).mean() > 1 / 3)

    @cached_property
    def weights(self) -> np.ndarray:
        """Frequencies stay. Other weights add up to no more than Kish's effective number of rows."""
        weights = self.data.weights
        if self.model.groupings:
            # Each row is judged against the rest of its group, which uses up about one row of the group.
            columns = (np.asarray(column_of(self.whole.x, by)) for by in self.model.groupings)
            codes = [pd.factorize(column)[0] for column in columns]
            sizes = np.min([np.bincount(one, self.whole.weights)[one[self.places]] for one in codes], axis=0)
            return np.where(sizes > 1, 1 - 1 / sizes, 1.0)
        return weights if self.is_table else weights * min(1, weights.sum() / (weights @ weights))

    @cached_property
    def widths(self) -> np.ndarray:
        """The cells to which the values seem to have been rounded. A tied one's is its least gap."""
        widths = np.zeros(self.y.shape)
        for y, column in zip(self.y.T, widths.T, strict=True):
            known = np.isfinite(y)
            distinct, places = np.unique(y[known], return_inverse=True)
            if len(distinct) > 1:
                gaps = np.diff(distinct)
                nearest = np.minimum(np.append(np.inf, gaps), np.append(gaps, np.inf))
                copies = np.bincount(places, self.weights[known] if self.is_table else None)
                column[known] = np.where(copies > 1, np.minimum(nearest, np.median(gaps)), gaps.min())[places]
        return widths

    @cached_property
    def has_ties(self) -> bool:
        known = (y[np.isfinite(y)] for y in self.y.T)
        return self.is_table or any(len(np.unique(y)) < len(y) for y in known)

    def _conditions_at(self, values: np.ndarray) -> PyTree:
        key = values.tobytes()
        if key not in self._conditions:
            every = conditions_of(self.model, values[None], _kept(self.whole, None))
            self._conditions[key] = map_in_order(lambda leaf: leaf[:, self.places], every)
        return self._conditions[key]

    def cells(self, values: np.ndarray, *, rounded: bool = False) -> Cells:
        """The cells under these parameters, with a column for each element. If `rounded`, of `widths`."""
        key = (values.tobytes(), rounded)
        if key not in self._cells:
            y = self.data.y[None]
            shape = y.shape[: -1 if self.model.uncensored else None]
            accuracy = self.widths.reshape(shape) if rounded else self.accuracy
            cells = cells_given(self.model, values[None], y, self._conditions_at(values), accuracy)
            self._cells[key] = Cells(*(end.reshape(self.y.shape) for end in cells))
        return self._cells[key]

    def scores_at(self, values: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The normal score of the chance of no more than `at`, in the rows of the random sample."""
        rows = np.flatnonzero(self.chosen.at_random)
        is_censored = self.model.uncensored is not None
        shape = self.data.y.shape[1 : -1 if is_censored else None]
        y = np.broadcast_to(at, (len(rows), self.y.shape[1])).reshape(1, -1, *shape).astype(float)
        y = np.stack([y, y], -1) if is_censored else y
        conditions = map_in_order(lambda leaf: leaf[:, rows], self._conditions_at(values))
        scores = np.full(self.y.shape, np.nan)
        scores[rows] = cells_given(self.model, values[None], y, conditions, self.accuracy).high.reshape(
            len(rows), -1
        )
        return scores
