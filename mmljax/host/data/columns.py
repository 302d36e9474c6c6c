"""Reading a table column by column, as numbers or as labels, with its missing cells kept."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError
from mmljax.host.data.checks import not_finite
from mmljax.host.data.conversion import NO_INDEX, as_array, numbers, to_pandas
from mmljax.host.data.covariates import joined
from mmljax.host.data.labels import encode, holds_labels, is_categorical, levels_of


class Column(NamedTuple):
    """One column of a table.

    Attributes:
        name: Its name, or else its position.
        values: Floats: the numbers, or the places among the `labels`. A missing cell is NaN, and in new data
            a label that is not among them is `UNKNOWN`.
        labels: None for numbers. Otherwise all that a Categorical declares, or else those that occur.
        is_ordered: Whether the values have an order, as numbers, booleans and ordered categories do.
    """

    name: Hashable
    values: np.ndarray
    labels: tuple[Hashable, ...] | None = None
    is_ordered: bool = True


def as_table(table: object, name: str) -> pd.DataFrame:
    """A frame of any library, a dict of columns, an array, a list of rows or one column, in pandas."""
    rows = to_pandas(table, name)
    if isinstance(rows, Mapping):
        if others := [key for key, column in rows.items() if np.ndim(column) != 1]:
            raise DataError(f"Column {others[0]!r} of {name} must hold one value for each row, in a list.")
        return joined(rows)
    if isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows):
        return pd.DataFrame(rows).rename_axis(NO_INDEX)
    if isinstance(rows, pd.DataFrame | pd.Series):
        return pd.DataFrame(rows)
    if not is_categorical(rows):
        rows = as_array(rows, name)
        if rows.ndim > 2:
            raise DataError(f"{name} must be a table of rows and columns, but has the shape {rows.shape}.")
    return pd.DataFrame(rows).rename_axis(NO_INDEX)


def _finite(column: pd.Series, title: str) -> np.ndarray:
    values = numbers(column, title).astype(float)
    if np.isinf(values).any():
        raise DataError(not_finite(title, column, values, np.isinf(values)))
    return values


def read_column(column: pd.Series, title: str) -> Column:
    """Text, Categoricals and booleans are labels, and all else must be numbers. Messages call it `title`."""
    if holds_labels(column):
        labels = levels_of([(column, None)], title).labels
        is_ordered = is_categorical(column) and bool(column.cat.ordered)
        return Column(column.name, encode(column, labels, title), labels, is_ordered)
    is_boolean = column.dtype.kind in "bO" and pd.api.types.infer_dtype(column.dropna()) == "boolean"
    return Column(column.name, _finite(column, title), (False, True) if is_boolean else None)


def read_columns(table: object, name: str = "`x`") -> list[Column]:
    """Each column of anything that `as_table` takes."""
    frame = as_table(table, name)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{name} has several columns named {repeated!r}. Rename them.")
    return [read_column(column, f"Column {label!r} of {name}") for label, column in frame.items()]


def _read_like(column: pd.Series, fitted: Column, title: str) -> Column:
    if fitted.labels is None:
        return fitted._replace(values=_finite(column, title))
    # Otherwise every cell would pass for a new level.
    were_text = {isinstance(label, str) for label in fitted.labels}
    are_text = {isinstance(label, str) for label in column.dropna().head(1)}
    if are_text and were_text and not are_text & were_text:
        found = "text" if True in are_text else "no text"
        raise DataError(f"{title} holds {found}, but its levels in the fit were {listed(fitted.labels)}.")
    return fitted._replace(values=encode(column, fitted.labels, title))


def columns_like(table: object, fitted: Sequence[Column], name: str = "`x`") -> list[Column]:
    """The columns of a new table, coded as the `fitted` ones were.

    They are matched by name, and others are ignored. A table without names is matched by position.
    """
    frame = as_table(table, name)
    names = [column.name for column in fitted]
    if isinstance(frame.columns, pd.RangeIndex) and (
        frame.index.name == NO_INDEX or not set(names) <= set(frame.columns)
    ):
        if frame.shape[1] != len(names):
            raise DataError(
                f"{name} has {frame.shape[1]} columns, but had {len(names)} in the fit. Put the rows on the "
                "first axis, even if there is only one."
            )
        frame = frame.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    given = list(frame.columns)
    if faulty := [label for label in names if given.count(label) != 1]:
        raise DataError(f"{name} must have one column named {faulty[0]!r}. The fit had {listed(names)}.")
    return [
        _read_like(frame.iloc[:, given.index(one.name)], one, f"Column {one.name!r} of {name}")
        for one in fitted
    ]
