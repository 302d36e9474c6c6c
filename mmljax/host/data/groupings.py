"""The columns of `x` that name groups, whose labels may be of any type."""

import copy
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from pandas.core.groupby import GroupBy

from mmljax.core.dataset import Frame, Levels, Unnamed
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.typing import Covariates
from mmljax.host.data.checks import row_name
from mmljax.host.data.conversion import Rows, to_pandas
from mmljax.host.data.labels import UNKNOWN, decode, encode, is_categorical

# Larger whole numbers could merge in a table of floats, which is float32 in a caller's own precision.
LARGEST_CODE = 2**24


def groupings_of(*models: object) -> tuple[str, ...]:
    """Those of some models. What is not a model is refused when it is sized."""
    return tuple(by for model in models if isinstance(model, Model) for by in model.groupings)


def _as_labels(column: Rows) -> Rows:
    """A Categorical, unless the column holds numbers that can stand for themselves."""
    is_listed = isinstance(column, list | tuple) and not any(
        isinstance(item, list | np.ndarray) for item in column
    )
    is_vector = isinstance(column, pd.Series | np.ndarray) and column.ndim == 1
    if is_categorical(column) or not (is_listed or is_vector) or np.ma.isMA(column):
        return column
    series = column if isinstance(column, pd.Series) else pd.Series(column)
    kind = series.dtype.kind
    if kind in "fb" or (
        kind in "iu" and not (np.abs(series.to_numpy(float, na_value=0)) > LARGEST_CODE).any()
    ):
        return column
    try:
        labels = series.astype("category")
    except TypeError:
        return column  # The reader says what is wrong with it.
    return labels if isinstance(column, pd.Series) else labels.array


def with_labels(x: object, groupings: Sequence[str]) -> Rows:
    """Covariates, or a collection of them, in which the reader will take these columns for labels."""
    if not groupings or x is None:
        return x
    x = to_pandas(x, "`x`")
    if isinstance(x, GroupBy):
        twin = copy.copy(x)
        twin.obj = with_labels(x.obj, groupings)
        twin._cache = {}
        return twin
    if isinstance(x, pd.Series) and x.name in groupings:
        x = x.to_frame()
    if isinstance(x, pd.DataFrame):
        named = {by: x[by] for by in groupings if list(x.columns).count(by) == 1}
        changed = {by: labels for by, column in named.items() if (labels := _as_labels(column)) is not column}
        return x.assign(**changed) if changed else x
    if isinstance(x, Mapping):
        return {key: _as_labels(v) if key in groupings else _of_member(v, groupings) for key, v in x.items()}
    return [_of_member(member, groupings) for member in x] if isinstance(x, list | tuple) else x


def _of_member(member: object, groupings: Sequence[str]) -> object:
    """One dataset's covariates in a collection. Anything else, and anything faulty, is left to the reader."""
    try:
        is_table = isinstance(to_pandas(member, "`x`"), pd.DataFrame | pd.Series | Mapping)
        return with_labels(member, groupings) if is_table else member
    except DataError:
        return member


def column_of(x: Rows | Covariates, by: str) -> Rows:
    """The labels of a grouping, from covariates as a user holds them or as they were read."""
    if isinstance(x, pd.Series) and x.name == by:
        return x
    names = x.columns if isinstance(x, Frame | pd.DataFrame) else x if isinstance(x, Mapping) else ()
    if not isinstance(x, Frame | pd.DataFrame | Mapping) or by not in names:
        raise DataError(f"`x` lacks the column {by!r}, which names the groups.")
    column = x if isinstance(x, Frame) else x[by]
    if not isinstance(column, Frame):
        return column
    place = column.columns.index(by) if column is x else 0
    kind = column.kind(place)
    levels = kind.levels if isinstance(kind, Unnamed) else kind
    cells = column.cells[:, place]
    return (
        decode(levels, cells)
        if isinstance(levels, Levels)
        else cells.astype(int if column.integer[place] else float)
    )


def _is_text(column: Rows) -> bool | None:
    """None for a mixture of text and other labels."""
    if not is_categorical(column):
        return False
    kinds = {isinstance(label, str) for label in pd.Categorical(column).categories}
    return kinds.pop() if len(kinds) == 1 else None


def check_like(column: Rows, fitted: Rows, by: str) -> None:
    """Refuse text for groups that were numbers, or the reverse, since each group would pass for a new one."""
    if {_is_text(column), _is_text(fitted)} == {True, False}:
        now, then = ("text", "did not") if _is_text(column) else ("no text", "did")
        raise DataError(
            f"Column {by!r} of `x` holds {now}, but in the fit it {then}. Name every group as the fit's were "
            "named, and give a new group a label of that type which the fit's data lack."
        )


def distinct(column: Rows, by: str) -> tuple[pd.Index, np.ndarray]:
    """The labels of a column that was read, in their order, and the first row of each."""
    if not is_categorical(column):
        values, firsts = np.unique(np.asarray(column), return_index=True)
        return pd.Index(values, name=by), firsts
    labels = pd.Categorical(column)
    codes, firsts = np.unique(labels.codes, return_index=True)
    return pd.Index(labels.categories[codes], name=by), firsts


def places_among(column: Rows, labels: Sequence[Hashable], by: str) -> np.ndarray:
    """The place of each row's group among `labels`, or -1 for a new group."""
    name = f"Column {by!r} of `x`"
    places = encode(column, labels, name)
    if np.isnan(places).any():
        where = row_name(column, (int(np.isnan(places).argmax()),))
        raise DataError(f"{name} has a missing label at {where}. For a new group, use a label of its own.")
    return np.where(places == UNKNOWN, -1, places).astype(int)
