"""Which rows share an effect. A program reads the labels, so it serves any groups that fit its plan.

The effects of one grouping, the *inner* one, meet no others of their own kind, and are eliminated first. The
rest are *outer*. If every grouping is nested in one, each of that one's groups is an independent *cluster*.
Otherwise the whole dataset is one cluster.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Frame, Unnamed, listed
from mmljax.core.errors import DataError
from mmljax.core.linalg import lazy_cond
from mmljax.core.typing import AnyArray, Covariates

# Up to this many rows there is a slot for each to be a group, so that one program serves any grouping.
FEW_ROWS = 2**12
# Fewer slots than this cost next to nothing.
MIN_SLOTS = 8
# The most numbers in the matrices that couple the groupings, over all the parameters. The slope of the Fisher
# information holds some tens of such arrays, so this keeps a fit within a few gigabytes.
MAX_COUPLING = 2**24


def labels_in(x: Covariates, by: str) -> AnyArray:
    """The column `by` as numbers, which are equal just where its labels are."""
    if not isinstance(x, Frame | dict):
        given = "no `x` was given" if x is None else "`x` has no named columns"
        raise DataError(f"The effects are grouped by {by!r}, but {given}. Pass a frame or a dict as `x`.")
    names = list(x.columns if isinstance(x, Frame) else x)
    if by not in names:
        raise DataError(f"The effects are grouped by {by!r}, but the columns of `x` are {listed(names)}.")
    column = x if isinstance(x, Frame) else x[by]
    if column is not x and column.shape[1:] not in {(), (1,)}:
        raise DataError(f"`x[{by!r}]` names the groups, so it must hold one label for each row.")
    if not isinstance(column, Frame):
        return column.reshape(len(column))
    place = names.index(by) if column is x else 0
    if not isinstance(column.kind(place), Unnamed):
        column.levels(place)
    return column.cells[:, place]


def codes_of(column: AnyArray, slots: int) -> Array:
    """A slot for each row's group. Labels that are whole numbers in a short range need no sorting."""
    labels = jax.lax.stop_gradient(jnp.asarray(column))
    offsets = labels - labels.min()
    is_compact = jnp.all((offsets >= 0) & (offsets < slots) & (labels == jnp.floor(labels)))

    def by_sorting() -> Array:
        order = jnp.argsort(labels)
        is_new = jnp.pad(labels[order[1:]] != labels[order[:-1]], (1, 0))
        return jnp.zeros(len(labels), int).at[order].set(jnp.cumsum(is_new, dtype=int))

    return lazy_cond(is_compact, offsets.astype(int), by_sorting)


class Plan(NamedTuple):
    """The room that a program has for groups. The tuples have an entry for each grouping.

    Attributes:
        slots: The most groups in all.
        widths: The most groups in one cluster.
        inner, top: The grouping that is eliminated first, and any in which all are nested.
    """

    slots: tuple[int, ...]
    widths: tuple[int, ...]
    inner: int = 0
    top: int | None = 0

    @property
    def order(self) -> list[int]:
        """The groupings, with the inner one first."""
        return sorted(range(len(self.slots)), key=lambda grouping: grouping != self.inner)

    @property
    def clusters(self) -> int:
        return 1 if self.top is None else self.slots[self.top]

    def outer_size(self, sizes: Sequence[int]) -> int:
        """The coordinates of one cluster's outer effects, if those of one group have these `sizes`."""
        return sum(self.widths[grouping] * sizes[grouping] for grouping in self.order[1:])

    def coupling(self, sizes: Sequence[int]) -> int:
        """The size of the matrices that couple the groupings."""
        outer = self.outer_size(sizes)
        by_group = sizes[self.inner] + (0 if self.top is None else outer)
        return self.slots[self.inner] * outer * by_group + self.clusters * outer**2


def _room(count: int) -> int:
    """A few sizes serve all counts. Past the smallest, each wastes at most a third."""
    power = max(MIN_SLOTS, 1 << (count - 1).bit_length())
    return power * 3 // 4 if MIN_SLOTS < count <= power * 3 // 4 else power


def census(columns: Sequence[np.ndarray]) -> np.ndarray:
    """At `[i, j]`, the most groups of grouping `j` within one of `i`, or infinity unless nested in `i`.

    The last row has the numbers of groups in the whole dataset. The census of a batch is the largest of each.
    """
    coded = [np.unique(column, return_index=True, return_inverse=True)[1:] for column in columns]
    table = np.full((len(coded) + 1, len(coded)), np.inf)
    for j, (firsts, codes) in enumerate(coded):
        table[-1, j] = len(firsts)
        for i, (_, outer) in enumerate(coded):
            if np.array_equal(outer[firsts][codes], outer):
                table[i, j] = np.bincount(outer[firsts]).max()
    return table


def worst_census(groupings: int, rows: int) -> np.ndarray:
    """One that covers any labels."""
    table = np.full((groupings + 1, groupings), np.inf)
    np.fill_diagonal(table, 1)
    table[-1] = rows
    return table


def _plans(table: np.ndarray) -> Iterable[Plan]:
    slots = tuple(_room(int(count)) for count in table[-1])
    groupings = range(len(slots))
    if len(slots) == 1:
        yield Plan(slots, (1,))
        return
    for inner in groupings:
        yield Plan(slots, slots, inner, None)
    for inner, top in product(groupings, groupings):
        if inner != top and np.isfinite(table[top]).all():
            widths = (1 if at in {inner, top} else _room(int(table[top, at])) for at in groupings)
            yield Plan(slots, tuple(widths), inner, top)


