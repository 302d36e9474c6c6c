"""What the leaves of a finished tree predict.

New rows come as `shares`, which has an entry for each leaf that a row reaches. A method gives a result for
each entry, and the tree mixes those of a row.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.special import logsumexp

from mmljax.core.errors import DataError, ModelError
from mmljax.core.pickling import Picklable
from mmljax.host.results import Fit
from mmljax.searches.subsets.base import Subsets, of_rows
from mmljax.searches.subsets.linear import Linear
from mmljax.searches.subsets.summed import Counts, Labels, Summed
from mmljax.searches.trees.growth import Grown
from mmljax.searches.trees.inputs import LeafInputs, new_labels, new_numbers
from mmljax.searches.trees.reshaped import Reshaped

# A leaf's deviation is at least 0.29 of a cell of rounding, so this many points average its density well.
CELL_POINTS = 6


class Leaves(Picklable, ABC):
    """Each kind is made from the `subsets`, the `grown` tree, and the `inputs` of any `leaf` given."""

    # Whether the outcomes are labels, which have no mean.
    are_labels = False
    # Whether the estimates are the labels' probabilities.
    lists_labels = False

    @property
    def note(self) -> str:
        """Anything that a report must add about their model."""
        return ""

    @abstractmethod
    def components(self) -> list[Fit]:
        """The fit of each."""

    @abstractmethod
    def estimates(self) -> pd.DataFrame:
        """A row for each."""

    @abstractmethod
    def log_probs(self, shares: coo_array, y: object, x: object) -> np.ndarray: ...

    def means(self, shares: coo_array, x: object) -> np.ndarray:
        raise NotImplementedError

    def probabilities(self, shares: coo_array, x: object) -> pd.DataFrame:
        raise ModelError(
            "`y` was not read as labels, so its probabilities cannot be listed. Use `log_prob` for given "
            'values. If they are labels, fit the tree to pandas.Series(y, dtype="category").'
        )


def _check_rows(values: np.ndarray, shares: coo_array) -> None:
    if len(values) != shares.shape[1]:
        raise DataError(f"The lengths differ: `y` has {len(values)} rows, but `x` has {shares.shape[1]}.")


def _over_cells(log_density: Callable[[np.ndarray], np.ndarray], y: np.ndarray, step: float) -> np.ndarray:
    """The log of a density's mean over each value's cell, so that the cells' probabilities sum to 1."""
    if not step:
        return log_density(y)
    points, weights = np.polynomial.legendre.leggauss(CELL_POINTS)
    logs = [log_density(y + step * point / 2) for point in points]
    return logsumexp(logs, axis=0, b=weights[:, None] / 2)


class _SummedLeaves(Leaves):
    """They predict by the posterior predictive distribution."""

    def __init__(self, subsets: Summed, grown: Grown, inputs: LeafInputs | None) -> None:
        self.summed = subsets
        self.weights = of_rows(grown.leaves, subsets.n)
        self.inputs = inputs
        self.totals = self.weights @ subsets.statistics

    def components(self) -> list[Fit]:
        # The copy takes the caches, which do not pickle.
        return copy.copy(self.summed).components(self.weights)


class LabelLeaves(_SummedLeaves):
    """Each branch of a fork is lent one row's worth of the other's labels, which its leaves share by size.

    The fork lies where it suited the fitted rows, and a new row is as likely as any to be the nearest to it.
    """

    summed: Labels
    are_labels = True
    lists_labels = True

    def __init__(self, subsets: Labels, grown: Grown, inputs: LeafInputs | None) -> None:
        super().__init__(subsets, grown, inputs)
        counts = of_rows([node.rows for node in grown.nodes], subsets.n) @ subsets.statistics
        sizes = counts.sum(1)
        lent = np.zeros(counts.shape)
        for place, node in enumerate(grown.nodes):
            for child, other in zip(node.children, node.children[::-1], strict=True):
                lent[child] = lent[place] * sizes[child] / sizes[place] + counts[other] / sizes[other]
        self.totals = (counts + lent)[[node.fork is None for node in grown.nodes]]

    def estimates(self) -> pd.DataFrame:
        labels = pd.Index([*self.summed.labels], tupleize_cols=False)
        return pd.DataFrame(self.summed.probabilities(self.totals), columns=labels)

    def probabilities(self, shares: coo_array, x: object) -> pd.DataFrame:
        return self.estimates().iloc[shares.row]

    def log_probs(self, shares: coo_array, y: object, x: object) -> np.ndarray:
        codes = new_labels(y, self.summed.labels)
        _check_rows(codes, shares)
        return np.log(self.summed.probabilities(self.totals))[shares.row, codes[shares.col]]


class CountLeaves(_SummedLeaves):
    summed: Counts

    def estimates(self) -> pd.DataFrame:
        return pd.DataFrame({"mean": self.summed.mean(self.totals)})

    def means(self, shares: coo_array, x: object) -> np.ndarray:
        return self.summed.mean(self.totals)[shares.row]

    def log_probs(self, shares: coo_array, y: object, x: object) -> np.ndarray:
        values = new_numbers(y)
        _check_rows(values, shares)
        is_count = (values >= 0) & (values == np.floor(values))
        statistics = self.summed.statistics_of(np.where(is_count, values, 0))[shares.col]
        log_probs = self.summed.log_predictive(self.totals[shares.row], statistics)
        return np.where(is_count[shares.col], log_probs, -np.inf)


