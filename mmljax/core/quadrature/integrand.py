"""The moments of the score, summed over weighted nodes, a finite support or censoring points."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mmljax.core.spaces import Categories, Censored, Counts, Space

# Up to this many crossing values, forward differentiation is the cheaper way to a score.
FEW_VALUES = 8


# A support of up to this many counts is summed whole.
WHOLE_SUM = 128
# Up to this many outcomes are summed one by one, which keeps the rows as the axis that is vectorised.
UNROLLED = 3


class Moments(NamedTuple):
    """`∫ f`, `∫ f s` and `∫ f s sᵀ`, for the score `s`."""

    mass: Array
    mean: Array
    second: Array

    def plus(self, other: "Moments") -> "Moments":
        return jax.tree.map(jnp.add, self, other)


@dataclass(frozen=True)
class Integrand:
    """One observation's density, and its score with respect to a few values.

    Attributes:
        function: From `y` to the log-density, which carries no derivatives.
        score: From `y` to the log-density and the score.
        hints: Numbers in the density's formula, which may be where its narrow peaks are.
        size: The length of the score.
        margins: From `y` to values that must stay positive, if the density may end where one does not.
    """

    function: Callable[[Array], Array]
    score: Callable[[Array], tuple[Array, Array]]
    hints: Array
    size: int
    margins: Callable[[Array], Array] | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.hints.dtype

    def log_density(self, ys: Array) -> Array:
        """The log-density by which nodes are placed. It is -inf where it is not a number."""
        values = jax.vmap(self.function)(ys)
        return jnp.where(values < jnp.inf, values, -jnp.inf)

    def summary(self, probability: Array, scores: Array) -> Array:
        """The sums over nodes on which an adaptive rule is judged. The first is the mass."""
        return probability @ jnp.hstack([jnp.ones((len(scores), 1)), scores, scores**2])

    def scale(self, summary: Array) -> Array:
        """The size to which an error in each of those sums is compared."""
        variance = jnp.abs(summary[1 + self.size :])
        return jnp.concatenate([jnp.ones(1), jnp.sqrt(variance), variance])

    def terms(self, ys: Array, weights: ArrayLike) -> tuple[Array, Array]:
        """Each node's probability and score, both zero where the node counts for nothing."""
        log_density, scores = jax.vmap(self.score)(ys)
        return masked(log_density, scores, weights)


def least_log_probability(dtype: np.dtype) -> float:
    return math.log(jnp.finfo(dtype).tiny) / 2


def masked(log_density: Array, scores: Array, weights: ArrayLike = 1.0) -> tuple[Array, Array]:
    """A rare outcome may hold all the information, so it counts until its derivatives could overflow."""
    floor = least_log_probability(scores.dtype)
    # A likelihood that grows without limit must give a mass that is huge, and not NaN.
    probability = jnp.exp(jnp.where(log_density > -floor, -floor, log_density)) * weights
    live = (jnp.abs(probability) > math.exp(floor)) & jnp.isfinite(scores).all(-1)
    return jnp.where(live, probability, 0), jnp.where(live[..., None], scores, 0)


def moments(probability: Array, scores: Array) -> Moments:
    columns = jnp.hstack([jnp.ones((len(scores), 1), scores.dtype), scores]).T
    sums = (probability * columns) @ columns.T
    return Moments(sums[0, 0], sums[0, 1:], sums[1:, 1:])


def is_summed_whole(space: Space | None) -> TypeGuard[Counts]:
    if not isinstance(space, Counts) or not all(isinstance(end, int) for end in (space.lower, space.upper)):
        return False
    return isinstance(space, Categories) or space.upper - space.lower < WHOLE_SUM


def outcomes(space: Counts, dtype: DTypeLike) -> np.ndarray:
    dtype = jnp.result_type(int) if isinstance(space, Categories) else dtype
    return np.arange(space.lower, space.upper + 1, dtype=dtype)


def whole_sum(space: Counts, integrand: Integrand) -> Moments:
    """Every outcome counts, however rare: with separated data the rare one holds all the information."""
    dtype = integrand.dtype
    ys = outcomes(space, dtype)
    floor = least_log_probability(dtype)
    if integrand.size > FEW_VALUES:
        # This is differentiated in reverse, where an impossible outcome must be masked at its input.
        values = integrand.log_density(jnp.asarray(ys))
        possible = values > floor
        safe = jnp.where(possible, ys, jnp.asarray(ys)[jnp.argmax(values)])
        return moments(*integrand.terms(safe, possible))
    if len(ys) > UNROLLED:
        return moments(*integrand.terms(jnp.asarray(ys), 1.0))
    terms = [masked(*integrand.score(jnp.asarray(y))) for y in ys]
    parts = [Moments(f, f * s, f * s[:, None] * s) for f, s in terms]
    return jax.tree.map(lambda *values: sum(values[1:], values[0]), *parts)


def atoms(space: Space, integrand: Integrand) -> tuple[Array, Array]:
    """The probabilities and scores of the censoring points."""
    ends = [getattr(space, end) for end in space.ends] if isinstance(space, Censored) else []
    return integrand.terms(jnp.asarray(ends, integrand.dtype), 1.0)
