"""The Fisher matrices of families of scalars, each as a sum of squares, from arguments of any batch shape.

The catalogue's families and NumPyro's share them. Each square has been completed by hand, so that nothing
cancels as a family nears a limit, such as the t's normal one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma
from jax.typing import ArrayLike
from scipy import special

from mmljax.core.bessel import cosine_variance, mean_cosine
from mmljax.core.fisher.overdispersion import size_information
from mmljax.core.special import polynomial, trigamma_excess
from mmljax.core.typing import PyTree

# Below these degrees of freedom the closed form keeps ten digits, and above them the series keeps eleven.
MANY_DEGREES = 30.0

# Within this distance of 2, differences of `ψ` are Taylor series, whose terms then fall eightfold each.
NEAR_TWO = 0.25
# These are the coefficients of `(ψ(2 + h) - ψ(2))/h`. The first that is left out adds under 1e-16.
DIGAMMA_SERIES = (special.zeta(np.arange(2.0, 22), 2) * (-1) ** np.arange(20)).tolist()


class Square(NamedTuple):
    """One term of a Fisher matrix, `weight · d dᵀ`.

    `d` is the derivative of `value` with respect to the parameters, passed through `linear` if there is one.
    The term is taken from the sum if it is `subtracted`.
    """

    weight: ArrayLike
    value: ArrayLike
    linear: Callable[[Array], Array] | None = None
    subtracted: bool = False


class Staged(NamedTuple):
    """Squares as `formula(inputs)`. The inputs are kept in logs, and the formula needs no such care."""

    inputs: PyTree
    formula: Callable[[PyTree], list[Square]]


def as_staged(squares: list[Square]) -> Staged:
    """With every weight and value as an input."""

    def formula(pairs: list[tuple[Array, Array]]) -> list[Square]:
        return [old._replace(weight=w, value=value) for old, (w, value) in zip(squares, pairs, strict=True)]

    return Staged(
        [(jnp.asarray(old.weight, float), jnp.asarray(old.value, float)) for old in squares], formula
    )


def log_scale(scale: Array) -> Array:
    """A scale that has rounded to 0 no longer moves, and carries no information."""
    return jnp.log(jnp.where(scale > 0, scale, 1.0))


def location_scale(of_location: ArrayLike, of_scale: ArrayLike, loc: Array, scale: Array) -> list[Square]:
    """A family whose location and scale are orthogonal, from its information on each at a scale of 1."""
    # The slope of `1 / scale**2` holds a fourth power, which leaves float64 at a scale of 1e77.
    return [Square(of_location * (1 / scale) ** 2, loc), Square(of_scale, log_scale(scale))]


def gumbel(loc: Array, scale: Array) -> list[Square]:
    return location_scale(1, np.pi**2 / 6, loc - (1 - np.euler_gamma) * scale, scale)


def weibull(shape: Array, scale: Array) -> list[Square]:
    """Minus the log of a Weibull variate is a Gumbel one."""
    return gumbel(-jnp.log(scale), 1 / shape)


def asymmetric_laplace(loc: Array, left: Array, right: Array) -> list[Square]:
    """What the distance from `loc` tells of the scale on each side, and then what the side tells."""
    on_left = left / (left + right)
    on_right = right / (left + right)
    both = jnp.stack(jnp.broadcast_arrays(jnp.log(left) - jnp.log(right), loc), -1)

    def of_side(change: Array) -> Array:
        return change[..., 0] - change[..., 1] * (1 / left + 1 / right)

    return [
        Square(on_left, jnp.log(left)),
        Square(on_right, jnp.log(right)),
        Square(on_left * on_right, both, of_side),
    ]


def gamma(shape: Array, log_mean: Array) -> list[Square]:
    return [Square(trigamma_excess(shape), jnp.log(shape)), Square(shape, log_mean)]


def _df_information(df: Array) -> Array:
    """What one value tells of `log df`, beyond what the scale can account for.

    It is `ν² [¼ψ₁(ν/2) - ¼ψ₁((ν + 1)/2) - (ν + 3)/(2ν(ν + 1)²)]`, which cancels down to `3/(2ν²)`.
    """
    many = df > MANY_DEGREES
    few = jnp.where(many, 1, df)
    inverse = 1 / jnp.where(many, df, 1)
    upper, lower = trigamma_excess(jnp.stack([few, few + 1]) / 2)
    closed = upper - (few**2 * lower + few) / (few + 1) ** 2
    alternating = inverse * polynomial([-1, 3, -17, 155, -2073], inverse**2)
    return jnp.where(many, inverse**2 / 2 * ((3 + inverse) / (1 + inverse) ** 2 + alternating), closed)


def radial_t(df: Array, log_size: Array, d: int) -> list[Square]:
    """What the length of a t variate in `d` dimensions tells of `df`, and of the log of an overall scale."""
    j = np.arange(d)
    each = df[..., None]
    raised = each + j
    # The difference of trigamma functions is taken one dimension at a time, which leaves positive terms.
    of_df = (each / raised) ** 2 * _df_information(raised) + j * (each / raised) / raised / (raised + 1)
    return [
        Square(2 * d * df / (df + d + 2), log_size + jnp.log1p(d / df) / d),
        Square(of_df.sum(-1), jnp.log(df)),
    ]


def student_t(df: Array, loc: Array, scale: Array) -> list[Square]:
    return [Square((df + 1) / (df + 3) * (1 / scale) ** 2, loc), *radial_t(df, log_scale(scale), 1)]


def beta(a: Array, b: Array) -> list[Square]:
    a, b = jnp.broadcast_arrays(a, b)
    total = a + b
    mean = a / total
    rest = b / total
    of_a, of_b, of_total = trigamma_excess(jnp.stack([a, b, total]))
    # The matrix in log(a + b) and log(a/b), with its square completed.
    on_total = of_a + of_b - of_total
    cross = of_a * rest - of_b * mean
    on_odds = a * rest + of_a * rest**2 + of_b * mean**2
    logs = jnp.log(jnp.stack([total, a / b]))
    return [
        Square(on_total, logs, lambda change: change[0] + cross / on_total * change[1]),
        Square(on_odds - cross**2 / on_total, logs[1]),
    ]


def _slopes_from_two(x: Array) -> tuple[Array, Array]:
    """`(ψ(x) - ψ(2))/(x - 2)`, and the same of `ψ₁`."""
    near = jnp.abs(x - 2) < NEAR_TWO
    step = jnp.where(near, x - 2, 0)
    far = jnp.where(near, 1, x)
    of_digamma = (digamma(far) - special.digamma(2)) / (far - 2)
    of_trigamma = ((1 + trigamma_excess(far) / far) / far - DIGAMMA_SERIES[0]) / (far - 2)
    trigamma_series = [power * term for power, term in enumerate(DIGAMMA_SERIES[1:], 2)]
    return (
        jnp.where(near, polynomial(DIGAMMA_SERIES, step), of_digamma),
        jnp.where(near, polynomial(trigamma_series, step), of_trigamma),
    )


def kumaraswamy(a: Array, b: Array) -> list[Square]:
    """`yᵃ` is Beta(1, b), so the matrix in the logs of `a` and `b` depends on `b` alone."""
    (of_digamma, of_next), (of_trigamma, _) = _slopes_from_two(jnp.stack([b, b + 1]))
    on_a = 1 + b * of_digamma * ((b - 2) * of_digamma) - b * of_trigamma
    cross = -b * of_next
    logs = jnp.log(jnp.stack(jnp.broadcast_arrays(a, b)))
    return [
        Square(1.0, logs, lambda change: change[1] + cross * change[0]),
        Square(on_a - cross**2, logs[0]),
    ]


def von_mises_fisher(d: int, mu: Array, kappa: Array) -> list[Square]:
    """`mu` is an angle or a unit vector."""
    return [Square(kappa * mean_cosine(d, kappa), mu), Square(cosine_variance(d, kappa), kappa)]


def bernoulli(log_p: Array, log_q: Array) -> list[Square]:
    """From the logs of the chances of its two outcomes."""
    return [Square(jnp.exp(log_p + log_q), log_p - log_q)]


def geometric(log_p: Array, log_q: Array) -> list[Square]:
    """From the logs of the chances of success and of failure."""
    return [Square(jnp.exp(log_q), log_p - log_q)]


def negative_binomial(log_mean: Array, size: Array) -> list[Square]:
    log_odds = log_mean - jnp.log(size)
    return [
        Square(size * jax.nn.sigmoid(log_odds), log_mean),
        Square(size_information(log_odds, size), jnp.log(size)),
    ]
