"""Choosing the route to the Fisher information, and the routes by Hessian, Monte Carlo and a function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.dataset import Data, over_blocks, padded_size
from mmljax.core.errors import ModelError
from mmljax.core.fisher.families import from_family, has_known_matrix
from mmljax.core.fisher.from_support import from_support, is_integrable
from mmljax.core.fisher.from_vectors import from_vectors, vector_route
from mmljax.core.fisher.information import Information, Query, Route, exact, gram, pulled_back
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.linalg import diagonal
from mmljax.core.quadrature.integrand import is_summed_whole
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.spaces.record import Record
from mmljax.core.status import Status
from mmljax.core.typing import Covariates

# The spread of this many independent estimates gives the Monte Carlo error.
BATCHES = 32
# This many observations are drawn in all, which leaves an error of about 0.01 nit in a small model's length.
DRAWS = 2**16
# For a model of dependent data, this many whole datasets are drawn.
DATASETS = 2**13
# A mean score this many standard errors from zero is not chance.
MISMATCH = 7.0
# The matrix is far from singular only with many more draws than parameters.
DRAWS_PER_PARAMETER = 32


def observed_information(likelihood: Likelihood, theta: Theta, tangents: Array, data: Data) -> Array:
    """Minus the Hessian along the columns of `tangents`, which are changes in the flattened values."""
    p = tangents.shape[1]

    def cost(z: Array) -> Array:
        return -likelihood.total(likelihood.layout.displace(theta, tangents @ z), data, row_elements=p)

    _, hessian = jvp_columns(jax.grad(cost), jnp.zeros(p), jnp.eye(p))
    return (hessian + hessian.T) / 2


def observed(likelihood: Likelihood, query: Query, data: Data) -> Information:
    """The Hessian is taken in the user's coordinates, so it is not invariant to restating the model."""
    if data.y is None:
        raise ModelError('With fisher="observed" the information depends on the data. Pass `y`.')
    matrix = observed_information(likelihood, query.theta, likelihood.layout.embedding(query.theta), data)
    return pulled_back(matrix, likelihood.layout.coordinates(query.theta, query.tangents))


def from_scores(likelihood: Likelihood, query: Query, data: Data) -> Information:
    """The sum of the outer products of the rows' scores, as in Berndt, Hall, Hall and Hausman (1974)."""
    tangents = query.tangents

    def block(rows: Data) -> Array:
        def log_probs(change: Array) -> Array:
            return likelihood.log_probs(likelihood.layout.displace(query.theta, change), rows)

        _, scores = jvp_columns(log_probs, jnp.zeros(len(tangents)), tangents)
        return gram(scores * rows.weights, scores)

    return exact(over_blocks(block, data, tangents.shape[1]).sum(0))


