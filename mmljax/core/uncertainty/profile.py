"""Intervals from each element's marginal density, which is traced along its profile and then integrated.

A walk leaves the estimate on each side. At each node it minimises over the other parameters by BFGS, and it
ends where the density no longer matters. Distances `t` are in standard errors. The density is integrated in
`x = asinh(t / STRETCH)`, in which the tails of Student's t are exponential.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from mmljax.core.data.rows import Data
from mmljax.core.linalg import matmul, select
from mmljax.core.region.screen import over_points
from mmljax.core.solver.objective import Problem
from mmljax.core.spaces.layout import along
from mmljax.core.uncertainty.geometry import geometry_at, lines_from, posterior_cost

STRETCH = 3.0
# The longest stride in `x`, and the most nits that one is meant to climb. Between nodes so far apart, a cubic
# gives a quantile to a thousandth of the interval's width.
STRIDE, CLIMB = 0.45, 3.0
# A stride that climbs this many nits has met a cliff, and is shortened.
LEAP = 15.0
# A walk ends this many nits below the density at an end of a normal interval. The rest is extrapolated.
BEYOND = 4.0
# The data must account for this many of those nits.
RULED_OUT = 0.5
# The gain, in nits, that may be left in the other parameters at a node. It is subtracted.
GAIN = 0.01
# After this many corrections a node is accepted with more gain than that, as at a kink, up to the second.
CORRECTIONS, ROUGH_GAIN = 10, 0.25
# The room for one walk's nodes and its BFGS updates, and the most evaluations that it may make.
NODES, UPDATES, EVALUATIONS = 16, 10, 120
SIDES = np.array([-1.0, 1.0])
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(5)


class Marginals(NamedTuple):
    """For each element, on the line of its envelope.

    Attributes:
        ends: The low and the high ends.
        closed: Whether the density fell away on both sides. If not, `ends` are where the profile has risen by
            `z² / 2`, and are infinite where it never does.
        log_likelihood: At the estimate, which shows whether the data are still those that were fitted.
    """

    ends: Array
    closed: Array
    log_likelihood: Array


class _Point(NamedTuple):
    """`normal` is the gradient of `t`. `profile` is the cost without the measure or a vague prior."""

    z: Array
    cost: Array
    gradient: Array
    t: Array
    normal: Array
    profile: Array


class _Metric(NamedTuple):
    """An inverse Hessian: the identity, plus `s wᵀ + w sᵀ` for each pair of rows."""

    s: Array
    w: Array
    used: Array

    def times(self, vector: Array) -> Array:
        return vector + matmul(self.s.T, matmul(self.w, vector)) + matmul(self.w.T, matmul(self.s, vector))

    def updated(self, step: Array, change: Array) -> "_Metric":
        """By BFGS. A metric with no room left starts again from the identity."""
        kept = jax.tree.map(lambda part: jnp.where(self.used < UPDATES, part, 0), self)
        curvature = step @ change
        turned = kept.times(change)
        w = (step * (1 + change @ turned / curvature) / 2 - turned) / curvature
        here = (jnp.arange(UPDATES) == kept.used)[:, None]
        new = _Metric(jnp.where(here, step, kept.s), jnp.where(here, w, kept.w), kept.used + 1)
        return select((curvature > 0) & jnp.isfinite(w).all(), new, self)


class _Nodes(NamedTuple):
    """`cost` is minus the log-density of `x`. The places after the last node repeat it."""

    x: Array
    cost: Array
    slope: Array
    profile: Array


class _Walk(NamedTuple):
    """`corrections` counts the evaluations since the last stride was accepted, and is -1 until it is."""

    trial: Array
    base: _Point
    multiplier: Array
    metric: _Metric
    corrections: Array
    last_node: tuple[Array, Array]
    nodes: _Nodes
    used: Array
    evaluations: Array
    closed: Array
    lost: Array


def _walk(evaluate: Callable[[Array], _Point], p: int, side: Array, fall: Array) -> tuple[_Nodes, Array]:
    """The nodes on one side, and whether they reach well past a `fall` of so many nits."""

    def step(walk: _Walk) -> _Walk:
        now = evaluate(walk.trial)
        old = walk.base
        correcting = walk.corrections >= 0
        rise = now.cost - old.cost - jnp.where(correcting, walk.multiplier * (now.t - old.t), 0)
        accepted = jnp.isfinite(now.cost + now.gradient.sum()) & (rise <= jnp.where(correcting, 0, LEAP))
        change = now.gradient - old.gradient - walk.multiplier * (now.normal - old.normal)
        metric = select(correcting, walk.metric.updated(now.z - old.z, change), walk.metric)
        base = select(accepted, now, old)
        corrections = walk.corrections + (accepted | correcting)

        # The gradient is split into a part along the element, and a residual in the other parameters.
        across = metric.times(base.normal)
        across /= base.normal @ across
        multiplier = base.gradient @ across
        residual = base.gradient - multiplier * base.normal
        correction = -metric.times(residual)
        gain = -(residual @ correction) / 2
        is_node = (corrections >= 0) & ((gain < GAIN) | (corrections >= CORRECTIONS))

        x = jnp.arcsinh(base.t / STRETCH)
        cost = base.cost - jnp.minimum(gain, GAIN) - jnp.log(jnp.cosh(x))
        slope = multiplier * STRETCH * jnp.cosh(x) - jnp.tanh(x)
        later = is_node & (jnp.arange(NODES) >= walk.used)
        nodes = select(later, _Nodes(x, cost, slope, base.profile), walk.nodes)
        # A convention may not close an interval that the data leave open, as for a t's `df`.
        ruled_out = base.profile - nodes.profile.min() > fall + RULED_OUT
        closed = is_node & ruled_out & (cost - nodes.cost.min() > fall + BEYOND) & (side * slope > 0)
        # Rounding, or the edge of an element's range, can keep a walk from advancing.
        stuck = (walk.used > 0) & ~(side * (base.t - walk.last_node[1]) > 0)

        z = base.z + jnp.where(gain < GAIN, correction, 0)
        tangent = jnp.where(walk.used > 0, (z - walk.last_node[0]) / (base.t - walk.last_node[1]), across)
        stride = STRETCH * jnp.sinh(x + side * jnp.minimum(STRIDE, CLIMB / jnp.abs(slope))) - base.t
        longest = 2 + jnp.abs(base.t)
        corrected = base.z + correction * jnp.minimum(1, longest / jnp.linalg.norm(correction))
        shortened = base.z + (walk.trial - base.z) / 3
        return _Walk(
            trial=jnp.where(is_node, z + stride * tangent, jnp.where(accepted, corrected, shortened)),
            base=base,
            multiplier=multiplier,
            metric=metric,
            corrections=jnp.where(is_node, -1, corrections),
            last_node=select(is_node, (z, base.t), walk.last_node),
            nodes=nodes,
            used=walk.used + is_node,
            evaluations=walk.evaluations + 1,
            closed=closed,
            lost=is_node & (stuck | ~(gain < ROUGH_GAIN)),
        )

    def unfinished(walk: _Walk) -> Array:
        return ~walk.closed & ~walk.lost & (walk.used < NODES) & (walk.evaluations < EVALUATIONS)

    origin = jnp.zeros(p)
    zero = jnp.zeros(())
    none = jnp.zeros((), int)
    false = jnp.zeros((), bool)
    first = _Walk(
        trial=origin,
        base=_Point(origin, zero + jnp.inf, origin, zero, origin, zero),
        multiplier=zero,
        metric=_Metric(jnp.zeros((UPDATES, p)), jnp.zeros((UPDATES, p)), none),
        corrections=none - 1,
        last_node=(origin, zero),
        nodes=_Nodes(*jnp.zeros((4, NODES))),
        used=none,
        evaluations=none,
        closed=false,
        lost=false,
    )
    last = jax.lax.while_loop(unfinished, step, first)
    return last.nodes, last.closed & ~last.lost


def _cubic(share: Array, values: tuple[Array, Array], slopes: tuple[Array, Array]) -> Array:
    """Hermite's, with these values and slopes at the shares 0 and 1."""
    rise = values[1] - values[0]
    bend = (1 - share) * (slopes[0] - rise) - share * (slopes[1] - rise)
    return values[0] + share * (rise + (1 - share) * bend)


