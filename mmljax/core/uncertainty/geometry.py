"""The precision of the parameters at an estimate, and how it changes around there.

Laplace's method integrates the other parameters out of an element ψ, as in Tierney, Kass and Kadane (1989),
"Approximate marginal densities of nonlinear functions":

    -log p(ψ) = min [cost + ½ log det F + ½ log V]  over the points at which the element equals ψ

`V` is the variance of ψ by `F⁻¹`. The last two terms are taken to be linear in the unconstrained coordinates,
and their slope is called the tilt. That is exact for linear models, and spares the profile any use of `F`.

With few rows, vague priors differ in their intervals: one that is flat in a gamma's shape and rate acts as
four more rows. So a vague prior's slope gives way to that of Jeffreys's prior for each parameter alone, under
which intervals have their stated coverage. Its curvature stays, as does the whole of an informative prior.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Query
from mmljax.core.length import half_log_det
from mmljax.core.linalg import add_diagonal, diagonal, matmul, select, whiten
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Chart, Problem, absolute, chart_of, plain_chart
from mmljax.core.region.variational import over_points
from mmljax.core.spaces import Box, Circle, Space, Sphere
from mmljax.core.spaces.layout import Layout, jvp_columns, unit_of
from mmljax.core.typing import PyTree

# Each pass whitens away a condition number of about 1e15, and no fit succeeds that would need a third.
PASSES = 2
# `F` is probed along the first number of axes, or along up to the second if so many are bounded or belong to
# matrices. Those come first, since it is they that scale it.
PROBED_AXES = 24
BOUNDED_AXES = 512
# A step of this many conditional standard errors averages over the noise of quadrature and Monte Carlo.
PROBE = 0.5
# A prior's share is its part of an axis's precision, plus the squared standard errors by which it moves the
# estimate. It is vague below the first share, and informative from the second on.
VAGUE = 0.1
INFORMATIVE = 0.3
# Vague priors differ by powers of a bounded parameter: flat in a variance, an sd or a precision, or in its
# log. None of the usual ones is more than this power from the last.
CONVENTIONAL_POWER = 2.0
# A prior whose share is under this along every axis has no curvature that matters to an interval.
NEGLIGIBLE = 0.01
# A half-normal or an exponential prior says how large a parameter may be, and not how small. Its density
# is level this far below the estimate, in the log.
NEAR_ZERO = 12.0
# Over a step of this many standard errors the curvature is local, yet spans the kinks of a few rows.
STEP = 0.5


class Geometry(NamedTuple):
    """What is known around an estimate, in steps along the plain axes from the chart's anchor.

    Attributes:
        chart: Its basis whitens the precision, which is `F` and the prior's curvature.
        tilts: A row for each element.
        convention: The part of each tilt that stands in for a vague prior.
        prior_power: The power to which the prior is raised: 0 if it is negligible, and None if all of it is
            declared vague. Then even its bounds do not count.
        probes: If they were asked for: some axes, the spans probed along them, and the roots of the
            covariance at the upper ends of those and then at the lower.
    """

    chart: Chart
    tilts: Array
    convention: Array
    prior_power: Array | None
    probes: tuple[np.ndarray, Array, Array] | None = None


def posterior_cost(
    problem: Problem, data: Data, anchor: Array, step: Array, prior_power: Array | float | None = 1.0
) -> Array:
    """`-log h - log f` per unit of `step`. It is not finite past a bound, or half a turn of a circle."""
    layout = problem.layout
    theta = layout.theta(layout.move(anchor, step))
    log_weight = layout.log_jacobian(anchor, step)
    if prior_power is not None:
        log_weight += prior_power * problem.log_prior(theta)
    cost = -problem.model.likelihood.total(theta, data) - log_weight
    return jnp.where(layout.wraps(step), jnp.inf, cost)


def lines_from(layout: Layout, anchor: Array) -> Callable[[Array], Array]:
    """The map from a step to each element's unconstrained value. Angles and unit vectors are linearised."""
    return partial(layout.by_element, _line, anchor)


def _line(space: Space, point: Array, step: Array) -> Array:
    def value(step: Array) -> Array:
        return space.value(space.move(point, step))

    if isinstance(space, Box):
        return point + step
    if isinstance(unit_of(space), Circle | Sphere):
        return jnp.add(*jax.jvp(value, (jnp.zeros(space.size),), (step,)))
    return space.envelope().unconstrain(value(step))


