"""The Fisher matrices of the families of extremes, each as a sum of squares."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, gammaln
from scipy import special

from mmljax.core.fisher.squares import Square
from mmljax.core.special import polynomial

# Within this distance of the Gumbel limit the closed forms, which divide by the shape's fourth power, would
# lose over four digits. There the terms of their series fall fivefold each, so this many keep eleven.
NEAR_GUMBEL = 0.1
TERMS = 16
# At this shape and below, the density falls too slowly at its upper end for the information to be finite.
LEAST_REGULAR_SHAPE = -0.5

# For an exponential `t`, this is the covariance of `1 - t` and `1 + (1 - t) log t`, and then the variance
# that it leaves in the second.
_COVARIANCE = 1 - np.euler_gamma
_VARIANCE = np.pi**2 / 6


def _gamma_series(count: int) -> np.ndarray:
    """The Taylor coefficients of `Γ(1 + x)`, from those of its logarithmic derivative."""
    of_digamma = np.append(-np.euler_gamma, special.zeta(np.arange(2, count)) * (-1) ** np.arange(count - 2))
    series = np.ones(count)
    for power in range(1, count):
        series[power] = series[:power] @ of_digamma[:power][::-1] / power
    return series


GAMMA_SERIES = _gamma_series(TERMS + 5)


def _series_of_moments() -> np.ndarray:
    """The Taylor coefficients of `_moments`, with a row for each power."""
    shape = np.polynomial.Polynomial([0, 1])
    gamma = np.polynomial.Polynomial(GAMMA_SERIES)
    first = (1 + shape) * gamma
    second = (first - gamma + first.deriv() - _COVARIANCE * first) / _VARIANCE
    rest = (1 + shape) ** 2 * gamma(2 * shape) - first**2 - _VARIANCE * second**2
    return np.transpose([first.coef[2:][:TERMS], second.coef[2:][:TERMS], rest.coef[4:][:TERMS]])


_MOMENTS_SERIES = _series_of_moments()


def _moments(shape: Array) -> Array:
    """How the location's score depends on the two scores of a Weibull variate, and the variance that is left.

    Each is given on the last axis, less its leading terms in the shape and divided by the next power.
    """
    near = jnp.abs(shape) < NEAR_GUMBEL
    series = polynomial(list(_MOMENTS_SERIES), jnp.where(near, shape, 0)[..., None])
    far = jnp.where(near, 1, shape)
    first, doubled = jnp.exp(gammaln(jnp.stack([2 + far, 1 + 2 * far])))
    second = first * (far / (1 + far) + digamma(2 + far) - _COVARIANCE) / _VARIANCE
    rest = (1 + far) ** 2 * doubled - first**2 - _VARIANCE * second**2
    closed = jnp.stack([first - 1 - _COVARIANCE * far, second - far, rest / far**2], -1)
    return jnp.where(near[..., None], series, closed / far[..., None] ** 2)


def extreme_value(loc: Array, scale: Array, shape: Array) -> list[Square]:
    """The weights are NaN where the information is infinite.

    With the exponential variate `t = -log F(y)`, every score is a combination of `1 - t`, `1 + (1 - t) log t`
    and the location's `(1 + shape - t) t^shape`. The squares are those of the three, made uncorrelated.
    """
    loc, scale, shape = jnp.broadcast_arrays(loc, scale, shape)
    is_regular = shape > LEAST_REGULAR_SHAPE
    first, second, rest = jnp.moveaxis(_moments(jnp.where(is_regular, shape, 0)), -1, 0)
    arguments = jnp.stack([loc, jnp.log(scale), shape])

    def square(weight: Array | float, at_zero: float, slope: Array | float, bend: Array | float) -> Square:
        """That of a score, on which the location's has the coefficient `at_zero + slope ξ + bend ξ²`."""
        of_scale = slope + shape * bend
        of_loc = (at_zero + shape * of_scale) / scale
        return Square(
            jnp.where(is_regular, weight, jnp.nan),
            arguments,
            lambda change: of_loc * change[0] - of_scale * change[1] + bend * change[2],
        )

    return [square(1, 1, _COVARIANCE, first), square(_VARIANCE, 0, 1, second), square(rest, 0, 0, 1)]


def pareto_ii(shape: Array, scale: Array) -> list[Square]:
    """Near the exponential limit the first square is that of the mean, and the second fades."""
    return [
        Square(shape / (shape + 2), jnp.log(scale / shape) + jnp.log1p(1 / shape)),
        Square((1 / (shape + 1)) ** 2, jnp.log(shape)),
    ]
