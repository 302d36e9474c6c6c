"""Models of values that were rounded, each to the middle of a cell of known width.

The likelihood of such a value is its cell's probability. It is divided by the cell's width, which the cost of
`accuracy` puts back, so that it tends to the density as cells shrink. The Fisher information stays that of
the unrounded values: rounding only loses information, so the length errs long.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Information, Query, Route
from mmljax.core.fisher.routes import observed, observed_information
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.rounding.intervals import bounds_of, log_probability
from mmljax.core.spaces import Censored, Space
from mmljax.core.spaces.constrained import Constrained
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import Record
from mmljax.core.typing import AnyArray, Covariates

# A cell is at least this share of its value wide, so that its ends differ in float64.
FINEST = 2.0**-48
# A cell holds about this many times the numbers that a density does, while its derivative is taken.
CELL_ELEMENTS = 64
# Below this many nits and standard errors, the cheap form is within the Monte Carlo error of other routes.
AGREES = 0.005
# Where no cell can be integrated, the cheap form stands up to this: a quarter of the nit by which a length
# may be short, and a shift that leaves a 95% interval covering 94%.
MATERIAL = 0.25
# The curvature in each value of dependent data is read along so many directions of random signs.
PROBES = 16


def _parts_of(space: Space | None, y: Array) -> Iterator[tuple[Space | None, slice, tuple[int, ...]]]:
    """The space of each continuous part of a row, its slice of the flattened row, and its shape."""
    if not isinstance(space, Record):
        yield space, slice(None), y.shape
        return
    for field, at in space.places():
        if not field.discrete:
            yield field.space, at, (at.stop - at.start,) if field.space is None else field.space.shape


def _at_censoring_point(space: Space | None, y: Array) -> Array:
    """Whether each value is at a censoring point, and so has a probability already."""
    return space.at_censoring_point(y) if isinstance(space, Censored) else jnp.zeros(y.shape, bool)


def middle_of_cell(space: Space | None, y: Array, widths: AnyArray) -> Array:
    """A row, with each value whose cell is cut by the support moved to the middle of what is left."""
    moved = y.ravel()
    for part, at, shape in _parts_of(space, y):
        value = moved[at].reshape(shape)
        half = jnp.broadcast_to(widths, y.shape).ravel()[at].reshape(shape) / 2
        least, most = bounds_of(part)
        shift = (jnp.maximum(least - value + half, 0) - jnp.maximum(value + half - most, 0)) / 2
        moved = moved.at[at].add(jnp.where(_at_censoring_point(part, value), 0, shift).ravel())
    return moved.reshape(y.shape)


def middles(likelihood: Likelihood, y: Array, x: Covariates, widths: AnyArray | None) -> Array:
    """`middle_of_cell` for every row.

    Scales and starting values are taken from these, so a recorded zero is as good as any other value. A
    constant column stays as it is, since its cell alone gives it no scale.
    """
    if widths is None or not likelihood.independent:
        return y
    moved = jax.vmap(lambda y, x: middle_of_cell(likelihood.support_at(x), y, widths))(y, x)
    return jnp.where(jnp.nanmin(y, 0) == jnp.nanmax(y, 0), y, moved)


def ends_of_cell(y: Array, widths: AnyArray) -> tuple[Array, Array]:
    """The ends of the cell of `y`, before it is cut to the support."""
    half = jnp.maximum(widths, FINEST * jnp.abs(y)) / 2
    return y - half, y + half


class ByCells(Likelihood):
    """The likelihood of values that were rounded to `widths`. All else is that of the `unrounded` values."""

    def __init__(self, unrounded: Likelihood, widths: AnyArray) -> None:
        super().__init__(unrounded.layout)
        self.unrounded = unrounded
        self.widths = widths
        self.independent = unrounded.independent
        self.takes_covariates = unrounded.takes_covariates
        self.support_varies = unrounded.support_varies

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        """The log of the probability of the cell of `y`, over the cell's volume."""
        low, high = ends_of_cell(y, self.widths)
        log_mean = log_probability(self.unrounded, theta, low, high, x) - jnp.log(high - low).sum()
        space = self.support_of_unit(x)
        if not isinstance(space, Censored):
            return log_mean
        return jnp.where(space.at_censoring_point(y).all(), self.unrounded.log_prob(theta, y, x), log_mean)

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        return super().total(theta, data, row_elements=row_elements * CELL_ELEMENTS * self.widths.size**2)

    def route(self, x: Covariates) -> Route:
        return self.unrounded.route(x)

    def fisher(self, query: Query, data: Data) -> Information:
        if self.route(data.x) is Route.OBSERVED:
            return observed(self, query, data)
        return self.unrounded.fisher(query, data)

    def sample(self, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
        return self.unrounded.sample(key, theta, x, n)

    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        return self.unrounded.mean(theta, x, key, n)

    def support_at(self, x: Covariates) -> Space | None:
        return self.unrounded.support_at(x)

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        return False

    def continuous(self, data: Data) -> np.ndarray:
        return self.unrounded.continuous(data)

    def has_cells(self, data: Data) -> np.ndarray:
        return self.unrounded.has_cells(data)

    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> Likelihood:
        return self.unrounded.by_cells(widths, has_cells)


class Coarseness(NamedTuple):
    """The size of the error in the length, and of the shift in the estimate. Either may be infinite.

    A density times a width errs in each value's log-probability. The sum of those is the error in the length.
    Their root sum of squares is about the number of standard errors by which they can move an estimate.
    """

    length: AnyArray | float
    shift: AnyArray | float

    @property
    def worst(self) -> np.ndarray:
        return np.maximum(self.length, self.shift)


def summed(errors: Array, weights: Array) -> Coarseness:
    """That of rows whose log-probabilities have these `errors`."""
    errors = jnp.where(weights > 0, errors, 0)
    sizes = jnp.abs((weights * errors).sum()), jnp.sqrt((weights * errors**2).sum())
    return Coarseness(*(jnp.where(jnp.isnan(size), jnp.inf, size) for size in sizes))


def _faces(space: Space | None, y: Array, widths: Array) -> tuple[Array, Array]:
    """The middles of the two faces of a cell along each free coordinate, and the share of it left uncut."""
    widths = jnp.where(_at_censoring_point(space, y) | jnp.isnan(y), 0, widths)
    if isinstance(space, Constrained):
        steps = jnp.nan_to_num(space.embedding(y)).T.reshape(-1, *y.shape) * widths.max() / 2
        return jax.vmap(jax.vmap(space.project))(jnp.stack([y - steps, y + steps])), jnp.ones(len(steps))
    least, most = bounds_of(space)
    steps = widths / 2 * np.eye(y.size).reshape(-1, *y.shape)
    cut = jnp.maximum(least - y + widths / 2, 0) + jnp.maximum(y + widths / 2 - most, 0)
    uncut = jnp.where(cut > 0, 1 - cut / widths, 1)
    return jnp.stack([y - steps, y + steps]).clip(least, most), uncut.ravel()


def of_rows(likelihood: Likelihood, logs_of: Callable[..., Array], data: Data, widths: Array) -> Coarseness:
    """The errors by Simpson's rule along each coordinate of width above 0. `likelihood` gives the support."""

    def faces(y: Array, x: Covariates) -> tuple[Array, Array]:
        points = [y.reshape(1, -1)]
        shares = []
        for space, at, shape in _parts_of(likelihood.support_at(x), y):
            middles, share = _faces(space, y.ravel()[at].reshape(shape), widths.ravel()[at].reshape(shape))
            middles = middles.swapaxes(0, 1).reshape(2 * len(share), -1)
            points.append(jnp.tile(points[0], (len(middles), 1)).at[:, at].set(middles))
            shares.append(share)
        return jnp.concatenate(points).reshape(-1, *y.shape), jnp.concatenate(shares)

    points, shares = jax.vmap(faces, out_axes=1)(data.y, data.x)
    logs = jax.lax.map(lambda y: logs_of(data._replace(y=y)), points)
    changes = jnp.expm1(logs[1:] - logs[0]).reshape(len(shares), 2, -1)
    return summed((jnp.log1p(changes.sum(1) / 6) + jnp.log(shares)).sum(0), data.weights)


def _of_dependent(likelihood: Likelihood, theta: Theta, data: Data, widths: Array) -> Coarseness:
    """To second order, each value's error is `width² (slope² + curvature) / 24`."""
    y = data.y
    space = likelihood.support_of_rows(data.x)
    half = jnp.where(_at_censoring_point(space, y), 0, widths / 2)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES // 2, *y.shape))
    signs = np.concatenate([signs, -signs])
    at = jax.value_and_grad(lambda y: likelihood.total(theta, data._replace(y=y)))
    if isinstance(space, Constrained):
        at = jax.value_and_grad(lambda y: likelihood.log_prob(theta, jax.vmap(space.project)(y), data.x))
    logs, slopes = jax.lax.map(at, y + half * np.concatenate([np.zeros_like(signs[:1]), signs]))
    errors = ((half * slopes[0]) ** 2 + half * (slopes[1:] * signs).mean(0)) / 6
    least, most = bounds_of(space)
    uncut = jnp.isfinite(logs).all() & (y - half >= least) & (y + half <= most)
    return summed(jnp.where(uncut, errors, jnp.inf), 1.0 * (half > 0))


def coarseness(likelihood: Likelihood, theta: Theta, data: Data, widths: Array) -> Coarseness:
    """`widths` has the shape of a row, with 0 for each element that is not to be judged."""
    likelihood, data = likelihood.exact_values(data)
    if not likelihood.independent:
        unrounded = likelihood.unrounded if isinstance(likelihood, ByCells) else likelihood
        return _of_dependent(unrounded, theta, data, widths)
    return of_rows(likelihood, partial(likelihood.log_probs, theta), data, widths)


def widening(likelihood: Likelihood, theta: Theta, tangents: Array, data: Data) -> Array:
    """What to multiply a root of the unrounded covariance by, to have the observed information of the cells.

    `tangents` are that root, as changes in the flattened values. Rounding adds no information, and a
    direction that it leaves undetermined is given that of one unrounded row.
    """
    kept, axes = jnp.linalg.eigh(observed_information(likelihood, theta, tangents, data))
    return axes / jnp.sqrt(kept.clip(1 / (1 + data.weights.sum()), 1))
