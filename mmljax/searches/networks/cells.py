"""A table as the search sees it: in numbers that have no units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmljax.host.data.columns import Column

# A direction among standardised columns whose variance is less than this is rounding error.
COLLINEAR = 1e-10


class Cells(NamedTuple):
    """Each field has an entry for each column.

    Attributes:
        values: The rows of each: places among its labels, or standardised real values.
        levels: The number of labels, or 0 for real values.
        steps: The width to which real values were rounded, in deviations.
    """

    values: np.ndarray
    levels: np.ndarray
    steps: np.ndarray

    def take(self, columns: Sequence[int] | np.ndarray) -> "Cells":
        return Cells(*(part[list(columns)] for part in self))

    def columns(self, columns: Sequence[int]) -> list[Column]:
        """Some of them, as a tree reads them."""
        return [
            Column(column, self.values[column], tuple(range(size)) or None, is_ordered=not size)
            for column, size in zip(columns, self.levels[list(columns)], strict=True)
        ]

    def design(self, columns: Sequence[int]) -> np.ndarray:
        """A row for each row: its real values, and an indicator for each label."""
        parts = [np.zeros((self.values.shape[1], 0))]
        for column in columns:
            values = self.values[column][:, None]
            parts.append(values == np.arange(self.levels[column]) if self.levels[column] else values)
        return np.hstack(parts)


def whitener(covariance: np.ndarray) -> np.ndarray:
    """The matrix that makes columns uncorrelated, with variance 1, and drops those that are redundant."""
    variances, directions = np.linalg.eigh(covariance)
    is_kept = variances > COLLINEAR
    return directions[:, is_kept] / np.sqrt(variances[is_kept])


class Design:
    """A constant and the whitened design of some columns. A round prior on it favours no label."""

    def __init__(self, cells: Cells, columns: Sequence[int]) -> None:
        self.columns = columns
        design = cells.design(columns)
        self.means = design.mean(0)
        design -= self.means
        self.matrix = whitener(design.T @ design / len(design))

    def __call__(self, cells: Cells) -> np.ndarray:
        design = (cells.design(self.columns) - self.means) @ self.matrix
        return np.hstack([np.ones((len(design), 1)), design])


class Combinations:
    """The combinations of some columns' codes that occur, numbered from 0. Any other gets `count`."""

    def __init__(self, codes: np.ndarray, levels: Sequence[int] | np.ndarray) -> None:
        self._lookups = []
        self.count = 1
        self.places = np.zeros(codes.shape[1], int)
        for column, size in zip(codes, levels, strict=True):
            pairs = self.places * size + column
            occurs = np.bincount(pairs, minlength=(self.count + 1) * size) > 0
            self.count = int(occurs.sum())
            lookup = np.where(occurs, occurs.cumsum() - 1, self.count)
            self._lookups.append(lookup.reshape(-1, size))
            self.places = lookup[pairs]

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        places = np.zeros(codes.shape[1], int)
        for column, lookup in zip(codes, self._lookups, strict=True):
            places = lookup[places, column]
        return places
