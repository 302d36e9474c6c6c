"""Measuring a block-structured region, on points and nodes that it was not optimised on."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from mmljax.core.code import Coded
from mmljax.core.length import constant_terms
from mmljax.core.linalg import diagonal, select, whiten
from mmljax.core.local.arrow import pack
from mmljax.core.local.integral import Rule, integrate
from mmljax.core.local.parts import Row
from mmljax.core.local.region import grow, over_rules, pairs_for, region_points
from mmljax.core.local.task import Task
from mmljax.core.local.walls import find_walls
from mmljax.core.region.assessment import CLIFF
from mmljax.core.solver.objective import Chart
from mmljax.core.solver.verdict import first_of
from mmljax.core.spaces import wrap
from mmljax.core.spaces.layout import Layout
from mmljax.core.status import Status

# The fewest opposite pairs of points on which a region is measured.
MEASURING_PAIRS = 16


class _Moments(NamedTuple):
    """Each row's posterior means, of its steps from a reference and of its values' changes from there."""

    step: Array
    squared_step: Array
    change: Array
    squared_change: Array


def _measure(task: Task, rules: Rule, number: Array, anchor: Array, step: Array) -> tuple[Any, Any]:
    box = task.own.envelope()

    def one(row: Row, z: Array, rule: Rule, settled: Array) -> tuple[_Moments, tuple[Array, Array]]:
        cost, points, shares, log_likelihoods = integrate(task, row, z, rule, anchor, step)
        reference = rules.centre[row.index]
        steps, changes = points - reference, box.from_line(points) - box.from_line(reference)
        moments = _Moments(
            shares @ steps, shares @ steps**2, shares @ changes, (shares * changes.T) @ changes
        )
        return moments, (jnp.where(settled, cost, jnp.inf), shares @ log_likelihoods)

    return over_rules(task, one, rules, number, anchor, step)


class Measured(NamedTuple):
    """A region as a fit, with an estimate of `I0`, and its centre and widths in the solver's coordinates."""

    coded: Coded
    evidence: Array
    points: Array
    widths: Array
    anchor: Array
    shared_widths: Array


def _shared_moments(layout: Layout, anchor: Array, steps: Array, shares: Array) -> tuple[Array, ...]:
    """The centre; and the deviations of the flattened values, and of those on their lines."""
    middle, envelope = layout.move(anchor, shares @ steps), layout.envelope()
    centre = layout.flatten(layout.theta(middle))
    values = jax.vmap(lambda step: layout.flatten(layout.theta(layout.move(anchor, step))))(steps)
    values = jnp.where(layout.angles(), centre + wrap(values - centre), values)
    lines = jnp.nan_to_num(jax.vmap(envelope.to_line)(values), posinf=40, neginf=-40)
    return middle, values - shares @ values, lines - shares @ lines


def by_region(task: Task, rules: Rule, anchor: Array, widths: Array) -> Measured:
    """Grow a region from these rules and a normal of these widths, and measure it on fresh points."""
    own, shared, s = task.own, task.shared, task.shared.size
    walls = find_walls(task, anchor)
    anchor, widths = walls.release(shared, anchor, widths)
    rules, chart, status = grow(task, walls, rules, Chart(anchor, jnp.diag(widths), jnp.diag(1 / widths)))
    points = region_points(s, max(MEASURING_PAIRS, pairs_for(task)), 1)
    # The first point is the centre, which says where the cliff is. It has no share.
    standard = np.vstack([np.zeros((1, s)), points])
    steps, log_jacobians = jax.vmap(partial(walls.confine, shared, chart.anchor))(standard @ chart.basis.T)

    def visit(state: Any, at: Any) -> tuple[Any, Any]:
        (sums, tilts, cliff), (number, z, step, log_jacobian) = state, at
        moments, (cost, log_likelihood) = _measure(task, rules, 1 + number, chart.anchor, step)
        cost += task.shared_cost(chart.anchor, step) - log_jacobian - z @ z / 2
        cliff = jnp.where(number == 0, cost + CLIFF, cliff)
        inside = (cost < cliff) & (number > 0)
        added = jax.tree.map(jnp.add, (sums, tilts), (moments, moments.change[..., None] * z))
        return (*select(inside, added, (sums, tilts)), cliff), (cost, log_likelihood, inside)

    row = jnp.zeros_like(rules.centre)
    zeros = _Moments(row, row, row, jnp.zeros_like(rules.root)), jnp.zeros((*row.shape, s)), jnp.zeros(())
    (sums, tilts, _), (costs, log_likelihoods, inside) = jax.lax.scan(
        visit, zeros, (jnp.arange(len(steps)), standard, steps, log_jacobians)
    )
    count = inside.sum()
    shares, log_share = inside / count, jnp.log(count / len(points))
    costs = jnp.where(inside, costs - jnp.log(diagonal(chart.basis)).sum() - s / 2 * math.log(2 * math.pi), 0)
    length = shares @ costs - log_share + constant_terms(task.size) + task.size / 2 * math.log(2 * math.pi)
    evidence = math.log(len(points)) - logsumexp(-costs, where=inside)
    error = jnp.sqrt(shares @ (costs - shares @ costs) ** 2 / (count / 2 - (s > 0)))
    detail = -shares @ jnp.where(inside, log_likelihoods, 0)

    middle, deviations, lines = _shared_moments(
        shared, chart.anchor, jnp.where(inside[:, None], steps, 0), shares
    )
    mean = jax.tree.map(lambda total: total / count, sums)
    centres, widths = rules.centre + mean.step, jnp.sqrt(mean.squared_step - mean.step**2)
    covariances = mean.squared_change - mean.change[..., None] * mean.change[:, None]
    theta = task.values(centres, middle)
    # The rows' covariances with the shared parameters, and so with one another, are those of a regression.
    coordinates = shared.coordinates(theta, deviations.T)
    whitening, colouring = whiten((shares * coordinates) @ coordinates.T)
    loadings = (tilts / count - mean.change[..., None] * (shares @ standard)) @ (
        (shares * standard.T) @ coordinates.T @ whitening
    )
    coded = Coded(
        theta,
        length - detail,
        detail,
        stderr=own.unflatten(jnp.sqrt(jax.vmap(diagonal)(covariances)))
        | shared.unflatten(jnp.sqrt(shares @ deviations**2)),
        covariance=pack(own, loadings, covariances - loadings @ loadings.mT, colouring.T),
        region=True,
        status=first_of(
            (jnp.isfinite(length) | (status != Status.OK.value), status), default=Status.DIVERGED
        ),
        spread=own.unflatten(widths) | shared.unflatten(jnp.sqrt(shares @ lines**2)),
        error=error,
    ).on_lattice(task.size)
    return Measured(
        coded, evidence, centres, widths, middle, jnp.sqrt(shares @ (steps - shares @ steps) ** 2)
    )
