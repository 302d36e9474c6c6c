"""A dataset inside JAX, its frames of covariates and their labels, and sums over rows in bounded memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import DataError
from mmljax.core.typing import AnyArray, Covariates, PyTree

# An error lists this many labels.
LISTED = 8

# The numbers that one block of rows may hold at once, over all its intermediate arrays of one kind.
BLOCK_ELEMENTS = 2**20
# Past the first of these numbers of rows, a table no longer fits in a core's cache. Blocks of the second do.
TALL = 2**16
CACHED_ROWS = 2**12
# Fewer rows than this cost next to nothing, so all such datasets share one size.
MIN_ROWS = 32
# Past this, doubling the rows can cost more than a compilation, so padding adds at most a quarter.
MANY_ROWS = 2**14


def listed(labels: Sequence[Hashable]) -> str:
    more = f" and {len(labels) - LISTED:,} more" if len(labels) > LISTED else ""
    return ", ".join(map(repr, labels[:LISTED])) + more


@dataclass(frozen=True, eq=False)
class Levels:
    """The labels of a column, whose cells hold their places.

    Attributes:
        labels: In the order of their codes.
        seen: Those that occur, in the same order. Only a pandas Categorical has others.
        declared: Whether a Categorical gave their order. Otherwise they are sorted.
    """

    labels: tuple[Hashable, ...]
    seen: tuple[Hashable, ...]
    declared: bool = field(default=False, repr=False)

    @cached_property
    def codes(self) -> dict[Hashable, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _written(self) -> str:
        """Labels are compared as text, because False equals 0 but names a coefficient differently."""
        return repr((self.labels, self.seen))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Levels) and self._written == other._written

    def __hash__(self) -> int:
        return hash(self._written)


@dataclass(frozen=True)
class Withheld:
    """A column that cannot be used, and whose cells are zero. Only a model that reads it is stopped.

    All of these are equal, since a program that never reads the column serves whatever is wrong with it.

    Attributes:
        reason: The error for a model that reads it.
        missing: Whether the fault is a missing or infinite value.
    """

    reason: str = field(compare=False, repr=False)
    missing: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True)
class Unnamed(Withheld):
    """A column whose labels only name groups. Its cells keep their codes, and its labels enter no program."""

    levels: Levels = field(compare=False, repr=False, kw_only=True)


class Label(tuple[AnyArray, ...]):
    """What `x["site"]` gives for a column of labels. It can index an array, and be compared with a label.

    JAX takes a tuple as an index and as nothing else, so the codes cannot slip into arithmetic.

    Attributes:
        codes: The labels' places, as integers.
        labels: The labels, in the order of their codes.
    """

    def __new__(cls, codes: AnyArray, name: Hashable, levels: Levels) -> "Label":
        return super().__new__(cls, (codes,))

    def __init__(self, codes: AnyArray, name: Hashable, levels: Levels) -> None:
        self.codes = codes
        self.labels = levels.labels
        self._name = name
        self._levels = levels

    def _code(self, label: object) -> int:
        if not isinstance(label, Hashable) or isinstance(label, Label | jax.Array):
            self._refuse()
        if label not in self._levels.codes:
            raise DataError(
                f"x[{self._name!r}] is compared with {label!r}, but its labels are {listed(self.labels)}. "
                "To allow for a label that the data lack, declare it in a pandas Categorical."
            )
        return self._levels.codes[label]

    def __eq__(self, label: object) -> Array:  # type: ignore[override]
        return jnp.equal(self.codes, self._code(label))

    def __ne__(self, label: object) -> Array:  # type: ignore[override]
        return jnp.not_equal(self.codes, self._code(label))

    def isin(self, labels: Iterable[Hashable]) -> Array:
        """Whether it is one of `labels`."""
        return jnp.isin(self.codes, jnp.array([self._code(label) for label in labels], int))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        column = f"x[{self._name!r}]"
        raise DataError(
            f"{column} holds labels, not numbers. It can be the only index of an array, as in a[{column}], "
            f"or be compared with a label by ==. For anything else use {column}.codes, the labels' places "
            "from 0."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name in {"astype", "sum", "mean", "reshape"}:
            self._refuse()
        raise AttributeError(f"A column of labels has `codes`, `labels` and `isin`, but no {name!r}.")


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(Label, f"__{_name}__", Label._refuse)
    setattr(Label, f"__r{_name}__", Label._refuse)
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "bool", "array", "hash", "contains"):
    setattr(Label, f"__{_name}__", Label._refuse)
jax.tree_util.register_pytree_node(Label, Label._refuse, Label._refuse)  # type: ignore[type-var]


class Data(NamedTuple):
    """Observations, covariates and frequencies, with rows on their first axes. `x` may be None."""

    y: PyTree
    x: Covariates
    weights: PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Frame:
    """A table of covariates, or one row of it. It serves as an array (`x @ b`) and by name (`x["dose"]`).

    Attributes:
        cells: Floats, with a code for each label. Unlike `values`, they are given without a check.
        integer: For each column, whether it is an integer by name.
        kinds: For each column, its labels, why it is withheld, or None for numbers. Empty if all are numbers.
    """

    cells: PyTree
    columns: tuple[Hashable, ...] = field(metadata={"static": True})
    integer: tuple[bool, ...] = field(metadata={"static": True})
    kinds: tuple[Levels | Withheld | None, ...] = field(default=(), metadata={"static": True})

    # NumPy would otherwise treat a frame on the right of an operator as a sequence.
    __array_ufunc__ = None

    def kind(self, place: int) -> Levels | Withheld | None:
        return self.kinds[place] if self.kinds else None

    def levels(self, place: int) -> Levels | None:
        """The labels of a column that is about to be used, or None if it holds numbers."""
        if isinstance(kind := self.kind(place), Withheld):
            raise DataError(kind.reason)
        return kind

    def check_numbers(self, places: Iterable[int]) -> None:
        for place in places:
            if self.levels(place) is not None:
                raise DataError(
                    f"Column {self.columns[place]!r} of `x` holds labels, but is used as a number. Take the "
                    "columns of numbers by name, as in x[['a', 'b']] @ b, or encode the labels first with "
                    "pandas.get_dummies."
                )

    @property
    def withheld(self) -> dict[int, Withheld]:
        return {place: kind for place, kind in enumerate(self.kinds) if isinstance(kind, Withheld)}

    def without(self, withheld: Mapping[int, Withheld]) -> "Frame":
        """A frame of NumPy cells, with the columns at these places withheld."""
        if not withheld:
            return self
        places = range(len(self.columns))
        cells = np.array(self.cells)
        cells[..., list(withheld)] = 0
        integer = tuple(self.integer[place] and place not in withheld for place in places)
        return Frame(cells, self.columns, integer, tuple(withheld.get(p, self.kind(p)) for p in places))

    @property
    def values(self) -> AnyArray:
        """The cells, if every column holds numbers."""
        self.check_numbers(range(len(self.kinds)))
        return self.cells

    def __jax_array__(self) -> Array:
        return jnp.asarray(self.values)

    def _place(self, name: str) -> int:
        if name not in self.columns:
            raise KeyError(name)
        return self.columns.index(name)

    def _column(self, place: int) -> AnyArray:
        return self.cells[..., place].astype(int) if self.integer[place] else self.cells[..., place]

    def __getitem__(self, key: object) -> AnyArray | Label:
        if isinstance(key, list) and all(isinstance(name, str) for name in key):
            self.check_numbers(map(self._place, key))
            return jnp.stack([self._column(self._place(name)) for name in key], axis=-1)
        if isinstance(key, int | slice) and self.kinds and self.cells.ndim == 1:
            places = range(len(self.columns))
            self.check_numbers(places[key] if isinstance(key, slice) else [places[key]])
            return self.cells[key]
        if not isinstance(key, str):
            return self.values[key]  # type: ignore[call-overload]
        place = self._place(key)
        levels = self.levels(place)
        return self._column(place) if levels is None else Label(self._column(place), key, levels)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in {"cells", "values"}:
            raise AttributeError(name)
        unchecked = getattr(self.cells, name)
        return unchecked if name in {"shape", "ndim", "size", "dtype"} else getattr(self.values, name)

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[AnyArray]:
        return iter(self.values)


def _forward(name: str) -> Callable[..., Array]:
    return lambda frame, *others: getattr(jnp.asarray(frame.values), name)(*map(jnp.asarray, others))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Frame, f"__{_name}__", _forward(f"__{_name}__"))
    setattr(Frame, f"__r{_name}__", _forward(f"__r{_name}__"))
for _name in ("neg", "abs", "lt", "le", "gt", "ge"):
    setattr(Frame, f"__{_name}__", _forward(f"__{_name}__"))


def tree_take(tree: PyTree, index: object) -> PyTree:
    """Index every array of a pytree on its first axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def tree_set(tree: PyTree, index: PyTree, values: PyTree) -> None:
    """Assign to some entries of every NumPy array of a pytree."""
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        whole[index] = part


