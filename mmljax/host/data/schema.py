"""The one reader. A fit, a batch, new data and the traceable calls all read a dataset through a `Schema`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Data, Frame, tree_take, widen
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.observation import check_shape, observation_shape, reading_of
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Simplex, Sphere
from mmljax.core.spaces.record import Labels, Record
from mmljax.core.typing import Covariates
from mmljax.host.data.checks import check_finite, check_indexes, common_length, row_name, valid_weights
from mmljax.host.data.conversion import Rows, as_vector, numbers, to_pandas
from mmljax.host.data.covariates import covariates, like_fitted
from mmljax.host.data.observations import check_observations, observations, observed, pick
from mmljax.host.data.outcomes import with_labels
from mmljax.host.data.readers import Reading, in_readers_terms
from mmljax.host.data.support import support_for


class Inputs(NamedTuple):
    """One dataset as the user holds it, which errors refer to, and the `covariates` that were read from `x`.

    Nothing in it depends on a model, so one of these serves every model of a comparison.
    """

    y: Rows
    x: Rows | None
    weights: Rows | None
    covariates: Covariates

    @classmethod
    def of(cls, y: object, x: object = None, weights: object = None) -> "Inputs":
        held_x = to_pandas(x, "`x`")
        held_weights = to_pandas(weights, "`weights`")
        return cls(to_pandas(y, "`y`"), held_x, held_weights, covariates(held_x, weights=held_weights))


def read_weights(weights: Rows | None) -> np.ndarray | None:
    return None if weights is None else as_vector(numbers(weights, "`weights`"), "`weights`", "number")


def refuse_dependent_weights(model: Model) -> None:
    if model.independent:
        return
    if model.groupings:
        raise DataError(
            "With random effects a weight could count copies of a row or of its group. Leave `weights` out, "
            "and repeat the rows themselves, with a new label for each copy of a group."
        )
    if model.unrounded.is_pointwise:
        raise DataError(
            "A weight is a number of copies of a row, but in this model each row has parameters of its own. "
            "Leave `weights` out, and repeat or remove the rows themselves."
        )
    raise DataError(
        "`weights` are the frequencies of independent rows, but the model has independent=False. "
        "Leave them out."
    )


def check_weights(given: Rows | None, weights: np.ndarray) -> None:
    """Refuse weights that are not frequencies. They were read from `given`."""
    if not valid_weights(weights).all():
        row = int(np.argmin(valid_weights(weights)))
        raise DataError(
            f"`weights` has the value {weights[row]} at {row_name(given, (row,))}. A weight is a "
            "frequency, so it must be finite, and not negative or missing."
        )
    if not weights.any():
        raise DataError("All the `weights` are zero, so the dataset is empty.")


def sized_for(model: Model, y: object, x: object, n: int | None = None) -> Model:
    """The model for data as a user holds them. An ordinary model changes only to take labels.

    `Model.sized` gets `y` as an `Observed`, which has its shape and can find its labels.
    """
    if not isinstance(model, Model):
        raise ModelError(f"`model` must be an mml.Model, not {type(model).__name__}.")
    seen = observed(y)
    if type(model).sized is Model.sized and not (seen is not None and seen.has_named_cells):
        return model
    read = covariates(x)
    return with_labels(model.sized(seen, read, n), seen, read)


@dataclass(frozen=True, eq=False)
class Schema:
    """How data are read. A result keeps that of its fit, and matches new data to it without the model.

    Attributes:
        coding: The model's support if it reads `y` as a table or as labels, and otherwise None.
        shape: That of one observation, or None if `y` is to keep the shape that it has.
        columns: The names of the columns of `y`, if it had any.
        x: Some rows of the covariates, which show their names, levels, shapes and types; or None.
        accuracy: The width to which each element of an observation was recorded, if that was given.
        reading: How whole tables become `y` and `x`, if the model brought a reader.
    """

    coding: Record | Labels | None = None
    shape: tuple[int, ...] | None = None
    columns: tuple[Hashable, ...] | None = None
    x: Covariates = None
    accuracy: np.ndarray | None = None
    reading: Reading | None = None

    @property
    def record(self) -> Record | None:
        """The columns and labels of the model's support, if that is a table's."""
        return self.coding if isinstance(self.coding, Record) else None

    def read(self, inputs: Inputs) -> Data:
        """Arrays of one length, in their own types. Only their form is checked, so they may be traced.

        `y` may be None, and the weights stay None if there are none.
        """
        y, x, weights, _ = inputs
        values = None if y is None else observations(y, self.coding)
        data = Data(values, inputs.covariates, read_weights(weights))
        used = pick(y, self.record.columns) if self.record and isinstance(y, Mapping) else y
        # A batch may hold a million datasets, most often with nothing to match to `y`.
        if data.x is not None or weights is not None or used is not y:
            check_indexes(y=used, x=x, weights=weights)
            common_length(y=values, x=data.x, weights=data.weights)
        if not (common_length(x=data.x) if values is None else values.size):
            raise DataError("The dataset is empty. At least one observation is needed.")
        if values is None or self.shape is None:
            return data
        check_shape(values.shape, self.shape)
        return data._replace(y=values.reshape(len(values), *self.shape))

    def read_checked(self, inputs: Inputs) -> Data:
        """`read`, with weights for every row, and with an error for a value that no model could take."""
        if inputs.y is None:
            raise DataError("`y` is None. Pass the observations.")
        data = self.read(inputs)
        weights = np.ones(len(data.y)) if data.weights is None else np.asarray(data.weights, float)
        check_weights(inputs.weights, weights)
        check_observations(inputs.y, data.y, self.coding, weights > 0)
        check_finite("`x`", inputs.x, data.x, weights > 0)
        return data._replace(weights=weights)

    def of_datasets(self, index: object) -> "Schema":
        """The schema of some of a batch's datasets."""
        return self if self.reading is None else replace(self, reading=self.reading.of_datasets(index))

    def designed(self, x: object) -> object:
        """What the model's reader makes of a new table, if it has one. A `Frame` has been through that."""
        return x if self.reading is None or isinstance(x, Frame | None) else self.reading.new_x(x)

    def split(self, y: object, x: object) -> tuple[object, object]:
        """New observations and their covariates. With a reader, one table may hold both."""
        if self.reading is not None and x is None:
            return self.reading.new_y(y), self.designed(y)
        return y, self.designed(x)

    def new_covariates(self, x: object) -> Covariates:
        """New covariates, checked and in 64 bits. They take the form of the fit's, if there were any."""
        if x is None:
            return None
        given = to_pandas(self.designed(x), "`x`")
        check_indexes(x=given)
        if self.x is None:
            read = widen(covariates(given))
            check_finite("`x`", given, read)
        else:
            read = like_fitted(given, self.x)
        if not common_length(x=read):
            raise DataError("`x` is empty. At least one row is needed.")
        return read

    def new_data(self, y: object, x: object = None, *, within: Model | None = None) -> Data:
        """New rows, matched to the fit's and checked, in float64. A table's column may be wholly missing.

        A value outside the support of the model `within` is refused too.
        """
        held_x = to_pandas(self.designed(x), "`x`")
        rows = to_pandas(y, "`y`")
        columns = self.columns or ()
        # A frame gets the columns that were fitted, in their order. A table's model finds its own.
        if isinstance(rows, pd.DataFrame) and not self.record and len(columns) > 1 and tuple(rows) != columns:
            if absent := [name for name in columns if name not in rows]:
                raise DataError(f"`y` lacks {absent[0]!r}. The model was fitted to {list(columns)}.")
            rows = rows[list(columns)]
        with in_readers_terms(self.reading):
            data = self.read_checked(Inputs(rows, held_x, None, self.new_covariates(held_x)))
        data = data._replace(y=np.asarray(data.y, float))
        if within is not None:
            refuse_outside(within, rows, data)
        return data


