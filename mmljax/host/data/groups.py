"""Datasets of one shape, which are converted, padded and checked a chunk at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import jax
import numpy as np

from mmljax.core.binding import bind
from mmljax.core.dataset import (
    BLOCK_ELEMENTS,
    Data,
    map_in_order,
    padded_size,
    tree_take,
    widen,
    working_type,
)
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.settings import cached_property
from mmljax.core.spaces.record import Record
from mmljax.core.status import Status
from mmljax.host.data.checks import valid_weights
from mmljax.host.data.support import all_by_dataset, support_for
from mmljax.host.records import Chunk

# Padding a batch to this many rows in all costs some milliseconds, and a compilation for its length seconds.
SMALL_BATCH = 2**16
# Weights that were scaled to sum to 1 are too few for any model, however small it is.
LEAST_TOTAL = 2.0
# Weights that were scaled to a total miss it by rounding, which is this large if they were held in float32.
ROUNDING = 1e-6


def is_padded(model: Model, count: int, n: int) -> bool:
    """Whether `count` datasets of `n` rows are padded. A large batch keeps its length, to keep its rate."""
    return model.unrounded.takes_padding and (count == 1 or count * padded_size(n) <= SMALL_BATCH)


def _stacked(members: Sequence[Data], shared_x: bool) -> Data:
    """Datasets on a first axis. The shorter ones repeat their rows, with a weight of zero."""
    ys, xs, given = zip(*members, strict=True)
    lengths = np.fromiter(map(len, ys), int)[:, None]
    rows = np.arange(lengths.max())
    index = lengths.cumsum(0) - lengths + rows % lengths

    def gather(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate(leaves, dtype=working_type(leaves[0]))[index]

    weights = 1 if given[0] is None else np.concatenate(given, dtype=float)[index]
    x = xs[0] if shared_x else jax.tree.map(gather, *xs)
    return Data(np.concatenate(ys, dtype=float)[index], x, np.where(rows < lengths, weights, 0))


def _shortfall(model: Model, values: int, weights: np.ndarray) -> np.ndarray:
    """For each dataset whose weights total too little, the total that it needs; else 0. A row has `values`.

    The parameters use up as many values as there are of them, and one more row is needed to show the noise.
    """
    used = model.layout.size / values
    rows = np.count_nonzero(weights, axis=-1)
    # With fewer rows than that the prior does the work, and weights of about 1 each must still be allowed.
    needed = np.where(rows >= used, np.minimum(rows, math.ceil(used) + 1), rows / 2).clip(LEAST_TOTAL)
    # Whole weights are the same as repeated rows, of which the model itself says how many it needs.
    is_fractional = (weights != np.floor(weights)).any(-1)
    with np.errstate(invalid="ignore"):
        return np.where(is_fractional & (weights.sum(-1) < needed * (1 - ROUNDING)), needed, 0)


def _parts(model: Model, record: Record | None, data: Data) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """For the model and each of a table's columns: its name, the weights that it sees, and its shortfall."""
    yield "the model", data.weights, _shortfall(model, math.prod(data.y.shape[2:]), data.weights)
    if record is None:
        return
    for part in model.submodels:
        columns = part.column_names(record.columns)
        cells = data.y[..., [record.columns.index(column) for column in columns]]
        seen = np.where(np.isnan(cells).all(-1), 0, data.weights)
        name = f"column {columns if len(columns) > 1 else columns[0]!r}, without its missing cells,"
        yield name, seen, _shortfall(part.model, len(columns), seen)


def check_total(model: Model, record: Record | None, y: np.ndarray, weights: np.ndarray) -> None:
    """Refuse one dataset whose weights total too little."""
    for name, seen, needed in _parts(model, record, Data(y[None], None, weights[None])):
        if needed[0]:
            raise DataError(
                f"`weights` are frequencies: a weight of 3 is the row three times. So weights that sum to "
                f"{seen.sum():.6g} stand for that many rows, but {name} needs at least {needed[0]:.6g}. If "
                "they give only the rows' relative importance, scale them to sum to the number of "
                "observations, as in weights / weights.mean()."
            )


