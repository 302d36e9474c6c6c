"""Reading `y`: its shape and labels, to build a model, and the floats that a likelihood gets."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mmljax.core.dataset import Levels, listed
from mmljax.core.errors import DataError
from mmljax.core.spaces.record import Labels, Record
from mmljax.host.data.checks import check_finite, row_name
from mmljax.host.data.conversion import Rows, as_array, as_vector, numbers, to_pandas
from mmljax.host.data.labels import UNKNOWN, Pool, encode, find_levels, is_categorical, refuse_unknown


def names_in(y: object) -> tuple[Hashable, ...] | None:
    """The names of the columns of `y`, if it has any."""
    if isinstance(y, Mapping | pd.DataFrame):
        return tuple(y.keys())
    return (y.name,) if isinstance(y, pd.Series) and y.name is not None else None


def are_positions(columns: Sequence[Hashable]) -> bool:
    return all(isinstance(column, int) for column in columns)


def pick(y: Rows, columns: Sequence[Hashable]) -> dict[Hashable, Rows]:
    """The columns that a model names, as they are held. The others are not looked at."""
    names = names_in(y)
    if names is not None:
        for column in columns:
            if column not in names:
                raise DataError(f"`y` has no column {column!r}. Its columns are {list(names)}.")
            if names.count(column) > 1:
                raise DataError(f"`y` has several columns named {column!r}. Rename them.")
        return {column: y[column] if isinstance(y, Mapping | pd.DataFrame) else y for column in columns}
    array = as_array(y, "`y`")
    if not len(array):
        return dict.fromkeys(columns, np.zeros(0))
    if array.ndim == 1 and len(columns) == 1:
        array = array[:, None]
    positions = [column for column in columns if isinstance(column, int)]
    if array.ndim != 2 or len(columns) not in (len(positions), array.shape[1]):
        raise DataError(
            f"`y` has the shape {array.shape}, but the model has the {len(columns)} column(s) "
            f"{list(columns)}. Pass an array with just those, in that order, or a frame or a dict."
        )
    places = positions if len(positions) == len(columns) else range(len(columns))
    if absent := [place for place in places if not 0 <= place < array.shape[1]]:
        raise DataError(f"`y` has no column {absent[0]}. Its columns are 0 to {array.shape[1] - 1}.")
    return {column: array[:, place] for column, place in zip(columns, places, strict=True)}


def columns_in(y: Rows) -> list[Rows]:
    """Each column of a frame or of a matrix. Anything else is its own only column."""
    if isinstance(y, pd.DataFrame):
        return [column for _, column in y.items()]
    array = None if isinstance(y, Mapping | pd.Series) or is_categorical(y) else as_array(y, "`y`")
    return list(array.T) if array is not None and array.ndim == 2 else [y]


def observations(y: Rows, coding: Record | Labels | None) -> np.ndarray:
    """The numbers that a likelihood gets, unchecked, with codes for labels and NaN for what is missing."""
    if coding is None:
        return numbers(y, "`y`")
    if isinstance(coding, Labels) and coding.shape:
        xp = jnp if isinstance(y, jax.core.Tracer) else np
        return xp.stack([encode(column, coding.labels, "`y`") for column in columns_in(y)], 1)
    if isinstance(coding, Labels):
        return encode(y, coding.labels, "`y`")
    given = pick(y, coding.columns)
    vectors = []
    for field in coding.fields:
        for column in field.columns:
            name = f"Column {column!r} of `y`"
            if isinstance(field.space, Labels):
                vectors.append(encode(given[column], field.space.labels, name))
            else:
                vectors.append(as_vector(numbers(given[column], name), name))
            if len(vectors[-1]) != len(vectors[0]):
                raise DataError(
                    f"The lengths differ: column {coding.columns[0]!r} of `y` has {len(vectors[0])} rows, "
                    f"but column {column!r} has {len(vectors[-1])}. Mark a missing cell with NaN or None."
                )
    is_traced = any(isinstance(vector, jax.core.Tracer) for vector in vectors)
    return (jnp if is_traced else np).stack(vectors, 1, dtype=float)


def check_observations(
    given: Rows, y: np.ndarray, coding: Record | Labels | None, counted: np.ndarray | bool
) -> None:
    """Refuse a value that the model cannot read, in a row that counts. `y` is `observations(given)`."""
    if not isinstance(coding, Record):
        check_finite("`y`", given, y, counted)
        if coding is not None and coding.shape:
            for key, column, codes in zip(names_in(given) or count(), columns_in(given), y.T, strict=False):
                refuse_unknown(coding, f"Column {key!r} of `y`", column, (codes == UNKNOWN) & counted)
        elif coding is not None:
            refuse_unknown(coding, "`y`", given, (y == UNKNOWN) & counted)
        return
    columns = pick(given, coding.columns)
    for field, at in coding.places():
        for column, cells in zip(field.columns, y[:, at].T, strict=True):
            name = f"Column {column!r} of `y`"
            infinite = np.flatnonzero(np.isinf(cells) & counted)
            if len(infinite):
                raise DataError(
                    f"{name} has an infinite value at {row_name(columns[column], (infinite[0],))}. "
                    "Correct it, or mark it as missing with NaN."
                )
            if isinstance(field.space, Labels):
                refuse_unknown(field.space, name, columns[column], (cells == UNKNOWN) & counted)
        missing = np.isnan(y[:, at])
        partly = np.flatnonzero(missing.any(1) & ~missing.all(1) & counted)
        if len(partly):
            raise DataError(
                f"Columns {field.key!r} of `y` share a model, but only some of them are missing at "
                f"{row_name(columns[field.columns[0]], (partly[0],))}. Mark all of them as missing there, or "
                "give each column a model of its own."
            )


class Observed:
    """The `y` that `Model.sized` gets. Nothing is read until it is asked for.

    `value` may be traced, or only a shape. `pool` gives the datasets that share labels: by default, it alone.
    """

    def __init__(self, value: object, pool: Callable[[], Pool] | None = None) -> None:
        rows = to_pandas(value, "`y`")
        self.value = rows
        self.name = "`y`"
        self._pool = pool or (lambda: [(rows, None)])
        self._select: Callable[[Rows], Rows] = lambda rows: rows
        # For one column of a table, its key and all the columns that the model names.
        self._column: tuple[Hashable, tuple[Hashable, ...]] | None = None
        self._levels: dict[Hashable, Levels | DataError] = {}

    def like(self, value: Rows | jax.ShapeDtypeStruct) -> "Observed":
        """Another dataset of the same pool, whose labels are not looked for again."""
        other = copy.copy(self)
        other.value = value
        return other

    def column(self, key: Hashable, columns: tuple[Hashable, ...]) -> "Observed":
        """One of a table's `columns`, or a tuple of them."""
        if self._is_abstract or isinstance(key, tuple):
            rows = len(self if self._is_abstract else self.column(columns[0], columns))
            shape = (rows, len(key)) if isinstance(key, tuple) else (rows,)
            other = self.like(jax.ShapeDtypeStruct(shape, np.float32))
        else:
            other = self.like(pick(self.value, columns)[key])
            other._column = (key, columns)
            other._select = lambda rows: pick(rows, columns)[key]
        other.name = f"Column {key!r} of `y`"
        return other

    def cells(self) -> "Observed":
        """The first column, with the labels of all the columns, for a vector of like outcomes."""

        def pool() -> Pool:
            for rows, weights in self._pool():
                # A dataset that cannot be read fails by itself, later.
                with suppress(DataError):
                    yield from ((column, weights) for column in columns_in(rows))

        if self._is_abstract or isinstance(self.value, Mapping) or self.ndim != 2 or self.shape[1] < 2:
            return self
        other = self.like(columns_in(self.value)[0])
        other._pool = pool
        other._column = (Observed.cells, ())
        return other

    @property
    def _is_abstract(self) -> bool:
        return isinstance(self.value, jax.core.Tracer | jax.ShapeDtypeStruct)

    @property
    def shape(self) -> tuple[int, ...]:
        value = self.value
        if isinstance(value, Mapping):
            lengths = (len(part) for part in value.values() if isinstance(part, Sized))
            return max(lengths, default=0), len(value)
        if not (self._is_abstract or isinstance(value, pd.DataFrame | pd.Series)):
            value = as_array(value, self.name)
        return tuple(value.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def has_names(self) -> bool:
        """Whether this dataset's values are labels that could not be taken for numbers."""
        return self._names_within(1)

    @property
    def has_named_cells(self) -> bool:
        """`has_names`, for any number of columns."""
        return self._names_within(math.inf)

    def _names_within(self, width: float) -> bool:
        if self._is_abstract:
            return False
        table = self.value
        columns = [column for _, column in table.items()] if isinstance(table, pd.DataFrame) else [table]
        if any(map(is_categorical, columns)):
            return True
        try:
            numbers(self.value, self.name)
        except DataError:
            return (
                not isinstance(self.value, Mapping) and self.ndim <= 2 and math.prod(self.shape[1:]) <= width
            )
        return False

    def labels(self) -> Levels | None:
        """The labels of all the pool's datasets, whatever their order. None if the values are not known."""
        if self._is_abstract:
            return None
        if self._column not in self._levels:
            try:
                self._levels[self._column] = find_levels(self._pool(), self.name, self._select)
            except DataError as error:
                self._levels[self._column] = error
        levels = self._levels[self._column]
        if isinstance(levels, DataError):
            raise levels
        return levels


def observed(y: object) -> Observed | None:
    return y if y is None or isinstance(y, Observed) else Observed(y)


def arranged(y: Observed | None, k: int, *, exchangeable: bool) -> tuple[Hashable, ...]:
    """The labels of a model with `k` categories.

    If the model treats them all alike, those that the data do not name come last, and are called "unseen".
    """
    levels = None if y is None else y.labels()
    if y is None or levels is None:
        return tuple(range(k))
    labels = levels.labels if len(levels.labels) <= k else levels.seen
    if len(labels) > k:
        raise DataError(
            f"{y.name} has {len(labels):,} labels ({listed(labels)}), but its model has only {k} categories, "
            f"which leaves none for {labels[k]!r}. Correct the data or `k`; models.categorical() counts them."
        )
    if not levels.declared and all(type(label) is int and 0 <= label < k for label in labels):
        return tuple(range(k))
    if len(labels) < k and not exchangeable:
        raise DataError(
            f"{y.name} has only the labels {listed(labels)}, so it is not known which of its model's {k} "
            "categories they are. Declare all of them, in order, in a pandas Categorical."
        )
    unseen = (f"unseen {number}" for number in range(1, k + 1))
    return (*labels, *(name for name in unseen if name not in labels))[:k]