def read_for(model: Model, inputs: Inputs, *, checked: bool) -> Data:
    """The inputs as a built model reads them, with each observation in the shape that it takes."""
    if inputs.weights is not None:
        refuse_dependent_weights(model)
    schema = Schema(reading_of(model, inputs.covariates))
    data = schema.read_checked(inputs) if checked else schema.read(inputs)
    if data.y is None:
        return data
    return data._replace(y=data.y.reshape(len(data.y), *observation_shape(model, data.y.shape, data.x)))


def in_support(model: Model, data: Data) -> np.ndarray:
    """Whether each row of one dataset is in the model's support. An index out of range is refused."""
    support = support_for(model, data.y, data.x)
    support.check_indexes(data.y, data.x)
    return support.contains(data.y[None], data.x, True)[0]


def refuse_outside(model: Model, given: Rows, data: Data, shown: np.ndarray | None = None) -> None:
    """Refuse a row that counts and is outside the support. `shown` is `data.y` in the user's own type."""
    outside = np.flatnonzero(~in_support(model, data) & (data.weights > 0))
    if not len(outside):
        return
    row = int(outside[0])
    support = support_for(model, data.y, data.x)
    if support.record is not None:
        with in_float64():
            record = model.unrounded.support_at(jax.device_put(tree_take(data.x, row)))
            assert isinstance(record, Record)
            y = data.y[row]
            field, at = next((f, at) for f, at in record.places() if not f.contains(jax.device_put(y[at])))
        column = pick(given, record.columns)[field.columns[0]]
        raise DataError(
            f"Column {field.key!r} of `y` has the value {y[at].squeeze()} at {row_name(column, (row,))}, "
            f"which is outside its model's support, {field.space}. Correct the data, mark the cell as "
            "missing, or choose a model whose support holds it."
        )
    value = (data.y if shown is None else shown)[row]
    others = f". So are {len(outside) - 1:,} more rows" if len(outside) > 1 else ""
    advice = "Correct the data, or choose a model whose support holds them."
    if support.kind is Sphere:
        norm = f"It is not of unit length: its norm is {np.linalg.norm(value):.7g}."
        advice = f"{norm} If the rows are directions, divide each by its norm."
    if support.kind is Simplex and np.min(value) >= 0:
        total = f"Its shares sum to {np.sum(value):.7g}, and not to 1."
        advice = f"{total} If the rows are amounts, percentages or rounded shares, divide each by its sum."
    raise DataError(
        f"`y` has the value {value} at {row_name(given, (row,))}, which is outside the model's support, "
        f"{support.describe(data.x, row)}{others}. {advice}"
    )
