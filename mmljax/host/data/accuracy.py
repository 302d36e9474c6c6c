"""The accuracy with which values were recorded: its cost, and the model of the cells that it gives."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from mmljax.core.binding import BoundModel, bind
from mmljax.core.dataset import Data, distinct_rows, padded_size
from mmljax.core.errors import DataError
from mmljax.core.likelihood.base import without_computing
from mmljax.core.model import Model
from mmljax.core.rounding.censoring import is_exact
from mmljax.core.spaces import Covariance, Simplex, Sphere
from mmljax.core.spaces.record import Record
from mmljax.core.status import EXPLANATIONS, Status
from mmljax.core.user_code import naming
from mmljax.host.data.conversion import has_index, numbers, to_pandas
from mmljax.host.data.groups import Group
from mmljax.host.data.observations import are_positions
from mmljax.host.data.schema import Schema
from mmljax.host.records import Chunk

Columns = tuple[Hashable, ...] | None


def plain_accuracy(accuracy: object, has_names: bool) -> object:
    """`accuracy` as a dict if it names the columns, as a list if it lists them, or else as a single value."""
    given = to_pandas(accuracy, "`accuracy`")
    if isinstance(given, pd.DataFrame) and len(given) == 1:
        return given.iloc[0].to_dict()
    if isinstance(given, pd.Series) and has_index(given) and has_names:
        return dict(given.items())
    if isinstance(given, list | tuple) or np.ndim(given):
        return list(numbers(given, "`accuracy`") if isinstance(given, pd.DataFrame) else given)
    return given


def _widths(accuracy: object, shape: tuple[int, ...], columns: Columns) -> np.ndarray:
    """The accuracy of each element of an observation that is not a table's row."""
    accuracy = plain_accuracy(accuracy, columns is not None)
    if isinstance(accuracy, Mapping):
        if columns is None:
            raise DataError(
                "`accuracy` names columns, but `y` has no names. Pass a list, in the columns' order."
            )
        if set(accuracy) != set(columns):
            raise DataError(
                f"`accuracy` names {list(accuracy)}, but the columns of `y` are {list(columns)}. "
                "Give each column its width, and a discrete one 1."
            )
        accuracy = [accuracy[name] for name in columns]
    widths = np.asarray(numbers(accuracy if isinstance(accuracy, list) else [accuracy], "`accuracy`"), float)
    if not np.all((widths > 0) & (widths < np.inf)):
        raise DataError(
            f"`accuracy` is the width to which values are recorded, so it must be positive and finite, not "
            f"{widths.tolist() if isinstance(accuracy, list) else accuracy}."
        )
    if widths.size != 1 and widths.shape not in {shape, shape[-1:]}:
        raise DataError(
            f"`accuracy` has the shape {widths.shape}, but each observation has the shape {shape}. Pass one "
            "number, or one for each column."
        )
    return np.broadcast_to(widths.reshape(()) if widths.size == 1 else widths, shape)


def _free(widths: np.ndarray, kind: type | None) -> np.ndarray:
    """The widths of the coordinates that the density is on. The other elements follow from these."""
    if kind is Sphere and np.ptp(widths):
        raise DataError("A unit vector has one `accuracy`, an angle. Pass one number.")
    if kind is Covariance:
        return widths[np.tril_indices(len(widths))]
    return widths[:-1] if kind in (Simplex, Sphere) else widths


def _listed_widths(record: Record, accuracy: Sequence[object], columns: Columns) -> dict[Hashable, object]:
    """A list has an entry for each of the model's columns, or for each continuous one."""
    continuous = [name for name, flag in zip(record.columns, record.continuous, strict=True) if flag]
    names = list(record.columns) if len(accuracy) == len(record.columns) else continuous
    if len(accuracy) != len(names):
        raise DataError(
            f"`accuracy` has {len(accuracy)} entries, but the model's columns are {list(record.columns)}, of "
            f"which {continuous} are continuous. Pass one number, or a dict by column."
        )
    held = sorted(names) if columns is None and are_positions(names) else columns or names  # type: ignore[type-var]
    widths = dict(zip(names, accuracy, strict=True))
    as_held = dict(zip((name for name in held if name in widths), accuracy, strict=False))
    # Lists are equal if they hold the same objects, even NaNs.
    if [as_held.get(name) for name in continuous] != [widths[name] for name in continuous]:
        raise DataError(
            "`accuracy` is a list, but `y` and the model have their columns in different orders. Pass a dict "
            "by column."
        )
    return widths


def cell_widths(schema: Schema, group: Group, accuracy: object) -> np.ndarray:
    """The accuracy of each element of an observation in this group, and 1 for a table's discrete column."""
    record = schema.record
    columns = schema.columns
    if group.model.uncensored is not None:
        return np.array(_widths(accuracy, (), None))
    if record is None:
        return np.array(_widths(accuracy, group.example.y.shape[1:], columns))
    given = plain_accuracy(accuracy, True)
    if isinstance(given, list):
        given = given[0] if len(given) == 1 else _listed_widths(record, given, columns)
    widths = np.ones(record.shape)
    if not isinstance(given, Mapping):
        return np.where(record.continuous, _widths(given, (), None), widths)
    if unknown := [name for name in given if name not in (*record.columns, *(columns or ()))]:
        raise DataError(
            f"`accuracy` names {unknown[0]!r}, but the model's columns are {list(record.columns)}."
        )
    for place in np.flatnonzero(record.continuous):
        name = record.columns[place]
        if name not in given:
            raise DataError(f"`accuracy` lacks {name!r}. Each continuous column needs its width.")
        with naming(f"Column {name!r}"):
            widths[place] = _widths(given[name], (), None)
    return widths


