"""Reading numbers as users hold them: lists, NumPy, JAX and pandas, concrete or traced."""

from collections.abc import Iterable
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mmljax.core.errors import DataError

# NumPy counts its durations as integers, and pandas' types descend from Python's.
_TIMES = (np.timedelta64, np.datetime64, timedelta, date, time)
_CONVERT_TIMES = (
    'Convert it to real numbers, in units of your choice, as in durations / np.timedelta64(1, "D"). From '
    "dates, subtract a starting date first."
)


def place(index: tuple[int, ...]) -> str:
    """An element's position, in words."""
    if len(index) > 2:
        return f"row {index[0]}, element {list(map(int, index[1:]))}"
    return f"row {index[0]}" + (f", column {index[1]}" if len(index) == 2 else "")


def row_name(given: Any, index: tuple[int, ...]) -> str:
    """An element's position, with its labels if it has any."""
    if not isinstance(given, pd.Series | pd.DataFrame):
        return place(index)
    label = given.index[[index[0]]].tolist()[0]
    row = f"row {index[0]}" + ("" if label is not pd.NA and label == index[0] else f" (labelled {label!r})")
    return row + (f", column {given.columns[index[1]]!r}" if given.ndim == len(index) == 2 else "")


def not_finite(name: str, given: Any, values: np.ndarray, faulty: np.ndarray) -> str:
    """The error for the `faulty` ones among the `values` that were read from `given`."""
    index = tuple(map(int, np.unravel_index(np.argmax(faulty), faulty.shape)))
    fault = "a missing value (NaN, NA or masked)" if np.isnan(values[index]) else "an infinite value"
    others = int(faulty.sum()) - 1
    return (
        f"{name} has {fault} at {row_name(given, index)}"
        + (f", and {others:,} more missing or infinite. " if others else ". ")
        + "No row is dropped for you: correct such rows, or remove them from all the inputs."
    )


def _from_objects(objects: np.ndarray, name: str) -> np.ndarray:
    """Numbers from an array of Python objects. They stay integers if all of them are."""
    values = []
    for index, item in np.ndenumerate(objects):
        if item is None or item is pd.NA or item is np.ma.masked:
            values.append(np.nan)
        elif isinstance(item, _TIMES):
            raise DataError(f"{name} holds {item!r} at {place(index)}. {_CONVERT_TIMES}")
        elif isinstance(item, Number | np.bool_) and not isinstance(item, complex | np.complexfloating):
            values.append(item if isinstance(item, int | np.integer) else float(item))  # type: ignore[arg-type]
        elif isinstance(item, list | tuple | np.ndarray):
            raise DataError(f"The rows of {name} must be numbers, or form one rectangular array of them.")
        else:
            raise DataError(
                f"{name} holds {'the text ' if isinstance(item, str) else ''}{item!r} at {place(index)}, "
                "where a real number is needed. Convert it, and code labels as integers or indicator columns."
            )
    array = np.array(values).reshape(objects.shape)
    # Integers too large for 64 bits are still objects.
    return array.astype(float) if array.dtype == object else array


def refuse_times(arrays: Iterable[Any], name: str) -> None:
    """Refuse arrays of dates or durations. As objects or as floats they would lose their units unnoticed."""
    for array in arrays:
        if isinstance(array, np.ndarray) and array.dtype.kind in "mM":
            raise DataError(f"{name} has the type {array.dtype}. {_CONVERT_TIMES}")


def _from_sequence(items: Any, name: str) -> Any:
    kinds = set(map(type, items))
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        refuse_times(items, name)
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        # NumPy would drop the masks of rows.
        items = [np.ma.filled(item.astype(float), np.nan)[()] if np.ma.isMA(item) else item for item in items]
    try:
        array = np.asarray(items)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(items)
    except ValueError:
        raise DataError(
            f"The rows of {name} differ in length. For several datasets, use `fit_many`."
        ) from None
    refuse_times([array], name)
    # One string turns every number beside it into a string, which would hide the row at fault.
    return array if array.dtype.kind in "fiub" else _from_objects(np.array(items, object), name)


def _from_column(column: Any) -> np.ndarray:
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    if column.dtype.kind not in "fiub":
        return column.to_numpy(object)
    whole = column.dtype.kind in "iu" and not column.isna().any()
    return column.to_numpy(int) if whole else column.to_numpy(float, na_value=np.nan)


def _from_table(frame: pd.DataFrame, name: str) -> np.ndarray:
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in frame.dtypes):
        return frame.to_numpy(float)
    columns = [numbers(column, f"Column {label!r} of {name}") for label, column in frame.items()]
    return np.stack(columns, axis=1, dtype=float)


def is_table(value: Any) -> bool:
    """Whether `value` has named columns."""
    return isinstance(value, pd.DataFrame) or (isinstance(value, np.ndarray) and bool(value.dtype.names))


def numbers(value: Any, name: str) -> Any:
    """`value` as a NumPy array of real numbers, in its own type, with NaN for what is missing or masked.

    Nothing is copied that need not be, and a traced array is returned as it is. Messages call it `name`.
    """
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "fiub":
        return value
    if isinstance(value, list | tuple):
        return _from_sequence(value, name)
    if is_table(value):
        return _from_table(pd.DataFrame(value), name)
    if isinstance(value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        value = _from_column(value)
    array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    if array.ndim == 0:
        raise DataError(
            f"{name} must be an array, a list or a table with one row for each observation, not a single "
            f"{type(value).__name__}."
        )
    if np.ma.is_masked(value):
        return np.where(value.mask, np.nan, numbers(np.where(value.mask, np.zeros_like(array), array), name))
    if array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    refuse_times([array], name)
    if isinstance(array, jax.core.Tracer):
        raise DataError(f"{name} has the type {array.dtype}. Convert it to real numbers.")
    return _from_objects(array.astype(object), name)
