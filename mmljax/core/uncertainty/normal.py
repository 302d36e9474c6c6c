"""A normal approximation to the parameters' uncertainty, and how its covariance changes from place to place.

It is centred where the length is least once a vague prior has given way, as in `geometry`, and has the
length's curvature there. For a linear model that gives least squares, `s² = RSS / (n - p)`, and the precision
`2(n - p)` for `log sd`, whatever method made the estimate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.linalg import matmul, select
from mmljax.core.optimise.objective import Chart, Problem
from mmljax.core.region.variational import over_points
from mmljax.core.spaces.layout import Layout, Theta, jvp_columns
from mmljax.core.uncertainty.geometry import STEP, geometry_at, posterior_cost

# Over so many standard errors, a difference of slopes is the curvature to four digits.
FINE_STEP = 0.01
# The cost is smooth if its curvature over a long step is within this factor of that. At a kink it is not.
SMOOTH = 1.5
# Newton's steps are at most this many standard errors long, and stop at the second length.
LONGEST = 3.0
SHORTEST = 1e-4
MAX_STEPS = 20


class NormalApproximation(NamedTuple):
    """The point `layout.move(anchor, root @ w)` stands for a standard normal `w`.

    Attributes:
        probed: Roots of the covariance of `w` by `F`, a step up and a step down each of some axes.
        gradient: It turns the differences of a function between those pairs into its gradient in `w`.
    """

    anchor: Array
    root: Array
    probed: Array
    gradient: Array

    def theta(self, layout: Layout, w: Array) -> Theta:
        return layout.theta(layout.move(self.anchor, self.root @ w))


class _Newton(NamedTuple):
    """`root` whitens the curvature where the last step, of this `length`, began."""

    step: Array
    root: Array
    length: Array
    is_smooth: Array
    steps: Array


def charted(problem: Problem, data: Data, key: Array, values: Array) -> Chart:
    """The chart at the flattened `values` that whitens `F` and the prior's curvature."""
    layout = problem.layout
    return geometry_at(problem, data, key, layout.point(layout.unflatten(values))).chart


def by_length(problem: Problem, data: Data, key: Array, values: Array) -> NormalApproximation:
    """Where the length has kinks, or no minimum near the estimate, the estimate and its `F` stand."""
    layout = problem.layout
    anchor = layout.point(layout.unflatten(values))
    geometry = geometry_at(problem, data, key, anchor, keeps_roots=True)
    first = geometry.chart.basis

    def slope(step: Array) -> Array:
        return (
            jax.grad(posterior_cost, 3)(problem, data, anchor, step, geometry.prior_power) + geometry.tilts[0]
        )

    def improve(last: _Newton) -> _Newton:
        # All the slopes are taken in one call, which is compiled once.
        changes = jnp.vstack([length * last.root.T for length in (FINE_STEP, -FINE_STEP, STEP, -STEP)])
        slopes = over_points(slope, last.step + jnp.vstack([0 * last.step, changes]), data) @ last.root
        above, below, far_above, far_below = jnp.split(slopes[1:], 4)
        whitening = jnp.linalg.inv(jnp.linalg.cholesky((above - below) / (2 * FINE_STEP))).T
        coarse = whitening.T @ (far_above - far_below) @ whitening / (2 * STEP)
        ratios = jnp.linalg.eigvalsh(jnp.nan_to_num(coarse))
        root = last.root @ whitening
        newton = -slopes[0] @ whitening
        length = jnp.linalg.norm(newton)
        step = last.step + root @ newton * jnp.minimum(1, LONGEST / length)
        return _Newton(step, root, length, jnp.all((ratios > 1 / SMOOTH) & (ratios < SMOOTH)), last.steps + 1)

    start = _Newton(
        jnp.zeros(layout.size), first, jnp.full((), jnp.inf), jnp.zeros((), bool), jnp.zeros((), int)
    )
    last = jax.lax.while_loop(
        lambda last: (last.length > SHORTEST) & (last.steps < MAX_STEPS), improve, start
    )
    step, root = select((last.length <= SHORTEST) & last.is_smooth, last[:2], start[:2])
    assert geometry.probes is not None
    axes, spans, roots = geometry.probes
    probed = jax.vmap(matmul, (None, 0))(jnp.linalg.inv(root), roots).reshape(2, len(spans), *root.shape)
    return NormalApproximation(
        layout.move(anchor, step), layout.carry(anchor, step, root), probed, root[axes].T / spans
    )


def by_tangents(layout: Layout, values: Array, tangents: Array) -> NormalApproximation:
    """The one whose root, in the flattened `values`, is `tangents`. A value on an edge stays there."""
    theta = layout.unflatten(values)
    anchor = layout.point(theta)
    inside = jnp.nan_to_num(anchor, posinf=0, neginf=0)

    def step(change: Array) -> Array:
        return layout.difference(inside, layout.point(layout.displace(theta, change)))

    root = jnp.nan_to_num(jvp_columns(step, 0 * values, tangents)[1].T, posinf=0, neginf=0)
    size = root.shape[1]
    return NormalApproximation(anchor, root, jnp.zeros((2, 0, size, size)), jnp.zeros((size, 0)))
