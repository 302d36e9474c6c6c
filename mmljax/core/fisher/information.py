"""What every route to the Fisher information is asked, and what it answers."""

from enum import Enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.linalg import diagonal
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import Status


class Route(Enum):
    """The values are how a report describes each route."""

    FUNCTION = "from the model's `fisher` function"
    OBSERVED = "observed, from the Hessian at the data"
    SCORES = "observed, from the rows' scores"
    FAMILY = "from the family's known matrix"
    SUM = "expected, by summation over the support"
    QUADRATURE = "expected, by quadrature over the support"
    MONTE_CARLO = "expected, by Monte Carlo"
    STEPS = "summed over the steps, each given the observed past"
    MIXED = "exact, of the linear mixed model"
    LINEARISED = "expected, of the nearest linear mixed model"
    EMPTY = "none, as there are no parameters"
    OWN = "the model brings its own code"


class Query(NamedTuple):
    """Where, and in which coordinates, the information is wanted.

    Attributes:
        theta: The parameters.
        tangents: One column for each coordinate: the change in the flattened parameters along it.
        adaptive: Whether quadrature is adaptive. Static.
        key, sampled_at: The Monte Carlo route's random numbers, and the parameters that it draws from.
        draws: How many observations it draws in all, if not its usual number. Static.
    """

    theta: Theta
    tangents: Array
    adaptive: bool
    key: Array
    sampled_at: Theta
    draws: int | None = None


class Information(NamedTuple):
    """The Fisher information, and how far it can be trusted.

    Attributes:
        matrix: `F`, in the query's coordinates.
        abs_diagonal: What its diagonal would be if no terms cancelled. Rounding error is relative to this.
        fault: `Status.OK`, or what the route's own checks found.
        mass: The total probability that the route found, at the row where it is furthest from 1.
        batches: For Monte Carlo, independent estimates of `F`, stacked; else None.
    """

    matrix: Array
    abs_diagonal: Array
    fault: Array
    mass: Array
    batches: Array | None = None


def exact(matrix: Array, abs_diagonal: Array | None = None) -> Information:
    """The answer of a route that has nothing to check."""
    abs_diagonal = jnp.abs(diagonal(matrix)) if abs_diagonal is None else abs_diagonal
    return Information(matrix, abs_diagonal, jnp.asarray(Status.OK.value, int), jnp.ones((), matrix.dtype))


def pulled_back(matrix: Array, basis: Array) -> Information:
    """An exact `matrix`, restated along the columns of `basis`."""
    abs_diagonal = (jnp.sqrt(jnp.abs(diagonal(jax.lax.stop_gradient(matrix)))) @ jnp.abs(basis)) ** 2
    return exact(basis.T @ matrix @ basis, abs_diagonal)


def furthest_from_one(masses: Array) -> Array:
    return masses.ravel()[jnp.argmax(jnp.abs(masses - 1))]


def gram(left: Array, right: Array) -> Array:
    """`Σ left_k right_kᵀ`, for arrays with the coordinates on their first axis and `k` on all the others."""
    others = tuple(range(1, left.ndim))
    return jnp.tensordot(left, right, (others, others))
