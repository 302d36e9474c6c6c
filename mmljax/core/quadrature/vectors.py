"""Sums and integrals over a support of vectors: every outcome of a finite one, or a grid on a continuum."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.quadrature.grids import grid_for
from mmljax.core.quadrature.integrand import Integrand, Moments, least_log_probability, masked, moments
from mmljax.core.spaces import MAX_CATEGORIES, Box, Categories, Counts, Ordered, Simplex, Space
from mmljax.core.spaces.base import is_traced

# By dimension, the nodes on each line: for a first attempt, and for a careful one. The first resolve a smooth
# density with one peak. Memory and time set the second.
NODES = {1: (96, 1024), 2: (56, 192), 3: (32, 72)}
MAX_DIMENSION = max(NODES)
# Scores are found for about this many nodes at a time, which bounds the memory of their derivatives.
SLAB = 8192
# A node of a continuum with less log-probability than this adds nothing, and its derivatives may overflow.
NEGLIGIBLE = -60.0


def outcome_count(space: Space | None) -> int | None:
    """The number of values in a finite space of arrays, or None for any other space."""
    if not (isinstance(space, Counts) and space.shape) or is_traced(space.lower) or is_traced(space.upper):
        return None
    sizes = _sizes(space)
    return math.prod(map(int, sizes)) if np.isfinite(sizes).all() else None


def _sizes(space: Counts) -> np.ndarray:
    return np.broadcast_to(np.subtract(space.upper, space.lower) + 1, space.shape).ravel()


def is_covered(space: Space | None) -> bool:
    """Whether this is a space of arrays that can be summed or integrated over."""
    if type(space) is Box or isinstance(space, Simplex | Ordered):
        return bool(space.shape) and space.size <= MAX_DIMENSION
    return (outcome_count(space) or math.inf) <= MAX_CATEGORIES


def node_count(space: Space, careful: bool) -> int:
    return outcome_count(space) or NODES[space.size][careful] ** space.size


def outcomes_at(space: Counts, places: Array) -> Array:
    """The outcomes at these places in lexical order, in the type that a likelihood receives."""
    sizes = _sizes(space).astype(int)
    strides = np.append(np.cumprod(sizes[:0:-1])[::-1], 1)
    digits = (places[..., None] // strides % sizes).reshape(*places.shape, *space.shape)
    return (digits + space.lower).astype(int if isinstance(space, Categories) else float)


class Nodes(NamedTuple):
    """Values and the logs of their weights. `log_weights` has an axis for each direction of a grid."""

    ys: Array
    log_weights: Array

    def log_probabilities(self, integrand: Integrand) -> Array:
        """They carry no derivatives, and are -inf where they are not numbers."""
        ys = self.ys.reshape(-1, *self.ys.shape[self.log_weights.ndim :])
        logs = integrand.log_density(ys).reshape(self.log_weights.shape) + self.log_weights
        return jnp.where(logs < jnp.inf, logs, -jnp.inf)


def nodes_for(space: Space, integrand: Integrand, careful: bool) -> Nodes:
    if not isinstance(space, Counts):
        grid = grid_for(space, integrand, NODES[space.size][careful])
        return Nodes(grid.ys, grid.log_weights)
    count = node_count(space, careful)
    return Nodes(outcomes_at(space, jnp.arange(count)), jnp.zeros(count, integrand.dtype))


def roughness(terms: Array, axes: range) -> Array:
    """An estimate of the error that a rule with half the nodes would make in the sum over the leading axes.

    It is the amplitude of nearly the highest frequency that each line resolves, and the terms at its ends.
    The errors of different lines are not allowed to cancel.
    """
    error = jnp.zeros(terms.shape[-1:], terms.dtype)
    for axis in reversed(axes):
        count = terms.shape[axis]
        phase = 2 * np.pi * (count // 2 - 1) * np.arange(count) / count
        wave = np.array([np.cos(phase), np.sin(phase)], terms.dtype)
        lines = jnp.moveaxis(terms, axis, 0)
        amplitude = jnp.hypot(*jnp.tensordot(wave, lines, 1))
        error += (amplitude + jnp.abs(lines[0]) + jnp.abs(lines[-1])).reshape(-1, len(error)).sum(0)
        terms = lines.sum(0)
    return error


def sums_over(space: Space, integrand: Integrand, careful: bool) -> tuple[Moments, Array]:
    """The moments of the score, and the largest relative `roughness` among those of its elements."""
    nodes = nodes_for(space, integrand, careful)
    logs = nodes.log_probabilities(integrand)
    floor = least_log_probability(integrand.dtype)
    is_live = logs.ravel() > (floor if space.discrete else max(floor, NEGLIGIBLE))
    ys = nodes.ys.reshape(-1, *space.shape)
    # A node that counts for nothing is masked at its input too, or its NaN would reach the derivatives.
    likeliest = ys[jnp.argmax(logs)]
    ys = jnp.where(is_live.reshape(-1, *[1] * len(space.shape)), ys, likeliest)
    log_weights = jnp.where(is_live, nodes.log_weights.ravel(), -jnp.inf)
    # A slab of a grid is a whole number of its lines or planes.
    plane = math.prod(logs.shape[1:])
    slabs = -(-len(logs) // max(1, SLAB // plane))
    rows = -(-len(logs) // slabs)
    spare = (slabs * rows - len(logs)) * plane
    ys = jnp.concatenate([ys, jnp.broadcast_to(likeliest, (spare, *space.shape))])
    log_weights = jnp.pad(log_weights, (0, spare), constant_values=-jnp.inf)

    def slab(part: Nodes) -> tuple[Moments, Array, Array]:
        log_density, scores = jax.vmap(integrand.score)(part.ys)
        probability, scores = masked(log_density + part.log_weights, scores)
        total = moments(probability, scores)
        if space.discrete:
            return total, jnp.zeros(0), jnp.zeros(0)
        terms = probability[:, None] * jnp.column_stack([jnp.ones_like(probability), scores, scores**2])
        terms = jax.lax.stop_gradient(terms).reshape(rows, *logs.shape[1:], -1)
        return total, terms.reshape(rows, plane, -1).sum(1), roughness(terms, range(1, logs.ndim))

    if slabs == 1:
        parts = jax.tree.map(lambda part: part[None], slab(Nodes(ys, log_weights)))
    else:
        stacked = Nodes(ys.reshape(slabs, -1, *space.shape), log_weights.reshape(slabs, -1))
        parts = jax.lax.map(jax.checkpoint(slab), stacked)
    totals, by_row, inner_errors = parts
    total = Moments(*(part.sum(0) for part in totals))
    if space.discrete:
        return total, jnp.zeros((), integrand.dtype)
    outer = by_row.reshape(slabs * rows, -1)[: len(logs)]
    errors = inner_errors.sum(0) + roughness(outer, range(1))
    return total, (errors / (integrand.scale(outer.sum(0)) + jnp.finfo(errors.dtype).tiny)).max()
