"""The Fisher information of vector observations, from a log-likelihood and its support alone."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.distributions import Distribution
from optax.tree import zeros_like

from mmljax.core.dataset import Data, over_blocks, tree_take
from mmljax.core.distributions import innermost
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import (
    SAFETY,
    allowed_error,
    differentiated_forwards,
    known_support,
    traced_bounds,
    verdict,
)
from mmljax.core.fisher.information import Information, Query, Route, furthest_from_one
from mmljax.core.jaxpr.split import SplitDensity
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.linalg import diagonal, matmul
from mmljax.core.quadrature.vectors import is_covered, node_count, outcome_count, sums_over
from mmljax.core.spaces import MAX_CATEGORIES, Categories, Space
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree

# The error that is estimated is that of a rule with half the nodes. For a smooth density the rule's own is
# about its square, and at worst, at a jump, it is as large. So a length is never out by a thousandth of a nit
# for each parameter.
HALF_RULE_ERROR = 1e-3
# Up to this many crossing values, an integral's slope is cheaper in forward mode, which places a grid once.
FORWARDS = 3


def can_draw(likelihood: Likelihood, x: Covariates) -> bool:
    """A NumPyro distribution has a method `sample`, whether or not its author wrote one."""
    if not (likelihood.has_sampler and likelihood.has_distribution):
        return likelihood.has_sampler
    return type(innermost(likelihood.example_distribution(x))).sample is not Distribution.sample


def vector_route(likelihood: Likelihood, space: Space | None, x: Covariates) -> Route | None:
    """The route over a support of vectors, or None if there is none, or a sampler is to be used instead.

    A grid resolves fewer densities than Monte Carlo does, so only a sum over a stated support comes first.
    """
    if space is None or not likelihood.independent:
        return None
    has_sampler = can_draw(likelihood, x)
    if is_covered(space) and space.discrete:
        return None if likelihood.has_distribution and has_sampler else Route.SUM
    if has_sampler or not likelihood.layout.spaces:
        return None
    if outcome_count(space) is not None:
        raise ModelError(
            f"The support {space} is past the limit of {MAX_CATEGORIES:,} outcomes that can be summed. Pass "
            '`sample`, for Monte Carlo, or `fisher`: a function, or "observed".'
        )
    return Route.QUADRATURE if is_covered(space) else None


def split_vector(likelihood: Likelihood, space: Space, theta: Theta, x: Covariates) -> SplitDensity:
    """The log-likelihood, cut where `y` enters, for rows shaped like `x`."""
    y = jnp.zeros(space.shape, int if isinstance(space, Categories) else float)
    return SplitDensity(
        likelihood.log_prob, theta, y, x, translate=False, rescale=False, positive=(), is_y_positive=False
    )


def grid_verdict(mass: Array, drift: Array, error: Array) -> Array:
    """`verdict`, for the `error` of a rule with half the nodes."""
    tolerance = allowed_error(mass.dtype)
    is_accurate = (jnp.abs(mass - 1) <= tolerance) & (drift <= SAFETY * tolerance)
    is_accurate &= error <= max(HALF_RULE_ERROR, tolerance)
    # No mass at all shows that the peak was not found.
    fault = jnp.where(mass > 0, verdict(mass, drift, error), Status.INEXACT_FISHER.value)
    return jnp.where(is_accurate, Status.OK.value, fault).astype(int)


@jax.custom_jvp
def _moves(table: Array) -> Array:
    """1 where `table` is differentiated, as a sequence's states are, and else 0. Equal rows may then part."""
    return jnp.zeros(())


_moves.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


