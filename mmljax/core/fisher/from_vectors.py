"""The Fisher information of vector observations, from a log-likelihood and its support alone."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.distributions import Distribution

from mmljax.core.dataset import Data, over_blocks, tree_take
from mmljax.core.distributions import innermost
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import SAFETY, allowed_error, known_support, verdict
from mmljax.core.fisher.information import Information, Query, Route, furthest_from_one
from mmljax.core.jaxpr.split import SplitDensity
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.linalg import diagonal, matmul
from mmljax.core.quadrature.vectors import is_covered, node_count, outcome_count, sums_over
from mmljax.core.spaces import MAX_CATEGORIES, Categories, Space
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.status import Status
from mmljax.core.typing import Covariates

# The error that is estimated is that of a rule with half the nodes. For a smooth density the rule's own is
# about its square, and at worst, at a jump, it is as large. So a length is never out by a thousandth of a nit
# for each parameter.
HALF_RULE_ERROR = 1e-3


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


def from_vectors(likelihood: Likelihood, query: Query, data: Data) -> Information:
    """The information by a sum or an integral, which is done once if the rows' densities are all alike."""
    theta = query.theta
    example = tree_take(data.x, 0)
    space = known_support(likelihood, example)
    cut = split_vector(likelihood, space, theta, example)
    p = query.tangents.shape[1]
    tiny = jnp.finfo(query.tangents.dtype).tiny

    def row(x: Covariates) -> tuple[tuple[Array, ...], Array, Array]:
        """Its matrix, `abs_diagonal` and the size of its mean score; then its mass and its error."""

        def head(change: Array) -> list[Array]:
            return cut.head(likelihood.layout.displace(theta, change), x)[0]

        _, changes = jvp_columns(head, jnp.zeros(len(query.tangents)), query.tangents)
        jacobian = jax.vmap(lambda column: ravel_pytree(column)[0], axis_size=p)(changes).astype(float)
        integrand = cut.integrand(*cut.head(theta, x))
        total, error = sums_over(known_support(likelihood, x), integrand, query.adaptive)
        matrix = matmul(matmul(jacobian, total.second), jacobian.T)
        jacobian, (mass, mean, second) = jax.lax.stop_gradient((jacobian, total))
        spread = matmul(jnp.abs(jacobian), jnp.sqrt(diagonal(second)))
        return (matrix, spread**2, jnp.abs(matmul(jacobian, mean))), mass, error

    def block(rows: Data) -> tuple[list[Array], Array, Array]:
        if rows.x is None:
            parts, mass, error = row(None)
            return [rows.weights.sum() * part for part in parts], mass, error
        parts, masses, errors = jax.vmap(row)(rows.x)
        return (
            [jnp.tensordot(rows.weights, part, 1) for part in parts],
            furthest_from_one(masses),
            errors.max(),
        )

    by_row = cut.depends_on_row or likelihood.support_varies
    row_elements = p * (p + cut.size) + by_row * node_count(space, query.adaptive) * (cut.size + space.size)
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
