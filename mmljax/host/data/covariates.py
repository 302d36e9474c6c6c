"""Reading `x`, by itself or to match the `x` of a fit: an array, a table as a `Frame`, or a dict of them."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from mmljax.core.dataset import Frame, Levels, Unnamed, Withheld, working_type
from mmljax.core.errors import DataError
from mmljax.core.typing import Covariates
from mmljax.host.data.checks import check_finite, check_indexes, common_length, entry_name, not_finite
from mmljax.host.data.conversion import Rows, are_whole, as_array, has_index, is_plain, numbers, to_pandas
from mmljax.host.data.labels import counted_rows, decode, holds_labels, level_codes, levels_of

KnownLevels = Mapping[Hashable, Levels]


def _held_by(dtype: DTypeLike, frame: Frame) -> Frame:
    """The frame, with its integers read as floats in each column that goes beyond the integer `dtype`."""
    if not any(frame.integer) or not isinstance(frame.cells, np.ndarray):
        return frame
    beyond = (np.abs(frame.cells) > jnp.iinfo(dtype).max).reshape(-1, len(frame.columns)).any(0)
    return replace(frame, integer=tuple((np.array(frame.integer) & ~beyond).tolist()))


def read_cells(table: pd.DataFrame, name: str, weights: Rows | None, known: KnownLevels | None) -> Frame:
    """A table with codes for its labels and NaN for what is missing. Unreadable columns are withheld.

    `known` says which columns hold labels, and which those are. Without it they are found in the table.
    """
    columns = tuple(table.columns)
    if not known and all(map(is_plain, table.dtypes)):
        frame = Frame(table.to_numpy(float), columns, tuple(dtype.kind in "iu" for dtype in table.dtypes))
        return _held_by(np.int64, frame)
    cells = np.zeros(table.shape)
    integer = [False] * len(columns)
    kinds: list[Levels | Withheld | None] = [None] * len(columns)
    for place, (label, column) in enumerate(table.items()):
        title = f"Column {label!r} of {name}"
        try:
            if holds_labels(column) if known is None else label in known:
                levels = levels_of([(column, weights)], title) if known is None else known[label]
                cells[:, place] = level_codes(column, levels, title, weights)
                integer[place] = True
                kinds[place] = levels
            else:
                values = numbers(column, title)
                cells[:, place] = values
                integer[place] = values.dtype.kind in "iu" or column.dtype.kind in "iu"
        except DataError as error:
            kinds[place] = Withheld(str(error))
    return _held_by(np.int64, Frame(cells, columns, tuple(integer), tuple(kinds) if any(kinds) else ()))


def screened(frame: Frame, name: str, weights: Rows | None, table: pd.DataFrame | None = None) -> Frame:
    """The frame, without the columns that have a missing or infinite value in a row that counts."""
    faulty = ~np.isfinite(frame.cells)
    if not faulty.any():
        return frame
    faulty &= counted_rows(weights, len(frame))[:, None]
    table = pd.DataFrame(frame.cells, columns=list(frame.columns)) if table is None else table
    places = np.arange(len(frame.columns))
    withheld = {}
    for place in places[faulty.any(0)].tolist():
        withheld[place] = Withheld(not_finite(name, table, frame.cells, faulty & (places == place)), True)
    return frame.without(withheld)


def read_frame(table: pd.DataFrame, name: str, weights: Rows | None, known: KnownLevels | None) -> Frame:
    """`read_cells`, and then `screened`."""
    return screened(read_cells(table, name, weights, known), name, weights, table)


def read_like(table: pd.DataFrame, fitted: Frame, name: str) -> Frame:
    """A new table, with the columns and codes of a fitted one.

    A column that is absent, or has a level that the fit did not, stops only a model that reads it.
    """
    columns = fitted.columns
    # A column that was `Unnamed` is not coded again, so its zeros must not pass for one group.
    withheld = {place: Withheld(kind.reason, kind.missing) for place, kind in fitted.withheld.items()}
    if tuple(table.columns) != columns:
        counts = Counter(table.columns)
        for place, column in enumerate(columns):
            if counts[column] != 1 or columns.count(column) > 1:
                fault = "has no one column named" if counts[column] else "lacks"
                reason = f"{name} {fault} {column!r}. The model was fitted to {list(columns)}."
                withheld[place] = Withheld(reason)
        table = table.loc[:, ~table.columns.duplicated()].reindex(columns=list(columns))
    known = {columns[place]: kind for place, kind in enumerate(fitted.kinds) if isinstance(kind, Levels)}
    frame = read_frame(table, name, None, known).without(withheld)
    kinds = list(frame.kinds)
    for place, levels in enumerate(kinds):
        if isinstance(levels, Levels):
            seen = {*levels.seen, *(levels.labels[int(code)] for code in np.unique(frame.cells[:, place]))}
            kinds[place] = replace(levels, seen=tuple(label for label in levels.labels if label in seen))
    # What was an integer stays one if it can, since the model may index with it.
    integer = (was and are_whole(cells) for was, cells in zip(fitted.integer, frame.cells.T, strict=True))
    return Frame(frame.cells, columns, tuple(integer), tuple(kinds))


def as_pandas(frame: Frame) -> pd.DataFrame:
    """A table that reads back as `frame`. A column that was withheld is NaN."""
    columns = {}
    for place, cells in enumerate(np.array(frame.cells).T):
        kind = frame.kind(place)
        kind = kind.levels if isinstance(kind, Unnamed) else kind
        if isinstance(kind, Levels):
            columns[place] = decode(kind, cells)
        else:
            columns[place] = cells * np.nan if kind else cells.astype(int if frame.integer[place] else float)
    return pd.DataFrame(columns, pd.RangeIndex(len(frame))).set_axis(list(frame.columns), axis=1)


def side_by_side(frames: Sequence[Frame]) -> Frame:
    """The columns of several frames of the same rows. One that they share by name is kept once."""
    found: dict[Hashable, tuple[np.ndarray, bool, Levels | Withheld | None]] = {}
    for frame in frames:
        for place, name in enumerate(frame.columns):
            cells = frame.cells[:, place]
            if not np.array_equal(
                found.setdefault(name, (cells, frame.integer[place], frame.kind(place)))[0], cells
            ):
                raise DataError(f"The models give different values to the column {name!r}. Rename one.")
    if not found:
        return frames[0]
    columns, integer, kinds = zip(*found.values(), strict=True)
    return Frame(np.column_stack(columns), tuple(found), integer, kinds if any(kinds) else ())


def joined(columns: Mapping[Hashable, Rows]) -> pd.DataFrame:
    """A table of columns whose rows are matched by position. pandas would align them by their indexes."""
    common_length(x=columns)
    check_indexes(x=columns)
    index = next((column.index for column in columns.values() if has_index(column)), None)
    cells = {key: part.array if isinstance(part, pd.Series) else part for key, part in columns.items()}
    return pd.DataFrame(cells, index)


def tabled(x: Rows) -> Rows:
    """A column of labels, or a dict of columns with labels among them, as a table. Anything else stays."""
    if isinstance(x, Mapping):
        is_table = any(map(holds_labels, x.values())) and all(np.ndim(part) == 1 for part in x.values())
        return joined(x) if is_table else x
    return pd.DataFrame(x) if not isinstance(x, Frame | pd.DataFrame) and holds_labels(x) else x


def series_as_frame(x: Rows | None) -> Rows | None:
    """A named Series as a frame of one column, for a model that names its parameters after columns."""
    return x.to_frame() if isinstance(x, pd.Series) and x.name is not None else x


def covariates(x: object, name: str = "`x`", weights: Rows | None = None) -> Covariates:
    """`numbers` for covariates, which may be None or a dict. A table becomes a `Frame`.

    A row that has no weight brings no label to a table, and no fault.
    """
    if x is None or isinstance(x, Frame):
        return x
    rows = tabled(to_pandas(x, name))
    if isinstance(rows, Mapping):
        if not rows:
            raise DataError(f"{name} is an empty dict. Leave it out if there are no covariates.")
        return {key: covariates(part, entry_name(name, key), weights) for key, part in rows.items()}
    if isinstance(rows, pd.DataFrame):
        return read_frame(rows, name, weights, None)
    array = numbers(rows, name)
    # These would wrap round to negative numbers, and are too large to be indices.
    unsigned = isinstance(array, np.ndarray) and array.dtype == np.uint64
    return array.astype(float) if unsigned and np.any(array > np.iinfo(np.int64).max) else array


def _check_rows(values: np.ndarray, fitted: np.ndarray | Frame, name: str) -> None:
    if values.shape[1:] != fitted.shape[1:] and not {values.shape[1:], fitted.shape[1:]} <= {(), (1,)}:
        raise DataError(
            f"The rows of {name} have the shape {values.shape[1:]}, but had the shape {fitted.shape[1:]} in "
            "the fit. Put the rows on the first axis, even if there is only one."
        )


def _as_table(x: Rows, fitted: Frame, name: str) -> pd.DataFrame:
    """New covariates under the fit's names. Those without names are matched by position."""
    if isinstance(x, Frame):
        return as_pandas(x)
    if isinstance(x, Mapping):
        known = {key: part for key, part in x.items() if key in fitted.columns}
        if scalars := [key for key, part in known.items() if not np.ndim(part)]:
            raise DataError(f"Column {scalars[0]!r} of {name} is a single value. Put it in a list.")
        flat = {key: np.ravel(part) if np.shape(part)[1:] == (1,) else part for key, part in known.items()}
        return joined(flat or x)
    if isinstance(x, pd.DataFrame) or (isinstance(x, pd.Series) and isinstance(x.name, str)):
        return pd.DataFrame(x)
    array = as_array(x, name)
    _check_rows(array, fitted, name)
    return pd.DataFrame(array.reshape(len(array), len(fitted.columns)), columns=list(fitted.columns))


