"""The lengths of a column under some parents and one more, for many choices of that one at once."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from mmljax.searches.networks.cells import COLLINEAR, Cells, Combinations, whitener
from mmljax.searches.networks.nodes import ALPHAS, Binning, regression_length, row_lengths, table_length
from mmljax.searches.trees.forks import NODE

# The counts that are held at a time, and the cells that are read to make them.
BLOCK = 2**21


class Tables:
    """The lengths of `Table` nodes. Equal rows are counted together."""

    def __init__(self, cells: Cells) -> None:
        binning = Binning(cells, range(len(cells.levels)))
        # A last, constant column stands for no extra parent.
        self.levels = np.append(binning.levels, 1)
        codes = np.pad(binning(cells), [(0, 1), (0, 0)])
        _, firsts, weights = np.unique(
            Combinations(codes, self.levels).places, return_index=True, return_counts=True
        )
        self.codes = np.ascontiguousarray(codes[:, firsts])
        self.weights = np.tile(1.0 * weights, max(1, min(len(codes), BLOCK // len(weights))))

    def _by_combination(self, child: int, parents: Sequence[int], extras: np.ndarray) -> Iterator[np.ndarray]:
        """For some extras at a time: lengths by prior, extra parent and combination of the `parents`."""
        combinations = Combinations(self.codes[list(parents)], self.levels[list(parents)])
        k = self.levels[child]
        size = combinations.count * k
        pairs = combinations.places * k + self.codes[child]
        block = max(1, min(len(self.weights) // len(pairs), BLOCK // (size * self.levels[extras].max())))
        for first in range(0, len(extras), block):
            some = extras[first : first + block]
            ends = self.levels[some].cumsum()
            starts = ends - self.levels[some]
            places = self.codes[some]
            places += starts[:, None]
            places *= size
            places += pairs
            counts = np.bincount(places.ravel(), self.weights[: places.size], ends[-1] * size).reshape(-1, k)
            # Most rows of a large table are empty, and cost nothing.
            filled = np.flatnonzero(counts.any(1))
            lengths = np.zeros((len(ALPHAS), len(counts)))
            lengths[:, filled] = row_lengths(counts[filled])
            yield np.add.reduceat(lengths.reshape(len(ALPHAS), ends[-1], -1), starts, 1)

    def added(self, child: int, parents: Sequence[int], extras: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [table_length(some.sum(2)) for some in self._by_combination(child, parents, extras)]
        )

    def local_savings(self, child: int, parents: Sequence[int], extras: np.ndarray) -> np.ndarray:
        """About what each extra parent would save, if a tree forked on it only where that pays."""
        (whole,) = self._by_combination(child, parents, np.array([-1]))
        prior = whole.sum((1, 2)).argmin()
        forked = np.concatenate([some[prior] for some in self._by_combination(child, parents, extras)])
        return np.maximum(whole[prior] - forked - 2 * NODE * (self.levels[extras, None] - 1), 0).sum(1)


class Regressions:
    """The lengths of `Regression` nodes with no groups, from the covariance of every column's design."""

    def __init__(self, cells: Cells) -> None:
        d, self.rows = cells.values.shape
        self.steps = cells.steps
        self.widths = np.maximum(cells.levels, 1)
        self.starts = self.widths.cumsum() - self.widths
        is_label = cells.levels > 0
        places = np.where(is_label, cells.values.T, 0).astype(int) + self.starts
        entries = np.where(is_label, 1, cells.values.T)
        design = sparse.csr_array(
            (entries.ravel(), places.ravel(), d * np.arange(self.rows + 1)), (self.rows, self.widths.sum())
        )
        means = design.mean(0)
        self.covariance = (design.T @ design).toarray() / self.rows - np.outer(means, means)

    def _places(self, columns: Sequence[int]) -> list[int]:
        return [self.starts[column] + place for column in columns for place in range(self.widths[column])]

    def added(self, child: int, parents: Sequence[int], extras: np.ndarray) -> np.ndarray:
        """For a `child` of labels it is the sum over its whitened indicators, which serves only to rank."""
        given = self._places(parents)
        own = self._places([child])
        known = self.covariance[:, given] @ whitener(self.covariance[np.ix_(given, given)])
        outcomes = whitener(self.covariance[np.ix_(own, own)])
        explained = outcomes.T @ known[own]
        crossed = self.covariance[:, own] @ outcomes - known @ explained.T
        lengths = np.zeros(len(extras))
        for width in np.unique(self.widths[extras]):
            alike = self.widths[extras] == width
            places = self.starts[extras[alike], None] + np.arange(width)
            blocks = self.covariance[places[:, :, None], places[:, None]] - known[places] @ known[places].mT
            variances, directions = np.linalg.eigh(blocks)
            is_new = variances > COLLINEAR
            gains = (
                (directions.mT @ crossed[places]) ** 2 / np.where(is_new, variances, np.inf)[..., None]
            ).sum(1)
            unexplained = 1 - (explained**2).sum(1) - gains
            ranks = np.repeat(known.shape[1] + is_new.sum(1), unexplained.shape[1])
            each = regression_length(self.rows, ranks, unexplained.ravel(), self.steps[child])
            lengths[alike] = each.reshape(unexplained.shape).sum(1)
        return lengths