class LinearLeaves(_SummedLeaves):
    summed: Linear

    def _columns(self, x: object, n: int) -> np.ndarray:
        k = self.summed.k
        return self.inputs.design(x, n)[:, :k] if self.inputs and k else np.zeros((n, 0))

    def estimates(self) -> pd.DataFrame:
        linear = self.summed
        centre = linear.whitening.means
        steps = linear.columns.std(0)
        points = centre + np.vstack([0 * steps, np.diag(steps)])
        level, *others = (linear.mean(self.totals, point[None]) for point in points)
        slopes = (np.reshape(others, (linear.k, len(level))) - level).T / steps
        slope_names = linear.names or [f"x[{place}]" for place in range(linear.k)]
        names: list[Hashable] = ["intercept", *slope_names] if linear.k else ["mean"]
        table = np.column_stack([level - slopes @ centre, slopes, linear.deviation(self.totals)])
        return pd.DataFrame(table, columns=[*names, "sd"])

    def means(self, shares: coo_array, x: object) -> np.ndarray:
        return self.summed.mean(self.totals[shares.row], self._columns(x, shares.shape[1])[shares.col])

    def log_probs(self, shares: coo_array, y: object, x: object) -> np.ndarray:
        values = new_numbers(self.inputs.response(y, x) if self.inputs else y)
        _check_rows(values, shares)
        # A density at a point has no cell. So the fitted rows' rounding is put into their squares instead.
        exact = copy.copy(self.summed)
        totals = self.totals.copy()
        totals[:, -1] += exact.sizes(totals) * exact.step**2 / 12
        exact.step = 0.0
        columns = self._columns(x, len(values))[shares.col]

        def log_density(points: np.ndarray) -> np.ndarray:
            return exact.log_predictive(totals[shares.row], exact.statistics_of(points, columns))

        return _over_cells(log_density, values[shares.col], self.summed.step * self.summed.spread)


class ReshapedLeaves(_SummedLeaves):
    """Their means are those of their rows, since a warped normal's mean hangs on the shape of its tail."""

    summed: Reshaped

    @property
    def note(self) -> str:
        return str(self.summed.shape)

    def estimates(self) -> pd.DataFrame:
        by_leaf = pd.Series(self.summed.y[self.weights.indices]).groupby(self.weights.tocoo().row)
        return by_leaf.agg(["mean", "median"]).reset_index(drop=True)

    def means(self, shares: coo_array, x: object) -> np.ndarray:
        return self.estimates()["mean"].to_numpy()[shares.row]

    def log_probs(self, shares: coo_array, y: object, x: object) -> np.ndarray:
        values = new_numbers(y)
        _check_rows(values, shares)
        values = values[shares.col]
        log_density = partial(self.summed.log_density, self.totals[shares.row])
        is_atom = np.isin(values, self.summed.shape.atoms)
        return np.where(is_atom, log_density(values), _over_cells(log_density, values, self.summed.step))


class FittedLeaves(Leaves):
    """They predict at their estimates, as any fit does."""

    def __init__(self, subsets: Subsets, grown: Grown, inputs: LeafInputs) -> None:
        self.fits = subsets.components(of_rows(grown.leaves, subsets.n))
        self.inputs = inputs
        self.are_labels = inputs.are_labels

    def components(self) -> list[Fit]:
        return self.fits

    def estimates(self) -> pd.DataFrame:
        rows = [fit.estimates.values[0] for fit in self.fits]
        return pd.DataFrame(rows, columns=self.fits[0].names)

    def _for_entries(self, shares: coo_array, of_fit: Callable[[Fit], np.ndarray]) -> np.ndarray:
        """Each leaf is asked about every row, so that all share one compiled program."""
        parts = []
        for place, fit in enumerate(self.fits):
            parts.append(of_fit(fit)[shares.col[shares.row == place]])
        return np.concatenate(parts)

    def _for_rows(self, results: np.ndarray, n: int) -> np.ndarray:
        """A model without covariates gives one result for all the rows."""
        return results if self.inputs.takes_x else np.broadcast_to(results, (n, *np.shape(results)))

    def means(self, shares: coo_array, x: object) -> np.ndarray:
        given = self.inputs.covariates(x)
        return self._for_entries(shares, lambda fit: self._for_rows(fit.predict(given), shares.shape[1]))

    def probabilities(self, shares: coo_array, x: object) -> pd.DataFrame:
        given = self.inputs.covariates(x)
        outcomes = self.fits[0].probabilities(given).columns
        shape = (shares.shape[1], len(outcomes))

        def of_fit(fit: Fit) -> np.ndarray:
            return np.broadcast_to(fit.probabilities(given).reindex(columns=outcomes, fill_value=0), shape)

        return pd.DataFrame(self._for_entries(shares, of_fit), columns=outcomes)

    def log_probs(self, shares: coo_array, y: object, x: object) -> np.ndarray:
        arguments = self.inputs.arguments(y, x)

        def of_fit(fit: Fit) -> np.ndarray:
            log_probs = np.atleast_1d(fit.log_prob(*arguments))
            _check_rows(log_probs, shares)
            return log_probs

        return self._for_entries(shares, of_fit)


def leaves_of(subsets: Subsets, grown: Grown, inputs: LeafInputs | None) -> Leaves:
    kinds = {Labels: LabelLeaves, Counts: CountLeaves, Linear: LinearLeaves, Reshaped: ReshapedLeaves}
    for kind, leaves in kinds.items():
        if isinstance(subsets, kind):
            return leaves(subsets, grown, inputs)
    assert inputs is not None
    return FittedLeaves(subsets, grown, inputs)
