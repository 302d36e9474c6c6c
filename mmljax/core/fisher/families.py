"""The Fisher information of a family whose own matrix is known, pulled back to the parameters.

Each family gives its matrix as a sum of squares, `F = Σ weight · d dᵀ`, where `d` is the derivative of a
`value` with respect to the parameters, passed through a `linear` map if there is one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.dataset import Data, over_blocks
from mmljax.core.densities import innermost
from mmljax.core.distributions import is_in_logs, of_length
from mmljax.core.fisher import known
from mmljax.core.fisher.from_support import allowed_error
from mmljax.core.fisher.information import Information, Query, exact, furthest_from_one, gram
from mmljax.core.fisher.squares import Square, Staged, as_staged
from mmljax.core.jaxpr.graph import Graph
from mmljax.core.jaxpr.logs import in_logs, needs_logs
from mmljax.core.likelihood.base import Likelihood, row_form
from mmljax.core.linalg import diagonal
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree

# Probabilities that were rounded to four decimals, or summed in float32, still sum to 1 within this.
SUM_TOLERANCE = 1e-3


class Family(dist.Distribution):
    """A NumPyro distribution that brings its own Fisher information and sampler.

    Beside NumPyro's `support`, `log_prob`, `sample` and `mean`, a subclass defines `fisher_terms`.
    """

    # For counts: whether `log_prob` has the right derivative in the count at zero, where formulas often
    # switch. Unless it does, `solve` has no derivative in such a count.
    smooth_at_zero = False
    # Whether the likelihood of its arguments has one peak for any data. Unless it says so, `log_prob` is read
    # for signs of a mixture or a heavy tail, and those earn every fit its restarts.
    unimodal = False

    def fisher_terms(self) -> Sequence[tuple[Any, ...]]:
        """Pairs `(weight, value)` of functions of the arguments, such that `F = Σ weight · ∇value ∇valueᵀ`.

        A third element is a linear map, through which the derivative of a vector `value` passes first.
        """
        raise NotImplementedError

    def divergence(self, other: dist.Distribution) -> Array | None:
        """The Kullback-Leibler divergence to the distribution `other`, or None if there is no closed form."""
        return None


class _Terms(NamedTuple):
    """The squares of one unit, each as a weight and derivatives, and what may be wrong with its density.

    Attributes:
        mass: The total probability, if it can be off.
        rounding: The error in the log-density, if it can be large.
    """

    added: list[tuple[Array, Array]]
    subtracted: list[tuple[Array, Array]]
    mass: Array | None
    rounding: Array | None


def moves(likelihood: Likelihood, x: Covariates, part: Callable[[dist.Distribution], PyTree]) -> bool:
    """Whether a `part` of the distribution of one unit depends on the parameters."""
    program = Graph(lambda theta, x: part(likelihood.distribution(theta, x)), likelihood.example_theta(), x)
    return not program.downstream(program.arguments[0]).isdisjoint(program.results)


def has_known_matrix(likelihood: Likelihood, x: Covariates) -> bool:
    distribution = likelihood.example_distribution(x)
    if isinstance(innermost(distribution), Family):
        return True
    if not known.has_formula(distribution):
        return False
    return not (known.held_fixed(distribution) and moves(likelihood, x, known.held_fixed))


def _squares(distribution: dist.Distribution) -> Staged:
    if isinstance(distribution, Family):
        return as_staged([Square(*term) for term in distribution.fisher_terms()])
    return known.squares_of(distribution)


def information_along(distribution: Callable[[Array], dist.Distribution], at: Array) -> Array | None:
    """What one scalar draw tells of the number that its `distribution` is made from, if a formula says."""
    inner = innermost(distribution(at))
    if not (isinstance(inner, Family) or known.has_formula(inner)):
        return None

    def squares(at: Array) -> list[Square]:
        staged = _squares(innermost(distribution(at)))
        return staged.formula(staged.inputs)

    def values(change: Array) -> list[ArrayLike]:
        return [square.value for square in squares(at + change[0])]

    _, changes = jvp_columns(values, jnp.zeros(1), jnp.ones((1, 1)))
    terms = _weighted(squares(at), changes, known.untransformed(inner).batch_shape, 1.0)
    return reduce(jnp.subtract, _summed(terms))[0, 0]


def _weighted(
    squares: Sequence[Square], changes: Sequence[Array], batch_shape: tuple[int, ...], factor: ArrayLike
) -> _Terms:
    """The terms of squares whose values have these `changes`, with each weight multiplied by a `factor`."""
    terms = _Terms([], [], None, None)
    for square, change in zip(squares, changes, strict=True):
        change = change if square.linear is None else jax.vmap(square.linear)(change)
        shape = jnp.broadcast_shapes(jnp.shape(square.weight), change.shape[1:])
        shape = shape if len(shape) > len(batch_shape) else batch_shape
        change = jax.vmap(partial(jnp.broadcast_to, shape=shape))(change)
        weight = jnp.asarray(square.weight, float)
        # Where a scale has rounded to 0, the location's weight is infinite and of no use.
        weight = jnp.where(jnp.isinf(weight), 0, jnp.where(weight >= 0, weight, jnp.nan))
        side = terms.subtracted if square.subtracted else terms.added
        side.append((jnp.broadcast_to(factor * weight, shape), change))
    return terms


def _argument_count(likelihood: Likelihood, x: Covariates) -> int:
    distribution = likelihood.example_distribution(x)
    return known.series_length(distribution) * sum(jnp.size(leaf) for leaf in jax.tree.leaves(distribution))


def _unit_terms(likelihood: Likelihood, query: Query, x: Covariates, n: int | None) -> _Terms:
    """Each square's weight and its derivatives along the query's tangents."""
    theta = query.theta
    whole = of_length(likelihood.distribution(theta, x), n)
    inner = innermost(whole)
    staged = _squares(inner)
    is_trusted = type(inner) in known.TRUSTED or isinstance(inner, Family)

    def as_written(theta: Theta, _: None) -> PyTree:
        return _squares(innermost(of_length(likelihood.distribution(theta, x), n))).inputs

    if from_family not in likelihood.cache:
        likelihood.cache[from_family] = not is_in_logs(inner) and needs_logs(as_written, theta, None)
    inputs = partial(in_logs, as_written) if likelihood.cache[from_family] else as_written
    squares = staged.formula(inputs(theta, None) if likelihood.cache[from_family] else staged.inputs)

    def values(change: Array) -> list[ArrayLike]:
        moved = inputs(likelihood.layout.displace(theta, change), None)
        return [square.value for square in staged.formula(moved)]

    _, changes = jvp_columns(values, jnp.zeros(len(query.tangents)), query.tangents)
    base = known.untransformed(inner)
    copies = math.prod(whole.shape()) / math.prod(base.shape())
    factor = copies if is_trusted else jnp.where(known.is_invalid(inner), jnp.nan, copies)
    rounding = None if is_trusted else jax.lax.stop_gradient(known.rounding_error(inner))
    terms = _weighted(squares, changes, base.batch_shape, factor)._replace(rounding=rounding)
    if type(inner) is dist.OrderedLogistic or not isinstance(
        inner, dist.CategoricalProbs | dist.MultinomialProbs
    ):
        return terms
    # These families take their `probs` as they are given, whatever they sum to.
    return terms._replace(mass=furthest_from_one(jnp.sum(jax.lax.stop_gradient(inner.probs), axis=-1)))


def _shared_directions(likelihood: Likelihood, x: Covariates) -> list[bool]:
    """For each added square, whether its derivatives are alike in every row, as a common scale's are."""

    def changes(theta: Theta, x: Covariates) -> list[Array]:
        query = Query(theta, likelihood.layout.embedding(theta)[:, :1], False, jnp.zeros(()), theta)
        return [change for _, change in _unit_terms(likelihood, query, x, None).added]

    program = Graph(changes, likelihood.example_theta(), x)
    by_row = program.downstream(program.arguments[1])
    return [change not in by_row for change in program.results]


