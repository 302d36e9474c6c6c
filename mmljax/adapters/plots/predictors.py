"""The user's own covariates behind a fit: those that the model reads, and rows with some changed."""

import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmljax.adapters.plots.canvas import place_of
from mmljax.adapters.plots.subjects import PlotSubject, weighted_quantiles
from mmljax.core.dataset import Frame, map_in_order
from mmljax.core.errors import DataError, ModelError
from mmljax.core.typing import Covariates
from mmljax.host import prediction
from mmljax.host.data.covariates import as_pandas
from mmljax.host.data.groupings import column_of
from mmljax.host.data.schema import Schema

# A column is tried at this many rows, to see whether the model reads it.
PROBED = 256
# Once so many columns are known to be read, no picture depends on whether more are.
SEVERAL = 3
# More curves than this cannot be told apart, and neither can their points.
MAX_CURVES = 8
# A column of numbers with so few values serves as a factor, as sex does when it is coded 1 and 2.
FEW_VALUES = 4


class Covariate(NamedTuple):
    """One column, at its `place` among all the columns. A categorical one holds each row's level."""

    name: str
    place: int
    values: np.ndarray
    levels: Sequence[Hashable] | None = None

    def as_factor(self, most: int = FEW_VALUES) -> "Covariate | None":
        """With levels, if it has any or has few values. `values` then index `levels`."""
        if self.levels is not None:
            return self
        if len(pd.unique(self.values)) > most:
            return None
        distinct, codes = np.unique(self.values, return_inverse=True)
        return self._replace(values=codes, levels=[f"{value:.6g}" for value in distinct])

    def typical(self, weights: np.ndarray) -> float:
        """The commonest level, or the median."""
        if self.levels is not None:
            return float(np.bincount(self.values.astype(int), weights).argmax())
        return float(weighted_quantiles(self.values, weights, 0.5))


def _of_arrays(x: Covariates, name: str = "x") -> list[tuple[str, np.ndarray | None, Sequence | None]]:
    """Each column's name, its values unless it is withheld, and its levels."""
    if x is None:
        return []
    if isinstance(x, dict):
        return [column for key, part in x.items() for column in _of_arrays(part, str(key))]
    if isinstance(x, Frame):
        withheld = x.withheld
        return [
            (str(key), None if at in withheld else x.cells[:, at], getattr(x.kind(at), "labels", None))
            for at, key in enumerate(x.columns)
        ]
    table = x.reshape(len(x), -1).T
    return [(name + f"[{at}]" * (len(table) > 1), values, None) for at, values in enumerate(table)]


def _of_series(column: pd.Series, place: int) -> Covariate:
    if column.dtype.kind in "iuf":
        return Covariate(str(column.name), place, column.to_numpy(float))
    labels = pd.Categorical(column).remove_unused_categories()
    return Covariate(str(column.name), place, labels.codes.astype(float), labels.categories.tolist())


def _changed(x: Covariates, rows: np.ndarray, changes: Mapping[int, np.ndarray]) -> Covariates:
    places = itertools.count()

    def change(leaf: np.ndarray) -> np.ndarray:
        table = leaf[rows].reshape(len(rows), -1)
        for column, place in zip(table.T, places, strict=False):
            column[:] = changes.get(place, column)
        return table.reshape(len(rows), *leaf.shape[1:])

    return map_in_order(change, x)


def _is_read(subject: PlotSubject, covariate: Covariate) -> bool:
    """Whether moving the column to either end of its range changes the likelihood of some row."""
    count = len(subject.y)
    is_by_row = subject.model.independent or bool(subject.model.groupings)
    rows = np.linspace(0, count - 1, PROBED).astype(int) if is_by_row else np.arange(count)
    schema = Schema(shape=subject.rows.y.shape[1:], x=subject.rows.x)

    def answer(changes: Mapping[int, np.ndarray]) -> np.ndarray:
        x = _changed(subject.rows.x, rows, changes)
        if subject.model.groupings and subject.has_labels and subject.fit is not None:
            return subject.fit.probabilities(x).to_numpy()
        if subject.model.groupings:
            means = subject.means(x)
            return np.zeros(()) if means is None else means
        return prediction.log_prob(subject.model, subject.values, subject.rows.y[rows], x, schema)

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning), suppress(ModelError, DataError):
        own = answer({})
        ends = covariate.values.min(), covariate.values.max()
        return not all(np.array_equal(own, answer({covariate.place: end}), equal_nan=True) for end in ends)
    return True


