"""A fit by the formula: its standard errors from the blocks, and the screen that vouches for its length."""

import copy
import itertools
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.code import Coded
from mmljax.core.data.rows import take
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.linalg import diagonal, matmul, whiten
from mmljax.core.local.arrow import pack, row_information
from mmljax.core.local.parts import Row, over_rows
from mmljax.core.local.profile import Profile, Solution
from mmljax.core.local.task import Task
from mmljax.core.region.points import directions, normal_points
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import Status

# The errors of a rule add up over the rows, so up to this many dimensions a row gets a product of
# Gauss-Hermite rules of this many points, which is exact to the seventh degree.
PRODUCT_DIMENSIONS, HERMITE_POINTS = 3, 4


@cache
def _row_rule(r: int) -> tuple[np.ndarray, np.ndarray]:
    if r > PRODUCT_DIMENSIONS:
        points = normal_points(r, 0)
        return points, np.full(len(points), 1 / len(points))
    nodes, weights = np.polynomial.hermite_e.hermegauss(HERMITE_POINTS)
    index = np.array(list(itertools.product(range(HERMITE_POINTS), repeat=r)))
    return nodes[index], (weights / weights.sum())[index].prod(1)


def excess(task: Task, solution: Solution) -> Array:
    """How much more the region `N(estimate, F⁻¹)` costs than the formula says, in nits.

    Given the shared parameters its rows are independent, so each needs only a rule of its own few dimensions.
    """
    (nodes, weights), s, found = _row_rule(task.own.size), task.shared.size, solution.found
    points = np.vstack([directions(s), -directions(s)]) if s else np.zeros((1, 0))

    def at(free: Array) -> Array:
        change, log_jacobian = task.shared.confine(free)
        where = solution.anchor, solution.step + change

        def mean(row: Row, point: Array, inverse: Array, coupling: Array) -> tuple[None, Array]:
            root = jnp.sqrt(inverse) if task.own.size == 1 else jnp.linalg.cholesky(inverse)
            moved = point - matmul(coupling, free) + matmul(jnp.asarray(nodes), root.T)
            return None, weights @ jax.vmap(lambda point: task.row_cost(row, point, *where)[0])(moved)

        total = over_rows(mean, (task.rows, *found.each[:3]), len(nodes) * task.row_values)[1]
        return total + task.shared_cost(*where) - log_jacobian

    costs = jax.lax.map(at, points @ whiten(found.total.complement)[0].T)
    return costs.mean() - found.cost - task.size / 2


def checked_mass(task: Task, found: Profile, anchor: Array, status: Array) -> Array:
    """The status, once a row whose own `fisher` takes the place of quadrature is known to integrate to 1."""
    row, first = copy.copy(task.parts.row), take(task.rows, 0)
    if not (callable(row.fisher) and is_integrable(row.support_at(first.x))):
        return status
    row.fisher = None
    theta = task.theta(first, found.each.point[0], anchor, jnp.zeros(task.shared.size))
    tangents = task.parts.unit.layout.embedding(theta)
    fault = row_information(replace(task.parts, row=row), first, theta, tangents, True, task.key).fault
    wrong = (fault == Status.UNNORMALISED.value) & jnp.isfinite(found.cost)
    return jnp.where(wrong, fault, status)


def _spreads(task: Task, solution: Solution, theta: Theta, root: Array) -> Theta:
    """Standard errors on the lines of intervals, if the shared steps have the covariance `root @ root.T`."""
    (anchor, step, found), envelope = solution[:3], task.shared.envelope()
    loadings = matmul(found.each.coupling, root)
    rows = jnp.sqrt((loadings**2).sum(2) + jax.vmap(diagonal)(found.each.inverse))
    slopes = jnp.exp(envelope.log_slope(envelope.to_line(task.shared.flatten(theta))))
    shared = jnp.sqrt((task.shared.tangents(anchor, step, root) ** 2).sum(1)) / slopes
    return task.own.unflatten(rows) | task.shared.unflatten(shared)


def _for_intervals(task: Task, solution: Solution, theta: Theta, root: Array) -> Theta | None:
    """The wider of the errors by `S⁻¹` and by the formula's curvature, where that could be measured.

    `S` counts the information that the rows' own estimates use up, a share that more rows do not reduce.
    """
    if solution.curvature is None or not task.shared.size:
        return None
    roots = jnp.stack([root, matmul(root, whiten(solution.curvature)[0])])
    both = jax.vmap(lambda root: _spreads(task, solution, theta, root))(roots)
    return {name: jnp.fmax(*pair) for name, pair in both.items()}


def by_formula(task: Task, solution: Solution) -> Coded:
    own, shared, (anchor, step, found) = task.own, task.shared, solution[:3]
    theta, root = task.values(found.each.point, shared.move(anchor, step)), whiten(found.total.complement)[0]
    loadings, blocks = -jax.vmap(matmul, (0, None))(found.each.coupling, root), found.each.inverse
    slopes = jnp.exp(own.envelope().log_slope(found.each.point))
    spread = jnp.sqrt((loadings**2).sum(2) + jax.vmap(diagonal)(blocks))
    tangents = shared.tangents(anchor, step, root)
    detail = task.size / 2 - found.total.log_likelihood
    return Coded(
        theta,
        found.formula - detail,
        detail,
        stderr=own.unflatten(slopes * spread) | shared.unflatten(jnp.sqrt((tangents**2).sum(1))),
        covariance=pack(
            own,
            slopes[..., None] * loadings,
            slopes[..., None] * blocks * slopes[:, None],
            shared.coordinates(theta, tangents),
        ),
        mml87=found.formula,
        status=checked_mass(task, found, shared.move(anchor, step), solution.status),
        steps=solution.steps,
        spread=_for_intervals(task, solution, theta, root),
        error=jnp.sqrt(found.total.variance),
    ).on_lattice(task.size)
