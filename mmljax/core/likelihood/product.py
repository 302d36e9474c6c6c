"""A table's independent columns, and their likelihood, each from the rows in which it is observed."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, map_in_order, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.fisher.information import Information, Query, Route, furthest_from_one
from mmljax.core.jaxpr.primitives import stop_gradient_where
from mmljax.core.likelihood.base import Likelihood, without_computing
from mmljax.core.likelihood.kinds import IndependentRows
from mmljax.core.margins.base import Margin, Margins
from mmljax.core.model import Submodel
from mmljax.core.prior.scales import Scales
from mmljax.core.quadrature.vectors import is_covered
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.spaces.record import Record, columns_of, prefix_of
from mmljax.core.typing import AnyArray, Covariates, PyTree
from mmljax.core.user_code import naming

Value = TypeVar("Value")

# Entries of a table's `scales` that are no one column's, and that every column is given.
SHARED_SCALES = ("several",)

# A table is solved with the care that the first of these among its columns needs.
_BY_CARE = (Route.MONTE_CARLO, Route.OBSERVED, Route.QUADRATURE, Route.SUM, Route.FUNCTION, Route.FAMILY)


@dataclass(frozen=True, eq=False)
class Column(Submodel):
    """A model of the slice `at` of each row, which it takes in the shape `shape`.

    `key` is the column's name, or a tuple of names.
    """

    key: Hashable
    at: slice
    shape: tuple[int, ...]
    takes_x: bool

    @property
    def label(self) -> str:
        return f"Column {self.key!r}"

    def column_names(self, names: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
        return columns_of(self.key)

    def named(self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {prefix_of(self.key) + name: value for name, value in values.items()}

    def theta(self, theta: Theta) -> Theta:
        prefix = prefix_of(self.key)
        return {name: theta[prefix + name] for name in self.model.params if prefix + name in theta}

    def scales(self, scales: Scales | None) -> Scales | None:
        if scales is None or self.model.scales is None:
            return None
        prefix = prefix_of(self.key)
        mine = {name.removeprefix(prefix): part for name, part in scales.items() if name.startswith(prefix)}
        return mine | {name: scales[name] for name in SHARED_SCALES if name in scales}

    def x(self, x: Covariates) -> Covariates:
        return x if self.takes_x else None

    def data(self, data: Data) -> Data:
        return self.dataset_of(None if data.y is None else data.y[:, self.at], data)

    def observation(self, cells: Array) -> tuple[Array, Array]:
        """Its `cells` of one row or many in the shape that its model takes, and whether each is missing."""
        return cells.reshape(*cells.shape[:-1], *self.shape), jnp.isnan(cells).all(-1)

    def dataset_of(self, cells: Array | None, table: Data) -> Data:
        """The dataset of these `cells`. A missing row becomes padding: a copy of another, of weight zero."""
        if cells is None:
            return table._replace(x=self.x(table.x))
        y, missing = self.observation(jnp.asarray(cells))
        first = jnp.argmin(missing)

        def filled(leaf: Array) -> Array:
            return jnp.where(missing.reshape(-1, *[1] * (leaf.ndim - 1)), jnp.asarray(leaf)[first], leaf)

        return Data(filled(y), map_in_order(filled, self.x(table.x)), jnp.where(missing, 0, table.weights))


class Kind:
    """Columns whose models compute the same, so that the first stands for all and is traced once.

    The methods that take something of the whole table return it with these columns on a new first axis.
    `places` is where they stand among the table's columns, and `elements` where their cells stand in a row.
    """

    def __init__(self, columns: Sequence[Column], places: Sequence[int]) -> None:
        self.columns = tuple(columns[place] for place in places)
        self.first = self.columns[0]
        self.model = self.first.model
        self.likelihood = self.model.unrounded
        self.places = np.array(places)
        self.elements = np.array([range(column.at.start, column.at.stop) for column in self.columns])

    def names(self, name: str) -> list[str]:
        """What the table calls this parameter or scale of each column."""
        return [prefix_of(column.key) + name for column in self.columns]

    def theta(self, theta: Theta) -> Theta:
        return {name: jnp.stack([theta[full] for full in self.names(name)]) for name in self.model.params}

    def scales(self, scales: Scales | None) -> Scales | None:
        if scales is None or self.model.scales is None:
            return None
        names = [name for name in self.first.scales(scales) or () if scales.keys() >= set(self.names(name))]
        shared = {name: jnp.full(len(self.columns), scales[name]) for name in SHARED_SCALES if name in scales}
        return {name: jnp.stack([scales[full] for full in self.names(name)]) for name in names} | shared

    def cells(self, y: AnyArray | None) -> Array | None:
        """Their cells of one row, or of many."""
        if y is None:
            return None
        start = self.first.at.start
        is_run = np.array_equal(self.elements.ravel(), start + np.arange(self.elements.size))
        cells = y[..., start : start + self.elements.size] if is_run else y[..., self.elements.ravel()]
        return jnp.moveaxis(cells.reshape(*y.shape[:-1], *self.elements.shape), -2, 0)

    def named(self, stacked: Mapping[str, Array]) -> dict[str, Array]:
        """The inverse of `theta` and of `scales`."""
        pairs = (zip(self.names(name), jnp.unstack(values), strict=True) for name, values in stacked.items())
        return dict(chain.from_iterable(pairs))

    def scan(self, step: Callable[..., tuple], start: PyTree, arguments: PyTree) -> tuple[PyTree, PyTree]:
        """`jax.lax.scan` over the columns. A single column needs no loop."""
        with naming(self.first.label):
            if len(self.columns) > 1:
                return jax.lax.scan(step, start, arguments, len(self.columns))
            end, result = step(start, tree_take(arguments, 0))
            return end, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

    def map(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """`function` of each column's entry of the `arguments`, with the results stacked."""
        # Columns that each need a copy of the covariates take turns, which bounds the memory.
        if len(self.columns) == 1 or self.first.takes_x:
            return self.scan(lambda _, entries: (None, function(*entries)), None, arguments)[1]
        with naming(self.first.label):
            return jax.vmap(function, axis_size=len(self.columns))(*arguments)


