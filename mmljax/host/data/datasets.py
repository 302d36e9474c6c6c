"""Users' datasets, read for a model, checked and sorted into groups of one shape."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Data, Frame, map_in_order, padded_size
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.observation import observation_shape, reading_of
from mmljax.core.spaces import Box
from mmljax.core.spaces.record import Record
from mmljax.core.status import Status
from mmljax.core.typing import Covariates
from mmljax.host.data.accuracy import accuracy_cost, cell_widths
from mmljax.host.data.batches import POLLED, Batch, first_columns, member_of
from mmljax.host.data.checks import common_length, named_parts, row_name
from mmljax.host.data.conversion import to_pandas
from mmljax.host.data.covariates import series_as_frame
from mmljax.host.data.groupings import groupings_of, with_labels
from mmljax.host.data.groups import Group, check_total, is_padded
from mmljax.host.data.intervals import (
    Intervals,
    OfIntervals,
    batch_of,
    is_censored,
    refuse_intervals,
    table_of,
)
from mmljax.host.data.members import in_groups, read_members, total_weight
from mmljax.host.data.observations import Observed, names_in, observations
from mmljax.host.data.readers import (
    Outcome,
    Read,
    Reading,
    Recoded,
    in_readers_terms,
    reader_of,
    refuse_covariates,
)
from mmljax.host.data.schema import Inputs, Schema, read_for, refuse_outside, sized_for
from mmljax.host.data.stacks import Stack, many_tables, one_table
from mmljax.host.data.support import support_for


class Design(NamedTuple):
    """The `datasets` at some `positions` of a batch, read as they would be alone."""

    positions: np.ndarray
    datasets: "Datasets"
    recoded: Recoded


@dataclass(frozen=True, eq=False)
class Datasets:
    """One dataset or many, each in one of the `groups`, with the sums of their weights as `observations`.

    `reading` and `outcomes` are from the model's own reader, if it has one. If it found tables with different
    levels, those are fitted as the `parts`, and any other has its status among the `faults`.
    """

    groups: list[Group]
    observations: np.ndarray
    columns: tuple[Hashable, ...] | None = None
    keys: pd.Index | None = None
    reading: Reading | None = None
    outcomes: Mapping[str, Outcome] | None = None
    parts: tuple[Design, ...] = ()
    faults: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.observations)

    @property
    def model(self) -> Model:
        """The model that they were read for. A template has been built."""
        return self.groups[0].model

    @property
    def example_x(self) -> Covariates:
        """One dataset's covariates, padded as they are in a chunk, or None."""
        return self.groups[0].example.x

    def schema(self, accuracy: object = None) -> Schema:
        """How they were read, for a result to keep."""
        first = self.groups[0]
        shapes = {() if group.model.uncensored else group.example.y.shape[1:] for group in self.groups}
        shape = shapes.pop() if len(shapes) == 1 else None
        row = map_in_order(lambda leaf: np.array(leaf[:1]), self.example_x)
        schema = Schema(reading_of(first.model, row), shape, self.columns, row, reading=self.reading)
        return schema if accuracy is None else replace(schema, accuracy=cell_widths(schema, first, accuracy))

    @property
    def record(self) -> Record | None:
        """The columns and labels of the model's support, if that is a table's."""
        return self.schema().record

    @cached_property
    def missing(self) -> dict[Hashable, np.ndarray]:
        """For each column of a table, the total weight of its missing cells in each dataset. Else empty."""
        record = self.record
        if record is None:
            return {}
        counts = np.zeros((len(self), len(record.columns)))
        for group in self.groups:
            counts[group.positions] = group.totals(lambda data: np.isnan(data.y))
        return dict(zip(record.columns, counts.T, strict=True))

    def _edge_note(self) -> str:
        """Where a single table has an exact value on the edge of its support, which few densities allow."""
        group = self.groups[0]
        y, x, weights = group.example
        exact = group.model.uncensored
        values = y if exact is None else np.where(is_censored(y), np.nan, y[:, 0])
        space = group.support.fixed if exact is None else support_for(exact, y[:, 0], x).fixed
        if self.reading is None or len(self) > 1 or not isinstance(space, Box) or values.ndim > 1:
            return ""
        rows = np.flatnonzero(((values == space.low) | (values == space.high)) & (weights > 0))
        if not len(rows):
            return ""
        where = row_name(self.reading.table, (int(rows[0]),))
        return f" The response {self.reading.response!r} is {values[rows[0]]:g} at {where}."

    @contextmanager
    def in_users_terms(self) -> Iterator[None]:
        """If they came from whole tables, a model's refusal of them speaks of those tables."""
        try:
            with in_readers_terms(self.reading):
                yield
        except DataError as error:
            if self.reading is not None:
                error.args = (f"{error}{self._edge_note()}",)
            raise

    def widths(self, accuracy: object) -> np.ndarray | None:
        """The accuracy of each element of an observation, if any was given."""
        return self.schema(accuracy).accuracy

    def accuracy_cost(self, accuracy: object) -> np.ndarray:
        """What each dataset's detail gains from `accuracy`: None, a number, or one for each column."""
        cost = np.zeros(len(self))
        for group in self.groups if accuracy is not None else []:
            sizes = self.observations[group.positions]
            cost[group.positions] = accuracy_cost(self.schema(), group, sizes, accuracy)
        return cost


