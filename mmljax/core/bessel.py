"""The normaliser and the moments of the von Mises-Fisher distribution.

In R^d its Bessel functions have the order `ν = d/2 - 1`. Each is a power series where `s = √(ν² + κ²)` is
small, and Debye's expansion in `1/s` elsewhere. What would cancel at a large `κ` has been cancelled by hand,
so their derivatives are accurate too.
"""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

# The value of `s` at which the expansions meet. There the first term that each omits is under 1e-14.
SEAM = 25.0
SERIES_TERMS = 41
DEBYE_TERMS = 14

Coefficients = tuple[float, ...]


def _derivative(coefficients: Coefficients) -> Coefficients:
    return tuple(np.polynomial.polynomial.polyder(coefficients).tolist())


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _polynomial(coefficients: Coefficients, z: Array) -> Array:
    """The constant comes first. The derivative is one more polynomial, which keeps compilation short."""
    return jnp.polyval(jnp.asarray(coefficients[::-1], z.dtype), z, unroll=len(coefficients))


@_polynomial.defjvp
def _polynomial_jvp(coefficients: Coefficients, z: tuple[Array], dz: tuple[Array]) -> tuple[Array, Array]:
    return _polynomial(coefficients, *z), _polynomial(_derivative(coefficients), *z) * dz[0]


@cache
def _series(order: float) -> Coefficients:
    """`Γ(ν + 1) (2/κ)^ν I_ν(κ)`, in powers of `(κ / SEAM)²`."""
    k = np.arange(1, SERIES_TERMS)
    return (1.0, *np.cumprod(SEAM**2 / (4 * k * (order + k))).tolist())


@cache
def _debye(order: float) -> Coefficients:
    """`Σ u_k(ν/s) / ν^k`, in powers of `max(ν, SEAM) / s`. The `u_k` are Debye's polynomials."""
    p = Polynomial([0, 1])
    least = max(order, SEAM)
    u = Polynomial([1])
    total = np.zeros(3 * DEBYE_TERMS + 1)
    for k in range(DEBYE_TERMS + 1):
        total[k : 3 * k + 1] += u.coef[k:].astype(float) * (order / least) ** np.arange(2 * k + 1) / least**k
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
    return tuple(total.tolist())


def log_area(d: int) -> float:
    """The log of the area of the unit sphere in R^d."""
    return math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)


def _near(d: int, kappa: Array) -> tuple[Array, Array, Array]:
    series = _polynomial(_series(d / 2 - 1), (kappa / SEAM) ** 2)
    slope = _polynomial(_series(d / 2), (kappa / SEAM) ** 2) / (d * series)
    return log_area(d) + jnp.log(series) - kappa, kappa * slope, 1 - (kappa * slope) ** 2 - (d - 1) * slope


def _far(d: int, kappa: Array) -> tuple[Array, Array, Array]:
    order = d / 2 - 1
    s = jnp.sqrt(order**2 + kappa**2)
    terms = _debye(order)
    z = max(order, SEAM) / s
    total = _polynomial(terms, z)
    first = z * _polynomial(_derivative(terms), z) / total
    second = z**2 * _polynomial(_derivative(_derivative(terms)), z) / total
    # The log-normaliser is `s - κ + rest(s)`. These are `rest` and its first two derivatives.
    rest = (d - 1) / 2 * math.log(2 * math.pi) - order * jnp.log(order + s) + jnp.log(total / jnp.sqrt(s))
    slope = -order / (order + s) - (0.5 + first) / s
    bend = order / (order + s) ** 2 + (0.5 + 2 * first + second - first**2) / s**2
    variance = (order / s) ** 2 / s * (1 + slope) + (kappa / s) ** 2 * bend
    return order**2 / (s + kappa) + rest, kappa / s * (1 + slope), variance


def _cumulant(d: int, kappa: Array, index: int) -> Array:
    kappa = jnp.asarray(kappa, float)
    order = d / 2 - 1
    if order >= SEAM:
        return _far(d, kappa)[index]
    near = kappa < math.sqrt(SEAM**2 - order**2)
    # Masking the inputs keeps the other expansion's overflow out of the gradient.
    small = _near(d, jnp.where(near, kappa, 0))
    large = _far(d, jnp.where(near, SEAM, kappa))
    return jnp.where(near, small[index], large[index])


# This is `log ∫ exp(κ (μ·y - 1)) dy`, over the unit sphere.
log_normaliser = jax.jit(partial(_cumulant, index=0), static_argnums=0)
# This is `A = E[μ·y] = I_(d/2)(κ) / I_(d/2-1)(κ)`.
mean_cosine = jax.jit(partial(_cumulant, index=1), static_argnums=0)
# This is `Var[μ·y] = 1 - A² - (d - 1) A / κ`.
cosine_variance = jax.jit(partial(_cumulant, index=2), static_argnums=0)
