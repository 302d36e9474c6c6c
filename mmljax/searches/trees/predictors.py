"""The columns of `x` as integer keys, in an order that comes from their contents alone.

A search breaks each tie in favour of the first candidate. So the columns, their levels and the scores are all
sorted by things that do not depend on their positions, their names, their units or the order of the rows.
"""

from collections.abc import Sequence

import numpy as np

from mmljax.host.data.columns import Column

# Sums are compared to this many decimals, because their rounding depends on the order of the rows.
DECIMALS = 9


def centred(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return scores - sizes[:, None] * (scores.sum(0) / sizes.sum())


def _keys(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, after a NaN that stands for missing cells; and each cell's place among them."""
    is_known = ~np.isnan(column.values)
    distinct, places = np.unique(column.values[is_known], return_inverse=True)
    keys = np.zeros(len(is_known), np.int32)
    keys[is_known] = places + 1
    return np.append(np.nan, distinct), keys


def _association(keys: np.ndarray, is_ordered: bool, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """How much of the scores a column explains; and for each cell a number that ignores the levels' names."""
    counts = np.bincount(keys)
    if is_ordered:
        ranks = ((counts.cumsum() - counts / 2) / len(keys) - 0.5)[keys]
        return float(((ranks @ scores) ** 2).sum() / max(ranks @ ranks, 1)) / len(keys), ranks
    squares = sum(np.bincount(keys, score) ** 2 for score in scores.T) / (counts + 1) / len(keys)
    return float(squares.sum()) / np.count_nonzero(counts), (squares + counts / len(keys))[keys]


class Predictors:
    """The columns that vary, with those that say most about the scores first.

    Args:
        scores: Of shape `(n, q)`. They are functions of `y` in whose means the leaves might differ.
        sizes: How many observations each row sums, if not one. Its scores are then sums too.

    Attributes:
        scores: The same, centred, and of about unit size.
        ordered, unordered: The positions of the two kinds of column.
        priority: For each position, its place in the order of preference.
        ranks: For each ordered column, each cell's place in `distinct`, which is 0 if it is missing.
        codes: For each unordered column, each cell's place in `levels`.
        levels: The values of all the unordered columns, end to end. Each column's last place is its `pool`.
        owners: For each of the `levels`, its column's place among the unordered ones.
    """

    def __init__(
        self, columns: Sequence[Column], scores: np.ndarray, sizes: np.ndarray | None = None
    ) -> None:
        self.columns = columns
        n = len(scores)
        self.sizes = np.ones(n) if sizes is None else sizes
        scores = centred(scores, self.sizes)
        scores = scores / (np.sqrt((scores**2).mean()) or 1)
        distinct = {}
        keys = {}
        for place, column in enumerate(columns):
            values, cells = _keys(column)
            if np.ptp(cells) and (column.is_ordered or np.bincount(cells, self.sizes).max() > 1):
                distinct[place] = values
                keys[place] = cells
        measures = {place: _association(keys[place], columns[place].is_ordered, scores) for place in keys}

        # Any irregular function of a row's cells serves to tell apart columns that are otherwise alike.
        marks = np.cos((scores**3).sum(1) + sum(np.exp(size + cells) for size, cells in measures.values()))

        def preference(place: int) -> tuple[float, float, str]:
            size, cells = measures[place]
            return -round(size, DECIMALS), round(marks @ cells / n, DECIMALS), str(columns[place].name)

        preferred = sorted(keys, key=preference)
        self.priority = np.zeros(len(columns), int)
        self.priority[preferred] = np.arange(len(preferred))
        self.scores = scores[:, np.argsort((marks @ scores / n).round(DECIMALS), kind="stable")]
        self.ordered = np.array([place for place in preferred if columns[place].is_ordered], int)
        self.unordered = np.array([place for place in preferred if not columns[place].is_ordered], int)
        self.distinct = [distinct[place] for place in self.ordered]
        self.ranks = np.array([keys[place] for place in self.ordered], np.int32).reshape(-1, n)

        widths = np.array([len(distinct[place]) + 1 for place in self.unordered], int)
        self.pools = widths.cumsum() - 1
        self.owners = np.repeat(np.arange(len(widths)), widths)
        self.levels = np.full(widths.sum(), np.inf)
        self.codes = np.zeros((len(widths), n), np.min_scalar_type(widths.sum()))
        for row, (place, pool) in enumerate(zip(self.unordered, self.pools, strict=True)):
            order = np.argsort(np.bincount(keys[place], marks / n).round(DECIMALS), kind="stable")
            self.levels[pool - len(order) : pool] = distinct[place][order]
            self.codes[row] = pool - len(order) + np.argsort(order)[keys[place]]