class Group:
    """Datasets that share a compilation. Their values stay as the user holds them until a chunk is asked for.

    Args:
        held: A list of datasets, whose weights may be None. Or arrays with the datasets on their first axes,
            of which `x` has no such axis if it is shared, and the weights need not.
        rows: The number to which each dataset is padded, with copies of its own rows of weight zero.
        shared_x, shared_weights: Whether a chunk holds one of these for all. Both need the same rows to have
            a weight in every dataset.
        positions: Where each dataset stands in the user's batch.
        faults: A status for each dataset, which marks those that only stand in for unreadable ones.

    Attributes:
        dataset_bytes: The size in a chunk of one dataset's arrays, less those that are shared.
        example: The first dataset, as it is in a chunk.
    """

    def __init__(
        self,
        model: Model,
        held: Data | list[Data],
        rows: int | None = None,
        *,
        shared_x: bool = False,
        shared_weights: bool = False,
        positions: np.ndarray | None = None,
        faults: np.ndarray | None = None,
    ) -> None:
        self._held = held
        self._as_programs_see = model.as_programs_see
        self.count = len(held.y if isinstance(held, Data) else held)
        self.rows = rows or self.own_rows(0)
        self.shared_x = shared_x
        self.shared_weights = shared_weights
        self.positions = np.arange(self.count) if positions is None else positions
        self._faults = faults
        self._first = self._read(0, 1)
        y, x, weights = self._first
        first_x = x if shared_x else tree_take(x, 0)
        self.example = Data(y[0], first_x, weights if shared_weights else weights[0])
        unshared = y, None if shared_x else x, None if shared_weights else weights
        self.dataset_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(unshared))
        self.model: Model = bind(model, self.example)
        self.support = support_for(self.model, self.example.y, self.example.x)

    def own_rows(self, index: int) -> int:
        """The number of rows that one of its datasets has without padding."""
        return self._held.y.shape[1] if isinstance(self._held, Data) else len(self._held[index].y)

    def part(self, chosen: np.ndarray, model: Model, convert: Callable[[np.ndarray], np.ndarray]) -> "Group":
        """The `chosen` datasets, for another model, which takes `convert(y)`."""
        held = self._held
        if isinstance(held, Data):
            x = held.x if self.shared_x else map_in_order(itemgetter(chosen), held.x)
            held = Data(
                convert(held.y[chosen]), x, held.weights if held.weights.ndim == 1 else held.weights[chosen]
            )
        else:
            held = [held[index]._replace(y=convert(held[index].y)) for index in chosen]
        return Group(
            model,
            held,
            self.rows,
            shared_x=self.shared_x,
            shared_weights=self.shared_weights,
            positions=self.positions[chosen],
            faults=None if self._faults is None else self._faults[chosen],
        )

    def _read(self, start: int, stop: int) -> Data:
        if isinstance(self._held, Data):
            y, x, weights = self._held
            y = y[start:stop]
            x = x if self.shared_x else tree_take(x, slice(start, stop))
            weights = weights[None] if weights.ndim == 1 else weights[start:stop]
        else:
            y, x, weights = _stacked(self._held[start:stop], self.shared_x)
        padded = np.zeros((len(weights), self.rows))
        padded[:, : weights.shape[1]] = weights
        if not padded.all():
            # Each row of weight zero is replaced by one of the rows that count, each in turn.
            counted = padded > 0
            rows = np.arange(self.rows)
            turn = rows % np.maximum(counted.sum(-1, keepdims=True), 1)
            index = np.where(counted, rows, np.take_along_axis(np.argsort(~counted, stable=True), turn, -1))
            each = np.arange(len(y))[:, None], index
            y = y[each]
            x = tree_take(x, index[0] if self.shared_x else each)
        weights = padded[0] if self.shared_weights else np.broadcast_to(padded, (len(y), self.rows))
        return Data(np.asarray(y, float), self._as_programs_see(widen(x), y.shape[2:]), weights)

    def chunk(self, start: int, stop: int) -> Chunk:
        """The group's datasets from `start` up to `stop`, or to its end. Threads may call this at once."""
        if self.count == 1:
            return self._only_chunk
        return self._judged(self._read(start, min(stop, self.count)), slice(start, stop))

    @cached_property
    def _only_chunk(self) -> Chunk:
        """A single dataset is gathered, padded and judged once, however often it is asked for."""
        return self._judged(self._first, slice(1))

    def totals(self, flags: Callable[[Data], np.ndarray]) -> np.ndarray:
        """For each dataset, the total weight of the flagged rows or cells. NaN if it is unreadable."""
        size = max(1, BLOCK_ELEMENTS // self.dataset_bytes)
        parts = []
        for start in range(0, self.count, size):
            data = self._first if self.count == 1 else self._read(start, min(start + size, self.count))
            flagged = flags(data)
            weights = np.broadcast_to(data.weights, flagged.shape[:2])
            with np.errstate(invalid="ignore"):
                parts.append(np.where(flagged.T, weights.T, 0).T.sum(1))
        totals = np.concatenate(parts)
        if self._faults is not None:
            totals[self._faults != Status.OK] = np.nan
        return totals

    def _judged(self, data: Data, span: slice) -> Chunk:
        """Each check overrides those before it, so that the most basic fault is the one reported."""
        status = np.full(len(data.y), Status.OK, np.int8)
        rows = data.y, data.x, self.shared_x
        if self.model.uncensored is not None and self.model.scales is not None:
            # The estimate would run off until it met the edge of a prior that had no scale to go by.
            status[self.support.is_one_sided(*rows)] = Status.DIVERGED
        status[~all_by_dataset(self.support.contains(*rows))] = Status.OUTSIDE_SUPPORT
        status[~all_by_dataset(self.support.indexes_within(*rows))] = Status.UNREADABLE
        record = self.support.record
        if record is not None:
            status[np.isinf(data.y).any((1, 2)) | np.isnan(data.y).all(1).any(1)] = Status.MISSING_DATA
        for leaf in jax.tree.leaves((None if record else data.y, None if self.shared_x else data.x)):
            status[~all_by_dataset(np.isfinite(leaf))] = Status.MISSING_DATA
        # Only fractions can total too few rows, and most data have none.
        if np.any(data.weights != np.floor(data.weights)):
            for _, _, needed in _parts(self.model, record, data):
                status[np.broadcast_to(needed > 0, len(status))] = Status.INVALID_WEIGHTS
        if not self.shared_weights:
            status[~data.weights.any(1)] = Status.EMPTY
            status[~valid_weights(data.weights).all(1)] = Status.INVALID_WEIGHTS
        if self._faults is not None:
            status = np.where(self._faults[span] != Status.OK, self._faults[span], status)
        return Chunk(self.positions[span], data, self.shared_x, self.shared_weights, status)