def _pooled(terms: _Terms, counts: Array, shared: list[bool]) -> _Terms:
    """The squares of rows that occur so often. One whose derivatives are `shared` becomes a single row's."""

    def pool(weight: Array, change: Array, is_shared: bool = False) -> tuple[Array, Array]:
        return ((weight * counts).sum(-1), change[..., 0]) if is_shared else (weight * counts, change)

    return terms._replace(
        added=[pool(*square, is_shared) for square, is_shared in zip(terms.added, shared, strict=True)],
        subtracted=[pool(*square) for square in terms.subtracted],
    )


def _summed(terms: _Terms) -> list[Array]:
    """The sum of the added squares, and of any subtracted ones."""
    return [
        reduce(jnp.add, [gram(change * weight, change) for weight, change in side])
        for side in (terms.added, terms.subtracted)
        if side
    ]


def _judged(sums: list[Array], masses: Array | None, roundings: Array | None) -> Information:
    added, *subtracted = sums
    information = (
        exact(added - subtracted[0], diagonal(added + subtracted[0])) if subtracted else exact(added)
    )
    if roundings is not None:
        is_rough = roundings.max() > allowed_error(added.dtype)
        return information._replace(fault=jnp.where(is_rough, Status.INEXACT_FISHER.value, information.fault))
    if masses is None:
        return information
    mass = furthest_from_one(masses).astype(information.mass.dtype)
    fault = jnp.where(jnp.abs(mass - 1) > SUM_TOLERANCE, Status.UNNORMALISED.value, information.fault)
    return information._replace(fault=fault, mass=mass)


def from_family(likelihood: Likelihood, query: Query, data: Data) -> Information:
    n = None if likelihood.independent else len(data.weights)

    def block(rows: Data) -> tuple[list[Array], Array | None, Array | None]:
        terms = jax.vmap(lambda x: _unit_terms(likelihood, query, x, n), out_axes=-1)(rows.x)
        roundings = None if terms.rounding is None else jnp.where(rows.weights > 0, terms.rounding, 0)
        shared = [False] * len(terms.added)
        if len(shared) > 1:
            shared = likelihood.fact(_shared_directions, row_form(data.x))
        return _summed(_pooled(terms, rows.weights, shared)), terms.mass, roundings

    if likelihood.independent and data.x is not None:
        row_elements = query.tangents.shape[1] * likelihood.fact(_argument_count, row_form(data.x))
        sums, masses, roundings = over_blocks(block, data._replace(y=None), row_elements)
        return _judged([matrices.sum(0) for matrices in sums], masses, roundings)
    terms = _unit_terms(likelihood, query, data.x, n)
    count = data.weights.sum() if likelihood.independent else 1
    return _judged([count * matrix for matrix in _summed(terms)], terms.mass, terms.rounding)