def _quantile(nodes: _Nodes, z: Array) -> Array:
    """The `x` below which the density has the mass `Φ(-z)`. The nodes are in increasing order."""
    x = nodes.x
    cost = nodes.cost - nodes.cost.min()
    widths = jnp.diff(x)
    slopes = widths * nodes.slope[:-1], widths * nodes.slope[1:]
    inside = _cubic(jnp.asarray(1 + _POINTS[:, None]) / 2, (cost[:-1], cost[1:]), slopes)
    masses = widths * matmul(jnp.exp(-inside).T, jnp.asarray(_WEIGHTS / 2))
    density = jnp.exp(-cost)
    below = jnp.cumsum(jnp.append(-density[0] / nodes.slope[0], masses))
    total = below[-1] + density[-1] / nodes.slope[-1]

    # Within its cell, `x` is all but linear in the normal score.
    cell = jnp.clip((below <= total * ndtr(-z)).sum() - 1, 0, len(masses) - 1) + np.arange(2)
    scores = ndtri(below[cell] / total)
    span = scores[1] - scores[0]
    rates = span * total * jnp.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi) / density[cell]
    found = _cubic((-z - scores[0]) / span, (x[cell[0]], x[cell[1]]), (rates[0], rates[1]))
    return jnp.clip(found, x[cell[0]], x[cell[1]])


