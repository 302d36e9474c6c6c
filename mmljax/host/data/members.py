"""A batch that is held dataset by dataset: reading each, and sorting them into groups of one shape."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from mmljax.core.dataset import Data, Frame, form_of_rows, padded_size, rows_like, widen
from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.model import Model
from mmljax.core.observation import observation_shape, reading_of
from mmljax.core.settings import in_float64
from mmljax.core.status import Status
from mmljax.core.typing import Covariates
from mmljax.host.data.batches import Batch, first_columns, frames_in, in_order
from mmljax.host.data.conversion import Rows
from mmljax.host.data.groups import Group, is_padded
from mmljax.host.data.schema import Schema

# Fitting this many rows takes about as long as compiling for one more length does.
WORTH_COMPILING = 2**20


def total_weight(weights: np.ndarray) -> np.ndarray:
    # Weights of inf and -inf have no sum, and their dataset's status says so.
    with np.errstate(invalid="ignore"):
        return weights.sum(-1, dtype=float)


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


def read_members(model: Model, batch: Batch) -> tuple[dict[int, Data], dict[int, Status]]:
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


def in_groups(
    model: Model, members: dict[int, Data], faults: dict[int, Status], *, shared_x: bool
) -> tuple[list[Group], np.ndarray]:
    """The groups of the datasets of `read_members`, the largest first, and each dataset's total weight."""
    members = _with_common_columns(members)
    count = len(members) + len(faults)
    totals = np.zeros(count)
    for position, data in members.items():
        totals[position] = len(data.y) if data.weights is None else total_weight(data.weights)
    lengths = {len(data.y) for data in members.values()}
    is_ragged = model.unrounded.takes_padding and len(lengths) > 1
    padded = is_padded(model, count, max(lengths)) or is_ragged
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
            shared_x=shared_x,
            shared_weights=unweighted and not padded,
            positions=np.array([*positions, *riders]),
            faults=np.array([Status.OK] * len(positions) + list(riders.values()), np.int8),
        )
        groups.append(group)
    return groups, totals
