"""What is asked of the distribution of one value, and normal scores that keep their digits far out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, ndtri

from mmljax.core.spaces import Censored, Counts, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.special import HALF_LOG_2PI
from mmljax.core.typing import PyTree

# A probability with a smaller log than this is near the end of the floats.
LEAST_LOG = -600.0


def complement(log_probability: Array) -> Array:
    """`log(1 - p)`, from `log p`."""
    is_certain = log_probability >= 0
    is_small = log_probability < -math.log(2)
    of_small = jnp.log1p(-jnp.exp(jnp.where(is_small, log_probability, -1)))
    of_large = jnp.log(-jnp.expm1(jnp.where(is_certain | is_small, -1, log_probability)))
    return jnp.where(is_certain, -jnp.inf, jnp.where(is_small, of_small, of_large))


def _depth(log_tail: Array) -> Array:
    """How many standard deviations out a normal's tail has this log-probability."""
    is_far = log_tail < LEAST_LOG
    is_empty = log_tail == -jnp.inf
    # Far out, `z²/2 + log z + 1/z²` is `-log p - ½ log 2π`, to eight digits.
    height = -jnp.where(is_far & ~is_empty, log_tail, LEAST_LOG) - HALF_LOG_2PI
    square = 2 * height - jnp.log(2 * height)
    far = jnp.sqrt(2 * height - jnp.log(square) - 2 / square)
    near = -ndtri(jnp.exp(jnp.where(is_far, -1, log_tail)))
    return jnp.where(is_empty, jnp.inf, jnp.where(is_far, far, near))


class Tails(NamedTuple):
    """`log P(Y ≤ y)` and `log P(Y > y)`. The smaller keeps its digits however small it is."""

    below: Array
    above: Array

    @classmethod
    def of_score(cls, score: Array) -> "Tails":
        return cls(log_ndtr(score), log_ndtr(-score))

    @property
    def score(self) -> Array:
        """The value at which a standard normal has these tails."""
        is_lower = self.below < self.above
        depth = _depth(jnp.where(is_lower, self.below, self.above))
        return jnp.where(jnp.isnan(self.below + self.above), jnp.nan, jnp.where(is_lower, -depth, depth))

    @property
    def swapped(self) -> "Tails":
        return Tails(self.above, self.below)


def just_below(space: Space, y: Array) -> Array:
    """A value whose lower tail is that of `y`, less any mass that `y` itself has."""
    if isinstance(space, Counts):
        return y - 1
    if not isinstance(space, Censored):
        return y
    step = jnp.maximum(jnp.spacing(jnp.abs(y)), jnp.finfo(float).tiny)
    return jnp.where(space.at_censoring_point(y), y - step, y)


class Margin(ABC):
    """The distribution of one number. It lives only inside a trace, and its methods take scalars.

    Attributes:
        space: Its support, or one that holds it.
        is_closed: Whether `tails` is a formula, so that it needs no table or sample.
    """

    space: Space
    is_closed = False

    @abstractmethod
    def log_density(self, y: Array) -> Array: ...

    @abstractmethod
    def tails(self, y: Array) -> Tails:
        """They are NaN if the density does not integrate to 1. They have derivatives in the parameters."""

    @abstractmethod
    def quantile(self, score: Array) -> Array:
        """The least value whose normal score reaches `score`. It has no derivatives."""

    @property
    @abstractmethod
    def hints(self) -> Array:
        """Values near which the density may have a narrow peak."""


class Margins(NamedTuple):
    """Elements of a row whose distributions are computed alike.

    Attributes:
        places: Where they stand in the flattened row.
        at: The margin of the element at `places[index]`, from `(theta, conditions, index)`. The conditions
            are one row of `Likelihood.conditions`, and the index may be traced.
    """

    places: np.ndarray
    at: Callable[[Theta, PyTree, Array], Margin]

    def through(self, restate: Callable[[Theta, PyTree], tuple[Theta, PyTree]]) -> "Margins":
        """The same margins, whose parameters and conditions first pass through `restate`."""
        return self._replace(at=lambda theta, row, index: self.at(*restate(theta, row), index))
