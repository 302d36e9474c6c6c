"""Nodes for a density of two or three continuous values, as an integral within an integral.

A search for the peak gives a triangular frame in which the density is about standard, whatever its location,
units and correlation. Each line of nodes is then placed on the density given the coordinates before it, so
that the nodes follow a ridge that bends or narrows, as a copula's does towards a corner. Along a line the
rule is the trapezoidal one, on nodes that are evenly spaced near the peak and spread out in the tails.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.quadrature.integrand import Integrand
from mmljax.core.quadrature.lines import Bulk, locate
from mmljax.core.spaces import Space

LogDensity = Callable[[Array], Array]

# The search for the peak scans each line at these multiples of its last width.
_FAR = np.array([1.0, 6, 100, 1e5, 1e15, 1e100])
# Each round of the search shrinks its distance from the peak, and its error in the frame, about a hundredfold
# or to rounding error.
ROUNDS = 5
# Far from the peak, a move must be this share of the distance to it to stand out from rounding error.
STRIDE = 1e-3
# A line of nodes is scanned at these multiples of the frame's width, and the scan is narrowed this often.
_NEAR = np.array([0.8, 2.5, 7, 40, 1e3, 1e6])
ZOOMS = 7
# A tail ends where its mass is this many nits below the peak's. It is probed at these numbers of widths.
DEPTH = 21.0
RUNGS = np.array([2.5, 4, 5.5, 7.5, 11, 17, 28, 50, 100, 400, 3e3, 1e5, 1e8, 1e11])
# By the rung of the shorter tail, the widths within which nodes are nearly evenly spaced. Heavy tails come
# with poles near the peak, and leave fewer nodes for it.
CORES = np.clip(2 * np.sqrt(17 / RUNGS), 0.6, 2)
# The lines that are placed at once, which bounds the memory.
LINES = 4096


class Lines(NamedTuple):
    """Lines of nodes along one axis, `z = centre + core * sinh(x)`, for `x` from `first` to `last`."""

    centre: Array
    core: Array
    first: Array
    last: Array

    def at(self, places: Array | np.ndarray, count: int) -> tuple[Array, Array]:
        """`z` at `places` between 0 and `count`, and the log of its derivative in them."""
        spacing = (self.last - self.first) / count
        x = self.first + spacing * places
        return self.centre + self.core * jnp.sinh(x), jnp.log(self.core * spacing * jnp.cosh(x))


class Frame(NamedTuple):
    """The unconstrained coordinates of a space, as `centre + basis @ z` for a lower triangular `basis`."""

    centre: Array
    basis: Array

    def at(self, space: Space, z: Array) -> tuple[Array, Array]:
        """The value, and the log of the measure per unit of `z`. That is -inf on or past an edge."""
        point = self.centre + (self.basis * z).sum(-1)
        y = space.value(point)
        box = space.envelope()
        log_volume = space.log_jacobian(point, jnp.zeros_like(point)) + jnp.log(jnp.diag(self.basis)).sum()
        return y, jnp.where(jnp.all((y > box.low) & (y < box.high)), log_volume, -jnp.inf)

    def log_density(self, space: Space, integrand: Integrand, z: Array) -> Array:
        y, log_volume = self.at(space, z)
        value = integrand.function(y) + log_volume
        return jnp.where(value < jnp.inf, value, -jnp.inf)


def _scan(points: np.ndarray, dtype: np.dtype) -> Array:
    # A scan must stay finite when its ends are subtracted and scaled.
    points = np.minimum(points, float(jnp.finfo(dtype).max) ** 0.5)
    return jnp.asarray(np.concatenate([-points[::-1], points]), dtype)


class _Search(NamedTuple):
    """The best point, the one from which a new direction began, the directions, and the last log-density."""

    point: Array
    before: Array
    basis: Array
    peak: Array


def _plan(d: int) -> np.ndarray:
    """For each search: the axis that leads the direction being found, the one searched, and if it begins."""
    axes = range(d - 1, -1, -1)
    # Each axis is first searched alone, to learn its units.
    alone = [(axis, axis, False) for axis in axes]
    joint = [(lead, axis, lead < axis == d - 1) for lead in axes for axis in axes if axis >= lead]
    return np.array(alone + joint * ROUNDS, int)


def _find_frame(space: Space, integrand: Integrand) -> Frame:
    """The peak and conjugate directions there, without derivatives, by the method of Powell (1964).

    The line through the peaks of two parallel subspaces is conjugate to them.
    """
    d = space.size
    dtype = integrand.dtype
    identity = jnp.eye(d, dtype=dtype)
    plain = Frame(jnp.zeros(d, dtype), identity)

    def search(state: _Search, step: Array) -> tuple[_Search, None]:
        point, before, basis, peak = state
        lead, axis, begins = step
        # A direction is begun by a move off the peak of the later axes, and ends on the next such peak.
        before = jnp.where(begins > 0, point, before)
        point += begins * jnp.maximum(1, STRIDE * jnp.sqrt(jnp.abs(peak))) * basis[:, lead]
        is_new = (axis == lead) & (point[lead] != before[lead])
        direction = jnp.where(is_new, jnp.where(np.arange(d) >= lead, point - before, 0), basis[:, axis])

        def along(distances: Array) -> Array:
            points = point + distances[:, None] * direction
            return jax.vmap(partial(plain.log_density, space, integrand))(points)

        bulk = locate(along, _scan(_FAR, dtype))
        is_found = jnp.isfinite(bulk.peak) & jnp.isfinite(bulk.centre) & (bulk.width > 0)
        point += jnp.where(is_found, bulk.centre, 0) * direction
        changes = is_found & (axis == lead) & (np.arange(d) == lead)
        basis = jnp.where(changes, bulk.width * direction[:, None], basis)
        return _Search(
            point, jnp.where(axis == lead, point, before), basis, jnp.where(is_found, bulk.peak, 0)
        ), None

    start = jnp.asarray(space.origin(), dtype)
    first = _Search(start, start, identity, jnp.zeros((), dtype))
    last, _ = jax.lax.scan(search, first, jnp.asarray(_plan(d)))
    return Frame(last.point, last.basis)


def _marginal(log_density: LogDensity, size: int, before: Array) -> LogDensity:
    """The log-density of the coordinate after those `before`. Any later ones are integrated out, roughly."""

    def at(value: Array) -> Array:
        known = jnp.append(before, value)
        if len(known) == size:
            return log_density(known)
        bulk = _bulk(_marginal(log_density, size, known), before.dtype)
        return jnp.where(jnp.isfinite(bulk.peak), bulk.peak + jnp.log(bulk.width), -jnp.inf)

    return jax.vmap(at)


def _bulk(marginal: LogDensity, dtype: np.dtype) -> Bulk:
    return locate(marginal, _scan(_NEAR, dtype), most=ZOOMS)


def _line(log_density: LogDensity, size: int, before: Array) -> Lines:
    """The line for the coordinate after those `before`."""
    marginal = _marginal(log_density, size, before)
    bulk = _bulk(marginal, before.dtype)
    is_found = jnp.isfinite(bulk.peak)
    centre = jnp.where(is_found, bulk.centre, 0)
    width = jnp.where(is_found, bulk.width, 1)
    rungs = RUNGS[:-1].astype(before.dtype)
    values = marginal(centre + width * np.concatenate([-rungs, rungs])).reshape(2, -1)
    is_live = values + np.log(rungs) > bulk.peak - DEPTH
    ends = jnp.where(is_live, np.arange(1, len(RUNGS)), 0).max(-1)
    core = jnp.asarray(CORES, before.dtype)[ends.min()]
    below, above = jnp.arcsinh(jnp.asarray(RUNGS, before.dtype)[ends] / core)
    return Lines(centre, core * width, -below, above)


class Grid(NamedTuple):
    """A node in the middle of each cell, and `count` cells on each line.

    Attributes:
        lines: For each axis, a line for each node of the axes before it, in order.
        ys, log_weights: The nodes, with an axis for each coordinate. A weight is zero outside the space.
    """

    frame: Frame
    lines: tuple[Lines, ...]
    ys: Array
    log_weights: Array

    def within(self, space: Space, cell: Array, shares: Array) -> tuple[Array, Array]:
        """The value at these shares of the way across a cell, and the log of the cell's volume there."""
        count = len(self.ys)
        z = []
        log_slopes = jnp.zeros((), shares.dtype)
        for axis, lines in enumerate(self.lines):
            line, place = jnp.divmod(cell // count ** (space.size - 1 - axis), count)
            value, log_slope = Lines(*(part[line] for part in lines)).at(place + shares[axis], count)
            z.append(value)
            log_slopes += log_slope
        y, log_volume = self.frame.at(space, jnp.stack(z))
        return y, log_volume + log_slopes


def grid_for(space: Space, integrand: Integrand, count: int) -> Grid:
    """The nodes carry no derivatives, since an integral does not depend on where they are."""
    d = space.size
    dtype = integrand.dtype
    frame = _find_frame(space, integrand)
    place = partial(_line, partial(frame.log_density, space, integrand), d)
    middles = np.arange(count, dtype=dtype) + 0.5
    nodes = jnp.zeros((1, 0), dtype)
    log_weights = jnp.zeros(1, dtype)
    every = []
    for _ in range(d):
        is_many = len(nodes) > LINES
        lines = jax.lax.map(place, nodes, batch_size=count) if is_many else jax.vmap(place)(nodes)
        z, log_slopes = jax.vmap(lambda line: line.at(middles, count))(lines)
        nodes = jnp.column_stack([jnp.repeat(nodes, count, 0), z.ravel()])
        log_weights = (log_weights[:, None] + log_slopes).ravel()
        every.append(lines)
    ys, log_volumes = jax.vmap(partial(frame.at, space))(nodes)
    shape = (count,) * d
    log_weights = (log_weights + log_volumes).reshape(shape)
    return Grid(frame, tuple(every), ys.reshape(*shape, *space.shape), log_weights)