def _unused_label(labels: pd.Series) -> Hashable:
    distinct = pd.unique(labels).tolist()
    if all(isinstance(label, int | float) for label in distinct):
        return max(distinct) + 1
    return max(map(str, distinct), key=len) + " (new)"


class Predictors(NamedTuple):
    """The columns behind a subject's rows.

    Attributes:
        columns: All that can be drawn.
        terms: Those that the model reads, but for groups, trials and offsets. Past `SEVERAL`, all the rest.
        exposures: Those that only an offset reads.
        groups: Those that name the groups of random effects.
        table: For a formula, the user's table, with a row for each of the subject's.
    """

    subject: PlotSubject
    columns: list[Covariate]
    terms: list[Covariate]
    exposures: list[Covariate]
    trials: Covariate | None
    groups: list[Covariate]
    table: pd.DataFrame | None

    @classmethod
    def of(cls, subject: PlotSubject) -> "Predictors":
        reading = subject.fit and subject.fit.schema.reading
        if not reading:
            return cls._of_arrays(subject)
        table = reading.table.iloc[subject.places]
        columns = [_of_series(column, place) for place, (_, column) in enumerate(table.items())]
        named = dict(zip(table.columns, columns, strict=True))
        terms = [named[name] for name in reading.covariates]
        groups = [named[name] for name in reading.groups]
        taken = {*reading.covariates, *reading.groups, reading.trials}
        exposures = [column for name, column in named.items() if name not in taken]
        return cls(subject, columns, terms, exposures, named.get(reading.trials), groups, table)

    @classmethod
    def _of_arrays(cls, subject: PlotSubject) -> "Predictors":
        found = _of_arrays(subject.rows.x)
        names = [name for name, *_ in found]
        by = subject.model.groupings
        groups = [
            _of_series(pd.Series(column_of(subject.rows.x, key), name=key), names.index(key)) for key in by
        ]
        columns = [
            Covariate(name, place, values, levels)
            for place, (name, values, levels) in enumerate(found)
            if values is not None and name not in by
        ]
        terms: list[Covariate] = []
        for column in columns:
            if len(columns) == 1 or len(terms) >= SEVERAL or _is_read(subject, column):
                terms.append(column)
        return cls(subject, columns, terms, [], None, groups, None)

    def named(self, name: object, option: str) -> Covariate:
        """The column that an option names."""
        return self.columns[
            place_of(name, [column.name for column in self.columns], f"column for `{option}`")
        ]

    def at(
        self, rows: np.ndarray, changes: Mapping[int, np.ndarray], *, new_groups: bool = False
    ) -> Covariates:
        """The model's `x` for some rows, with other values in the columns at some places.

        With `new_groups`, the rows belong to no group that was fitted.
        """
        subject = self.subject
        if self.table is None:
            x = _changed(subject.rows.x, rows, changes)
            if not (new_groups and self.groups):
                return x
            labels = {one.name: pd.Series(one.levels or one.values) for one in self.groups}
            new = {name: np.full(len(rows), _unused_label(known)) for name, known in labels.items()}
            return as_pandas(x).assign(**new) if isinstance(x, Frame) else x | new
        table = self.table.iloc[rows].reset_index(drop=True)
        for place, values in changes.items():
            values = np.broadcast_to(values, len(rows))
            column = self.columns[place]
            if column.levels is not None:
                values = pd.Series(column.levels).iloc[values.astype(int)].to_numpy()
            table.isetitem(place, values)
        for group in self.groups if new_groups else ():
            table.isetitem(group.place, np.full(len(rows), _unused_label(self.table.iloc[:, group.place])))
        assert subject.fit is not None
        # The fit finds the groups by their labels, so it needs the table itself.
        return table if self.groups else subject.fit.schema.new_covariates(table)

    def held(self, *free: Covariate | None) -> dict[int, np.ndarray]:
        """Typical values for every column but these and the groups, and one trial."""
        places = {column.place for column in (*free, *self.groups) if column is not None}
        weights = self.subject.rows.weights
        others = (column for column in (*self.terms, *self.exposures) if column.place not in places)
        values = {column.place: column.typical(weights) for column in others}
        values |= {} if self.trials is None else {self.trials.place: 1}
        return {place: np.asarray(value) for place, value in values.items()}
