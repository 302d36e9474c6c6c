"""A batch as the user holds it, by key or by position. What does not depend on the model is read once."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from mmljax.core.dataset import Frame, Levels
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.checks import check_finite, check_indexes, common_length, entry_name, named_parts
from mmljax.host.data.conversion import GroupBy, Rows, has_index, is_plain, numbers, to_pandas
from mmljax.host.data.covariates import covariates, read_cells, read_frame, screened, series_as_frame, tabled
from mmljax.host.data.labels import holds_labels, levels_of
from mmljax.host.data.observations import Observed, names_in
from mmljax.host.data.schema import Inputs, check_weights, read_weights, refuse_dependent_weights, sized_for

# A template is built for the commonest form among this many datasets, spread through the batch.
POLLED = 15

# The keys of a batch, and its `ys`, `xs` and `weights` with their datasets in that order.
InOrder: TypeAlias = tuple[pd.Index, Rows, Rows | None, Rows | None]


class _Grouped(NamedTuple):
    """The rows of a groupby, sorted by group, and the number that each key has."""

    keys: pd.Index
    sizes: np.ndarray
    rows: pd.Series | pd.DataFrame

    def split(self, rows: np.ndarray) -> list[Rows]:
        ends = self.sizes.cumsum()
        return [rows[a:b] for a, b in zip((ends - self.sizes).tolist(), ends.tolist(), strict=True)]

    def datasets(self) -> list[Rows]:
        # Slices of a pandas object take a hundred times as long to make and read as those of an array.
        is_array = isinstance(self.rows, pd.Series) and is_plain(self.rows.dtype)
        return self.split(self.rows.to_numpy() if is_array else self.rows.iloc)


def _comparable(keys: pd.Index) -> Iterator[tuple[Hashable, ...]]:
    """Each key as a tuple, with None for a missing part, which pandas does not always match with itself."""
    levels = (keys.get_level_values(level) for level in range(keys.nlevels))
    return zip(*(np.where(level.isna(), None, level.to_numpy(object)) for level in levels), strict=True)  # type: ignore[call-overload]


def _places(keys: pd.Index, among: pd.Index) -> np.ndarray:
    known = {key: place for place, key in enumerate(_comparable(among))}
    return np.array([known.get(key, -1) for key in _comparable(keys)], int)


def _order(keys: pd.Index, others: pd.Index, name: str) -> np.ndarray:
    """Where each key of `ys` stands among those of another input."""
    places = np.arange(len(keys)) if others.equals(keys) else _places(keys, others)
    if (places < 0).any():
        fault = f"lacks the key {keys[places < 0].tolist()[0]!r} of `ys`"
    elif len(others) > len(keys):
        fault = f"has the key {others.delete(places).tolist()[0]!r}, which `ys` lacks"
    else:
        return places
    raise DataError(f"{name} {fault}. Group both in the same way, or give both dicts the same keys.")


def _sizes(groups: GroupBy) -> pd.Series:
    """The number of rows of each key, which as_index=False would give as a frame."""
    sizes = groups.size()
    return sizes.set_index(list(sizes.columns[:-1])).iloc[:, 0] if sizes.ndim == 2 else sizes


def sorted_groups(groups: GroupBy, name: str, keys: pd.Index | None = None) -> _Grouped:
    """With `keys`, the groups are put in their order."""
    numbers = groups.ngroup().to_numpy(float)
    sizes = _sizes(groups)
    if lost := int(np.isnan(numbers).sum()):
        raise DataError(
            f"{name} is grouped by a key that is missing in {lost:,} row(s), which pandas would drop. Remove "
            "them, or pass dropna=False to groupby to make them a dataset."
        )
    # With observed=False, pandas 2 lists the groups in another order than it numbers them in.
    bare = copy.copy(groups)
    bare.observed = True
    numbered = _sizes(bare)
    places = np.flatnonzero(numbered)
    if not numbered.index.equals(sizes.index):
        places = _places(numbered.index, sizes.index)[places]
    places = places[np.unique(numbers, return_inverse=True)[1]]
    if (places < 0).any() or not np.array_equal(np.bincount(places, minlength=len(sizes)), sizes):
        raise DataError(f"The groups of {name} cannot be matched to their keys. Pass dict(list(groups)).")
    if keys is not None:
        order = _order(keys, sizes.index, name)
        places = np.argsort(order)[places]
        sizes = sizes.iloc[order]
    rows = groups.head(len(places)).iloc[np.argsort(places, stable=True)]
    return _Grouped(sizes.index, sizes.to_numpy(int), rows)


def keys_of(datasets: Mapping[Hashable, Rows]) -> pd.Index:
    lengths = {len(key) if isinstance(key, tuple) else 0 for key in datasets}
    return pd.Index(list(datasets), tupleize_cols=len(lengths) == 1 and lengths != {0})


def matched(value: Rows | GroupBy, name: str, keys: pd.Index, ys: _Grouped | None) -> list[Rows] | _Grouped:
    """The datasets of a dict or a groupby, in the order of `keys`."""
    if isinstance(value, Mapping):
        datasets = list(value.values())
        return [datasets[place] for place in _order(keys, keys_of(value), name)]
    grouped = sorted_groups(value, name, keys)
    if ys is not None:
        differ = np.flatnonzero(grouped.sizes != ys.sizes)
        if differ.size:
            raise DataError(
                f"The lengths differ: the group {keys[differ].tolist()[0]!r} has {ys.sizes[differ[0]]} rows "
                f"in `ys`, but {grouped.sizes[differ[0]]} in {name}. Take both from one groupby."
            )
        check_indexes(ys=ys.rows, **{name.strip("`"): grouped.rows})
    return grouped


def _covariates(xs: _Grouped, weights: Rows | _Grouped | None, as_frame: bool) -> Sequence[Rows | Frame]:
    """A table is read once, so that its labels have the same codes in every dataset."""
    rows = series_as_frame(xs.rows) if as_frame else xs.rows
    if isinstance(rows, pd.Series) and not holds_labels(rows):
        return xs.datasets()
    if isinstance(weights, list):
        # Only the reader of a list can pair each dataset with weights of its own.
        return xs.split(pd.DataFrame(rows).iloc)
    each = weights.rows.to_numpy() if isinstance(weights, _Grouped) else None
    whole = read_cells(pd.DataFrame(rows), "`xs`", each, None)
    frames = [Frame(cells, whole.columns, whole.integer, whole.kinds) for cells in xs.split(whole.cells)]
    ends = xs.sizes.cumsum()
    for place in np.unique(ends.searchsorted(np.flatnonzero(~np.isfinite(whole.cells).all(1)), "right")):
        own_weights = weights if each is None else each[ends[place] - xs.sizes[place] : ends[place]]
        frames[place] = screened(frames[place], "`xs`", own_weights)
    return frames


def _by_key(ys: Mapping | GroupBy, xs: Rows | None, weights: Rows | None, as_frame: bool) -> InOrder:
    if not (xs is None or isinstance(xs, Mapping | GroupBy)):
        raise DataError(
            "`ys` has keys, so `xs` must be a groupby or a dict with the same keys. Pass covariates that all "
            "the datasets share as `x=`."
        )
    grouped = None if isinstance(ys, Mapping) else sorted_groups(ys, "`ys`")
    keys = keys_of(ys) if grouped is None else grouped.keys
    datasets = list(ys.values()) if grouped is None else grouped.datasets()
    if isinstance(weights, Mapping | GroupBy):
        weights = matched(weights, "`weights`", keys, grouped)
    elif weights is not None:
        if any(np.ndim(part) for part in weights):  # type: ignore[arg-type]
            raise DataError("`ys` has keys, so the `weights` of each dataset must be in a groupby or a dict.")
        # From here on, a list holds a vector for each dataset.
        weights = tuple(weights) if isinstance(weights, list) else weights
    if xs is not None:
        xs = matched(xs, "`xs`", keys, grouped)
        xs = _covariates(xs, weights, as_frame) if isinstance(xs, _Grouped) else xs
    return keys, datasets, xs, weights.datasets() if isinstance(weights, _Grouped) else weights


def _collection(value: Rows, name: str) -> PyTree:
    """Something with the datasets on its first axis: one array of numbers if it can be, or else a list."""
    if isinstance(value, Mapping):
        return {key: _collection(part, entry_name(name, key)) for key, part in value.items()}
    if isinstance(value, list | tuple):
        members = [to_pandas(member, name) for member in value]
        forms = {(one.shape, one.dtype) if type(one) is np.ndarray else None for one in members}
        if len(forms) != 1 or None in forms:
            return members
    array = value if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value) else np.asarray(value)
    if array.ndim == 0:
        raise DataError(f"{name} must be an array or a list, with the datasets on its first axis.")
    # NaN in place of one masked integer would turn the indices of every dataset into floats.
    if array.dtype.kind in "OUS" or array.dtype.names or (np.ma.isMA(array) and array.dtype.kind in "iu"):
        return [to_pandas(member, name) for member in array]
    return numbers(array, name)


def _is_vector(collection: Rows) -> bool:
    """Whether a collection holds single numbers, and not datasets."""
    if isinstance(collection, np.ndarray):
        return collection.ndim == 1
    return not any(hasattr(item, "__len__") and getattr(item, "ndim", 1) for item in collection)


def member_of(collection: PyTree, position: int) -> PyTree:
    if isinstance(collection, dict):
        return {key: member_of(part, position) for key, part in collection.items()}
    return None if collection is None else collection[position]


def first_columns(collection: Rows | None) -> tuple[Hashable, ...] | None:
    """The names of the columns of the first table in a list."""
    items = collection if isinstance(collection, list) else []
    tables = (item for item in items if isinstance(item, pd.DataFrame | pd.Series) and len(item))
    return next(map(names_in, tables), None)


def in_order(table: Rows, columns: tuple[Hashable, ...] | None) -> Rows:
    """A frame with its columns in the given order, so that a position means the same in every dataset."""
    if columns is None or not isinstance(table, pd.DataFrame) or tuple(table.columns) == columns:
        return table
    if set(table.columns) != set(columns) or len(table.columns) != len(columns):
        raise DataError(f"The columns are {list(table.columns)}, but should be {list(columns)}.")
    return table[list(columns)]


def frames_in(x: Covariates) -> list[Frame]:
    return [part for _, part in named_parts(x=x) if isinstance(part, Frame)]


class Batch:
    """The inputs of `fit_many`. A fault of the whole call is raised, and that of one dataset is not.

    With `as_frame`, a named Series of covariates is a table of one column.

    Attributes:
        keys: Those of the datasets, if they came as a groupby or a dict.
        ys, xs, each_weights: Arrays or lists of datasets. `xs` may be a dict of those.
        x, weights: The covariates and the weights that all the datasets share, as they were read.
    """

    def __init__(self, ys: Rows, xs: Rows | None, x: Rows | None, weights: Rows | None, as_frame: bool):
        self.keys: pd.Index | None = None
        if isinstance(ys, Mapping | GroupBy):
            self.keys, ys, xs, weights = _by_key(ys, xs, weights, as_frame)
        elif isinstance(xs, GroupBy) or isinstance(weights, GroupBy):
            raise DataError("`xs` or `weights` is a groupby, but `ys` has no keys to match. Group `ys` too.")
        if xs is not None and x is not None:
            raise DataError(
                "Pass `xs` or `x`, not both. Repeat the shared covariates in each dataset's `xs`."
            )
        check_indexes(ys=ys, xs=xs)
        self.ys = _collection(ys, "`ys`")
        self.xs = None if xs is None else _collection(xs, "`xs`")
        each = None if weights is None else _collection(weights, "`weights`")
        self.each_weights = None if each is None or _is_vector(each) else each
        self._check_counts()
        shared_weights = weights if self.each_weights is None else None
        self._read_shared(series_as_frame(x) if as_frame else x, shared_weights)
        # Tables of covariates have the columns of the first, and share the codes of their labels.
        self._levels = {}
        if isinstance(self.xs, list):
            self.xs = list(map(series_as_frame, self.xs) if as_frame else self.xs)
            for position, one in enumerate(self.xs):
                # A fault is raised again when it is read, as that of its own dataset.
                with suppress(DataError):
                    self.xs[position] = tabled(one)
            self._levels = self._shared_levels(self.xs)
        self._x_columns = first_columns(self.xs)
        self._members: dict[int, Inputs] = {}

    def __len__(self) -> int:
        return len(self.ys)

    def _check_counts(self) -> None:
        if not len(self):
            raise DataError("`ys` is empty: it holds no datasets.")
        if _is_vector(self.ys):
            raise DataError(
                "`ys` must hold a dataset, not a number, at each place on its first axis. Use `fit`."
            )
        for name, part in named_parts(xs=self.xs, weights=self.each_weights):
            if len(part) != len(self):
                fault = f"The lengths differ: `ys` holds {len(self)} datasets, but {name} holds {len(part)}."
                if part is self.each_weights:
                    raise DataError(f"{fault} Pass one vector, or one for each.")
                raise DataError(f"{fault} Pass shared covariates as `x=`.")

    def _read_shared(self, x: Rows | None, weights: Rows | None) -> None:
        """What all the datasets share is checked at once, since a fault in it is one of the whole call."""
        self.weights = read_weights(weights)
        each = self.each_weights
        # A row of shared covariates counts if some dataset gives it a weight.
        self.x = covariates(x, weights=(each != 0).any(0) if isinstance(each, np.ndarray) else self.weights)
        common_length(x=self.x, weights=self.weights)
        check_indexes(x=x, weights=weights)
        if self.weights is not None:
            check_weights(weights, self.weights)
        check_finite("`x`", x, self.x, True if self.weights is None else self.weights > 0)
        # These are kept as they were given, so that their indexes are checked against each dataset's.
        self._given_x = x
        self._given_weights = weights if has_index(weights) else self.weights

    def _weights_of(self, position: int) -> Rows | None:
        return self._given_weights if self.each_weights is None else self.each_weights[position]

    def _shared_levels(self, xs: Sequence[Rows]) -> dict[Hashable, Levels]:
        """The labels of each column that holds labels in most of the datasets, from all of those."""
        tables = {place: table for place, table in enumerate(xs) if isinstance(table, pd.DataFrame)}
        if not any(dtype.kind in "OU" for table in tables.values() for dtype in table.dtypes):
            return {}
        holders = defaultdict(list)
        others: Counter[Hashable] = Counter()
        for place, table in tables.items():
            for name, column in table.items():
                if holds_labels(column):
                    holders[name].append((column, self._weights_of(place)))
                elif column.notna().any():
                    others[name] += 1
        levels = {}
        for name, columns in holders.items():
            if len(columns) > others[name]:
                # Without levels the column is read as numbers, and so refused if a model uses it.
                with suppress(DataError):
                    levels[name] = levels_of(columns)
        return levels

    def __getitem__(self, position: int) -> Inputs:
        y = self.ys[position]
        weights = self._weights_of(position)
        if self.xs is None:
            return Inputs(y, self._given_x, weights, self.x)
        if position not in self._members:
            x = in_order(member_of(self.xs, position), self._x_columns)
            is_table = isinstance(x, pd.DataFrame)
            read = read_frame(x, "`x`", weights, self._levels) if is_table else covariates(x, weights=weights)
            frames = [] if is_table or read is x else frames_in(read)
            if any(isinstance(kind, Levels) for frame in frames for kind in frame.kinds):
                raise DataError("Its covariates hold labels. Pass `xs` as a list of frames, or as a groupby.")
            self._members[position] = Inputs(y, x, weights, read)
        return self._members[position]

    def _readable_covariates(self) -> Iterator[Covariates]:
        for position in range(1 if self.xs is None else len(self)):
            with suppress(DataError):
                yield self[position].covariates

    def sized(self, model: Model) -> Model:
        """The model as it is built for most of the datasets, with the labels of all of them."""
        ys = self.ys
        is_weighted = self.weights is not None or self.each_weights is not None
        if isinstance(ys, np.ndarray) and not is_weighted:
            # An array of datasets is searched for labels all at once.
            pooled = Observed(None, lambda: [(ys.reshape(ys.shape[0] * ys.shape[1], *ys.shape[2:]), None)])
        else:
            pooled = Observed(None, lambda: ((y, self._weights_of(place)) for place, y in enumerate(ys)))
        votes: Counter[Model] = Counter()
        errors: list[ValueError] = []
        polled = np.unique(np.linspace(0, len(self) - 1, POLLED).astype(int)).tolist()
        # If none of those can be read, the first that can will do.
        for turn, position in enumerate(chain(polled, range(len(self)))):
            if votes and turn >= len(polled):
                break
            try:
                inputs = self[position]
                votes[sized_for(model, pooled.like(inputs.y), inputs.covariates)] += 1
            except (DataError, ModelError) as error:
                errors = errors or [error]
        if not votes:
            raise errors[0]
        # Labels are those of all the datasets, so any that show none, such as empty ones, have no say.
        chosen = max(votes, key=lambda built: (built.coding is not None, votes[built]))
        model = chosen.sized_for_all(self._readable_covariates())
        if is_weighted:
            refuse_dependent_weights(model)
        return model
