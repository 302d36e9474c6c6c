"""The interval of any function of the parameters, from the profile of a linear combination of them.

A function of one combination of the unconstrained parameters, such as the exponential of a contrast, has its
range over that combination's interval. Any other has its range over a confidence region. The region's radius
on each side is the end of the combination that is tangent to the function there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.optimise.objective import Problem
from mmljax.core.spaces.layout import jvp_columns
from mmljax.core.uncertainty.extremes import Function, has_pole, summit, unit, upper_end
from mmljax.core.uncertainty.profile import SIDES, Marginals, marginals_of

# Gradients at so many points, spread over this many standard errors, are parallel if they agree to the third.
# The points reach past the region in every direction, and so past any kink within it.
PROBES = 24
REACH = 2.0
PARALLEL = 1e-7
# The range of a function over an interval is read at these shares of it. That of a monotone one is exact.
SHARES = np.linspace(0, 1, 65)
# An infinite end is evaluated here, where no product overflows. A result past the second is infinite.
FAR = 1e150
INFINITE = 1e100


def _is_cut_short(results: Array, ends: Array) -> Array:
    """Whether each end was found beside a stretch where the function is undefined, and so is no true end."""
    is_undefined = jnp.isnan(results[1:]) & jnp.isnan(results[:-1])
    is_last = (results[:-2, :, None] == ends) & is_undefined[1:, :, None]
    is_first = (results[2:, :, None] == ends) & is_undefined[:-1, :, None]
    return (is_first | is_last).any(0)


def _turns_at_zero(results: Array, ends: Array) -> Array:
    """Whether each end is a turning point that the grid cannot tell from zero, as that of `(a - b)²` is."""
    inner = results[1:-1]
    is_near = jnp.abs(inner) < jnp.abs(results[:-2] + results[2:] - 2 * inner) / 2
    return ((inner[..., None] == ends) & is_near[..., None]).any(0) & (SIDES * ends < 0)


def range_over(function: Function, low: Array, high: Array) -> Array:
    """The least and the greatest of each result, on the last axis, for arguments from `low` to `high`."""
    low, high = (end.clip(-FAR, FAR) for end in (low, high))
    inside = low + SHARES[1:-1, None] * (high - low)
    # A square or a size is least at zero.
    results = jax.lax.map(function, jnp.vstack([low, inside, high, jnp.zeros_like(low).clip(low, high)]))
    ends = jnp.stack([jnp.nanmin(results, 0), jnp.nanmax(results, 0)], -1)
    is_open = jnp.maximum(-low, high).max(initial=0) >= FAR
    ends = jnp.where(is_open & (jnp.abs(ends) > INFINITE), ends * jnp.inf, ends)
    on_grid = results[:-1].reshape(len(SHARES), -1)
    flat = ends.reshape(-1, 2)
    flat = jnp.where(_turns_at_zero(on_grid, flat), 0, flat)
    flat = jnp.where(_is_cut_short(on_grid, flat) & ~is_open, jnp.nan, flat)
    return jnp.where(has_pole(on_grid)[:, None], np.array([-np.inf, np.inf]), flat).reshape(ends.shape)


def is_one_combination(function: Function, size: int) -> Array:
    """Whether each result of a `function` of a standard normal vector has parallel gradients throughout."""

    def heading(w: Array) -> Array:
        slopes = jvp_columns(function, w, jnp.eye(size))[1]
        return slopes / jnp.linalg.norm(slopes, axis=0)

    points = REACH * np.random.default_rng(0).normal(size=(PROBES, size))
    headings = jax.lax.map(heading, jnp.asarray(np.vstack([np.zeros(size), points])))
    first, others = headings[0], headings[1:]
    return (jnp.abs(others - first * (others * first).sum(1, keepdims=True)) < PARALLEL).all((0, 1))


class Traced(NamedTuple):
    """For each result, the marginal of a combination; and the map from its ends to the result's own.

    Unless the result `is_combination`, only the end on the side that was asked for is found, or a pole.
    """

    walks: Marginals
    own: Callable[[Array], Array]
    is_combination: Array


def traced(
    problem: Problem,
    data: Data,
    key: Array,
    function: Function,
    values: Array,
    root: Array,
    z: Array,
    side: Array,
) -> Traced:
    """`function` is of the flattened values. `root` is that of any fair covariance of a step from those."""
    layout = problem.layout
    anchor = layout.point(layout.unflatten(values))
    size = root.shape[1]

    def whitened(w: Array) -> Array:
        return function(layout.flatten(layout.theta(layout.move(anchor, root @ w))))

    def towards_side(index: Array) -> Function:
        return lambda w: side * whitened(w)[index]

    is_combination = is_one_combination(whitened, size)
    indices = jnp.arange(len(is_combination))

    def heading(index: Array) -> Array:
        # A function that turns within the region is taken in the direction of its turning point.
        w = summit(towards_side(index), size, z, is_combination[index]).w
        slope = jax.jacfwd(towards_side(index))(jnp.zeros(size))
        return side * unit(jnp.where(w.any(), w, slope))

    headings = jax.lax.map(heading, indices)
    # Each row of the root is scaled, so that the parameters' units do not decide which directions count.
    units = jnp.linalg.norm(root, axis=1)
    units = jnp.where(units > 0, units, 1)
    slopes = headings @ jnp.linalg.pinv(root / units[:, None]) / units

    def own(ends: Array) -> Array:
        def of_element(index: Array) -> Array:
            on_line = range_over(lambda u: whitened(u * headings[index])[index], *ends[index, :, None])
            distance = jnp.where(headings[index].any(), (side * ends[index]).max(), z)
            # Where the profile never closes, the function is followed along the line.
            is_line = is_combination[index] | ~jnp.isfinite(distance)
            end, is_pole = upper_end(towards_side(index), size, jnp.maximum(distance, 0), is_line)
            return jnp.where(is_line, on_line, jnp.where(is_pole, SIDES * jnp.inf, side * end))

        return jax.lax.map(of_element, indices)

    return Traced(
        marginals_of(problem, data, key, anchor, lambda step: slopes @ step, z), own, is_combination
    )