def _of_arrays(model: Model, data: Data, shared_x: bool) -> Datasets:
    """One group, of arrays with the datasets on their first axes. One vector of weights may serve all."""
    count, n = data.y.shape[:2]
    padded = is_padded(model, count, n)
    shared_weights = data.weights.ndim == 1 and not padded
    rows = padded_size(n) if padded else n
    group = Group(model, data, rows, shared_x=shared_x, shared_weights=shared_weights)
    return Datasets([group], np.broadcast_to(total_weight(data.weights), count))


def _read_one(model: Model, inputs: Inputs) -> Datasets:
    model = sized_for(model, Observed(inputs.y, lambda: [(inputs.y, inputs.weights)]), inputs.covariates)
    y, x, weights = read_for(model, inputs, checked=True)
    datasets = _of_arrays(
        model, Data(y[None], jax.tree.map(lambda leaf: leaf[None], x), weights), shared_x=False
    )
    (group,) = datasets.groups
    record = datasets.record
    if inputs.weights is not None:
        check_total(model, record, y, weights)
    if record is not None and np.isnan(group.example.y).all(0).any():
        column = record.columns[np.isnan(group.example.y).all(0).argmax()]
        raise DataError(f"Column {column!r} of `y` is wholly missing. Leave it out of the model.")
    if group.chunk(0, 1).status[0] != Status.OK:
        if model.uncensored is not None:
            refuse_intervals(group.model, inputs.y, group.example)
        refuse_outside(group.model, inputs.y, group.example, y)
    return replace(datasets, columns=names_in(inputs.y))


def _read_arrays(model: Model, batch: Batch) -> Datasets:
    ys = batch.ys
    count, n = ys.shape[:2]
    if not ys.size:
        raise DataError(f"Every dataset is empty: `ys` has the shape {ys.shape}.")
    for name, part in named_parts(xs=batch.xs, weights=batch.each_weights):
        if part.shape[:2] != (count, n) or (name == "`weights`" and part.size != count * n):
            raise DataError(
                f"The lengths differ: `ys` holds {count} datasets of {n} rows, but {name} has the shape "
                f"{part.shape}." + ("" if name == "`weights`" else " Pass covariates that all share as `x=`.")
            )
    common_length(**{"ys[0]": ys[0], "x": batch.x, "weights": batch.weights})
    weights = np.ones(n) if batch.weights is None else batch.weights
    if batch.each_weights is not None:
        weights = batch.each_weights.reshape(count, n)
    first_x = batch.x if batch.xs is None else member_of(batch.xs, 0)
    coding = reading_of(model, first_x)
    if coding is not None:
        ys = observations(ys.reshape(count * n, *ys.shape[2:]), coding).reshape(count, n, *coding.shape)
    ys = ys.reshape(count, n, *observation_shape(model, ys.shape[1:], first_x))
    x = batch.xs if batch.x is None else batch.x
    shared_x = batch.x is not None
    if shared_x and weights.ndim > 1 and not weights.all():
        # Each dataset will replace different rows of the covariates that they share.
        x = map_in_order(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), x)
        shared_x = False
    return _of_arrays(model, Data(ys, x, weights), shared_x)


def _read_list(model: Model, batch: Batch) -> Datasets:
    shared_x = batch.x is not None and batch.each_weights is None
    groups, totals = in_groups(model, *read_members(model, batch), shared_x=shared_x)
    is_table = groups[0].support.record is not None
    columns = names_in(batch.ys[groups[0].positions[0]]) if is_table else first_columns(batch.ys)
    return Datasets(groups, totals, columns)