def map_in_order(function: Callable[..., object], x: Covariates) -> Covariates:
    """`jax.tree.map`, but a dict keeps its order, which JAX would sort."""
    if isinstance(x, dict):
        return {key: map_in_order(function, part) for key, part in x.items()}
    return jax.tree.map(function, x)


def working_type(array: AnyArray) -> type:
    """Integers stay so, to serve as indices. Booleans become floats, since `~` on an integer 1 gives -2."""
    return int if array.dtype.kind in "iu" else float


def widen(x: Covariates) -> Covariates:
    """Covariates in 64 bits. Those that already are so are not copied."""
    return map_in_order(lambda leaf: leaf.astype(working_type(leaf), copy=False), x)


def example_row(rows: PyTree) -> PyTree:
    """One row of zeros, in the form of these rows."""
    return map_in_order(lambda leaf: np.zeros(leaf.shape[1:], working_type(leaf)), rows)


def rows_like(rows: PyTree, n: int) -> PyTree:
    """The shapes and working types of `n` rows like these."""
    return map_in_order(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape[1:]), working_type(leaf)), rows)


def form_of_rows(rows: PyTree) -> Hashable:
    """A key that is equal for rows of the same structure, shapes and working types, however many they are."""
    leaves, structure = jax.tree.flatten(rows)
    return structure, *[(leaf.shape[1:], working_type(leaf)) for leaf in leaves]


