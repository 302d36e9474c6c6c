"""What one negative binomial count tells of the log of its size `k`.

The usual sum over the counts is as long as they are large, and cancels near the Poisson limit. In the
family's orthogonal polynomials, the information on `k` is `Σ qʲ B(j, k)/j` over `j ≥ 2`, with
`q = mean/(mean + k)`. Summing under the beta integral leaves one positive integrand:

    ∫ e^(-kt) (-log(1 - qx) - qx)/x dt,    x = 1 - e⁻ᵗ

Over its order of magnitude, that is a smooth function of `k` and of the log of the dispersion, which is the
variance over the mean. So it is integrated once, on a grid, and interpolated by a polynomial in both. Rows
that share a size then cost one short polynomial each, and need no integral.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev
from numpy.polynomial.polynomial import polyder

from mmljax.core.special import polynomial, trigamma_excess

# This many terms in each variable keep ten digits.
TERMS = 28
# Past this log-dispersion, what is left to gain is one exponential in it, to ten digits.
WIDEST = 26.0
# The polynomial is in `u/(u + BEND)`, for a log-dispersion `u`. It converges fastest near this value.
BEND = 8.0
# The integral is over `s = log(eᵗ - 1)`. Beyond these ends, and at this step, the trapezium rule is exact
# to rounding.
NODES = np.arange(-30, 70, 0.25)
# Below this, `-log(1 - z) - z` is summed as a series, of which eight terms keep every digit.
SMALL = 0.01


def _gap(z: np.ndarray, complement: np.ndarray) -> np.ndarray:
    """`-log(1 - z) - z`, from `z` and `1 - z`."""
    return np.where(z < SMALL, sum(z**j / j for j in range(2, 10)), -np.log(complement) - z)


def _by_quadrature(log_dispersions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The information on `log k` over `q² k/(1 + k)`, with a row for each dispersion."""
    rest = np.exp(-log_dispersions)[:, None]
    q = -np.expm1(-log_dispersions)[:, None]
    t = np.logaddexp(0, NODES)
    x = -np.expm1(-t)
    # At a small size the integrand outlasts the nodes. So its limit, times `x`, is integrated by hand.
    limit = _gap(q, rest)
    fading = _gap(q * x, rest + q * np.exp(-t)) - limit * x**2
    integral = (NODES[1] - NODES[0]) * fading @ np.exp(-np.outer(t, sizes))
    return (limit + sizes * (1 + sizes) * integral) / q**2


@cache
def _coefficients() -> np.ndarray:
    """Those of a power of `a`, by row, times a Chebyshev polynomial of `b`. See `size_information`."""
    points = chebyshev.chebpts1(TERMS)
    shares = (1 + points) / 2 * WIDEST / (WIDEST + BEND)
    values = _by_quadrature(BEND * shares / (1 - shares), (1 + points) / (1 - points))
    of_both = chebyshev.chebfit(points, chebyshev.chebfit(points, values.T, TERMS - 1).T, TERMS - 1)
    return np.apply_along_axis(chebyshev.cheb2poly, 0, of_both)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _interpolated(in_a: int, in_b: int, a: Array, b: Array) -> Array:
    """The polynomial, differentiated so many times in each variable."""
    table = chebyshev.chebder(polyder(_coefficients(), in_a), in_b, axis=1)
    basis = jnp.cos(jnp.arccos(b)[..., None] * np.arange(table.shape[1]))
    return polynomial(jnp.unstack(basis @ table.T, axis=-1), a)


@_interpolated.defjvp
def _interpolated_jvp(
    in_a: int, in_b: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Each derivative is one more polynomial, where reverse mode would sum over the rows for every term."""
    along_a = _interpolated(in_a + 1, in_b, *primals) * tangents[0]
    along_b = _interpolated(in_a, in_b + 1, *primals) * tangents[1]
    return _interpolated(in_a, in_b, *primals), along_a + along_b


def size_information(log_odds: Array, size: Array) -> Array:
    """The information on `log size`, at `log_odds = log(mean/size)`."""
    log_dispersion = jax.nn.softplus(log_odds)
    is_wide = log_dispersion > WIDEST
    within = jnp.where(is_wide, WIDEST, log_dispersion)
    # Both variables run from -1 to 1.
    a = 2 * (WIDEST + BEND) / WIDEST * within / (within + BEND) - 1
    b = 1 - 2 / (1 + size)
    information = jax.nn.sigmoid(log_odds) ** 2 * (size / (1 + size)) * _interpolated(0, 0, a, b)
    # The counts tend to a gamma variate, whose information they lack by a power of the dispersion.
    gained = -jnp.expm1(-jnp.minimum(size, 1) * (log_dispersion - within))
    return information + gained * (trigamma_excess(size) - information)