def plan_for(table: np.ndarray, sizes: Sequence[int], parameters: int) -> Plan | None:
    """The cheapest plan with room for a census, or None if that is past the limit."""
    plan = min(_plans(table), key=lambda plan: plan.coupling(sizes))
    return plan if plan.coupling(sizes) * max(1, parameters) <= MAX_COUPLING else None


class Groups(NamedTuple):
    """Where each row's effects stand. With one grouping each group is a cluster, with no outer effects.

    Attributes:
        inner, cluster: Those of each row.
        parent: The cluster of each inner group.
        counts: The number of rows in each inner group.
        places: For each row, where its outer effects stand among its cluster's.
        shares: For each row and grouping, in the plan's order, its share of its group's weight.
        shape: The numbers of inner groups, of coordinates in one, of clusters, and of outer coordinates.
        has_room: Whether the groups fit the plan.
    """

    inner: Array
    cluster: Array
    parent: Array
    counts: Array
    places: Array
    shares: Array
    shape: tuple[int, int, int, int]
    has_room: Array

    @property
    def has_outer(self) -> bool:
        return self.shape[3] > 0

    @property
    def inner_alone(self) -> "Groups":
        """Each inner group as a cluster of its own."""
        count, size = self.shape[:2]
        places = self.places[:, :0]
        return self._replace(
            cluster=self.inner, parent=jnp.arange(count), places=places, shape=(count, size, count, 0)
        )

    def by_inner(self, rows: Array) -> Array:
        """The sum over each inner group's rows."""
        return jax.ops.segment_sum(rows, self.inner, self.shape[0], mode="promise_in_bounds")

    def by_cluster(self, rows: Array) -> Array:
        return self.of_children(self.by_inner(rows))

    def of_children(self, groups: Array) -> Array:
        """The sum over each cluster's inner groups."""
        if not self.has_outer:
            return groups
        if self.shape[2] == 1:
            return groups.sum(0, keepdims=True)
        return jax.ops.segment_sum(groups, self.parent, self.shape[2], mode="promise_in_bounds")

    def of_parent(self, clusters: Array) -> Array:
        """Each inner group's entry of an array by cluster. That of a single cluster is left to broadcast."""
        return clusters[self.parent] if self.has_outer and self.shape[2] > 1 else clusters


def _ranks_within(parents: Array) -> Array:
    """The place of each entry among those that are equal to it."""
    order = jnp.argsort(parents)
    steps = jnp.arange(len(parents))
    is_first = jnp.pad(parents[order[1:]] != parents[order[:-1]], (1, 0))
    return jnp.zeros_like(steps).at[order].set(steps - jax.lax.cummax(jnp.where(is_first, steps, 0)))


def groups_of(plan: Plan, columns: Sequence[AnyArray], sizes: Sequence[int], weights: Array) -> Groups:
    """A row of weight zero must be a copy of one that counts, as padding is."""
    codes = list(map(codes_of, columns, plan.slots))
    flags = [code.max() < slots for code, slots in zip(codes, plan.slots, strict=True)]
    codes = [jnp.minimum(code, slots - 1) for code, slots in zip(codes, plan.slots, strict=True)]
    cluster = jnp.zeros(len(weights), int) if plan.top is None else codes[plan.top]
    parent = jnp.zeros(plan.slots[plan.inner], int)
    places = [jnp.zeros((len(weights), 0), int)]
    shares = []
    start = 0
    for grouping in plan.order:
        code = codes[grouping]
        slots = plan.slots[grouping]
        shares.append(weights / jax.ops.segment_sum(weights, code, slots)[code])
        place = code if plan.top is None else jnp.zeros_like(code)
        if plan.top not in {None, grouping}:
            # An empty slot has a parent past the last cluster, so it takes no place in any.
            parents = jnp.full(slots, plan.clusters).at[code].set(cluster)
            flags.append(jnp.all(parents[code] == cluster))
            if grouping == plan.inner:
                parent = jnp.minimum(parents, plan.clusters - 1)
            else:
                place = _ranks_within(parents)[code]
                flags.append(place.max() < plan.widths[grouping])
        if grouping != plan.inner:
            places.append(start + place[:, None] * sizes[grouping] + np.arange(sizes[grouping]))
            start += plan.widths[grouping] * sizes[grouping]
    shape = (plan.slots[plan.inner], sizes[plan.inner], plan.clusters, start)
    has_room = jnp.stack(flags).all()
    counts = jnp.bincount(codes[plan.inner], length=shape[0])
    return Groups(
        codes[plan.inner], cluster, parent, counts, jnp.hstack(places), jnp.stack(shares, 1), shape, has_room
    )


def separate_rows(n: int, groupings: int, size: int) -> Groups:
    """Each of `n` rows is a group, whose effects from all the groupings have `size` coordinates."""
    rows = jnp.arange(n)
    places = jnp.zeros((n, 0), int)
    return Groups(
        rows,
        rows,
        rows,
        jnp.ones_like(rows),
        places,
        jnp.ones((n, groupings)),
        (n, size, n, 0),
        jnp.asarray(True),
    )