def distinct_rows(data: Data) -> Data:
    """The NumPy rows that count, in one order whatever order they came in, and with repeats as weights."""
    data = tree_take(data, data.weights > 0)
    leaves = [np.nan_to_num(leaf, nan=np.inf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(data[:2])]
    table = np.hstack(leaves)
    order = np.lexsort(table.T[::-1])
    starts = np.flatnonzero(np.append(True, (table[order[1:]] != table[order[:-1]]).any(1)))
    return tree_take(data, order[starts])._replace(weights=np.add.reduceat(data.weights[order], starts))


def padded_size(n: int) -> int:
    """The number of rows to which `n` are padded, so that datasets of many lengths share a compilation."""
    power = max(MIN_ROWS, 1 << (n - 1).bit_length())
    step = power if n <= MANY_ROWS else power // 8
    return -(-n // step) * step


def over_blocks(function: Callable[[Data], PyTree], data: Data, row_elements: int) -> PyTree:
    """Apply `function` to blocks of rows, and stack the results. Each row counts in just one block."""
    n = len(data.weights)
    blocks = min(n, -(-n * row_elements // BLOCK_ELEMENTS))
    if n > TALL and row_elements:
        blocks = max(blocks, n // CACHED_ROWS)
    if blocks <= 1:
        return jax.tree.map(lambda leaf: leaf[None], function(data))
    size = -(-n // blocks)

    @jax.checkpoint
    def block(first: Array) -> PyTree:
        # The last block slides back to stay inside the data, and ignores the rows already counted.
        start = jnp.minimum(first, n - size)
        rows = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), data)
        return function(rows._replace(weights=jnp.where(start + jnp.arange(size) >= first, rows.weights, 0)))

    return jax.lax.map(block, jnp.arange(0, n, size))
