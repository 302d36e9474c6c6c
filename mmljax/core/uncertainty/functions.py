"""The marginal of any function of the parameters, traced along its profile.

A function of one combination of the unconstrained parameters, such as the exponential of a contrast, is
traced along that combination. Its interval is then that function of the combination's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.optimise.objective import Problem
from mmljax.core.spaces.layout import jvp_columns
from mmljax.core.uncertainty.profile import Marginals, marginals_of

# Gradients at so many points, this many standard errors out, are parallel if they agree to the third.
PROBES = 4
REACH = 2.0
PARALLEL = 1e-7
# The range of a function over an interval is read at these shares of it. That of a monotone one is exact.
SHARES = np.linspace(0, 1, 65)
# An infinite end is evaluated here, where no product overflows. A result past the second is infinite.
FAR = 1e150
INFINITE = 1e100
# On an even grid, the last step before a pole is at least 3 times the one before that.
STEEPENING = 2.5

Function = Callable[[Array], Array]


def _has_pole(results: Array) -> Array:
    """Whether each column is monotone but for one leap back, towards which it steepens, as `1 / x` is."""
    steps = jnp.diff(results, axis=0)
    sizes = jnp.abs(steps)
    is_leap = sizes == sizes.max(0)
    is_against = jnp.abs(jnp.where(is_leap, -jnp.sign(steps), jnp.sign(steps)).sum(0)) == len(steps)
    is_steep_before = is_leap[2:] & (sizes[1:-1] > STEEPENING * sizes[:-2])
    is_steep_after = is_leap[:-2] & (sizes[1:-1] > STEEPENING * sizes[2:])
    return is_against & (is_steep_before | is_steep_after).any(0)


def _is_cut_short(results: Array, ends: Array) -> Array:
    """Whether each end was found beside a stretch where the function is undefined, and so is no true end."""
    is_undefined = jnp.isnan(results[1:]) & jnp.isnan(results[:-1])
    is_last = (results[:-2, :, None] == ends) & is_undefined[1:, :, None]
    is_first = (results[2:, :, None] == ends) & is_undefined[:-1, :, None]
    return (is_first | is_last).any(0)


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
    flat = jnp.where(_is_cut_short(on_grid, flat) & ~is_open, jnp.nan, flat)
    return jnp.where(_has_pole(on_grid)[:, None], np.array([-np.inf, np.inf]), flat).reshape(ends.shape)


def traced(
    problem: Problem, data: Data, key: Array, function: Function, values: Array, root: Array, z: Array
) -> tuple[Marginals, Callable[[Array], Array]]:
    """The marginals of a `function` of the flattened values, and the map from their ends to its own.

    `root` is that of any fair covariance of a step from the estimate.
    """
    layout = problem.layout
    anchor = layout.point(layout.unflatten(values))
    still = jnp.zeros(layout.size)

    def after(step: Array) -> Array:
        return function(layout.flatten(layout.theta(layout.move(anchor, step))))

    def heading(step: Array) -> Array:
        whitened = jvp_columns(after, step, root)[1]
        return whitened / jnp.linalg.norm(whitened, axis=0)

    points = np.random.default_rng(0).normal(size=(PROBES, root.shape[1]))
    points *= REACH / np.linalg.norm(points, axis=1, keepdims=True)
    first = heading(still)
    others = jax.lax.map(heading, points @ root.T)
    is_combination = (jnp.abs(others - first * (others * first).sum(1, keepdims=True)) < PARALLEL).all((0, 1))
    slopes = jnp.where(is_combination, jvp_columns(after, still, jnp.eye(layout.size))[1], 0)
    directions = root @ jnp.where(is_combination, first, 0)
    directions /= jnp.where(is_combination, (slopes * directions).sum(0), 1)

    def lines(step: Array) -> Array:
        return jnp.where(is_combination, step @ slopes, after(step))

    def own(ends: Array) -> Array:
        def of_element(index: Array) -> Array:
            return range_over(lambda u: after(u * directions[:, index])[index], *ends[index, :, None])

        return jnp.where(is_combination[:, None], jax.lax.map(of_element, jnp.arange(len(ends))), ends)

    return marginals_of(problem, data, key, anchor, lines, z), own
