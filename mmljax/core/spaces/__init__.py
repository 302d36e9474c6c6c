"""The spaces in which parameters and observations live, and the functions by which users name them."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.errors import ModelError
from mmljax.core.spaces.base import Binary, Box, Categories, Censored, Counts, Space, is_traced
from mmljax.core.spaces.constrained import Circle, Covariance, Simplex, Sphere
from mmljax.core.spaces.constrained import wrap as wrap
from mmljax.core.spaces.correlations import Correlation
from mmljax.core.spaces.increasing import Ordered
from mmljax.core.typing import AnyArray

Shape = int | Sequence[int]
End = ArrayLike | Sequence[float]

# Every outcome of a categorical support is visited at every row and step.
MAX_CATEGORIES = 100_000


def whole_size(number: SupportsIndex, name: str, least: int) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise ModelError(f"`{name}` must be a fixed integer, not {number!r}.") from None
    if whole < least:
        raise ModelError(f"`{name}` must be at least {least}, not {whole}.")
    return whole


def _shape(shape: Shape) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Sequence) else [shape]
    return tuple(whole_size(length, "shape", 1) for length in lengths)


def _bound(bound: End) -> AnyArray:
    return bound if isinstance(bound, Array) and is_traced(bound) else np.array(bound, float)[()]


def real(shape: Shape = ()) -> Space:
    """Real numbers, or arrays of them."""
    return Box(-np.inf, np.inf, _shape(shape))


def positive(shape: Shape = ()) -> Space:
    """Positive numbers, or arrays of them."""
    return Box(0.0, np.inf, _shape(shape))


def interval(low: End, high: End, shape: Shape = ()) -> Space:
    """Numbers between `low` and `high`. The bounds may be infinite, and may be arrays."""
    low = _bound(low)
    high = _bound(high)
    if not (is_traced(low) or is_traced(high) or np.all(low < high)):
        raise ModelError(f"An interval needs low < high, but got low={low} and high={high}.")
    return Box(low, high, np.broadcast_shapes(_shape(shape), np.shape(low), np.shape(high)))


def simplex(k: int) -> Space:
    """`k` positive numbers that sum to 1. Densities are on the first `k - 1`."""
    return Simplex((whole_size(k, "k", 2),))


def circle() -> Space:
    """An angle in radians. Any real is accepted, and results lie in (-π, π]."""
    return Circle()


def sphere(d: int) -> Space:
    """A unit vector of length `d`. Densities are per unit of surface area."""
    return Sphere((whole_size(d, "d", 2),))


def covariance(d: int) -> Space:
    """A positive-definite `d` by `d` matrix. Densities are on its lower triangle."""
    return Covariance((whole_size(d, "d", 1),) * 2)


def ordered(k: int) -> Space:
    """`k` real numbers in increasing order. Densities are on the numbers themselves."""
    return Ordered((whole_size(k, "k", 1),))


def correlation(d: int) -> Space:
    """A `d` by `d` correlation matrix. Densities are on its strict lower triangle, as `dist.LKJ`'s is."""
    return Correlation((whole_size(d, "d", 2),) * 2)


def binary(shape: Shape = ()) -> Space:
    """An observation that is 0 or 1, or an array of those."""
    return Binary(1, 0, _shape(shape))


def categories(k: int, shape: Shape = ()) -> Space:
    """An observation that is one of the integers 0, ..., `k - 1`, or an array of those."""
    if whole_size(k, "k", 1) > MAX_CATEGORIES:
        raise ModelError(
            f"categories({k}) is past the limit of {MAX_CATEGORIES:,} outcomes in a summed support. Use "
            "counts(upper=...) if the outcomes are ordered, or pass `sample` or `fisher` in place of "
            "`support`."
        )
    return Categories(int(k) - 1, 0, _shape(shape))


def counts(upper: float | AnyArray | None = None) -> Space:
    """An observation that is 0, 1, 2, ..., up to and including `upper` if that is given."""
    if upper is None:
        return Counts()
    if is_traced(upper):
        return Counts(upper)
    if np.ndim(upper) or not upper >= 0 or upper != np.floor(upper):
        raise ModelError(f"`upper` must be one whole number that is not negative, not {upper!r}.")
    return Counts(int(upper) if np.isfinite(upper) else np.inf)


def censored(space: Space, *, low: End | None = None, high: End | None = None) -> Space:
    """A scalar observation from `space` that is recorded as `low` or `high` when it lies beyond them.

    At a censoring point the log-likelihood returns the log-probability of being censored there:

        def log_likelihood(theta, y):
            return -y / theta["mean"] - jnp.where(y < 10, jnp.log(theta["mean"]), 0)

        support = mml.censored(mml.positive(), high=10)
    """
    if not isinstance(space, Box) or space.shape:
        raise ModelError(f"Only a scalar real(), positive() or interval() can be censored, not {space}.")
    if low is None and high is None:
        raise ModelError("censored() needs `low`, `high` or both: the points at which values are censored.")
    interior = interval(space.low if low is None else low, space.high if high is None else high)
    assert isinstance(interior, Box)
    ends = tuple(name for name, end in (("low", low), ("high", high)) if end is not None)
    return Censored(interior.low, interior.high, (), ends)
