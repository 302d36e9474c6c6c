"""Logarithms and gamma functions, less the leading terms that would cancel near a limit."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpy.polynomial import chebyshev

HALF_LOG_2PI = math.log(2 * math.pi) / 2
# Within this distance of 1 a logarithm is summed as a series. Beyond it, subtraction loses under 3 digits.
NEAR_ONE = 0.1
# From here on, the asymptotic series of `ψ₁` is good to 1e-14.
ASYMPTOTIC = 12
# A polynomial of this many terms gives the error of Stirling's formula to 1e-15 of itself.
STIRLING_TERMS = 18
# From here on, three terms of Stirling's series keep every digit.
STIRLING_STEPS = 100


def polynomial(coefficients: Sequence[ArrayLike], x: Array) -> Array:
    """The coefficients start with the constant."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def log_gap(excess: Array, ratio: Array) -> Array:
    """`r - 1 - log r`, from `r - 1` and `r`, each of which the caller works out without cancellation."""
    return gap_from_log(excess, jnp.log(jnp.where(jnp.abs(excess) < NEAR_ONE, 1, ratio)))


def gap_from_log(excess: Array, log_ratio: Array) -> Array:
    """`r - 1 - log r`, from `r - 1` and `log r`, for an `r` that may underflow."""
    near = jnp.abs(excess) < NEAR_ONE
    small = jnp.where(near, excess, 0)
    # log r = 2 atanh v.
    v = small / (2 + small)
    series = v * (small - v * v * polynomial([2 / odd for odd in range(3, 15, 2)], v * v))
    return jnp.where(near, series, excess - log_ratio)


def _stirling_coefficients() -> list[float]:
    """Those of `12 x stirling_error(x) - 1` in powers of `3/(x + ½) - 1`, interpolated over `x ≥ 1`."""
    points = chebyshev.chebpts1(STIRLING_TERMS)
    x = 3 / (1 + points) - 0.5
    # The error at z exceeds that at z + 1 by `atanh(t)/t - 1`, where `t = 1/(2z + 1)`.
    t = 1 / (2 * (x[:, None] + np.arange(STIRLING_STEPS)) + 1)
    steps = sum(t ** (odd - 1) / odd for odd in range(41, 1, -2))
    far = x + STIRLING_STEPS
    errors = np.sum(steps, axis=1) + 1 / (12 * far) - 1 / (360 * far**3) + 1 / (1260 * far**5)
    return chebyshev.cheb2poly(chebyshev.chebfit(points, 12 * x * errors - 1, STIRLING_TERMS - 1)).tolist()


_STIRLING = _stirling_coefficients()


def stirling_error(x: Array) -> Array:
    """`log Γ(x) - (x - ½) log x + x - ½ log 2π`, at a fraction of the cost of `gammaln` and its slope."""
    is_small = x < 1
    small = jnp.where(is_small, x, 1)
    step = jnp.where(is_small, (small + 0.5) * jnp.log(1 + 1 / small) - 1, 0)
    x = jnp.where(is_small, x + 1, x)
    return step + (1 + polynomial(_STIRLING, 3 / (x + 0.5) - 1)) / x / 12


def trigamma_excess(x: Array) -> Array:
    """`x² ψ₁(x) - x`, which falls from 1 to ½. It is what a gamma variate tells of the log of its shape."""
    x = x[..., None]
    # ψ₁(z) - 1/z exceeds its value at z + 1 by 1/(z²(z + 1)).
    z = x + np.arange(1, ASYMPTOTIC)
    steps = ((x / z) ** 2 / (z + 1)).sum(-1, keepdims=True) + 1 / (x + 1)
    inverse = 1 / (x + ASYMPTOTIC)
    series = 0.5 + inverse * polynomial([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66], inverse**2)
    return (steps + (x * inverse) ** 2 * series)[..., 0]


def log_rising(x: Array, steps: Array | float) -> Array:
    """`log Γ(x + steps) - log Γ(x) - steps log x`, which tends to zero as `x` grows."""
    growth = steps / x
    log_ratio = jnp.log1p(growth)
    leading = (steps - 0.5) * log_ratio - x * gap_from_log(growth, log_ratio)
    return leading + stirling_error(x + steps) - stirling_error(x)


def log_beta(a: Array, b: Array) -> Array:
    """`log B(a, b)`, whose rounding error grows only with the smaller argument."""
    small = jnp.where(a < b, a, b)
    large = jnp.where(a < b, b, a)
    return gammaln(small) - small * jnp.log(large) - log_rising(large, small)


def log_chances(probs: ArrayLike) -> tuple[Array, Array]:
    """`log p` and `log(1 - p)`. That of an impossible outcome is `-inf`, with a derivative of zero."""
    probs = jnp.asarray(probs, float)
    log_p = jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1, probs)))
    log_q = jnp.where(probs == 1, -jnp.inf, jnp.log1p(-jnp.where(probs == 1, 0, probs)))
    return log_p, log_q
