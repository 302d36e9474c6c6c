"""Converting what users hold: any library's frames to pandas, and numbers, concrete or traced, to arrays.

Everything else in this folder sees only pandas, NumPy, JAX and Python's own containers.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
import pandas as pd
from numpy.ma import MaskedArray, filled
from pandas.api.extensions import ExtensionArray
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy
from scipy.sparse import issparse

from mmljax.core.dataset import Frame
from mmljax.core.errors import DataError
from mmljax.core.typing import AnyArray

GroupBy: TypeAlias = DataFrameGroupBy | SeriesGroupBy
# The values of one dataset, with rows on the first axis.
Rows: TypeAlias = AnyArray | Sequence[object] | Mapping[Hashable, "Rows"] | pd.Series | pd.DataFrame

# The name of the index that is given to rows which came without one. It is never compared with another.
NO_INDEX = "position, as the rows have no index"
# An object with one of these attributes has named columns, so it must not be read as an array.
SIGNS_OF_COLUMNS = ("columns", "column_names", "colnames", "__dataframe__", "__arrow_c_stream__")

_PANDAS = pd.Series | pd.DataFrame | pd.Index | ExtensionArray | GroupBy
_READABLE = list | tuple | int | float | str | np.generic | jax.Array | Frame | _PANDAS
# NumPy counts its durations as integers, and pandas' types descend from Python's.
_TIMES = (np.timedelta64, np.datetime64, timedelta, date, time)
_CONVERT_TIMES = (
    'Convert it to real numbers, in units of your choice, as in durations / np.timedelta64(1, "D"). From '
    "dates, subtract a starting date first."
)


def has_index(value: object) -> TypeGuard[pd.Series | pd.DataFrame]:
    """Whether `value` is a pandas object whose index is the user's."""
    return isinstance(value, pd.Series | pd.DataFrame) and value.index.name != NO_INDEX