def _blocks(layout: Layout) -> np.ndarray:
    """A number for each axis, which the axes of one covariance matrix or simplex share."""
    blocks = np.arange(layout.size)
    for space, by in layout.units():
        if not isinstance(space, Box | Circle | Sphere):
            blocks[by] = by.start
    return blocks


def _is_in_block(layout: Layout) -> np.ndarray:
    blocks = _blocks(layout)
    return np.bincount(blocks)[blocks] > 1


def _log_volume(layout: Layout, root: Array, axis: Array) -> Array:
    """`½ log det` of the covariance of an axis's block. It is minus the log of its Jeffreys prior."""
    blocks = _blocks(layout)
    if len(set(blocks)) == layout.size:
        return jnp.log(jnp.linalg.norm(root[axis]))
    inside = blocks == jnp.asarray(blocks)[axis]
    rows = jnp.where(inside[:, None], root, 0)
    return half_log_det(add_diagonal(matmul(rows, rows.T), 1.0 * ~inside))[0]


def _shares(layout: Layout, chart: Chart, slope: Array, curvature: Array) -> Array:
    """The prior's share along each axis, from the derivatives of minus its log-density."""
    covariance = matmul(chart.basis, chart.basis.T)
    conventional = layout.curved() * jnp.clip(slope, -CONVENTIONAL_POWER, CONVENTIONAL_POWER)
    shift = matmul(covariance, slope - conventional)
    return jnp.abs((curvature * covariance).sum(1)) + shift**2 / diagonal(covariance)


def _vagueness(shares: Array) -> Array:
    """It is 1 along an axis on which the prior says next to nothing, and 0 where it is informative."""
    return jnp.clip((INFORMATIVE - shares) / (INFORMATIVE - VAGUE), 0, 1)


def is_discrete(model: Model, data: Data) -> bool:
    return bool(model.unrounded.is_discrete(data.x, len(data.weights), by_drawing=False))


