"""Finding a column's labels, and coding them as their places. `y` and `x` share this one coding."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from mmljax.core.dataset import Levels, listed
from mmljax.core.errors import DataError
from mmljax.core.spaces.record import Labels
from mmljax.core.typing import AnyArray
from mmljax.host.data.checks import row_name
from mmljax.host.data.conversion import Rows, as_array, as_vector, numbers

# The code of a label that is not among those known. It is outside every categorical support.
UNKNOWN = -1.0

# The datasets of one call, each with its weights or None.
Pool: TypeAlias = Iterable[tuple[Rows, Rows | None]]


def counted_rows(weights: Rows | None, n: int) -> np.ndarray:
    """Which of `n` rows have a weight. Faulty weights are refused later, by name."""
    vector = None if weights is None else np.ravel(numbers(weights, "`weights`"))
    return vector != 0 if vector is not None and len(vector) == n else np.ones(n, bool)


def is_categorical(column: object) -> bool:
    return isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)


def holds_labels(column: object) -> bool:
    """Whether a column is a pandas Categorical, or all text."""
    if is_categorical(column):
        return True
    if isinstance(column, list | tuple):
        if {str, np.str_}.isdisjoint(map(type, column)):
            return False
        column = np.fromiter(column, object)
    elif getattr(getattr(column, "dtype", None), "kind", "") not in {"O", "U", "T"}:
        return False
    cells = column if isinstance(column, pd.Series) else np.array(column, object)
    return cells.ndim == 1 and pd.api.types.infer_dtype(cells[pd.notna(cells)]) == "string"


def _plain(label: Hashable) -> Hashable:
    """A label in Python's own type. A missing cell turns integers into floats, which is undone."""
    label = label.item() if isinstance(label, np.generic) and label.dtype.kind not in "mM" else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _factorise(column: Rows, name: str) -> tuple[np.ndarray, list[Hashable], bool]:
    """Each cell's place among the distinct values, or -1 if missing; the values; and whether declared."""
    if isinstance(column, pd.DataFrame) and column.shape[1] == 1:
        column = column.iloc[:, 0]
    if is_categorical(column):
        declared = pd.Categorical(column)
        return declared.codes, list(map(_plain, declared.categories)), True
    if isinstance(column, list | tuple):
        column = np.array([None if item is np.ma.masked else item for item in column], object)
    if not isinstance(column, pd.Series | pd.Index | ExtensionArray):
        cells = as_vector(as_array(column, name), name)
        column = np.array(cells.tolist(), object) if np.ma.is_masked(cells) else np.asarray(cells)
    try:
        places, values = pd.factorize(column)
    except TypeError:
        raise DataError(f"{name} must hold one label for each row, such as text or an integer.") from None
    return places, list(map(_plain, values)), False


def _rank(label: Hashable) -> tuple[int, float, str, str]:
    """Numbers sort before text, and labels that print alike sort by their types."""
    return (0, label, "", "") if isinstance(label, int | float) else (1, 0, str(label), type(label).__name__)


def ranked(column: Rows, name: str) -> tuple[np.ndarray, list[Hashable]]:
    """Each cell's place among the labels, or -1 if missing; and the labels, as declared or else sorted."""
    places, values, declared = _factorise(column, name)
    if declared:
        return places, values
    order = sorted(range(len(values)), key=lambda place: _rank(values[place]))
    return np.append(np.argsort(order), -1).astype(int)[places], [values[place] for place in order]


def find_levels(pool: Pool, name: str, select: Callable[[Rows], Rows] = lambda rows: rows) -> Levels:
    """The labels of the column that `select` takes from each dataset, whatever the order of the datasets.

    A row of weight zero brings no label. A dataset that cannot be read is passed over, unless all are so.
    """
    occurring: set[Hashable] = set()
    orders = set()
    errors = []
    any_read = False
    for dataset, weights in pool:
        try:
            places, values, declared = _factorise(select(dataset), name)
            counted = counted_rows(weights, len(places))
        except DataError as error:
            errors.append(error)
            continue
        any_read = True
        present = np.unique(places[counted] if counted.any() else places)
        labels = (values[place] for place in present[present >= 0])
        # A fraction or an infinity is no label, and is refused with its row when the data are read.
        occurring.update(label for label in labels if declared or not isinstance(label, float))
        if declared:
            orders.add(tuple(values))
    if not any_read:
        raise errors[0]
    every = occurring.union(*orders)
    covering = [order for order in orders if every.issubset(order)]
    if every and all(isinstance(label, bool) for label in every):
        every = {False, True}
    order = covering[0] if len(covering) == 1 else tuple(sorted(every, key=_rank))
    return Levels(order, tuple(label for label in order if label in occurring), len(covering) == 1)