def accuracy_cost(schema: Schema, group: Group, observations: np.ndarray, accuracy: object) -> np.ndarray:
    """`-log accuracy` for each continuous value of a group's datasets, whose sizes are `observations`."""
    widths = cell_widths(schema, group, accuracy)
    record = schema.record
    if record is None and group.support.discrete:
        return np.zeros(group.count)
    if group.model.uncensored is not None:
        return group.totals(lambda data: is_exact(data.y)) * -np.log(widths)

    def uncensored(data: Data) -> np.ndarray:
        present = ~np.isnan(data.y)
        if not group.support.censored:
            return present
        return present & ~group.support.at_censoring_point(data.y, data.x, group.shared_x)

    counted = group.totals(uncensored) if record or group.support.censored else observations
    # An infinite weight has already failed its dataset.
    counted = np.where(np.isfinite(counted), counted, np.nan)
    if record is None:
        return counted * -np.log(_free(widths, group.support.kind)).sum()
    cost = np.zeros(group.count)
    for field, at in record.places():
        cost -= counted[:, at.start] * np.log(_free(widths[at], type(field.space))).sum()
    return cost


def _undeclared(model: Model, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """For each element of a flattened row, whether it lacks a stated support, and whether a sampler."""
    flags = []
    for leaf in model.leaves(model.unrounded.example_theta(), data):
        likelihood = leaf.model.unrounded
        is_stated = likelihood.has_distribution or likelihood.support_of_rows(leaf.data.x) is not None
        flags += [(not is_stated, not likelihood.has_sampler)] * math.prod(leaf.data.y.shape[1:])
    no_support, no_sampler = np.array(flags).T
    return no_support, no_sampler


# Binding one of these again would take longer than a small fit.
@lru_cache(maxsize=16)
def _by_cells(plain: BoundModel, shape: tuple[int, ...], widths: tuple[float, ...]) -> Model:
    return plain.with_cells(np.reshape(widths, shape), plain.binding.example)


@dataclass(frozen=True, eq=False)
class Cells:
    """The `widths` to which the values of a `plain` model were rounded: 0 if discrete. It needs float64."""

    plain: BoundModel
    example: Data
    widths: np.ndarray

    @property
    def model(self) -> Model:
        """The model whose likelihood is by cells. It is `plain` if no cell can be integrated."""
        return _by_cells(self.plain, self.widths.shape, tuple(self.widths.flat))

    def not_integrated(self, ys: np.ndarray) -> np.ndarray:
        """For each of these datasets, the `widths` of the elements for which `model` is not to be trusted.

        Where no support is stated, values may be counts, or their cells may reach past an edge at 0 or 1.
        """
        if self.plain.uncensored is not None:
            return np.zeros(len(ys))
        half = self.widths / 2
        least = np.fmin.reduce(ys, 1)
        most = np.fmax.reduce(ys, 1)
        flags = without_computing(partial(_undeclared, self.plain), self.example)
        no_support, no_sampler = np.reshape(flags, (2, *self.widths.shape))
        is_near_edge = (least >= 0) & ((least < half) | ((most <= 1) & (most > 1 - half)))
        may_be_counts = no_sampler & (ys == np.round(ys)).all(1)
        has_cells = self.plain.unrounded.has_cells(self.example)
        return self.widths * ((no_support & (is_near_edge | may_be_counts)) | ~has_cells)


def cells_of(group: Group, widths: np.ndarray | None) -> Cells | None:
    """None unless some continuous values have an accuracy."""
    if widths is None or group.support.discrete:
        return None
    if group.support.kind is None or group.support.record is not None:
        widths = widths * group.model.unrounded.continuous(group.example).reshape(widths.shape)
    return Cells(bind(group.model, group.example), group.example, widths) if widths.any() else None


def too_coarse() -> DataError:
    return DataError(f"The model cannot be fitted to these data: {EXPLANATIONS[Status.TOO_COARSE]}.")


def with_model(group: Group, model: Model) -> Group:
    """The same datasets, for the model of their cells."""
    twin = copy.copy(group)
    twin.model = bind(model, group.example)
    return twin


def without_repeats(model: Model, chunk: Chunk, rows: np.ndarray) -> Chunk:
    """Some datasets of a chunk. Rounded data have few distinct rows, so repeats become weights."""
    part = chunk.select(rows)
    data = part.data
    if data.x is not None or not model.independent:
        return part
    each = zip(data.y, np.broadcast_to(data.weights, data.y.shape[:2]), strict=True)
    members = [distinct_rows(Data(y, None, weights)) for y, weights in each]
    places = np.arange(padded_size(max(len(member.y) for member in members)))
    y = np.stack([member.y[places % len(member.y)] for member in members])
    weights = np.stack([np.pad(member.weights, (0, len(places) - len(member.y))) for member in members])
    return part._replace(data=Data(y, None, weights), shared_weights=False)