def geometry_at(
    problem: Problem,
    data: Data,
    key: Array,
    anchor: Array,
    lines: Callable[[Array], Array] | None = None,
    *,
    keeps_roots: bool = False,
) -> Geometry:
    """There is a tilt for each of the `lines`. Without any there is one, for the parameters as a whole."""
    model = problem.model
    factors = model.factors or {}
    declared = [name in factors and factors[name].vague for name in model.params]
    is_vague = np.repeat(np.array(declared, bool), [space.size for space in model.params.values()])
    layout = problem.layout
    still = jnp.zeros(layout.size)

    def prior_cost(step: Array) -> Array:
        return -problem.log_prior(layout.theta(layout.move(anchor, step)))

    prior_slope, prior_curvature = jvp_columns(jax.grad(prior_cost), still, jnp.eye(layout.size))
    prior_curvature = absolute(jnp.nan_to_num(prior_curvature, posinf=0, neginf=0))
    weight_slope = prior_slope - jax.grad(layout.log_jacobian, 1)(anchor, still)

    def shares_in(chart: Chart) -> Array:
        # No interval has an exact coverage for discrete data, so nothing is gained by replacing their prior.
        if is_discrete(model, data) and problem.method != "ml":
            return jnp.where(is_vague, 0.0, 1.0)
        return jnp.where(is_vague, 0, _shares(layout, chart, weight_slope, prior_curvature))

    def visit(chart: Chart, plan: tuple[Array, Array]) -> tuple[Chart, PyTree]:
        direction, rebases = plan
        step = direction * PROBE / jnp.linalg.norm(chart.inverse, axis=0)
        theta = layout.theta(layout.move(anchor, step))
        tangents = layout.tangents(anchor, step, chart.basis)
        query = Query(theta, tangents, False, key, layout.theta(anchor))
        fisher = model.likelihood.fisher(query, data).matrix
        vagueness = jnp.where(rebases, 0, _vagueness(shares_in(chart)))
        informed = jnp.sqrt(1 - vagueness)[:, None] * chart.basis
        whitening, colouring = whiten(fisher + matmul(informed.T, matmul(prior_curvature, informed)))
        root = matmul(chart.basis, whitening)
        errors = jnp.linalg.norm(jvp_columns(lines, step, root)[1], axis=0) if lines else jnp.ones(1)
        log_volume = _log_volume(layout, root, jnp.abs(direction).argmax())
        rebased = Chart(anchor, root, matmul(colouring, chart.inverse))
        half_log_dets = jnp.log(diagonal(colouring)).sum() + jnp.log(errors)
        return select(rebases, rebased, chart), (
            (half_log_dets, log_volume, step.sum()),
            root if keeps_roots else None,
        )

    first = layout.curved() | _is_in_block(layout)
    axes = np.argsort(~first, kind="stable")[
        : np.clip(first.sum(), PROBED_AXES, PROBED_AXES if keeps_roots else BOUNDED_AXES)
    ]
    probes = np.eye(layout.size)[axes]
    directions = np.vstack([np.zeros((PASSES, layout.size)), probes, -probes])
    plans = jnp.asarray(directions), jnp.arange(len(directions)) < PASSES
    chart, (visited, roots) = jax.lax.scan(visit, plain_chart(anchor, layout.size), plans)
    terms, log_volumes, steps = (jnp.subtract(*jnp.split(part[PASSES:], 2)) for part in visited)

    shares = shares_in(chart)
    prior_power = jnp.clip(shares.max() / NEGLIGIBLE - 1, 0, 1)
    jeffreys = still.at[axes].set(jnp.nan_to_num(log_volumes / steps, posinf=0, neginf=0))
    # The prior's slope is taken out where it is vague. What its power takes out elsewhere is put back.
    # Of a prior that is flat towards zero, only that flatness is a convention. It gives way until the prior
    # has most of the precision.
    below, above = layout.edges()
    positive = (below == 0) & (above == 1) & ~_is_in_block(layout)
    level = positive & (jnp.abs(jax.grad(prior_cost)(jnp.asarray(-NEAR_ZERO * positive))) < NEGLIGIBLE)
    slopes = jeffreys - weight_slope + level * prior_power * prior_slope
    replaced = _vagueness(shares - level * INFORMATIVE) * slopes
    convention = replaced + (1 - prior_power) * prior_slope
    # Along an axis that was not probed, the tilt is the one that makes the estimate a mode.
    slope = jax.grad(lambda step: posterior_cost(problem, data, anchor, step))(still)
    measured = terms.T / steps
    tilts = jnp.broadcast_to(-slope, (len(measured), layout.size))
    tilts = tilts.at[:, axes].set(jnp.where(jnp.isfinite(measured), measured, -slope[axes]))
    kept = (axes, steps, roots[PASSES:]) if keeps_roots else None
    return Geometry(chart, tilts + convention, convention, None if is_vague.all() else prior_power, kept)


def chart_at(problem: Problem, data: Data, key: Array, values: Array, covariance: Array) -> Chart:
    """The chart at the flattened `values` that whitens a result's `covariance`."""
    layout = problem.layout
    theta = layout.unflatten(values)
    anchor = layout.point(theta)
    tangents = layout.tangents(anchor, jnp.zeros(layout.size), jnp.eye(layout.size))
    jacobian = layout.coordinates(theta, tangents)
    return chart_of(anchor, jnp.linalg.solve(jacobian, whiten(covariance)[1].T))


def curvature_along(slope: Callable[[Array], Array], basis: Array, step: float, data: Data) -> Array:
    """The Hessian on the columns of `basis`, from the `slope` at a `step` along each of them, either way."""
    above, below = jnp.split(over_points(slope, step * jnp.vstack([basis.T, -basis.T]), data), 2)
    hessian = matmul(above - below, basis) / (2 * step)
    return (hessian + hessian.T) / 2


def by_curvature(
    problem: Problem, data: Data, key: Array, values: Array, covariance: Array
) -> tuple[Array, Array]:
    """The standard errors and covariance from the curvature of the length, or NaN if the cost is not convex.

    With few values for each parameter, `F` counts information that the other estimates use up. It gives a
    regression's `log sd` the precision `2n`, where the estimate has `2(n - p)`, which is this curvature.
    """
    layout = problem.layout
    anchor, basis, _ = chart_at(problem, data, key, values, covariance)
    slope = jax.grad(lambda step: posterior_cost(problem, data, anchor, step))
    root = matmul(basis, whiten(curvature_along(slope, basis, STEP, data))[0])
    tangents = layout.tangents(anchor, jnp.zeros(layout.size), root)
    root = layout.coordinates(layout.theta(anchor), tangents)
    return jnp.linalg.norm(tangents, axis=1), matmul(root, root.T)
