"""The columns that a reader wants, of one table or of many end to end. Other columns are not looked at."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError
from mmljax.core.status import Status
from mmljax.host.data.batches import keys_of, matched, sorted_groups
from mmljax.host.data.checks import check_indexes, row_name, valid_weights
from mmljax.host.data.conversion import NO_INDEX, GroupBy, Rows, has_index, is_plain, to_pandas
from mmljax.host.data.labels import is_categorical
from mmljax.host.data.schema import check_weights, read_weights


class Header(NamedTuple):
    """The `names` of a table's columns, as text, and those of them that are `taken` as weights or keys."""

    names: tuple[str, ...]
    taken: tuple[str, ...] = ()


# From a table's header to the columns that are to be read. It refuses a table that lacks one.
Wanted: TypeAlias = Callable[[Header], Sequence[str]]


class Stack:
    """Columns that hold the rows of each dataset in turn.

    A fault in a single table is an error. In a batch it becomes the status of its dataset, whose rows then
    no longer count.

    Attributes:
        sizes: The number of rows of each dataset.
        weights: One for each row, or None.
        counted: Whether each row has a weight, and is of a dataset that has no fault.
        designs: A number for each dataset, which those share that have the same levels.
        keys: Those of a batch's datasets, if it has any.
        error: What is wrong with the first dataset that was found faulty.
    """

    def __init__(
        self,
        header: Header,
        columns: dict[str, pd.Series],
        index: pd.Index,
        weights: np.ndarray | None = None,
        sizes: np.ndarray | None = None,
    ) -> None:
        self.header = header
        self.columns = columns
        self.index = index
        self.weights = weights
        self.is_batch = sizes is not None
        self.sizes = np.array([len(index)]) if sizes is None else sizes
        self.starts = self.sizes.cumsum() - self.sizes
        self.counted = np.ones(len(index), bool) if weights is None else weights != 0
        self.faults = np.full(len(self.sizes), Status.OK, np.int8)
        self.designs = np.zeros(len(self.sizes), int)
        self.keys: pd.Index | None = None
        self.error = ""

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def owners(self) -> np.ndarray:
        """The dataset of each row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def sound(self) -> np.ndarray:
        """The positions of the datasets that have no fault."""
        return np.flatnonzero(self.faults == Status.OK)

    def rows(self, position: int) -> slice:
        start = int(self.starts[position])
        return slice(start, start + int(self.sizes[position]))

    def row_name(self, row: int) -> str:
        """A row's place in its own table, with its label if it has one."""
        rows = self.rows(self.owners[row])
        return row_name(pd.Series(0, self.index[rows]), (row - rows.start,))

    def divide(self, kinds: np.ndarray) -> None:
        """Keep apart the sound datasets that are of different `kinds`, which are numbered from 0."""
        if kinds.any():
            pairs = self.designs[self.sound] * (kinds.max() + 1) + kinds
            self.designs[self.sound] = np.unique(pairs, return_inverse=True)[1]

    @property
    def by_design(self) -> list[np.ndarray]:
        """The positions of the sound datasets of each design, the commonest first."""
        sound = self.sound
        designs = self.designs[sound]
        return sorted((sound[designs == one] for one in np.unique(designs)), key=len, reverse=True)

    def part(self, positions: np.ndarray) -> tuple["Stack", np.ndarray]:
        """The stack of some of the datasets, and the places here of its rows."""
        sizes = self.sizes[positions]
        rows = np.repeat(self.starts[positions] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
        columns = {name: column.iloc[rows] for name, column in self.columns.items()}
        weights = None if self.weights is None else self.weights[rows]
        return Stack(self.header, columns, self.index[rows], weights, sizes), rows

    def fail(self, positions: Sequence[int] | np.ndarray, status: Status, message: str) -> None:
        """Refuse some datasets. The `message` is about the first."""
        if not self.is_batch:
            raise DataError(message)
        self.error = self.error or f"In dataset {positions[0]}: {message}"
        self.faults[positions] = np.where(self.faults[positions] == Status.OK, status, self.faults[positions])
        if not len(self.sound):
            raise DataError(f"No dataset can be fitted. {self.error}")
        for position in positions:
            self.counted[self.rows(position)] = False

    def refuse(self, faulty: np.ndarray, status: Status, message: Callable[[int, str], str]) -> None:
        """Refuse the `faulty` rows that count. `message` gets the first, and words that say where it is."""
        if not faulty.any() or not len(rows := np.flatnonzero(faulty & self.counted)):
            return
        owners = self.owners[rows]
        others = int((owners == owners[0]).sum()) - 1
        where = self.row_name(int(rows[0])) + (f", and in {others:,} more" if others else "")
        self.fail(np.unique(owners), status, message(int(rows[0]), where))


def _as_column(given: object, name: str) -> pd.Series:
    column = to_pandas(given, f"Column {name!r}")
    if isinstance(column, pd.Series):
        return column
    if isinstance(column, str | Mapping) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise DataError(f"Column {name!r} is a single value. Put it in a list, with a value for each row.")
    shape = getattr(column, "shape", (len(column),))
    if shape[1:] not in {(), (1,)}:
        raise DataError(f"Column {name!r} must hold one value for each row, but has the shape {shape}.")
    if shape[1:] or hasattr(column, "devices"):
        column = np.asanyarray(column).reshape(-1)
    return pd.Series(column).set_axis(pd.RangeIndex(shape[0], name=NO_INDEX))


def _columns_by_name(table: object, name: str) -> tuple[list[Hashable], Callable[[Hashable], object]]:
    """The names of a table's columns, and a function that gives one of them without converting the rest."""
    if not isinstance(table, pd.DataFrame | Mapping):
        wrapped = nw.from_native(table, pass_through=True)
        if isinstance(wrapped, nw.DataFrame) and wrapped.implementation.is_polars():
            return list(wrapped.columns), lambda column: wrapped[str(column)].to_native()
        table = to_pandas(table, name)
    if isinstance(table, pd.Series) and table.name is not None:
        table = table.to_frame()
    if isinstance(table, GroupBy):
        raise DataError(f"{name} is a groupby, which holds several datasets. Use `fit_many`.")
    if not isinstance(table, pd.DataFrame | Mapping):
        raise DataError(
            f"The model finds its columns by name, so {name} must be a whole table: a pandas or polars "
            f"frame, or a dict of columns. It is a {type(table).__name__}."
        )
    return list(table.keys()), table.__getitem__


def _common_index(columns: Mapping[str, pd.Series]) -> pd.Index:
    first, *others = columns
    for other in others:
        if len(columns[other]) != len(columns[first]):
            raise DataError(
                f"The lengths differ: column {first!r} has {len(columns[first])} rows, but column {other!r} "
                f"has {len(columns[other])}."
            )
    check_indexes(table=columns)
    return next(filter(has_index, columns.values()), columns[first]).index


def _selected(
    table: object, name: str, wanted: Wanted, weights: object, keys: Sequence[str] = ()
) -> tuple[Header, dict[str, pd.Series], pd.Index, Rows | None]:
    """A table's header, its `wanted` columns and its index; and the weights, which may name a column."""
    labels, column_of = _columns_by_name(table, name)
    names = tuple(map(str, labels))
    weighing = [weights] if isinstance(weights, str) else []
    if weighing and weights not in names:
        raise DataError(f"`weights` names the column {weights!r}, but the table has only {listed(names)}.")
    header = Header(names, (*weighing, *keys))
    chosen = wanted(header)
    columns = {}
    for column in (*chosen, *weighing):
        if names.count(column) > 1:
            raise DataError(f"The table has several columns named {column!r}. Rename them.")
        columns[column] = _as_column(column_of(labels[names.index(column)]), column)
    if isinstance(table, pd.DataFrame):
        index = table.index
    elif names:
        index = _common_index(columns or {names[0]: _as_column(column_of(labels[0]), names[0])})
    else:
        raise DataError(f"{name} has no columns.")
    weights = columns[weighing[0]] if weighing else to_pandas(weights, "`weights`")
    return header, {column: columns[column] for column in chosen}, index, weights


def _weights_for(index: pd.Index, given: Rows | None) -> np.ndarray | None:
    weights = read_weights(given)
    if weights is None:
        return None
    if len(weights) != len(index):
        raise DataError(
            f"The lengths differ: the table has {len(index)} rows, but `weights` has {len(weights)}."
        )
    if has_index(given) and given.index is not index:
        check_indexes(table=pd.Series(0, index), weights=given)
    return np.asarray(weights, float)


def one_table(table: object, name: str, wanted: Wanted, weights: object = None) -> Stack:
    """A single table, which messages call `name`."""
    header, columns, index, given = _selected(table, name, wanted, weights)
    if not len(index):
        raise DataError("The table is empty. At least one row is needed.")
    read = _weights_for(index, given)
    if read is not None:
        check_weights(given, read)
    return Stack(header, columns, index, read)


def _joined(parts: Sequence[pd.Series]) -> tuple[pd.Series, np.ndarray]:
    """One column of many tables, and the rows whose labels have no place in its order.

    Categories keep the order that most of the tables declare, which pandas would lose.
    """
    is_stray = np.zeros(sum(map(len, parts)), bool)
    if all(is_plain(part.dtype) for part in parts):
        return pd.Series(np.concatenate([part.to_numpy() for part in parts])), is_stray
    orders = Counter((tuple(part.cat.categories), part.cat.ordered) for part in parts if is_categorical(part))
    is_alike = not orders and len({str(part.dtype) for part in parts}) == 1
    column = pd.concat([part if is_alike else part.astype(object) for part in parts], ignore_index=True)
    if 2 * orders.total() <= len(parts):
        return column, is_stray
    labels, is_ordered = max(orders, key=lambda order: (orders[order], len(order[0])))
    is_other = ~column.isin(labels) & column.notna()
    others = () if is_ordered else column[is_other].unique()
    categories = pd.Index([*labels, *others], tupleize_cols=False)
    joined = pd.Categorical.from_codes(categories.get_indexer(pd.Index(column)), categories, is_ordered)
    return pd.Series(joined), is_other.to_numpy() & is_ordered


def _of_tables(tables: Sequence[object], wanted: Wanted, weights: Sequence[object]) -> Stack:
    """The first table that can be read says which columns are wanted."""
    read: dict[int, Stack] = {}
    errors = {}
    first: Stack | None = None

    def like_first(header: Header) -> Sequence[str]:
        chosen = wanted(header) if first is None else list(first.columns)
        if absent := [column for column in chosen if column not in header.names]:
            raise DataError(f"The table lacks the column {absent[0]!r}.")
        return chosen

    for position, (table, own) in enumerate(zip(tables, weights, strict=True)):
        try:
            header, columns, index, given = _selected(table, "each dataset", like_first, own)
            read[position] = Stack(header, columns, index, _weights_for(index, given))
            first = read[position] if first is None else first
        except DataError as error:
            errors[position] = str(error)
    if first is None:
        raise DataError(f"No dataset can be fitted. In dataset 0: {errors[0]}")
    sizes = np.zeros(len(tables), int)
    sizes[list(read)] = list(map(len, read.values()))
    parts = [part for part in read.values() if len(part)] or [first]
    joined = {name: _joined([part.columns[name] for part in parts]) for name in first.columns}
    columns = {name: column for name, (column, _) in joined.items()}
    index = parts[0].index.append([part.index for part in parts[1:]])
    each = [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
    is_weighted = any(part.weights is not None for part in parts)
    stack = Stack(first.header, columns, index, np.concatenate(each) if is_weighted else None, sizes)
    for position, message in errors.items():
        stack.fail([position], Status.UNREADABLE, message)
    for _, is_stray in joined.values():
        stack.refuse(is_stray, Status.OTHER_LEVELS, lambda _, at: f"The other tables lack the label at {at}.")
    return stack


def _of_groups(groups: GroupBy, wanted: Wanted, weights: object) -> Stack:
    grouped = sorted_groups(groups, "`ys`")
    if isinstance(weights, Mapping | GroupBy):
        each = matched(weights, "`weights`", grouped.keys, grouped)
        if isinstance(each, list) and list(map(np.size, each)) != grouped.sizes.tolist():
            raise DataError("The lengths differ: each group's `weights` must have one for each of its rows.")
        weights = np.concatenate(each) if isinstance(each, list) else each.rows
    elif not isinstance(weights, str | None):
        raise DataError("`ys` is a groupby, so `weights` must name a column, or be grouped in the same way.")
    keys = [str(key) for key in grouped.keys.names if key is not None]
    header, columns, index, given = _selected(grouped.rows, "`ys`", wanted, weights, keys)
    stack = Stack(header, columns, index, _weights_for(index, given), grouped.sizes)
    stack.keys = grouped.keys
    return stack


def _weights_of_each(weights: object, count: int, keys: pd.Index | None) -> Sequence[object]:
    if isinstance(weights, Mapping | GroupBy) and keys is not None:
        each = matched(weights, "`weights`", keys, None)
        return each if isinstance(each, list) else each.datasets()
    is_listed = isinstance(weights, list | tuple | np.ndarray) and any(map(np.ndim, weights))
    if is_listed and (keys is not None or len(weights) != count):  # type: ignore[arg-type]
        raise DataError("`weights` must name a column, or hold a vector for each table in the form of `ys`.")
    return weights if is_listed else [weights] * count  # type: ignore[return-value]


def many_tables(ys: object, wanted: Wanted, weights: object = None) -> Stack:
    """A groupby, or a dict or a list of tables."""
    ys = ys if isinstance(ys, Mapping) else to_pandas(ys, "`ys`")
    weights = to_pandas(weights, "`weights`")
    if not isinstance(ys, GroupBy | Mapping | list | tuple):
        raise DataError(
            "The model finds its columns by name, so `ys` must be a groupby, or a dict or a list of tables. "
            f"It is a {type(ys).__name__}. For a single table, use `fit`."
        )
    if not (ys.ngroups if isinstance(ys, GroupBy) else len(ys)):
        raise DataError("`ys` is empty: it holds no datasets.")
    if isinstance(ys, GroupBy):
        stack = _of_groups(ys, wanted, weights)
    else:
        keys = keys_of(ys) if isinstance(ys, Mapping) else None
        tables = list(ys.values() if isinstance(ys, Mapping) else ys)
        stack = _of_tables(tables, wanted, _weights_of_each(weights, len(tables), keys))
        stack.keys = keys
    if stack.weights is not None:
        message = "`weights` has a negative, missing or infinite value at {}."
        stack.refuse(~valid_weights(stack.weights), Status.INVALID_WEIGHTS, lambda _, at: message.format(at))
    is_empty = np.bincount(stack.owners, stack.counted, len(stack.sizes)) == 0
    if is_empty.any():
        stack.fail(np.flatnonzero(is_empty), Status.EMPTY, "The table is empty.")
    return stack
