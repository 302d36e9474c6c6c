"""Reading `y`, and handing `y` and `x` to a leaf's model in the form that it takes."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Binary, Categories
from mmljax.core.template import takes_covariates
from mmljax.host.data.checks import check_finite, check_indexes, common_length, row_name
from mmljax.host.data.columns import Column, as_table, read_column
from mmljax.host.data.conversion import is_plain, numbers, to_pandas
from mmljax.host.data.datasets import Datasets, one_dataset
from mmljax.host.data.labels import UNKNOWN, encode
from mmljax.host.data.readers import reader_of


def as_series(y: object) -> pd.Series:
    table = as_table([y] if np.isscalar(y) else y, "`y`")
    if table.shape[1] != 1:
        raise DataError(
            f"`y` must hold one value for each row, but has the shape {table.shape}. For several columns, "
            "pass a model of them as the `leaf`."
        )
    return table.iloc[:, 0]


def read_response(y: object) -> Column:
    series = as_series(y)
    column = read_column(series, "`y`")
    check_finite("`y`", series, column.values)
    return column


def new_numbers(y: object) -> np.ndarray:
    series = as_series(y)
    values = numbers(series, "`y`").astype(float)
    check_finite("`y`", series, values)
    return values


def new_labels(y: object, labels: Sequence[Hashable]) -> np.ndarray:
    """The place of each value among the `labels`."""
    series = as_series(y)
    codes = encode(series, labels, "`y`")
    check_finite("`y`", series, codes)
    if (codes == UNKNOWN).any():
        row = int(np.argmax(codes == UNKNOWN))
        raise DataError(
            f"`y` has {series.tolist()[row]!r} at {row_name(series, (row,))}, which is not one of the tree's "
            f"labels: {listed(labels)}. To allow for a label that the fitted data lack, declare it in a "
            "pandas Categorical. If `y` holds numbers, fit with leaf=models.poisson() or models.normal()."
        )
    return codes.astype(int)


class LeafInputs:
    """How a leaf's model takes its data: as `y` alone, as `y` and `x`, or by a formula as one table.

    `read` must be called first.

    Attributes:
        takes_x: Whether it has covariates.
        are_labels: Whether its outcomes are labels.
    """

    def __init__(self, model: Model, y: object, names: Sequence[Hashable]) -> None:
        self._has_formula = reader_of(model) is not None
        self.takes_x = self._has_formula or takes_covariates(model)
        self._names = names
        if self._has_formula:
            name = as_series(y).name
            self._response = name if isinstance(name, str) else "y"

    def read(self, model: Model, y: object, x: object) -> Datasets:
        """The dataset. What is needed to read new rows is kept."""
        whole = one_dataset(model, *self.arguments(y, x))
        if whole.reading is not None and self._response not in whole.reading.response:
            raise ModelError(
                f"The leaf's formula has the response {whole.reading.response!r}, but `y` is named "
                f"{self._response!r}. Pass that column as `y`, and leave it out of `x`."
            )
        if not whole.model.independent:
            raise ModelError("The leaf's rows are not independent, so a tree cannot part them.")
        self._schema = whole.schema()
        self._design = whole.model.padding and whole.model.padding.columns
        self.are_labels = self._schema.coding is not None and self._schema.record is None
        self.are_labels |= (
            isinstance(whole.groups[0].support.fixed, Categories | Binary) and not self._schema.shape
        )
        return whole

    def covariates(self, x: object) -> object:
        """`x` as it was given, if it is plain; and otherwise as a table, of which a model may use a part."""
        if not self.takes_x:
            return None
        table = as_table(x, "`x`")
        has_names = not isinstance(table.columns, pd.RangeIndex)
        if not has_names and table.shape[1] == len(self._names):
            table = table.set_axis(list(self._names), axis=1)
            has_names = list(self._names) != list(range(len(self._names)))
        is_clean = all(map(is_plain, table.dtypes)) and table.notna().all(axis=None)
        return to_pandas(x, "`x`") if is_clean and not has_names and not self._has_formula else table

    def arguments(self, y: object, x: object) -> tuple[object, object]:
        """The `y` and `x` of the model's `fit` and `log_prob`."""
        if not self._has_formula:
            return y, self.covariates(x)
        series = as_series(y)
        table = pd.DataFrame(self.covariates(x))
        common_length(y=series, x=table)
        check_indexes(y=series, x=table)
        return table.assign(**{self._response: series.array}), None

    def response(self, y: object, x: object) -> object:
        """New values as the model sees them, after any transformation in its formula."""
        return self._schema.split(*self.arguments(y, x))[0] if self._has_formula else y

    def design(self, x: object, n: int) -> np.ndarray:
        """The columns of a regression at `n` new rows, and after them any padding."""
        assert self._design is not None
        with in_float64():
            return np.asarray(self._design(self._schema.new_covariates(self.covariates(x)), (n,)))
