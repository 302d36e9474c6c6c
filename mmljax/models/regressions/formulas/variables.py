"""The values of a formula's variables in the rows of a table, or of a batch's tables."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError, ModelError
from mmljax.core.status import Status
from mmljax.host.data.conversion import is_plain, numbers
from mmljax.host.data.labels import is_categorical
from mmljax.host.data.stacks import Stack
from mmljax.models.regressions.formulas.expressions import (
    Column,
    Expression,
    State,
    Values,
    columns_in,
    has_users_functions,
    may_learn,
    parts_of,
    plain,
    value_of,
)
from mmljax.models.regressions.formulas.syntax import quoted

# The type in which each column was given to the formula's functions.
Kinds: TypeAlias = dict[str, Any]

KEEP_ROWS = (
    "No row is dropped for you: correct such rows, or remove them, as with table.dropna(subset=[...])."
)
# Knots and scales are learnt from rows repeated by their weights, while those average no more than this.
# Larger or fractional weights are scaled to this mean and rounded up, which moves a knot by next to nothing.
COPIES = 64
# A user's function is given this many rows one at a time, to see that its values do not depend on the rest.
PROBES = 5
# Vectorised and scalar code may round differently, and a user's function may work in float32.
SAME_VALUE = 1e-5


def title_of(expression: Expression) -> str:
    """What results call a variable."""
    return expression.name if isinstance(expression, Column) else expression.text


def subject_of(expression: Expression) -> str:
    """What an error that starts with a variable calls it."""
    return f"Column {expression.name!r}" if isinstance(expression, Column) else expression.text


def _take(columns: Mapping[str, Values], rows: slice | np.ndarray) -> dict[str, Values]:
    return {
        name: part.iloc[rows] if isinstance(part, pd.Series) else part[rows] for name, part in columns.items()
    }


def _repeated(weights: np.ndarray) -> np.ndarray:
    """The rows, each as often as its weight says."""
    mean = weights[weights > 0].mean()
    is_exact = mean <= COPIES and (weights == np.floor(weights)).all()
    return np.repeat(
        np.arange(len(weights)), np.ceil(weights * (1 if is_exact else COPIES / mean)).astype(int)
    )


def _evaluated(expression: Expression, columns: Mapping[str, Values], state: State) -> Values:
    rows = len(next(iter(columns.values())))
    try:
        with np.errstate(all="ignore"):
            values = plain(value_of(expression, columns, rows, state))
    except Exception as error:
        others = [name for name, column in columns.items() if isinstance(column, pd.Series)]
        cause = f" Column {others[0]!r} does not hold numbers." if others else ""
        message = str(error).rstrip(".")
        raise DataError(f"{expression.text} cannot be worked out: {message}.{cause}") from error
    if np.shape(values)[:1] != (rows,) or np.ndim(values) > 2:
        raise DataError(f"{expression.text} must give a value for each of the {rows:,} rows, but does not.")
    return values


def _agree(one: Values, other: Values, size: float) -> bool:
    if isinstance(one, pd.Series) or isinstance(other, pd.Series):
        return list(map(str, one)) == list(map(str, other))
    return one.shape == other.shape and np.allclose(one, other, SAME_VALUE, SAME_VALUE * size, equal_nan=True)


def _probed_rows(columns: Mapping[str, Values], whole: Values) -> list[int]:
    """Some that are evenly spaced, and the extremes, which are all that trimming or a top decile alters."""
    rows = set(np.linspace(0, len(whole) - 1, PROBES).astype(int).tolist())
    for values in (whole, *columns.values()):
        if isinstance(values, np.ndarray) and values.ndim == 1 and not np.isnan(values).all():
            rows |= {int(np.nanargmin(values)), int(np.nanargmax(values))}
    return sorted(rows)


def _check_by_row(expression: Expression, columns: Mapping[str, Values], state: State, whole: Values) -> None:
    """Refuse a function, such as a z-score or a rank, that would mean something else in a new table."""
    finite = np.abs(whole[np.isfinite(whole)], dtype=float) if isinstance(whole, np.ndarray) else np.zeros(0)
    size = float(np.median(finite)) if finite.size else 0.0
    for row in _probed_rows(columns, whole):
        at = slice(row, row + 1)
        with suppress(DataError):
            if _agree(
                _evaluated(expression, _take(columns, at), dict(state)), _take({"": whole}, at)[""], size
            ):
                continue
        raise ModelError(
            f"The value of {expression.text} in one row depends on the other rows, so new rows could not be "
            "predicted. Add it to the table as a column, or use scale(), center(), poly() or bs(), which "
            "remember the fitted rows."
        )


def _end_to_end(parts: Mapping[int, Values], stack: Stack) -> Values:
    """The datasets' values as one column. Those that have none have failed, and get zeros or None."""
    first = next(iter(parts.values()))
    has_labels = isinstance(first, pd.Series)
    dtype = object if has_labels else np.result_type(*{part.dtype for part in parts.values()})
    values = np.full((len(stack), *first.shape[1:]), None if has_labels else 0, dtype)
    for position, part in parts.items():
        values[stack.rows(position)] = part
    return pd.Series(values) if has_labels else values


