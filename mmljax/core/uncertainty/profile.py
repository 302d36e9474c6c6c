"""Each element's marginal density, traced along its profile.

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

from mmljax.core.dataset import Data
from mmljax.core.linalg import matmul, select
from mmljax.core.optimise.objective import Problem
from mmljax.core.region.variational import over_points
from mmljax.core.spaces.layout import jvp_columns
from mmljax.core.uncertainty.geometry import geometry_at, lines_from, posterior_cost

STRETCH = 3.0
# The longest stride in `x`, and the most nits that one is meant to climb. Between nodes so far apart, a cubic
# gives a quantile to a thousandth of the interval's width.
STRIDE = 0.45
CLIMB = 3.0
# A stride that climbs this many nits has met a cliff, and is shortened.
LEAP = 8.0
# A walk ends this many nits below the density at an end of a normal interval. The rest is extrapolated.
BEYOND = 4.0
# The data must account for this many of those nits.
RULED_OUT = 0.5
# The gain, in nits, that may be left in the other parameters at a node. It is subtracted.
GAIN = 0.01
# After this many corrections a node is accepted with more gain than that, as at a kink, up to the second.
CORRECTIONS = 10
ROUGH_GAIN = 0.25
# The room for one walk's nodes and its BFGS updates, and the most evaluations that it may make.
NODES = 16
UPDATES = 10
EVALUATIONS = 120
SIDES = np.array([-1.0, 1.0])
# An axis is on its edge if a further unit of its log changes the cost by less than this many nits.
FLAT = 1e-4
# The point moves inwards by such strides to the end of the interval, as a profile is most exact at its start.
EDGE_STRIDE = 0.1
# This many strides cross the whole range of floats.
MAX_STRIDES = 7000


class ProfileNodes(NamedTuple):
    """The nodes of one walk. The places after the last node repeat it.

    Attributes:
        cost, slope: Minus the log-density of `x`, and its derivative.
        profile: The cost without the measure or a vague prior.
    """

    x: Array
    cost: Array
    slope: Array
    profile: Array


class Marginals(NamedTuple):
    """The marginal density of each element.

    Attributes:
        nodes: They have an axis for the two sides.
        closed: Whether the density fell away on both.
        centres, errors: The origin and the unit of `t`, in the element's unconstrained value.
        bounded: Whether that value is a log or a logit.
    """

    nodes: ProfileNodes
    closed: Array
    centres: Array
    errors: Array
    bounded: Array


class _Point(NamedTuple):
    """A point in whitened coordinates `z`. `normal` is the gradient of its distance `t`."""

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
        """The BFGS update. A metric with no room left starts again from the identity."""
        kept = jax.tree.map(lambda part: jnp.where(self.used < UPDATES, part, 0), self)
        curvature = step @ change
        turned = kept.times(change)
        w = (step * (1 + change @ turned / curvature) / 2 - turned) / curvature
        here = (jnp.arange(UPDATES) == kept.used)[:, None]
        new = _Metric(jnp.where(here, step, kept.s), jnp.where(here, w, kept.w), kept.used + 1)
        return select((curvature > 0) & jnp.isfinite(w).all(), new, self)


class _Walk(NamedTuple):
    """`corrections` counts the evaluations since the last stride was accepted, and is -1 until it is."""

    trial: Array
    base: _Point
    multiplier: Array
    metric: _Metric
    corrections: Array
    last_z: Array
    last_t: Array
    nodes: ProfileNodes
    used: Array
    evaluations: Array
    closed: Array
    lost: Array


def _walk(at: Callable[[Array], _Point], p: int, side: Array, fall: Array) -> tuple[ProfileNodes, Array]:
    """The nodes on one side, and whether they reach well past a `fall` of so many nits."""

    def step(walk: _Walk) -> _Walk:
        now = at(walk.trial)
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
        nodes = select(later, ProfileNodes(x, cost, slope, base.profile), walk.nodes)
        # A convention may not close an interval that the data leave open, as for a t's `df`.
        ruled_out = base.profile - nodes.profile.min() > fall + RULED_OUT
        closed = is_node & ruled_out & (cost - nodes.cost.min() > fall + BEYOND) & (side * slope > 0)
        # Rounding, or the edge of an element's range, can keep a walk from advancing.
        stuck = (walk.used > 0) & ~(side * (base.t - walk.last_t) > 0)

        z = base.z + jnp.where(gain < GAIN, correction, 0)
        tangent = jnp.where(walk.used > 0, (z - walk.last_z) / (base.t - walk.last_t), across)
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
            last_z=jnp.where(is_node, z, walk.last_z),
            last_t=jnp.where(is_node, base.t, walk.last_t),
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
        last_z=origin,
        last_t=zero,
        nodes=ProfileNodes(*jnp.zeros((4, NODES))),
        used=none,
        evaluations=none,
        closed=false,
        lost=false,
    )
    last = jax.lax.while_loop(unfinished, step, first)
    return last.nodes, last.closed & ~last.lost


def marginals(problem: Problem, data: Data, key: Array, values: Array, z: Array) -> Marginals:
    """The marginals of the flattened `values`, as far out as a normal quantile of `z` needs."""
    layout = problem.layout
    anchor = layout.point(layout.unflatten(values))
    walks = marginals_of(problem, data, key, anchor, lines_from(layout, anchor), z)
    return walks._replace(bounded=jnp.asarray(layout.envelope().curved()))


def marginals_of(
    problem: Problem, data: Data, key: Array, anchor: Array, lines: Callable[[Array], Array], z: Array
) -> Marginals:
    """The marginals of any `lines`, which are functions of a step from the `anchor`."""
    layout = problem.layout
    chart, tilts, convention, prior_power, _ = geometry_at(problem, data, key, anchor, lines)
    centres = lines(jnp.zeros(layout.size))
    errors = jnp.linalg.norm(jvp_columns(lines, jnp.zeros(layout.size), chart.basis)[1], axis=0)

    def walk(task: tuple[Array, Array]) -> tuple[ProfileNodes, Array]:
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

    tasks = np.repeat(np.arange(len(centres)), 2), np.tile(SIDES, len(centres))
    walks = over_points(walk, tasks, data)
    nodes, closed = jax.tree.map(lambda part: part.reshape(len(centres), 2, *part.shape[1:]), walks)
    # An element may not move at all, as a unit vector's does not at its pole.
    return Marginals(nodes, closed.all(1) | (errors == 0), centres, errors, jnp.zeros(len(centres), bool))


def off_the_edge(problem: Problem, data: Data, key: Array, values: Array, z: Array) -> Array:
    """Flattened values `z` standard errors inside the edges that `values` are on."""
    layout = problem.layout
    anchor = layout.point(layout.unflatten(values))

    def cost(step: Array) -> Array:
        there = layout.theta(layout.move(anchor, step))
        return -problem.model.likelihood.total(there, data) - problem.log_prior(there)

    least = cost(jnp.zeros(layout.size))
    below, above = layout.edges()
    inwards = jnp.where(below == above, -jnp.sign(layout.logarithms(anchor)), above - below)
    on_edge = layout.curved() & (over_points(cost, -jnp.diag(inwards), data) < least + FLAT)
    stride = EDGE_STRIDE * inwards * on_edge
    limit = least + z**2 / 2
    count = jax.lax.while_loop(lambda k: (cost(k * stride) < limit) & (k < MAX_STRIDES), lambda k: k + 1, 0)
    return layout.flatten(layout.theta(layout.move(anchor, count * stride)))
