"""Reading a network's table: which columns are labels, and how to put them in numbers and back."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError
from mmljax.host.data.checks import row_name
from mmljax.host.data.columns import Column, as_table, columns_like, read_columns
from mmljax.host.data.conversion import are_whole
from mmljax.host.data.labels import UNKNOWN
from mmljax.searches.networks.cells import Cells
from mmljax.searches.subsets.linear import Whitening, recorded_step

# Time grows with about the cube of the columns.
MAX_COLUMNS = 100
# A table's size grows with the product of its columns' labels.
MAX_LABELS = 100
# Numbers that take no more values than this, and repeat them, are codes or scores, and are far from normal.
FEW_VALUES = 10


class Variable(NamedTuple):
    """How a column is coded.

    Attributes:
        column: As it was read, without its rows.
        numbers: Its distinct values, if it holds numbers that are taken as labels.
        centre, spread: Those of real values.
        is_whole: Whether it holds whole numbers.
    """

    column: Column
    numbers: np.ndarray | None = None
    centre: float = 0.0
    spread: float = 1.0
    is_whole: bool = False

    @classmethod
    def of(cls, column: Column) -> "Variable":
        values = column.values
        blank = column._replace(values=np.zeros(0))
        distinct = np.unique(values)
        if column.labels is not None:
            if FEW_VALUES < len(distinct) == len(values):
                raise DataError(
                    f"Column {column.name!r} has a different label in every row, as identifiers do, so it "
                    "can say nothing of the others. Drop it."
                )
            if len(column.labels) > MAX_LABELS:
                raise DataError(
                    f"Column {column.name!r} has {len(column.labels):,} labels, and the limit is "
                    f"{MAX_LABELS}. Pool the rare ones, or drop it."
                )
            return cls(blank)
        is_whole = are_whole(distinct) and np.abs(distinct).max() < 2.0**53
        if len(distinct) <= max(2, min(FEW_VALUES, len(values) / 2)):
            return cls(blank, distinct, is_whole=is_whole)
        means, matrix = Whitening.of(values[:, None])
        return cls(blank, None, float(means[0]), float(1 / matrix[0, 0]), is_whole)

    @property
    def levels(self) -> int:
        """The number of labels, or 0 for real values."""
        return len(self.column.labels or ()) if self.numbers is None else len(self.numbers)

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.numbers is None:
            return (values - self.centre) / self.spread
        # A number is the same label in single precision.
        nearest = np.searchsorted(self.numbers[:-1] / 2 + self.numbers[1:] / 2, values)
        is_same = np.isclose(values, self.numbers[nearest], 0 if self.is_whole else np.finfo("f").eps, 0)
        return np.where(is_same, nearest, UNKNOWN)

    def decode(self, values: np.ndarray) -> np.ndarray | pd.Categorical:
        """The user's labels or numbers. A column of whole numbers stays so."""
        labels = self.column.labels
        if labels is not None and set(map(type, labels)) == {bool}:
            return np.array(labels)[values.astype(int)]
        if labels is not None:
            categories = pd.Index(list(labels), tupleize_cols=False)
            return pd.Categorical.from_codes(values.astype(int), categories, self.column.is_ordered)
        if self.numbers is not None:
            return self.numbers[values.astype(int)].astype(int if self.is_whole else float)
        numbers = self.centre + self.spread * values
        return numbers.round() if self.is_whole else numbers


def _refuse_missing(columns: Sequence[Column], frame: pd.DataFrame) -> None:
    for column in columns:
        if len(rows := np.flatnonzero(np.isnan(column.values))):
            raise DataError(
                f"Column {column.name!r} has a missing cell at {row_name(frame.iloc[:, 0], (rows[0],))}, and "
                "a network needs whole rows. Drop such rows with dropna() or, if it means something that a "
                "label is missing, give those cells a label of their own."
            )


def _cells(variables: Sequence[Variable], columns: Sequence[Column]) -> Cells:
    values = np.array([one.encode(column.values) for one, column in zip(variables, columns, strict=True)])
    return Cells(values, np.array([one.levels for one in variables]), np.zeros(len(variables)))


def read(table: object) -> tuple[list[Variable], Cells]:
    frame = as_table(table, "`table`")
    rows, d = frame.shape
    if rows < 2 or not d:
        raise DataError(
            f"A network needs a column and at least 2 rows, but `table` has the shape {(rows, d)}."
        )
    if d > MAX_COLUMNS:
        raise DataError(f"`table` has {d:,} columns, and the limit is {MAX_COLUMNS}. Choose some of them.")
    named = zip(read_columns(frame, "`table`"), frame.columns.tolist(), strict=True)
    columns = [column._replace(name=name) for column, name in named]
    _refuse_missing(columns, frame)
    variables = list(map(Variable.of, columns))
    cells = _cells(variables, columns)
    steps = [
        0.0 if size else recorded_step(own) for own, size in zip(cells.values, cells.levels, strict=True)
    ]
    return variables, cells._replace(steps=np.array(steps))


def read_new(table: object, variables: Sequence[Variable]) -> Cells:
    frame = as_table(table, "`table`")
    columns = columns_like(frame, [one.column for one in variables], "`table`")
    _refuse_missing(columns, frame)
    cells = _cells(variables, columns)
    for one, values in zip(variables, cells.values, strict=True):
        if one.levels and len(rows := np.flatnonzero(values == UNKNOWN)):
            labels: Sequence[Hashable] = (
                (one.column.labels or ()) if one.numbers is None else one.numbers.tolist()
            )
            raise DataError(
                f"Column {one.column.name!r} has a label at {row_name(frame.iloc[:, 0], (rows[0],))} that is "
                f"not one of the network's: {listed(labels)}. To allow for a label that the fitted data "
                "lack, declare it in a pandas Categorical."
            )
    return cells