def levels_of(columns: Pool, name: str = "A column") -> Levels:
    """The labels that a column of covariates has in one dataset or many."""
    levels = find_levels(columns, name)
    if not any(is_categorical(column) for column, _ in columns):
        refuse_numbers_as_text(levels.labels, name)
    return levels


def refuse_numbers_as_text(
    labels: Sequence[Hashable], name: str, where: Callable[[Hashable], str] | None = None
) -> None:
    """One stray word turns a column of a CSV file into text, in which each number would be a label.

    `where` gives the row of a label.
    """
    is_word = pd.isna(pd.to_numeric(np.array(labels, object), errors="coerce"))
    words = [label for label, word in zip(labels, is_word, strict=True) if word]
    # One numeral beside a word, as in "4" and "f", would be a constant if it were meant as a number.
    if len(labels) - len(words) > 1 and 2 * len(words) <= len(labels):
        beside = f", beside {listed(words)}" if words else ""
        beside += f" (see {where(words[0])})" if words and where else ""
        raise DataError(
            f"{name} holds numbers as text{beside}. Convert it with "
            'pandas.to_numeric or, if they are labels, with .astype("category").'
        )


def _traced_codes(values: AnyArray, labels: Sequence[Hashable]) -> AnyArray:
    """Traced values are numbers. They are taken for the codes unless the labels are other numbers."""
    if tuple(labels) == tuple(range(len(labels))) or not isinstance(labels[0], int | float):
        return values
    matches = values[:, None] == np.array([one if isinstance(one, int | float) else np.nan for one in labels])
    return jnp.where(matches.any(1), matches.argmax(1), jnp.where(jnp.isnan(values), jnp.nan, UNKNOWN))


def encode(column: Rows, labels: Sequence[Hashable], name: str) -> np.ndarray:
    """The place of each cell among the `labels`, as a float: NaN if it is missing, or else `UNKNOWN`."""
    if isinstance(column, jax.core.Tracer):
        return _traced_codes(as_vector(as_array(column, name), name), labels)  # type: ignore[return-value]
    places, values, _ = _factorise(column, name)
    codes = {label: code for code, label in enumerate(labels)}
    return np.array([*(codes.get(value, UNKNOWN) for value in values), np.nan])[places]


def refuse_unknown(coding: Labels | Levels, name: str, column: Rows, is_unknown: np.ndarray) -> None:
    """Refuse the first cell that is none of the model's labels for `y`, or of the fit's levels for `x`."""
    if not is_unknown.any():
        return
    row = int(np.argmax(is_unknown))
    places, values, _ = _factorise(column, name)
    label = values[places[row]]
    where = f"{label!r} at {row_name(column, (row,))}"
    if isinstance(coding, Levels):
        fault = f"the level {where}, which the fitted data did not have"
        raise DataError(f"{name} has {fault}. Its levels are {listed(coding.seen)}.")
    advice = "To allow for a label that the fitted data lack, declare it in a pandas Categorical."
    if isinstance(label, float):
        advice = "A number that is a label must be whole, unless a pandas Categorical declares it."
    fault = f"the label {where}, which is not one of the model's: {listed(coding.labels)}"
    raise DataError(f"{name} has {fault}. {advice}")


def level_codes(column: pd.Series, levels: Levels, name: str, weights: Rows | None) -> np.ndarray:
    """`encode` for a covariate. An unknown label is refused in a row that counts, and elsewhere is NaN."""
    codes = encode(column, levels.labels, name)
    refuse_unknown(levels, name, column, (codes == UNKNOWN) & counted_rows(weights, len(column)))
    return np.where(codes == UNKNOWN, np.nan, codes)


def decode(coding: Labels | Levels, codes: np.ndarray) -> pd.Categorical | pd.DataFrame:
    """The labels that codes stand for. They keep their order, and those that do not occur."""
    if codes.ndim == 2:
        return pd.DataFrame({place: decode(coding, column) for place, column in enumerate(codes.T)})
    codes = np.where(np.isin(codes, np.arange(len(coding.labels))), codes, -1).astype(int)
    return pd.Categorical.from_codes(codes, pd.Index(list(coding.labels), tupleize_cols=False))
