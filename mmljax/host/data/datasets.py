"""Users' datasets, read for a model, checked and sorted into groups of one shape."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import itemgetter

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Data, Frame, form_of_rows, map_in_order, padded_size, rows_like, widen
from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.model import Model
from mmljax.core.observation import observation_shape, reading_of
from mmljax.core.settings import in_float64
from mmljax.core.spaces.record import Record
from mmljax.core.status import Status
from mmljax.core.typing import Covariates
from mmljax.host.data.accuracy import accuracy_cost, cell_widths
from mmljax.host.data.batches import Batch, first_columns, frames_in, in_order, member_of
from mmljax.host.data.checks import common_length, named_parts
from mmljax.host.data.conversion import Rows, to_pandas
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
from mmljax.host.data.observations import Observed, names_in, observations
from mmljax.host.data.schema import Inputs, Schema, read_for, refuse_outside, sized_for

# Fitting this many rows takes about as long as compiling for one more length does.
WORTH_COMPILING = 2**20


@dataclass(frozen=True, eq=False)
class Datasets:
    """One dataset or many, each in one of the `groups`, with the sums of their weights as `observations`."""

    groups: list[Group]
    observations: np.ndarray
    columns: tuple[Hashable, ...] | None = None
    keys: pd.Index | None = None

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
        schema = Schema(reading_of(first.model, row), shape, self.columns, row)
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
    return Datasets([group], np.broadcast_to(_totals(data.weights), count))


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


def _totals(weights: np.ndarray) -> np.ndarray:
    # Weights of inf and -inf have no sum, and their dataset's status says so.
    with np.errstate(invalid="ignore"):
        return weights.sum(-1, dtype=float)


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


def _has_missing(x: Covariates) -> bool:
    withheld = any(kind.missing for frame in frames_in(x) for kind in frame.withheld.values())
    return withheld or any(np.isnan(leaf).any() for leaf in jax.tree.leaves(x))


def _is_empty(y: Rows) -> bool:
    if isinstance(y, Mapping):
        return all(map(_is_empty, y.values()))
    return len(y) == 0 if isinstance(y, list | tuple) else getattr(y, "size", 1) == 0


def _traced_shape(model: Model, data: Data) -> tuple[int, ...]:
    """Trace the likelihood now, so that one dataset with the wrong columns cannot fail the whole call."""
    n = len(data.y)
    shape = observation_shape(model, data.y.shape, data.x)
    example = Data(jax.ShapeDtypeStruct((n, *shape), float), rows_like(data.x, n), np.ones(n))
    likelihood = model.unrounded
    with in_float64():
        jax.eval_shape(lambda data: likelihood.total(likelihood.example_theta(), data), example)
    return shape


def _read_members(model: Model, batch: Batch) -> tuple[dict[int, Data], dict[int, Status]]:
    """By position, the datasets that the model can take, and the status of each of the others."""
    members = {}
    faults = {}
    # For each form of data, the shape of an observation; or None if the model cannot take that form.
    shapes: dict[Hashable, tuple[int, ...] | None] = {}
    errors: dict[tuple[bool, bool], ValueError] = {}
    y_columns = first_columns(batch.ys)
    schema = None
    for position in range(len(batch)):
        fault = Status.UNREADABLE
        try:
            inputs = batch[position]
            schema = schema or Schema(reading_of(model, inputs.covariates))
            if y_columns is not None and schema.record is None:
                inputs = inputs._replace(y=in_order(inputs.y, y_columns))
            data = schema.read(inputs)
            # A model of dependent data may suit only some lengths.
            form = data.y.shape[model.unrounded.takes_padding :], form_of_rows(data.x)
            # A missing value turns integers into floats, which the model may not be able to take.
            if shapes.get(form) is None and _has_missing(data.x):
                fault = Status.MISSING_DATA
            if form not in shapes:
                shapes[form] = None
                shapes[form] = _traced_shape(model, data)
            shape = shapes[form]
        except (DataError, ModelError) as error:
            shape = None
            is_empty = _is_empty(batch.ys[position])
            fault = Status.EMPTY if is_empty else fault
            summary = type(error)(f"No dataset can be fitted. In dataset {position}: {error}")
            errors.setdefault((isinstance(error, DataError), is_empty), summary)
        if shape is None:
            faults[position] = fault
        else:
            members[position] = Data(data.y.reshape(len(data.y), *shape), data.x, data.weights)
    if not members:
        # A fault in the model is the likeliest cause of them all, and an empty dataset the least likely.
        raise errors[min(errors)]
    return members, faults


def _with_common_columns(members: dict[int, Data]) -> dict[int, Data]:
    """A column that the model did without in one dataset is withheld in all, to share a compilation."""
    withheld = [data.x.withheld for data in members.values() if isinstance(data.x, Frame)]
    unused = {place: kind for kinds in withheld for place, kind in kinds.items()}
    if len(withheld) < len(members) or all(len(kinds) == len(unused) for kinds in withheld):
        return members
    return {position: data._replace(x=data.x.without(unused)) for position, data in members.items()}


def _ragged_sizes(model: Model, datasets: list[Data]) -> dict[int, int]:
    """The rows to which each of several lengths is padded. A few short datasets join longer ones."""
    sizes = {n: padded_size(n) for n in {len(data.y) for data in datasets}}
    x = widen(datasets[0].x)
    # Monte Carlo shares its draws among the padded rows, so more of them would change the answer.
    if x is not None and model.unrounded.has_sampler and model.route(x) is Route.MONTE_CARLO:
        return sizes
    counts = Counter(sizes[len(data.y)] for data in datasets)
    joined = {}
    longer = 0
    for size in sorted(counts, reverse=True):
        if not 0 < longer * counts[size] <= WORTH_COMPILING:
            longer = size
        joined[size] = longer
    return {n: joined[size] for n, size in sizes.items()}


def _read_list(model: Model, batch: Batch) -> Datasets:
    """The groups of a batch that is held dataset by dataset. The largest comes first."""
    members, faults = _read_members(model, batch)
    members = _with_common_columns(members)
    totals = np.zeros(len(batch))
    for position, data in members.items():
        totals[position] = len(data.y) if data.weights is None else _totals(data.weights)
    lengths = {len(data.y) for data in members.values()}
    is_ragged = model.unrounded.takes_padding and len(lengths) > 1
    padded = is_padded(model, len(batch), max(lengths)) or is_ragged
    sizes = _ragged_sizes(model, list(members.values())) if padded else {n: n for n in lengths}
    by_form = defaultdict(list)
    for position, data in members.items():
        form = sizes[len(data.y)], data.y.shape[1:], form_of_rows(data.x), data.weights is None
        by_form[form].append(position)
    groups: list[Group] = []
    for (rows, *_, unweighted), positions in sorted(by_form.items(), key=lambda item: -len(item[1])):
        # Unreadable datasets ride with the largest group, as copies of one of its members.
        riders = {} if groups else faults
        group = Group(
            model,
            [members[position] for position in positions + positions[:1] * len(riders)],
            rows,
            shared_x=batch.x is not None and batch.each_weights is None,
            shared_weights=unweighted and not padded,
            positions=np.array([*positions, *riders]),
            faults=np.array([Status.OK] * len(positions) + list(riders.values()), np.int8),
        )
        groups.append(group)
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


def _names_columns(model: Model) -> bool:
    """Whether the model takes a named Series as a frame. What is not a model is refused when it is sized."""
    return isinstance(model, Model) and model.names_columns


def dataset_reader(y: object, x: object = None, weights: object = None) -> Callable[[Model], Datasets]:
    """`one_dataset` as a function of the model. What does not depend on the model is read once."""
    if isinstance(y, Intervals):
        read = dataset_reader(table_of(y), x, weights)
        return lambda model: _without_needless_intervals(read(OfIntervals(model)))
    y = to_pandas(y, "`y`")
    held_x = to_pandas(x, "`x`")
    weights = to_pandas(weights, "`weights`")

    @cache
    def inputs(as_frame: bool, groupings: tuple[str, ...]) -> Inputs:
        return Inputs.of(y, with_labels(series_as_frame(held_x) if as_frame else held_x, groupings), weights)

    is_series = isinstance(held_x, pd.Series)
    return lambda model: _read_one(model, inputs(is_series and _names_columns(model), groupings_of(model)))


def batch_reader(ys: object, xs: object, x: object, weights: object) -> Callable[[Model], Datasets]:
    """`many_datasets` as a function of the model."""
    if (pairs := batch_of(ys)) is not None:
        read = batch_reader(pairs, xs, x, weights)
        return lambda model: _without_needless_intervals(read(OfIntervals(model)))
    held = to_pandas(ys, "`ys`"), to_pandas(xs, "`xs`"), to_pandas(x, "`x`"), to_pandas(weights, "`weights`")

    @cache
    def batch(as_frame: bool, groupings: tuple[str, ...]) -> Batch:
        ys, xs, x, weights = held
        return Batch(ys, with_labels(xs, groupings), with_labels(x, groupings), weights, as_frame)

    return lambda model: _read_many(model, batch(_names_columns(model), groupings_of(model)))


def one_dataset(model: Model, y: object, x: object = None, weights: object = None) -> Datasets:
    """One dataset, padded. Anything wrong with it is a `DataError` that names the row or column."""
    return dataset_reader(y, x, weights)(model)


def many_datasets(
    model: Model, ys: object, xs: object = None, x: object = None, weights: object = None
) -> Datasets:
    """A batch. Only a fault of the whole call is a `DataError`, and that of one dataset is its status."""
    return batch_reader(ys, xs, x, weights)(model)