def _read_many(model: Model, batch: Batch) -> Datasets:
    model = batch.sized(model)
    parts = named_parts(ys=batch.ys, xs=batch.xs, weights=batch.each_weights)
    is_rectangular = all(isinstance(part, np.ndarray) for _, part in parts)
    datasets = (_read_arrays if is_rectangular else _read_list)(model, batch)
    if batch.weights is not None:
        # A dataset's missing cells are its own fault, so none is missing here.
        example = datasets.groups[0].example
        check_total(model, datasets.record, np.zeros(example.y.shape), example.weights)
    return replace(datasets, keys=batch.keys)


def _without_needless_intervals(datasets: Datasets) -> Datasets:
    """A dataset of intervals whose ends are all equal is one of plain values, and is fitted as that."""
    censored = []
    plain = []
    for group in datasets.groups:
        assert group.model.uncensored is not None
        is_plain = group.totals(lambda data: is_censored(data.y)) == 0
        if is_plain.any():
            plain.append(group.part(np.flatnonzero(is_plain), group.model.uncensored, itemgetter((..., 0))))
        if not is_plain.all():
            rest = np.flatnonzero(~is_plain)
            censored.append(group.part(rest, group.model, np.asarray) if is_plain.any() else group)
    return replace(datasets, groups=censored + plain, columns=None)


def _sized_for_stack(
    model: Model, y: pd.Series | pd.DataFrame, xs: list[Frame], stack: Stack, pooled: Observed
) -> Model:
    """The model for the first dataset that it suits, with the `pooled` labels. `xs` are the sound ones."""
    errors = []
    for position, x in zip(stack.sound[:POLLED], xs, strict=False):
        try:
            return sized_for(model, pooled.like(y.iloc[stack.rows(position)]), x).sized_for_all(xs)
        except (DataError, ModelError) as error:
            errors.append(error)
    raise errors[0]


def _read_end_to_end(
    model: Model, y: pd.Series | pd.DataFrame, x: Frame, stack: Stack, pooled: Observed
) -> Datasets:
    """A batch whose rows are read all at once, and then divided."""
    spans = {position: stack.rows(position) for position in stack.sound.tolist()}
    xs = [Frame(x.cells[rows], x.columns, x.integer, x.kinds) for rows in spans.values()]
    model = _sized_for_stack(model, y, xs, stack, pooled)
    values, _, weights = read_for(model, Inputs(y, None, stack.weights, x), checked=False)
    count = len(stack.sizes)
    n = int(stack.sizes[0])
    if len(spans) == count and (stack.sizes == n).all():
        data = jax.tree.map(lambda leaf: leaf.reshape(count, n, *leaf.shape[1:]), Data(values, x, weights))
        data = data._replace(weights=np.ones(n)) if weights is None else data
        datasets = _of_arrays(model, data, shared_x=False)
    else:
        members = {
            position: Data(values[rows], own, None if weights is None else weights[rows])
            for (position, rows), own in zip(spans.items(), xs, strict=True)
        }
        faults = {int(position): Status(stack.faults[position]) for position in np.flatnonzero(stack.faults)}
        datasets = Datasets(*in_groups(model, members, faults, shared_x=False))
    return replace(datasets, columns=names_in(y), keys=stack.keys)


def _of_read(
    read: Read, model: Model, y: pd.Series | pd.DataFrame, stack: Stack, pooled: Observed
) -> Datasets:
    """`y` is a frame if it holds the ends of intervals."""
    is_intervals = isinstance(y, pd.DataFrame)
    model = model if read.model is None else read.model
    model = OfIntervals(model) if is_intervals else model
    with in_readers_terms(read.reading):
        if stack.is_batch:
            datasets = _read_end_to_end(model, y, read.x, stack, pooled)
        else:
            datasets = _read_one(model, Inputs(y, None, stack.weights, read.x))
    datasets = _without_needless_intervals(datasets) if is_intervals else datasets
    return replace(datasets, reading=read.reading, outcomes=read.outcomes)