def like_fitted(x: Rows, fitted: Covariates, name: str = "`x`") -> Covariates:
    """New covariates in the form of `fitted`, and in 64 bits. Columns that the fit lacked are ignored."""
    if isinstance(fitted, Frame):
        return read_like(_as_table(x, fitted, name), fitted, name)
    if isinstance(fitted, dict):
        if not isinstance(x, Mapping | pd.DataFrame):
            raise DataError(f"{name} must be a dict or a frame, as it was in the fit.")
        if absent := [key for key in fitted if key not in x]:
            raise DataError(f"{name} lacks {absent[0]!r}. The model was fitted to {list(fitted)}.")
        return {key: like_fitted(x[key], part, entry_name(name, key)) for key, part in fitted.items()}
    if isinstance(x, Mapping):
        raise DataError(f"{name} must be an array, as it was in the fit, not a dict.")
    read = covariates(x, name)
    check_finite(name, x, read)
    values = np.asarray(read.values if isinstance(read, Frame) else read)
    _check_rows(values, fitted, name)
    values = values.reshape(len(values), *fitted.shape[1:])
    return values.astype(int if fitted.dtype.kind in "iu" and are_whole(values) else float)


def in_callers_precision(x: Covariates) -> Covariates:
    """Covariates that have been read, in the types that JAX is working in. Concrete ones stay in NumPy."""

    def convert(path: jax.tree_util.KeyPath, part: np.ndarray | Frame) -> Covariates:
        if isinstance(part, Frame):
            frame = _held_by(jnp.result_type(int), part)
            return jax.tree.map(lambda cells: cells.astype(jnp.result_type(float)), frame)
        dtype = jnp.result_type(working_type(part))
        if isinstance(part, np.ndarray) and dtype.kind == "i" and np.any(part.astype(dtype) != part):
            name = f"`x{jax.tree_util.keystr(path)}`"
            raise DataError(f"{name} holds integers too large for {dtype}. Convert them to floats.")
        return part.astype(dtype)

    return jax.tree.map_with_path(convert, x, is_leaf=lambda part: isinstance(part, Frame))


def as_covariates(x: object) -> Covariates:
    """Covariates as JAX arrays in the caller's precision: None, an array, a `Frame`, or a dict of them."""
    given = to_pandas(x, "`x`")
    check_indexes(x=given)
    read = covariates(given)
    common_length(x=read)
    return jax.tree.map(jnp.asarray, in_callers_precision(read))