def kinds_of(columns: Sequence[Column]) -> tuple[Kind, ...]:
    """The columns, sorted by what their models compute."""
    places: dict[Hashable, list[int]] = {}
    for place, column in enumerate(columns):
        places.setdefault((column.model, column.shape, column.takes_x), []).append(place)
    return tuple(Kind(columns, alike) for alike in places.values())


class ProductLikelihood(IndependentRows):
    """The likelihood of a `Product`, which explains the arguments. It traces one column of each kind."""

    # For rounded data, the width of a cell in each element of a row, and whether the element is by cells.
    _widths: AnyArray | None = None
    _has_cells: np.ndarray | None = None

    def __init__(
        self, layout: Layout, kinds: Sequence[Kind], record: Record, moving: frozenset[Hashable]
    ) -> None:
        super().__init__(layout)
        self.kinds = tuple(kinds)
        self.record = record
        self.moving = moving
        self.takes_covariates = any(kind.first.takes_x for kind in kinds)
        self.support_varies = bool(moving)
        unsampled = (kind for kind in kinds if not kind.likelihood.has_sampler)
        spaces = (record.fields[kind.places[0]].space for kind in unsampled)
        self.has_sampler = all(is_integrable(space) or is_covered(space) for space in spaces)

    def _recorded(self, kind: Kind, widths: Array | None) -> Likelihood:
        """The likelihood of a column of this kind whose cells have these widths."""
        if widths is None or self._has_cells is None:
            return kind.likelihood
        has_cells = self._has_cells[kind.first.at].reshape(kind.first.shape)
        return kind.likelihood.by_cells(widths.reshape(kind.first.shape), has_cells)

    def _each(self, function: Callable[[Kind, Theta], PyTree], theta: Theta) -> list[PyTree]:
        """For each kind, the stacked results of `function` at each column's parameters."""
        return [kind.map(partial(function, kind), kind.theta(theta)) for kind in self.kinds]

    def _as_rows(self, parts: Sequence[Array]) -> Array:
        """The inverse of `Kind.cells`, from a part for each kind."""
        flat = [jnp.moveaxis(part, 0, -2).reshape(*part.shape[1:-1], -1) for part in parts]
        order = np.concatenate([kind.elements.ravel() for kind in self.kinds]).argsort()
        return jnp.concatenate(flat, -1)[..., order]

    def _sum(self, term: Callable[..., Array], theta: Theta, y: Array, x: Covariates) -> Array:
        """The sum over the columns of a `term` in each one's kind, likelihood, parameters and cells."""
        if x is not None and not self.takes_covariates:
            raise ModelError("`x` was given, but no column's model takes covariates.")

        def of_kind(kind: Kind) -> Array:
            def of_column(widths: Array | None, theta: Theta, cells: Array) -> Array:
                return term(kind, self._recorded(kind, widths), theta, cells)

            return kind.map(of_column, kind.cells(self._widths), kind.theta(theta), kind.cells(y)).sum(0)

        return jnp.asarray(sum(map(of_kind, self.kinds)))

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        def term(kind: Kind, likelihood: Likelihood, theta: Theta, cells: Array) -> Array:
            value, missing = kind.first.observation(cells)
            # No stand-in for a missing value has a finite slope in every model, so its slope is cut off here.
            theta = {name: stop_gradient_where(1.0 * part, missing) for name, part in theta.items()}
            log_density = likelihood.log_prob(theta, jnp.where(missing, 0, value), kind.first.x(x))
            return jnp.where(missing, 0, log_density)

        return self._sum(term, theta, jnp.asarray(y, float), x)

    def log_probs(self, theta: Theta, data: Data) -> Array:
        """It goes column by column, so that work on the parameters alone is not repeated for each row."""

        def term(kind: Kind, likelihood: Likelihood, theta: Theta, cells: Array) -> Array:
            logs = likelihood.log_probs(theta, kind.first.dataset_of(cells, data))
            return jnp.where(kind.first.observation(cells)[1], 0, logs)

        return self._sum(term, theta, data.y, data.x)

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        def term(kind: Kind, likelihood: Likelihood, theta: Theta, cells: Array) -> Array:
            rows = kind.first.dataset_of(cells, data)
            return likelihood.total(theta, rows, row_elements=row_elements * len(kind.columns))

        return self._sum(term, theta, data.y, data.x)

    def route(self, x: Covariates) -> Route:
        routes = set()
        for kind in self.kinds:
            with naming(kind.first.label):
                route = kind.likelihood.route(kind.first.x(x))
            if kind.model.params:
                routes.add(route)
        return next((route for route in _BY_CARE if route in routes), Route.EMPTY)

    def _information(self, kind: Kind, query: Query, data: Data) -> Information:
        """The columns' sum, with each one's `fault` and `mass`. They take turns, to hold one `F` at once."""
        elements = dict(zip(self.layout.spaces, self.layout.elements, strict=True))
        names = [column.named(kind.model.params) for column in kind.columns]
        rows = np.array([np.r_[:0, *map(elements.get, column)] for column in names])
        # A column without parameters adds nothing, but its route still checks that it sums to 1.
        p = query.tangents.shape[1] if rows.size else 0

        def add(sums: tuple[Array, Array], column: tuple) -> tuple[tuple[Array, Array], tuple]:
            place, tangents, (theta, sampled_at), (widths, cells) = column
            key = jax.random.fold_in(query.key, place)
            asked = query._replace(theta=theta, tangents=tangents, key=key, sampled_at=sampled_at)
            part = self._recorded(kind, widths).fisher(asked, kind.first.dataset_of(cells, data))
            return (sums[0] + part.matrix, sums[1] + part.abs_diagonal), (part.fault, part.mass, part.batches)

        thetas = (kind.theta(query.theta), kind.theta(query.sampled_at))
        cells = (kind.cells(self._widths), kind.cells(data.y))
        columns = (kind.places, query.tangents[rows, :p], thetas, cells)
        sums, (faults, masses, batches) = kind.scan(add, (jnp.zeros((p, p)), jnp.zeros(p)), columns)
        return Information(sums[0], sums[1], faults, masses, None if batches is None else batches.sum(0))

    def fisher(self, query: Query, data: Data) -> Information:
        """The sum of the columns' information, each by its own route."""
        p = query.tangents.shape[1]
        checks = [self._information(kind, query, data) for kind in self.kinds]
        parts = [part for part in checks if part.matrix.size]
        batches = [part.matrix if part.batches is None else part.batches for part in parts]
        return Information(
            sum((part.matrix for part in parts), jnp.zeros((p, p))),
            sum((part.abs_diagonal for part in parts), jnp.zeros(p)),
            jnp.concatenate([check.fault for check in checks]).max(),
            furthest_from_one(jnp.concatenate([check.mass for check in checks])),
            jnp.asarray(sum(batches)) if any(part.batches is not None for part in parts) else None,
        )

    def sample(self, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
        keys = jax.random.split(key, len(self.record.fields))

        def draw(kind: Kind, key: Array, theta: Theta) -> Array:
            return kind.likelihood.sample(key, theta, kind.first.x(x), n).reshape(n, -1)

        parts = [kind.map(partial(draw, kind), keys[kind.places], kind.theta(theta)) for kind in self.kinds]
        # A draw that failed must not pass for a missing cell.
        return jnp.nan_to_num(self._as_rows(parts), nan=jnp.inf, posinf=jnp.inf, neginf=-jnp.inf)

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        return self.sample(key, theta, tree_take(x, None), 1)[0]

    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        def of_column(kind: Kind, theta: Theta) -> Array:
            return jnp.ravel(kind.likelihood.mean(theta, kind.first.x(x), key, n))

        return self._as_rows(self._each(of_column, theta))

    def has_mean_formula(self, x: Covariates) -> bool:
        return all(kind.likelihood.has_mean_formula(kind.first.x(x)) for kind in self.kinds)

    def mass(self, theta: Theta, x: Covariates) -> Array | None:
        parts = self._each(lambda kind, theta: kind.likelihood.mass(theta, kind.first.x(x)), theta)
        masses = [part for part in parts if part is not None]
        return jnp.concatenate(masses).prod() if masses else None

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        def of_columns(kind: Kind, margins: Margins) -> Margins:
            def at(theta: Theta, x: Covariates, index: Array) -> Margin:
                column, within = jnp.divmod(index, len(margins.places))
                return margins.at(tree_take(kind.theta(theta), column), kind.first.x(x), within)

            return Margins(kind.elements[:, margins.places].ravel(), at)

        found: list[Margins] = []
        for kind in self.kinds:
            with naming(kind.first.label):
                found += map(
                    partial(of_columns, kind), kind.likelihood.margins(kind.first.shape, kind.first.x(row))
                )
        return found

    def support_at(self, x: Covariates) -> Record:
        if not self.moving:
            return self.record
        fields = list(self.record.fields)
        for kind in self.kinds:
            if kind.first.key in self.moving:
                space = kind.likelihood.support_at(x)
                for place in kind.places:
                    fields[place] = replace(fields[place], space=space)
        return Record(fields)

    def _flags(self, question: Callable[[Likelihood, Data], np.ndarray], data: Data) -> np.ndarray:
        """For each element of a row, its column's answer to a question about the form of the data."""
        flags = np.zeros(self.record.size, bool)
        for kind in self.kinds:
            rows = jax.eval_shape(kind.first.data, data)
            flags[kind.elements] = without_computing(partial(question, kind.likelihood), rows).ravel()
        return flags

    def continuous(self, data: Data) -> np.ndarray:
        return self._flags(lambda likelihood, rows: likelihood.continuous(rows), data)

    def has_cells(self, data: Data) -> np.ndarray:
        return self._flags(lambda likelihood, rows: likelihood.has_cells(rows), data)

    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> Self:
        rounded = copy.copy(self)
        rounded._widths = widths
        rounded._has_cells = has_cells
        return rounded