def _without_index(rows: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    return rows.set_axis(pd.RangeIndex(len(rows), name=NO_INDEX))


def _from_records(records: np.ndarray, name: str) -> pd.DataFrame:
    fields = records.dtype.names or ()
    if wide := [field for field in fields if records.dtype[field].shape]:
        raise DataError(f"The field {wide[0]!r} of {name} holds an array in each row. Split it into columns.")
    return _without_index(pd.DataFrame({field: records[field] for field in fields}))


def _from_polars(column: nw.Series) -> np.ndarray | ExtensionArray:
    """One column, in a form that pandas holds."""
    dtype = column.dtype
    if isinstance(dtype, nw.Enum | nw.Categorical):
        # The order of a polars Categorical is that of a pool shared by the process, so it is not used.
        declared = dtype.categories if isinstance(dtype, nw.Enum) else None
        return pd.Categorical(column.cast(nw.String).to_numpy(), declared, ordered=declared is not None)
    if dtype.is_decimal() or dtype in (nw.Int128, nw.UInt128):
        return column.cast(nw.Float64).to_numpy()
    if dtype.is_integer() and column.null_count():
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    if dtype.is_numeric() or dtype in (nw.Boolean, nw.String, nw.Date, nw.Datetime, nw.Duration):
        return column.to_numpy()
    return np.fromiter(column.to_list(), object, len(column))


def _collected(query: nw.LazyFrame, name: str) -> pd.DataFrame:
    """Rows are matched by position, so a query is run twice to see that it gives them in one order."""
    first, second = (to_pandas(query.collect(), name) for _ in range(2))
    if not first.equals(second):
        raise DataError(
            f"{name} is a lazy query that gives different rows, or another order of them, each time that it "
            "is run. Collect it once, and take all the inputs from the result."
        )
    return first


def _from_groups(groups: Any, library: str, name: str) -> GroupBy:
    """The same groups in pandas. Narwhals cannot wrap a group-by, so each library has its own case."""
    if library == "dask" and all(isinstance(key, str | int) for key in groups.by):
        options = {"observed": groups.observed, "dropna": groups.dropna is not False}
        grouped = groups.obj.compute().groupby(groups.by, **options)
        return grouped if groups._slice is None else grouped[groups._slice]
    if library == "pyarrow":
        keys = [groups.keys] if isinstance(groups.keys, str) else list(groups.keys)
        table = groups._table
    elif library == "polars" and hasattr(groups, "all"):
        keys = groups.agg().collect_schema().names()
        lists = groups.all().lazy()
        others = [column for column in lists.collect_schema() if column not in keys]
        table = (lists.explode(others) if others else lists).collect()
    else:
        raise DataError(
            f"{name} is a {type(groups).__name__} that cannot be read. Group by the names of columns, or "
            "pass a dict of frames."
        )
    rows = to_pandas(table, name)
    # These libraries keep the rows whose key is missing, and cannot leave the key out of a group's columns.
    return rows.groupby(keys, observed=True, dropna=False)[[column for column in rows if column not in keys]]


def to_pandas(value: object, name: str) -> Any:
    """`value` as a pandas object if it is a frame, a series or a group-by of any kind, and else as it is.

    The values of a dict are converted too. Messages call it `name`.
    """
    if isinstance(value, np.ndarray):
        return _from_records(value, name) if value.dtype.names and value.ndim == 1 else value
    if value is None or isinstance(value, _READABLE):
        return value
    if isinstance(value, Mapping):
        # One of SciPy's sparse formats is a dict.
        return value if issparse(value) else {key: to_pandas(part, name) for key, part in value.items()}
    native: Any = nw.to_native(value, pass_through=True)
    library = type(native).__module__.partition(".")[0]
    if type(native).__name__.endswith("GroupBy"):
        return _from_groups(native, library, name)
    # Narwhals reads none of Dask's series, Arrow's record batches and Arrow's plain arrays.
    if library == "dask":
        return native.compute()
    if library == "pyarrow" and hasattr(native, "to_pandas"):
        return _without_index(native.to_pandas())
    wrapped = nw.from_native(native, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        return _collected(wrapped, name)
    if isinstance(wrapped, nw.Series | nw.DataFrame) and not wrapped.implementation.is_polars():
        rows = wrapped.to_pandas()
        return rows if wrapped.implementation.is_pandas_like() else _without_index(rows)
    if isinstance(wrapped, nw.Series):
        return _without_index(pd.Series(_from_polars(wrapped), name=wrapped.name or None))
    if isinstance(wrapped, nw.DataFrame):
        columns = {column.name: _from_polars(column) for column in wrapped.iter_columns()}
        return _without_index(pd.DataFrame(columns))
    if any(hasattr(native, sign) for sign in SIGNS_OF_COLUMNS):
        raise DataError(
            f"{name} is a {type(native).__name__}, whose columns cannot be read by name. Convert it to a "
            "pandas or polars frame, or to a dict of columns."
        )
    return native


def position_name(index: tuple[int, ...]) -> str:
    """An element's position, in words."""
    if len(index) > 2:
        return f"row {index[0]}, element {list(map(int, index[1:]))}"
    return f"row {index[0]}" + (f", column {index[1]}" if len(index) == 2 else "")


def _from_objects(objects: np.ndarray, name: str) -> np.ndarray:
    """Numbers from an array of Python objects. They stay integers if all of them are."""
    values = []
    for index, item in np.ndenumerate(objects):
        if item is None or item is pd.NA or item is np.ma.masked:
            values.append(np.nan)
        elif isinstance(item, _TIMES):
            raise DataError(f"{name} holds {item!r} at {position_name(index)}. {_CONVERT_TIMES}")
        elif isinstance(item, Number | np.bool_) and not isinstance(item, complex | np.complexfloating):
            values.append(item if isinstance(item, int | np.integer) else float(item))  # type: ignore[arg-type]
        elif isinstance(item, list | tuple | np.ndarray):
            raise DataError(f"The rows of {name} must be numbers, or form one rectangular array of them.")
        else:
            shown = f"the text {item!r}" if isinstance(item, str) else repr(item)
            raise DataError(
                f"{name} holds {shown} at {position_name(index)}, where a real number is needed. Convert it, "
                "and code labels as integers or indicator columns."
            )
    array = np.array(values).reshape(objects.shape)
    # Integers too large for 64 bits are still objects.
    return array.astype(float) if array.dtype == object else array


def _refuse_times(arrays: Iterable[object], name: str) -> None:
    """Refuse arrays of dates or durations. As objects or as floats they would lose their units unnoticed."""
    for array in arrays:
        if isinstance(array, np.ndarray) and array.dtype.kind in "mM":
            raise DataError(f"{name} has the type {array.dtype}. {_CONVERT_TIMES}")


def _from_sequence(rows: Sequence[Rows], name: str) -> np.ndarray:
    kinds = set(map(type, rows))
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        _refuse_times(rows, name)
    if any(issubclass(kind, MaskedArray) for kind in kinds):
        # NumPy would drop the masks of rows.
        rows = [
            filled(row.astype(float), np.nan)[()] if isinstance(row, MaskedArray) else row for row in rows
        ]
    try:
        array = np.asarray(rows)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(rows)  # type: ignore[return-value]
    except ValueError:
        message = f"The rows of {name} differ in length. For several datasets, use `fit_many`."
        raise DataError(message) from None
    _refuse_times([array], name)
    # One string turns every number beside it into a string, which would hide the row at fault.
    return array if array.dtype.kind in "fiub" else _from_objects(np.array(rows, object), name)


def _from_column(column: pd.Series | pd.Index | ExtensionArray) -> np.ndarray:
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    if column.dtype.kind not in "fiub":
        return column.to_numpy(object)
    whole = column.dtype.kind in "iu" and not column.isna().any()
    return column.to_numpy(int) if whole else column.to_numpy(float, na_value=np.nan)


def is_plain(dtype: object) -> bool:
    """Whether this is one of NumPy's own real types, which are converted all at once."""
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def numbers(given: object, name: str) -> np.ndarray:
    """`given` as a NumPy array of real numbers, in its own type, with NaN for what is missing or masked.

    Nothing is copied that need not be, and a traced array is returned as it is. Messages call it `name`.
    """
    if type(given) is np.ndarray and given.ndim and given.dtype.kind in "fiub":
        return given
    value = to_pandas(given, name)
    if isinstance(value, list | tuple):
        return _from_sequence(value, name)
    if isinstance(value, pd.DataFrame):
        if all(map(is_plain, value.dtypes)):
            return value.to_numpy(float)
        columns = [numbers(column, f"Column {label!r} of {name}") for label, column in value.items()]
        return np.stack(columns, axis=1, dtype=float)
    if isinstance(value, GroupBy):
        raise DataError(f"{name} is a groupby, which holds several datasets. Use `fit_many`.")
    if isinstance(value, pd.Series | pd.Index | ExtensionArray):
        value = _from_column(value)
    is_traced = isinstance(value, jax.core.Tracer)
    array = value if is_traced else np.asarray(value)
    if array.ndim == 0:
        raise DataError(
            f"{name} must be an array, a list or a table with one row for each observation, not a single "
            f"{type(given).__name__}."
        )
    if np.ma.is_masked(value):
        return np.where(value.mask, np.nan, numbers(np.where(value.mask, np.zeros_like(array), array), name))
    if array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    _refuse_times([array], name)
    if is_traced:
        raise DataError(f"{name} has the type {array.dtype}. Convert it to real numbers.")
    return _from_objects(array.astype(object), name)


def as_array(given: object, name: str) -> np.ndarray:
    """An array of numbers if `given` is one, and otherwise an array of whatever it holds."""
    if isinstance(given, np.ndarray) and given.ndim:
        return given
    try:
        return numbers(given, name)
    except DataError:
        _refuse_times(given if isinstance(given, list | tuple) else (), name)
        array = np.array(given, object)
        if not array.ndim or any(isinstance(item, list | tuple | np.ndarray) for item in array.flat):
            raise
        return array


def as_vector(array: np.ndarray, name: str, element: str = "value") -> np.ndarray:
    """A vector, from a vector or a single column."""
    if array.shape[1:] not in {(), (1,)}:
        raise DataError(f"{name} must hold one {element} for each row, but has the shape {array.shape}.")
    return array.reshape(len(array))


def are_whole(values: np.ndarray) -> bool:
    return bool(np.all(values == np.floor(values)))