def _crossing(nodes: _Nodes, z: Array) -> Array:
    """The `x` below the mode at which the profile has risen by `z² / 2`."""
    cost = nodes.profile
    roots = jnp.sqrt(2 * (cost - cost.min()))
    beyond = (roots >= z) & (jnp.arange(len(roots)) < jnp.argmin(cost))
    cell = jnp.where(beyond, jnp.arange(len(roots)), 0).max() + np.arange(2)
    return jnp.where(beyond.any(), jnp.interp(-z, -roots[cell], nodes.x[cell]), -jnp.inf)


def _ends(sides: _Nodes, closed: Array, z: Array) -> Array:
    """In standard errors from the estimate."""
    rising = jax.tree.map(lambda both: jnp.append(both[0, ::-1], both[1]), sides)
    mirrored = _Nodes(-rising.x[::-1], rising.cost[::-1], -rising.slope[::-1], rising.profile[::-1])
    both = jax.tree.map(lambda *pair: jnp.stack(pair), rising, mirrored)
    x = jax.vmap(lambda nodes: jnp.where(closed, _quantile(nodes, z), _crossing(nodes, z)))(both)
    return STRETCH * jnp.sinh(-SIDES * x)


def marginals(problem: Problem, data: Data, key: Array, values: Array, z: Array) -> Marginals:
    """The intervals of the flattened `values`, at the level whose normal quantile is `z`."""
    layout = problem.layout
    theta = layout.unflatten(values)
    anchor = layout.point(theta)
    chart, tilts, convention, prior_power = geometry_at(problem, data, key, anchor)
    lines = lines_from(layout, anchor)
    centres = lines(jnp.zeros(layout.size))
    errors = jnp.linalg.norm(along(lines, jnp.zeros(layout.size), chart.basis)[1], axis=0)

    def walk(task: tuple[Array, Array]) -> tuple[_Nodes, Array]:
        index, side = task

        def distance(z: Array) -> Array:
            return (lines(matmul(chart.basis, z)) - centres)[index] / errors[index]

        def cost(z: Array) -> Array:
            step = matmul(chart.basis, z)
            return posterior_cost(problem, data, anchor, step, prior_power) + tilts[index] @ step

        def evaluate(z: Array) -> _Point:
            value, gradient = jax.value_and_grad(cost)(z)
            step = matmul(chart.basis, z)
            profile = value + layout.log_jacobian(anchor, step) - convention @ step
            return _Point(z, value, gradient, *jax.value_and_grad(distance)(z), profile)

        return _walk(evaluate, layout.size, side, z**2 / 2)

    tasks = np.repeat(np.arange(len(values)), 2), np.tile(SIDES, len(values))
    nodes, closed = jax.tree.map(
        lambda part: part.reshape(len(values), 2, *part.shape[1:]), over_points(walk, tasks, data)
    )
    distances = jax.vmap(_ends, (0, 0, None))(nodes, closed.all(1), z)
    # An element may not move at all, as a unit vector's does not at its pole.
    ends = centres[:, None] + jnp.where(errors[:, None] > 0, errors[:, None] * distances, 0)
    return Marginals(ends, closed.all(1) | (errors == 0), problem.model.total_log_likelihood(theta, data))
