"""Reading a network's table: which columns are labels, and how to put them in numbers and back."""

import math
from collections.abc import Sequence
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
from mmljax.searches.networks.tails import Tails, looks_open
from mmljax.searches.subsets.linear import Whitening, recorded_step
from mmljax.searches.subsets.warps import Warp
from mmljax.searches.trees.reshaped import WARPS, atoms_of, best_warp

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
        centre, spread: Those of real values, after any `warp`.
        is_whole: Whether it holds whole numbers.
        step: The width to which real values were rounded.
        tails: For counts that are taken as labels, how unseen ones share in them.
    """

    column: Column
    numbers: np.ndarray | None = None
    centre: float = 0.0
    spread: float = 1.0
    is_whole: bool = False
    step: float = 0.0
    warp: Warp | None = None
    tails: Tails | None = None

    @classmethod
    def of(cls, column: Column) -> "Variable":
        values = column.values
        blank = column._replace(values=np.zeros(0))
        distinct, counts = np.unique(values, return_counts=True)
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
            tails = Tails(distinct, counts) if is_whole and looks_open(distinct, counts) else None
            return cls(blank, distinct, is_whole=is_whole, tails=tails)
        return cls(blank, is_whole=is_whole, step=recorded_step(values))._standardised(values)

    def _standardised(self, values: np.ndarray) -> "Variable":
        means, matrix = Whitening.of(values[:, None])
        return self._replace(centre=float(means[0]), spread=float(1 / matrix[0, 0]))

    def warped(self, values: np.ndarray) -> "Variable":
        """With a warp, if these are real values that are far from normal."""
        if self.levels:
            return self
        # An atom counts once. No warp makes it normal, and the best try would be far too sharp for the rest.
        atoms = atoms_of(values)
        warp = best_warp(np.append(values[~np.isin(values, atoms)], atoms), self.step)
        return self._replace(warp=warp)._standardised(warp(values)) if warp else self

    def slopes(self, values: np.ndarray, step: float = 0.0) -> np.ndarray:
        """Those of `encode` at real values, over cells of this width. For labels they are 1."""
        return (self.warp.slope(values, step) if self.warp else np.ones(len(values))) / self.spread

    def log_prob(self, values: np.ndarray) -> np.ndarray:
        """What turns the log-density of each value's code into its own."""
        if self.tails:
            return self.tails.log_prob(values, self.encode(values).astype(int))
        return np.log(self.slopes(values))

    @property
    def levels(self) -> int:
        """The number of labels, or 0 for real values."""
        return len(self.column.labels or ()) if self.numbers is None else len(self.numbers)

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.numbers is None:
            return ((self.warp(values) if self.warp else values) - self.centre) / self.spread
        # A number is the same label in single precision.
        nearest = np.searchsorted(self.numbers[:-1] / 2 + self.numbers[1:] / 2, values)
        is_same = np.isclose(values, self.numbers[nearest], 0 if self.is_whole else np.finfo("f").eps, 0)
        is_count = (values >= 0) & (values == np.floor(values))
        return np.where(is_count if self.tails else is_same, nearest, UNKNOWN)

    def decode(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray | pd.Categorical:
        """The user's labels or numbers. A column of whole numbers stays so."""
        labels = self.column.labels
        if labels is not None and set(map(type, labels)) == {bool}:
            return np.array(labels)[values.astype(int)]
        if labels is not None:
            categories = pd.Index(list(labels), tupleize_cols=False)
            return pd.Categorical.from_codes(values.astype(int), categories, self.column.is_ordered)
        if self.tails:
            return self.tails.draw(values.astype(int), random).astype(int)
        if self.numbers is not None:
            return self.numbers[values.astype(int)].astype(int if self.is_whole else float)
        numbers = self.centre + self.spread * values
        numbers = self.warp.inverse(numbers) if self.warp else numbers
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


class Reading(NamedTuple):
    """One way to code a table.

    Attributes:
        cost: What turns the length of the `cells` into that of the table: naming any warps, and the units.
    """

    variables: list[Variable]
    cells: Cells
    cost: float


def _reading(variables: list[Variable], columns: Sequence[Column]) -> Reading:
    slopes = [one.slopes(column.values, one.step) for one, column in zip(variables, columns, strict=True)]
    # A warp stretches the cells of rounding unequally, and it is the mean of their variances that counts.
    steps = [np.sqrt(np.mean((one.step * own) ** 2)) for one, own in zip(variables, slopes, strict=True)]
    warps = sum(one.warp is not None for one in variables)
    reals = sum(not one.levels for one in variables)
    # A bit says whether any real column is warped. If so, a bit for each says which.
    naming = math.log(2) * (bool(reals) + reals * bool(warps)) + warps * math.log(WARPS)
    cost = naming - sum(float(np.log(own).sum()) for own in slopes)
    return Reading(variables, _cells(variables, columns)._replace(steps=np.array(steps)), cost)


def read(table: object) -> list[Reading]:
    """The table as it is; and then, if some real columns are far from normal, with those warped."""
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
    warped = [one.warped(column.values) for one, column in zip(variables, columns, strict=True)]
    tried = [variables, warped] if any(one.warp for one in warped) else [variables]
    return [_reading(one, columns) for one in tried]


def _refuse_new(one: Variable, row: str) -> None:
    name = one.column.name
    if one.numbers is None:
        raise DataError(
            f"Column {name!r} has a label at {row} that is not one of the network's: "
            f"{listed(one.column.labels or ())}. To allow for a label that the fitted data lack, declare it "
            "in a pandas Categorical."
        )
    if one.tails:
        raise DataError(f"Column {name!r} was read as counts, but its number at {row} is not one.")
    raise DataError(
        f"Column {name!r} has a new number at {row}. It had so few that they were read as labels: "
        f"{listed(one.numbers.astype(int if one.is_whole else float).tolist())}. To allow for others, fit it "
        "as a pandas Categorical that declares them all."
    )


def read_new(table: object, variables: Sequence[Variable]) -> tuple[Cells, np.ndarray]:
    """The cells of new rows, and what turns each row's log-density from theirs into its own."""
    frame = as_table(table, "`table`")
    columns = columns_like(frame, [one.column for one in variables], "`table`")
    _refuse_missing(columns, frame)
    cells = _cells(variables, columns)
    for one, values in zip(variables, cells.values, strict=True):
        if one.levels and len(rows := np.flatnonzero(values == UNKNOWN)):
            _refuse_new(one, row_name(frame.iloc[:, 0], (rows[0],)))
    logs = [one.log_prob(column.values) for one, column in zip(variables, columns, strict=True)]
    return cells, np.sum(logs, axis=0)
