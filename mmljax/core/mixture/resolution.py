"""The resolution to which data were recorded, and the limit that it sets on how narrow a component can be.

A density stands for the probability of a recording cell only while it changes little across the cell. A
narrower component would be credited with probabilities above 1, and would collapse onto a repeated value.
The limit is read from the likelihood itself, so it needs no word on which parameter is a width.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.inputs import example_draw
from mmljax.core.layout import Theta
from mmljax.core.model import Model
from mmljax.core.rows import Data, take
from mmljax.core.spaces import Censored

# Values that differ by less than this share of their size differ only by rounding.
ROUNDING = 16 * 2.0**-52
# A run of this many gaps is seldom shorter than the median gap, unless it is a tight class of its own.
RUN = 8
# With this power the charge just covers what a normal density overstates on a grid, and is nil above a cell.
SHARPNESS = 10


class Probe(NamedTuple):
    """A typical row of a component, and then the two edges of its cell in each continuous column."""

    y: Array
    x: Any


def continuous_cells(model: Model, data: Data) -> np.ndarray:
    """Which elements of an observation, flattened, have a density and not a probability."""
    space, size = model.support_of_rows(data.x), data.y[0].size
    if space is not None:
        return np.broadcast_to(getattr(space, "continuous", not space.discrete), size)
    if model.likelihood is not None:
        return np.full(size, not model.example_distribution(take(data.x, 0)).is_discrete)
    whole = model.has_sampler and not jnp.issubdtype(example_draw(model, data.x, 1).dtype, jnp.floating)
    return np.full(size, not whole)


def _typical_gap(column: Array, weights: Array) -> Array:
    values = jnp.sort(jnp.where((weights > 0) & ~jnp.isnan(column), column, jnp.inf))
    new = jnp.append(True, jnp.diff(values) > ROUNDING * jnp.abs(values[1:]))
    places = jnp.where(new, jnp.cumsum(new) - 1, len(values))
    distinct = jnp.full(len(values) + RUN, jnp.inf).at[places].set(jnp.where(new, values, jnp.inf))
    gaps, runs = (jnp.nan_to_num(distinct[k:] - distinct[:-k], nan=jnp.inf, posinf=jnp.inf) for k in (1, RUN))
    median = jnp.sort(gaps)[jnp.maximum(new.sum() - 2, 0) // 2]
    return jnp.where(jnp.isfinite(median), jnp.minimum(median, runs.min()), 0)


def inferred_resolution(model: Model, data: Data) -> Array:
    """For each element of an observation, the median gap between its distinct values; 0 if it is discrete.

    For rounded data that is the step. For others it is too fine to bind, except on a repeated value.
    """
    cells, columns = np.flatnonzero(continuous_cells(model, data)), data.y.reshape(len(data.y), -1).T
    gaps = jax.lax.map(lambda column: _typical_gap(column, data.weights), columns[cells])
    return jnp.zeros(len(columns)).at[cells].set(gaps).reshape(data.y.shape[1:])


def typical_row(data: Data, log_densities: Array) -> Data:
    """The row whose log-density is nearest the mean."""
    counted = data.weights > 0
    mean = jnp.where(counted, data.weights * log_densities, 0).sum() / data.weights.sum()
    distance = jnp.nan_to_num(jnp.abs(log_densities - mean), nan=0)
    return take(data, jnp.argmin(jnp.where(counted, distance, jnp.inf)))


def probe_for(model: Model, theta: Theta, data: Data, row: Data, resolution: Array) -> Probe:
    cells, space, y = np.flatnonzero(continuous_cells(model, data)), model.support_at(row.x), row.y
    if hasattr(space, "continuous"):
        fullest = jnp.argmax(jnp.where(jnp.isnan(data.y), -1, data.weights[:, None]), axis=0)
        y = jnp.where(jnp.isnan(y), data.y[fullest, np.arange(len(y))], y)
    halves = np.eye(y.size)[cells].reshape(-1, *y.shape) * resolution / 2
    if isinstance(space, Censored):
        halves *= (y > space.low) & (y < space.high)

    def edge(half: Array) -> Array:
        there = y + half if space is None else space.project(y + half)
        allowed = jnp.isfinite(model.log_density(theta, there, row.x))
        return jnp.where(allowed & (space is None or space.contains(there)), there, y)

    return Probe(jnp.concatenate([y[None], jax.vmap(edge)(jnp.concatenate([halves, -halves]))]), row.x)


def narrowness(model: Model, theta: Theta, probe: Probe) -> Array:
    """The nits that each row of a component is charged for being narrow.

    `drop` is 1 for a normal whose standard deviation is half a cell. There the charge rises as fast as the
    log-density of a repeated value does, so no component is narrower.
    """
    if len(probe.y) == 1:
        return jnp.zeros(())
    logs = jax.vmap(model.log_density, (None, 0, None))(theta, probe.y, probe.x)
    drop = jnp.maximum(2 * logs[0] - logs[1:].reshape(2, -1).sum(0), 0)
    return jnp.expm1(jnp.log1p(drop**SHARPNESS) / SHARPNESS).sum()
