"""Reading a series, and choosing the kinds of segment that suit it."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

import mmljax.models as models
from mmljax.core.binding import up_to_date
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.host.data.checks import check_finite, check_indexes, common_length
from mmljax.host.data.conversion import Rows, are_whole, as_array, has_index, numbers, to_pandas
from mmljax.host.data.datasets import one_dataset
from mmljax.host.data.labels import is_categorical, ranked, refuse_numbers_as_text
from mmljax.host.data.observations import Observed, names_in
from mmljax.searches.segments.autoregressive import Autoregressive, is_autoregression
from mmljax.searches.segments.counts import MAX_TOTAL, count_kinds
from mmljax.searches.segments.given import given_kind
from mmljax.searches.segments.kind import Kind
from mmljax.searches.segments.labels import label_kinds
from mmljax.searches.segments.normal import Normal, Standardised, normal_kinds
from mmljax.searches.segments.outliers import Outliers, outliers_of
from mmljax.searches.segments.shapes import recurring_kinds, warp_for, warped_kinds
from mmljax.searches.segments.vectors import vector_kinds, warped_vector_kinds
from mmljax.searches.subsets.linear import recorded_step

# The time grows as n^1.5, and a million rows would take many minutes.
MAX_ROWS = 500_000
# Whole numbers from 0 to this may be labels, or counts out of a few trials.
LARGEST_LABEL = 5
# Half of the probability is for numbers as they are, and a quarter each for a warp and a value that recurs.
PLAIN_VIEW = math.log(2)
OTHER_VIEW = math.log(4)

# From values and their positions.
KindsOf: TypeAlias = Callable[[np.ndarray, np.ndarray], list[Kind]]


class View(NamedTuple):
    """One way to send a series.

    Attributes:
        kinds: The kinds of segment that it may have.
        rows: The position in `y` of each of their rows. The others are missing, or are `outliers`.
        cost: That of naming the view, and of its outliers.
    """

    kinds: Sequence[Kind]
    rows: np.ndarray
    outliers: Sequence[int] = ()
    cost: float = 0.0


class Series(NamedTuple):
    """A series as it was read.

    Attributes:
        index: The labels of all the rows of `y`, which are their positions if it has none.
        shown: Its columns of numbers or of labels, for a plot.
    """

    views: Sequence[View]
    index: pd.Index
    shown: pd.DataFrame


def _as_table(y: Rows) -> pd.DataFrame:
    """The columns of `y`, as they are held."""
    if isinstance(y, pd.DataFrame):
        return y
    if isinstance(y, pd.Series):
        return y.to_frame("y" if y.name is None else y.name)
    if isinstance(y, Mapping):
        check_indexes(y=y)
        common_length(y=y)
        return pd.DataFrame({name: _as_table(part).iloc[:, 0].array for name, part in y.items()})
    if is_categorical(y):
        return pd.DataFrame({"y": y})
    array = np.array(y, object) if Observed(y).has_names else as_array(y, "`y`")
    if not array.ndim:
        raise DataError("`y` is a single value. Pass a series: a row for each time, the oldest first.")
    if np.ma.isMaskedArray(array):
        array = numbers(array, "`y`")
    cells = array.reshape(len(array), int(np.prod(array.shape[1:])))
    return pd.DataFrame(cells, columns=["y"] if cells.shape[1] == 1 else None)


def _taken(part: Rows | None, rows: np.ndarray) -> Rows | None:
    if isinstance(part, Mapping):
        return {name: _taken(value, rows) for name, value in part.items()}  # type: ignore[misc]
    if isinstance(part, pd.Series | pd.DataFrame):
        return part.iloc[rows]
    if isinstance(part, list | tuple):
        return [part[row] for row in rows]
    return None if part is None else part[rows]  # type: ignore[call-overload, index]


def _holds_labels(column: pd.Series) -> bool:
    """Dates and complex numbers do not, so that they are refused as they would be elsewhere."""
    return column.dtype.kind == "b" or (column.dtype.kind not in "mMc" and Observed(column).has_names)


def _refuse_constant(value: object) -> None:
    raise DataError(
        f"Every value of `y` is {value!r}. A constant series, or one of a single row, has no change, and no "
        "spread from which to take a prior."
    )


def _is_exact(values: np.ndarray) -> bool:
    """Whether each run of equal values has at least three rows, and as many as there are runs.

    Such a series has steps and no noise, and is neither coarsely rounded nor a chain that seldom moves.
    """
    ends = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return bool(np.diff(ends).min() >= max(3, len(ends) - 1))


def _of_labels(column: pd.Series) -> list[Kind]:
    places, labels = ranked(column, "`y`")
    if not is_categorical(column) and all(isinstance(label, str) for label in labels):
        refuse_numbers_as_text(labels, "`y`")
    seen, codes = np.unique(places, return_inverse=True)
    if len(seen) < 2:
        _refuse_constant(labels[seen[0]])
    independent, chain = label_kinds(codes, [labels[place] for place in seen])
    return [independent] if _is_exact(codes) else [independent, chain]


def _without(outliers: Outliers, y: np.ndarray, rows: np.ndarray, kinds_of: KindsOf, cost: float) -> View:
    kept = np.delete(np.arange(len(y)), outliers.rows)
    return View(kinds_of(y[kept], rows[kept]), rows[kept], rows[outliers.rows].tolist(), cost + outliers.cost)


def _are_counts(y: np.ndarray) -> bool:
    """Whole numbers that are all some multiple apart, as 0 and 100 are, are in other units."""
    return (
        are_whole(y) and y.min() >= 0 and y.sum() < MAX_TOTAL and np.gcd.reduce(np.diff(y).astype(int)) == 1
    )


def _of_numbers(y: np.ndarray, rows: np.ndarray) -> list[View]:
    """Whole numbers may be labels, counts or rounded real values, and the shortest message decides."""
    if not np.ptp(y):
        _refuse_constant(y[0].item())
    if _is_exact(y):
        return [View([Normal(Standardised.of(y, rows))], rows)]
    step = max(float(are_whole(y)), recorded_step(y))
    are_counts = _are_counts(y)

    def plain_kinds(y: np.ndarray, times: np.ndarray) -> list[Kind]:
        counted = count_kinds(y, times) if are_counts else []
        return [*counted, *normal_kinds(Standardised.of(y, times, step))]

    if are_counts and y.max() <= LARGEST_LABEL:
        labelled = label_kinds(y.astype(int), range(int(y.max()) + 1))
        return [View(labelled + (count_kinds(y, rows) if y.max() == 1 else plain_kinds(y, rows)), rows)]
    views = [_without(outliers_of(y, are_counts=are_counts), y, rows, plain_kinds, PLAIN_VIEW)]
    warp, cost = warp_for(y, step)
    if warp is not None:
        outliers = outliers_of(warp(y), are_counts=False)
        cost += OTHER_VIEW - np.log(warp.slope(y[outliers.rows])).sum()
        views.append(_without(outliers, y, rows, partial(warped_kinds, step=step, warp=warp), cost))
    if kinds := recurring_kinds(y, rows, step):
        views.append(View(kinds, rows, cost=OTHER_VIEW))
    return views


def _of_vectors(table: pd.DataFrame, rows: np.ndarray) -> list[View]:
    views = [View(vector_kinds(table, rows), rows, cost=PLAIN_VIEW)]
    kinds, cost = warped_vector_kinds(table, rows)
    return [*views, View(kinds, rows, cost=OTHER_VIEW + cost)] if kinds else views


def _by_default(table: pd.DataFrame, rows: np.ndarray, index: pd.Index) -> Series | None:
    """A column, or vectors with no missing cell. Any other table needs a component."""
    is_single = table.shape[1] == 1
    if any(_holds_labels(column) for _, column in table.items()):
        return (
            Series([View(_of_labels(table.iloc[rows, 0]), rows)], index, table.copy()) if is_single else None
        )
    given = table.iloc[:, 0] if is_single else table
    values = np.array(numbers(given, "`y`"), float)
    check_finite("`y`", given, np.where(np.isnan(values), 0, values))
    shown = pd.DataFrame(values, columns=table.columns)
    if is_single:
        return Series(_of_numbers(values[rows], rows), index, shown)
    if np.isnan(values[rows]).any():
        return None
    return Series(_of_vectors(shown.iloc[rows], rows), index, shown)


def _default_component(table: pd.DataFrame, y: Rows, x: Rows | None) -> Model:
    """For a regression, or for a table with labels or missing cells."""
    are_labels = {name: _holds_labels(column) for name, column in table.items()}
    if x is not None:
        if table.shape[1] > 1 or any(are_labels.values()):
            raise ModelError(
                "With `x`, the default component is a linear regression of one column of numbers. For any "
                "other `y`, pass a `component`, such as models.logistic_regression()."
            )
        return models.linear_regression()
    keys: Sequence[Hashable] = names_in(y) or range(table.shape[1])
    columns = (models.categorical() if is_label else models.normal() for is_label in are_labels.values())
    return models.independent(dict(zip(keys, columns, strict=True)))


def read_series(y: object, x: object, component: Model | None) -> Series:
    """A row of `y` that is wholly missing is left out."""
    if component is not None and not isinstance(component, Model):
        raise ModelError(f"`component` must be an mml.Model, not {type(component).__name__}.")
    held = to_pandas(y, "`y`")
    held_x = to_pandas(x, "`x`")
    table = _as_table(held)
    index = held.index if has_index(held) else pd.RangeIndex(len(table))
    rows = np.flatnonzero(table.notna().any(axis=1))
    if not len(rows):
        raise DataError("`y` is empty, or wholly missing. At least two values are needed.")
    if len(rows) > MAX_ROWS:
        raise DataError(f"`y` has {len(rows):,} rows, and the limit is {MAX_ROWS:,}. Divide or thin it.")
    if component is None and held_x is None and (series := _by_default(table, rows, index)):
        return series
    if len(rows) < len(table):
        check_indexes(y=held, x=held_x)
        common_length(y=table, x=held_x)
        held = _taken(held, rows)
        held_x = _taken(held_x, rows)
    # Some estimates are made later, by when the user may have written to the arrays.
    held, held_x = copy.deepcopy((held, held_x))
    model = _default_component(table.iloc[rows], held, held_x) if component is None else component
    with in_float64(), up_to_date(model):
        whole = one_dataset(model, held, held_x)
        values = whole.groups[0].example.y
        kind = Autoregressive(model, values) if is_autoregression(model) else given_kind(model, whole)
    if whole.reading is not None:
        table = table.filter([whole.reading.response])
    return Series([View([kind], rows)], index, table.copy())