def _designs(
    whole: Read, model: Model, y: pd.Series | pd.DataFrame, stack: Stack, pooled: Observed
) -> Iterator[Design]:
    """The datasets of each design, with the batch's outcomes. Those that `fit` would refuse get a status."""
    for positions in stack.by_design:
        part, rows = stack.part(positions)
        try:
            read = model.reader.read(part, with_y=False)
            datasets = _of_read(read, model, y.iloc[rows], part, pooled)
        except (DataError, ModelError) as error:
            stack.fail(positions, Status.OTHER_LEVELS, str(error))
            continue
        model.cache[Reading, read.x.columns] = read.model
        x = Frame(whole.x.cells[rows[part.counted]], whole.x.columns, whole.x.integer, whole.x.kinds)
        own_x = Frame(read.x.cells[part.counted], read.x.columns, read.x.integer, read.x.kinds)
        yield Design(positions, datasets, whole.reading.recoded(x, read.reading, own_x))


def _read_stack(model: Model, stack: Stack) -> Datasets:
    """One table or many, through the model's own reader."""
    read = model.reader.read(stack)
    if read.model is not None:
        # It is kept as a template keeps what it builds, so that `up_to_date` finds it at the next call.
        model.cache[Reading] = read.model
    y = table_of(read.y) if isinstance(read.y, Intervals) else read.y
    pooled = Observed(None, lambda: [(y, stack.counted)])
    datasets = _of_read(read, model, y, stack, pooled)
    if not stack.designs.any():
        return datasets
    return replace(datasets, parts=tuple(_designs(read, model, y, stack, pooled)), faults=stack.faults)


def _names_columns(model: Model) -> bool:
    """Whether the model takes a named Series as a frame. What is not a model is refused when it is sized."""
    return isinstance(model, Model) and model.names_columns


def _plain_reader(y: object, x: object, weights: object) -> Callable[[Model], Datasets]:
    if isinstance(y, Intervals):
        read = _plain_reader(table_of(y), x, weights)
        return lambda model: _without_needless_intervals(read(OfIntervals(model)))
    y = to_pandas(y, "`y`")
    held_x = to_pandas(x, "`x`")
    weights = to_pandas(weights, "`weights`")

    @cache
    def inputs(as_frame: bool, groupings: tuple[str, ...]) -> Inputs:
        return Inputs.of(y, with_labels(series_as_frame(held_x) if as_frame else held_x, groupings), weights)

    is_series = isinstance(held_x, pd.Series)
    return lambda model: _read_one(model, inputs(is_series and _names_columns(model), groupings_of(model)))


def _plain_batch_reader(ys: object, xs: object, x: object, weights: object) -> Callable[[Model], Datasets]:
    if (pairs := batch_of(ys)) is not None:
        read = _plain_batch_reader(pairs, xs, x, weights)
        return lambda model: _without_needless_intervals(read(OfIntervals(model)))
    held = to_pandas(ys, "`ys`"), to_pandas(xs, "`xs`"), to_pandas(x, "`x`"), to_pandas(weights, "`weights`")

    @cache
    def batch(as_frame: bool, groupings: tuple[str, ...]) -> Batch:
        ys, xs, x, weights = held
        return Batch(ys, with_labels(xs, groupings), with_labels(x, groupings), weights, as_frame)

    return lambda model: _read_many(model, batch(_names_columns(model), groupings_of(model)))


def dataset_reader(y: object, x: object = None, weights: object = None) -> Callable[[Model], Datasets]:
    """`one_dataset` as a function of the model. What does not depend on the model is read once."""
    plain = cache(lambda: _plain_reader(y, x, weights))

    def read(model: Model) -> Datasets:
        if (reader := reader_of(model)) is None:
            return plain()(model)
        refuse_covariates(x=x)
        return _read_stack(model, one_table(y, "`y`", reader.columns, weights))

    return read


def batch_reader(ys: object, xs: object, x: object, weights: object) -> Callable[[Model], Datasets]:
    """`many_datasets` as a function of the model."""
    plain = cache(lambda: _plain_batch_reader(ys, xs, x, weights))

    def read(model: Model) -> Datasets:
        if (reader := reader_of(model)) is None:
            return plain()(model)
        refuse_covariates(xs=xs, x=x)
        return _read_stack(model, many_tables(ys, reader.columns, weights))

    return read


def one_dataset(model: Model, y: object, x: object = None, weights: object = None) -> Datasets:
    """One dataset, padded. Anything wrong with it is a `DataError` that names the row or column."""
    return dataset_reader(y, x, weights)(model)


def many_datasets(
    model: Model, ys: object, xs: object = None, x: object = None, weights: object = None
) -> Datasets:
    """A batch. Only a fault of the whole call is a `DataError`, and that of one dataset is its status."""
    return batch_reader(ys, xs, x, weights)(model)