def from_sample(likelihood: Likelihood, query: Query, data: Data) -> Information:
    """The information by Monte Carlo, from fixed random numbers that are not differentiated.

    Importance weights carry the derivative of the distribution, which is right for discrete draws too.
    """
    tangents = query.tangents
    n = len(data.weights)
    p = tangents.shape[1]
    source = jax.lax.stop_gradient(query.sampled_at)
    # A table's row carries information only in the cells that were observed.
    is_table = likelihood.independent and isinstance(likelihood.support_of_rows(data.x), Record)
    missing = jnp.isnan(data.y) if is_table and data.y is not None else None
    by_row = likelihood.independent and (data.x is not None or missing is not None)
    wanted = query.draws or (DRAWS if likelihood.independent else DATASETS)
    draws = max(wanted, DRAWS_PER_PARAMETER * p) // BATCHES
    if by_row:
        draws = max(1, draws // (n if query.draws else padded_size(n)))

    def draw(key: Array, x: Covariates, missing: Array | None) -> tuple[Array, Array]:
        y = jax.lax.stop_gradient(likelihood.draw(key, source, x, n).astype(float))
        y = y if missing is None else jnp.where(missing, jnp.nan, y)

        def displaced(change: Array) -> Array:
            return likelihood.log_prob(likelihood.layout.displace(query.theta, change), y, x)

        value, score = jax.value_and_grad(displaced)(jnp.zeros(len(tangents)))
        return jnp.exp(value - jax.lax.stop_gradient(likelihood.log_prob(source, y, x))), score @ tangents

    def total(importance: Array, scores: Array, weights: Array) -> tuple[Array, ...]:
        """Weighted sums over draws: of the score's outer product, of 1, of the score, and of its square."""
        share = importance * weights / draws
        weighted = share * scores
        return gram(weighted, scores), share.sum(), weighted.sum((1, 2)), (weighted**2).sum((1, 2))

    def batch(key: Array) -> tuple[Array, ...]:
        def row(index: Array, missing: Array | None, x: Covariates) -> tuple[Array, Array]:
            keys = jax.random.split(jax.random.fold_in(key, index), draws)
            return jax.vmap(draw, (0, None, None), -1)(keys, x, missing)

        if not by_row:
            importance, scores = row(jnp.asarray(0), None, data.x)
            return total(importance[:, None], scores[..., None], count)

        def block(rows: Data) -> tuple[Array, ...]:
            indexes, gaps = rows.y
            return total(*jax.vmap(row, out_axes=-1)(indexes, gaps, rows.x), rows.weights)

        parts = over_blocks(block, data._replace(y=(jnp.arange(n), missing)), 4 * draws * (p + 1))
        return tuple(part.sum(0) for part in parts)

    count = data.weights.sum() if likelihood.independent else jnp.ones(())
    # A checkpoint saves its arguments, and JAX cannot lower a `cond` that saves a typed key.
    recomputed = jax.checkpoint(lambda bits: batch(jax.random.wrap_key_data(bits)))
    keys = jax.random.key_data(jax.random.split(query.key, BATCHES))
    batches, mass, mean, variance = jax.lax.map(recomputed, keys)
    # Dividing by the mean weight removes the part of the gradient's noise that all the draws share.
    batches = batches * (count / mass.mean())
    matrix = batches.mean(0)
    mismatch = jnp.any(jnp.abs(mean.sum(0)) > MISMATCH * jnp.sqrt(variance.sum(0)))
    fault = jnp.where(mismatch, Status.SAMPLER_MISMATCH.value, Status.OK.value).astype(int)
    return Information(matrix, diagonal(matrix), fault, jnp.ones(()), batches)


def choose_route(likelihood: Likelihood, x: Covariates) -> Route:
    """The route of a likelihood that declares none, for units with covariates like `x`."""
    if likelihood.has_distribution and has_known_matrix(likelihood, x):
        return Route.FAMILY
    space = likelihood.support_of_unit(x)
    if likelihood.independent and is_integrable(space):
        return Route.SUM if is_summed_whole(space) else Route.QUADRATURE
    if route := vector_route(likelihood, space, x):
        return route
    if likelihood.has_sampler:
        return Route.MONTE_CARLO
    if not likelihood.layout.spaces:
        return Route.EMPTY
    if space is None and likelihood.independent:
        raise ModelError(
            "The Fisher information is an expectation over possible data, so the model must say what data "
            "are possible. Pass `support` (the space of one observation, such as mml.real()), `sample` or "
            "`fisher`."
        )
    what = f"observations in {space}" if likelihood.independent else "dependent data"
    raise ModelError(
        f"Quadrature does not reach {what}. "
        'Pass `sample`, for Monte Carlo, or `fisher`: a function, or "observed".'
    )


def _over_support(likelihood: Likelihood, query: Query, data: Data) -> Information:
    rule = from_support if is_integrable(likelihood.support_of_rows(data.x)) else from_vectors
    return rule(likelihood, query, data)


def _from_function(likelihood: Likelihood, query: Query, data: Data) -> Information:
    def matrix(x: Covariates) -> Array:
        return likelihood.given_fisher(query.theta, x, len(data.weights))

    def block(rows: Data) -> Array:
        return jnp.tensordot(rows.weights, jax.vmap(matrix)(rows.x), 1)

    if not likelihood.independent:
        total = matrix(data.x)
    elif data.x is None:
        total = data.weights.sum() * matrix(None)
    else:
        total = over_blocks(block, data, likelihood.layout.size**2).sum(0)
    return pulled_back(total, likelihood.layout.coordinates(query.theta, query.tangents))


RULES: dict[Route, Callable[[Likelihood, Query, Data], Information]] = {
    Route.FUNCTION: _from_function,
    Route.OBSERVED: observed,
    Route.SCORES: from_scores,
    Route.FAMILY: from_family,
    Route.SUM: _over_support,
    Route.QUADRATURE: _over_support,
    Route.MONTE_CARLO: from_sample,
    Route.EMPTY: lambda likelihood, query, data: exact(jnp.zeros((0, 0))),
}