class Variables:
    """It works out expressions in the rows of a `stack`, and refuses each row that has no finite value.

    Attributes:
        states: For each dataset that has any, what its transforms learnt from its own rows.
        kinds: Those of the columns of the table that was fitted.
    """

    def __init__(self, stack: Stack, state: State | None = None, kinds: Kinds | None = None) -> None:
        """A `state` that is given serves every dataset, and nothing is learnt. `kinds` are the fit's."""
        self.stack = stack
        self.states: dict[int, State] = {}
        self.kinds: Kinds = dict(kinds or {})
        self._given = state
        self._complete: set[str] = set()
        self._known: dict[str, Values] = {}

    def _refuse_missing(
        self, name: str, is_missing: np.ndarray, is_infinite: np.ndarray | None = None
    ) -> None:
        def message(row: int, where: str) -> str:
            fault = "a missing value" if is_missing[row] else "an infinite value"
            return f"Column {name!r} has {fault} at {where}. {KEEP_ROWS}"

        self.stack.refuse(
            is_missing if is_infinite is None else is_missing | is_infinite, Status.MISSING_DATA, message
        )

    def as_held(self, name: str) -> pd.Series:
        """A column in its own type, which keeps long integers exact."""
        column = self.stack.columns[name]
        if name not in self._complete:
            self._refuse_missing(name, np.asarray(pd.isna(column.array)))
            self._complete.add(name)
        return column

    def _of_objects(self, name: str, column: pd.Series) -> Values:
        """Python's objects are numbers if most of them are, and then each of the others is a fault."""
        kind = pd.api.types.infer_dtype(column)
        if kind == "boolean":
            return column.to_numpy(bool, na_value=False)
        if kind in {"integer", "floating", "mixed-integer-float", "decimal"}:
            return column.to_numpy(float, na_value=np.nan)
        if kind not in {"mixed", "mixed-integer"}:
            return column
        is_number = np.fromiter((isinstance(cell, Real | np.bool_) for cell in column), bool, len(column))
        if 2 * is_number.sum() < len(column):
            return column
        self.stack.refuse(
            ~is_number,
            Status.UNREADABLE,
            lambda row, where: (
                f"Column {name!r} holds {column.iloc[row]!r} at {where}, among numbers. "
                "Correct it or, if the column holds labels, put it in C()."
            ),
        )
        return column.where(is_number, np.nan).to_numpy(float)

    def _column(self, name: str) -> Values:
        column = self.stack.columns[name]
        values: Values
        if is_plain(column.dtype):
            values = column.to_numpy(bool if column.dtype.kind == "b" else float)
        elif column.dtype.kind == "b":
            values = self.as_held(name).to_numpy(bool, na_value=False)
        elif column.dtype.kind in "fiu" or pd.api.types.is_numeric_dtype(column.dtype):
            values = numbers(column, f"Column {name!r}").astype(float)
        else:
            values = self.as_held(name)
            values = self._of_objects(name, values) if values.dtype == object else values
        if isinstance(values, np.ndarray) and not np.isfinite(values).all():
            self._refuse_missing(name, np.isnan(values), np.isinf(values))
        return values

    def _learnt(self, expression: Expression, columns: Mapping[str, Values], position: int) -> Values:
        """The values in one dataset, whose transforms learn from its own rows."""
        rows = self.stack.rows(position)
        own = _take(columns, rows)
        state = self.states.setdefault(position, {})
        if self.stack.weights is not None and may_learn(expression):
            _evaluated(expression, _take(own, _repeated(self.stack.weights[rows])), state)
        return _evaluated(expression, own, state)

    def _by_dataset(self, expression: Expression, columns: Mapping[str, Values]) -> Values:
        """Each dataset gets what it would alone. They go together if the first learns nothing."""
        stack = self.stack
        parts: dict[int, Values] = {}
        for position in stack.sound.tolist():
            try:
                parts[position] = self._learnt(expression, columns, position)
            except DataError as error:
                if not stack.is_batch:
                    raise
                stack.fail([position], Status.UNREADABLE, str(error))
                continue
            if len(parts) > 1:
                continue
            state = self.states[position]
            if has_users_functions(expression):
                _check_by_row(expression, _take(columns, stack.rows(position)), state, parts[position])
            if not stack.is_batch:
                return parts[position]
            if not any(part.text in state for part in parts_of(expression)):
                # If this fails, the loop goes on to find the dataset at fault.
                with suppress(DataError):
                    return _evaluated(expression, columns, {})
        return _end_to_end(parts, stack)

    def _in_categories(self, name: str, kind: pd.CategoricalDtype) -> pd.Series:
        """A column in the fit's categories, which other labels follow unless the categories are ordered."""
        labels = pd.Index(self.as_held(name).astype(object))
        is_other = ~labels.isin(kind.categories) & labels.notna()
        if kind.ordered:
            self.stack.refuse(
                is_other,
                Status.OTHER_LEVELS,
                lambda row, where: (
                    f"Column {name!r} has the level {labels[row]!r} at {where}, which has no place in the "
                    "order of the fitted data."
                ),
            )
        elif is_other.any():
            kind = pd.CategoricalDtype([*kind.categories, *labels[is_other].unique()])
        return pd.Series(pd.Categorical.from_codes(kind.categories.get_indexer(labels), dtype=kind))

    def _argument(self, name: str) -> Values:
        """A column as functions are given it. That is as in the fit, or a comparison could change meaning."""
        column = Column(quoted(name), name)
        values = self[column]
        kind = self.kinds.setdefault(name, values.dtype)
        if self._given is None:
            return values
        if isinstance(kind, pd.CategoricalDtype):
            return self._in_categories(name, kind)
        if pd.api.types.is_numeric_dtype(kind):
            return self.numbers(column) if isinstance(values, pd.Series) else values
        return pd.Series(np.asarray(values)) if is_categorical(values) else values

    def _called(self, expression: Expression) -> Values:
        columns = {name: self._argument(name) for name in columns_in(expression)}
        if not columns:
            with np.errstate(all="ignore"):
                values = np.full(len(self.stack), value_of(expression, {}, 0, {}), float)
        elif self._given is None:
            values = self._by_dataset(expression, columns)
        else:
            values = _evaluated(expression, columns, dict(self._given))
        faulty = np.asarray(values.isna()) if isinstance(values, pd.Series) else ~np.isfinite(values)

        def message(row: int, where: str) -> str:
            cells = (f"{name!r} is {np.asarray(part)[row]}" for name, part in columns.items())
            given = f" There {' and '.join(cells)}." if columns else ""
            advice = "Correct such rows, or change the formula."
            return f"{expression.text} is not finite at {where}.{given} {advice}"

        self.stack.refuse(
            np.asarray(faulty.any(1)) if faulty.ndim > 1 else faulty, Status.MISSING_DATA, message
        )
        return values

    def __getitem__(self, expression: Expression) -> Values:
        if expression.text not in self._known:
            values = (
                self._column(expression.name) if isinstance(expression, Column) else self._called(expression)
            )
            self._known[expression.text] = values
        return self._known[expression.text]

    def numbers(self, expression: Expression) -> np.ndarray:
        """The values, which must be numbers."""
        values = self[expression]
        if isinstance(values, pd.Series):
            values = numbers(values.set_axis(self.stack.index), subject_of(expression))
        return values.astype(float, copy=False)

    def vector(self, expression: Expression) -> Values:
        """The values, of which each row must have just one."""
        values = self[expression]
        if values.shape[1:] not in {(), (1,)}:
            raise ModelError(f"{expression.text} gives {values.shape[1]} columns, where one is needed.")
        return values[:, 0] if values.ndim > 1 else values

    def numeric_vector(self, expression: Expression) -> np.ndarray:
        return self.numbers(expression).reshape(self.vector(expression).shape)

    def labels(self, expression: Expression) -> Values:
        """The values, as they are best taken for labels."""
        return self.as_held(expression.name) if isinstance(expression, Column) else self.vector(expression)