def _once_each(function: Callable[[Covariates], PyTree], x: Covariates) -> PyTree:
    """`function` of each row, one row at a time. Equal rows, as of a factor or of padding, share a call."""
    table = jnp.hstack([leaf.reshape(len(leaf), -1).astype(float) for leaf in jax.tree.leaves(x)])
    # Equal rows have equal sums, with any multipliers. Others that do are only worked out twice.
    order = jnp.argsort((table * np.sqrt(np.arange(table.shape[1]) + np.pi)).sum(1))
    is_new = jnp.append(True, (table[order[1:]] != table[order[:-1]]).any(1)) | (_moves(table) > 0)
    traced = jax.jit(function)

    def visit(last: PyTree, row: tuple[Array, Covariates]) -> tuple[PyTree, PyTree]:
        result = jax.lax.cond(row[0], traced, lambda _: last, row[1])
        return result, result

    blank = zeros_like(traced.eval_shape(tree_take(x, 0)))
    _, results = jax.lax.scan(visit, blank, (is_new, tree_take(x, order)))
    return tree_take(results, jnp.argsort(order))


def from_vectors(likelihood: Likelihood, query: Query, data: Data) -> Information:
    """The information by a sum or an integral, which is done once if the rows' densities are all alike."""
    theta = query.theta
    example = tree_take(data.x, 0)
    space = known_support(likelihood, example)
    cut = split_vector(likelihood, space, theta, example)
    p = query.tangents.shape[1]
    tiny = jnp.finfo(query.tangents.dtype).tiny
    by_row = data.x is not None and (cut.depends_on_row or likelihood.support_varies)
    is_one_by_one = by_row and not space.discrete

    def integrate(crossing: list[Array], carried: list[Array], bounds: dict[str, Array]) -> PyTree:
        bounded = replace(space, **jax.lax.stop_gradient(bounds))  # type: ignore[type-var]
        return sums_over(bounded, cut.integrand(crossing, carried), query.adaptive)

    def row(x: Covariates) -> tuple[tuple[Array, ...], Array, Array]:
        """Its matrix, `abs_diagonal` and the size of its mean score; then its mass and its error."""

        def head(change: Array) -> list[Array]:
            return cut.head(likelihood.layout.displace(theta, change), x)[0]

        _, changes = jvp_columns(head, jnp.zeros(len(query.tangents)), query.tangents)
        jacobian = jax.vmap(lambda column: ravel_pytree(column)[0], axis_size=p)(changes).astype(float)
        given = *cut.head(theta, x), traced_bounds(known_support(likelihood, x))
        if not space.discrete and cut.size <= FORWARDS:
            total, error = differentiated_forwards(integrate, *given)
        else:
            total, error = (jax.checkpoint(integrate) if is_one_by_one else integrate)(*given)
        matrix = matmul(matmul(jacobian, total.second), jacobian.T)
        jacobian, (mass, mean, second) = jax.lax.stop_gradient((jacobian, total))
        spread = matmul(jnp.abs(jacobian), jnp.sqrt(diagonal(second)))
        return (matrix, spread**2, jnp.abs(matmul(jacobian, mean))), mass, error

    def block(rows: Data) -> tuple[list[Array], Array, Array]:
        if rows.x is None:
            parts, mass, error = row(None)
            return [rows.weights.sum() * part for part in parts], mass, error
        parts, masses, errors = _once_each(row, rows.x) if is_one_by_one else jax.vmap(row)(rows.x)
        totals = [jnp.tensordot(rows.weights, part, 1) for part in parts]
        return totals, furthest_from_one(masses), errors.max()

    row_elements = p * (p + cut.size)
    if by_row and space.discrete:
        row_elements += node_count(space, query.adaptive) * (cut.size + space.size)
    sums, masses, errors = over_blocks(block, data._replace(y=None), 0 if data.x is None else row_elements)
    matrix, abs_diagonal, drifts = (part.sum(0) for part in sums)
    mass = furthest_from_one(masses)
    if space.discrete:
        # A whole sum is exact, and a support that sums to 1 cannot have moved.
        return Information(matrix, abs_diagonal, verdict(mass, jnp.zeros(()), jnp.zeros(())), mass)
    drift = jnp.max(drifts / jnp.sqrt(abs_diagonal * data.weights.sum() + tiny), initial=0)
    fault = grid_verdict(mass, drift, errors.max())
    if not query.adaptive:
        # A first attempt never blames the model. What it doubts goes to the finer grid.
        fault = jnp.where(fault == Status.OK.value, fault, Status.INEXACT_FISHER.value)
    return Information(matrix, abs_diagonal, fault, mass)
