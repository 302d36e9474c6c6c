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

Function = Callable[[Array], Array]


def range_over(function: Function, low: Array, high: Array) -> Array:
    """The least and the greatest of each result, on the last axis, for arguments from `low` to `high`."""
    low, high = (end.clip(-FAR, FAR) for end in (low, high))
    inside = low + SHARES[1:-1, None] * (high - low)
    # A square or a size is least at zero.
    results = jax.lax.map(function, jnp.vstack([low, high, inside, jnp.zeros_like(low).clip(low, high)]))
    ends = jnp.stack([jnp.nanmin(results, 0), jnp.nanmax(results, 0)], -1)
    is_open = jnp.maximum(-low, high).max(initial=0) >= FAR
    return jnp.where(is_open & (jnp.abs(ends) > INFINITE), ends * jnp.inf, ends)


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
