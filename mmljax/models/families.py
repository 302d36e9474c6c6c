"""Distributions whose densities and Fisher information keep their digits at extreme parameters.

Near a limit, such as a gamma distribution's normal one, the leading terms of a log-density cancel. So it is
written with what is left of the logarithm and of the gamma functions once those terms are taken out. For
counts that follows Loader (2000), "Fast and accurate computation of binomial probabilities". Each Fisher
matrix is a sum of squares, so no difference of terms is taken there either.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, xlog1py
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from mmljax.core.densities import log_t
from mmljax.core.distributions import draw
from mmljax.core.fisher import squares
from mmljax.core.fisher.families import Family
from mmljax.core.margins import families as formulas
from mmljax.core.margins.base import Tails
from mmljax.core.margins.incomplete import beta_tails, gamma_tails
from mmljax.core.rounding import intervals, tails
from mmljax.core.special import HALF_LOG_2PI, gap_from_log, log_chances, log_gap, stirling_error

Terms = Sequence[tuple[Any, ...]]


class Scalar(Family):
    """The distribution of one number. Its arguments are scalars, in the order of `arg_constraints`."""

    unimodal = True

    def __init__(self, *arguments: ArrayLike) -> None:
        for name, value in zip(self.arg_constraints, arguments, strict=True):
            setattr(self, name, jnp.asarray(value, float))
        # The model's spaces have checked the arguments, and its support checks the data.
        super().__init__(validate_args=False)


def at_zero(shape: Array, log_constant: Array) -> Array:
    """The limit at `y = 0` of the log of the density `constant · y^(shape - 1)`."""
    return jnp.where(shape == 1, log_constant, jnp.where(shape > 1, -jnp.inf, jnp.inf))


def log_peak(shape: Array) -> Array:
    """The log of the greatest density of the log of a gamma variate."""
    return jnp.log(shape) / 2 - HALF_LOG_2PI - stirling_error(shape)


class Gamma(Scalar):
    arg_constraints = {"concentration": constraints.positive, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.positive
    concentration: Array
    scale: Array

    def log_prob(self, value: Array) -> Array:
        shape = self.concentration
        y = jnp.where(value > 0, value, 1)
        inside = log_peak(shape) - self._deviance(y) - jnp.log(y)
        return jnp.where(value > 0, inside, at_zero(shape, -jnp.log(self.scale)))

    def tails(self, value: Array) -> Tails:
        return gamma_tails(self.concentration, value / self.scale)

    def fisher_terms(self) -> Terms:
        return squares.gamma(self.concentration, jnp.log(self.mean))

    def divergence(self, other: Distribution) -> Array | None:
        if not isinstance(other, Gamma):
            return None
        peak, slope = jax.value_and_grad(log_peak)(self.concentration)
        tangent = peak + slope * (other.concentration - self.concentration)
        return tangent - log_peak(other.concentration) + other._deviance(self.mean)

    def _deviance(self, y: Array) -> Array:
        return self.concentration * log_gap((y - self.mean) / self.mean, y / self.mean)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.scale * jax.random.gamma(key, self.concentration, sample_shape)

    @property
    def mean(self) -> Array:
        return self.concentration * self.scale


class Weibull(Scalar):
    arg_constraints = {"concentration": constraints.positive, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.positive
    concentration: Array
    scale: Array

    def log_prob(self, value: Array) -> Array:
        shape = self.concentration
        y = jnp.where(value > 0, value, self.scale)
        z = shape * jnp.log(y / self.scale)
        inside = jnp.log(shape) - jnp.log(y) + z - jnp.exp(z)
        return jnp.where(value > 0, inside, at_zero(shape, -jnp.log(self.scale)))

    def fisher_terms(self) -> Terms:
        return squares.weibull(self.concentration, self.scale)

    def log_interval(self, low: Array, high: Array) -> Array:
        return intervals.weibull(self, low, high)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.scale * jnp.exp(-jax.random.gumbel(key, sample_shape) / self.concentration)

    @property
    def mean(self) -> Array:
        return self.scale * jnp.exp(gammaln(1 + 1 / self.concentration))


class InverseGaussian(Scalar):
    """`InverseGaussian(mean, shape)`, whose variance is `mean³/shape`. Both are in the units of the value."""

    arg_constraints = {"loc": constraints.positive, "concentration": constraints.positive}  # noqa: RUF012
    support = constraints.positive
    loc: Array
    concentration: Array

    def log_prob(self, value: Array) -> Array:
        y = jnp.where(value > 0, value, self.loc)
        precision = self.concentration / y
        deviance = precision * ((y - self.loc) / self.loc) ** 2
        inside = (jnp.log(precision) - deviance) / 2 - jnp.log(y) - HALF_LOG_2PI
        return jnp.where(value > 0, inside, -jnp.inf)

    def fisher_terms(self) -> Terms:
        return [(self.concentration / self.loc, jnp.log(self.loc)), (0.5, jnp.log(self.concentration))]

    def divergence(self, other: Distribution) -> Array | None:
        if not isinstance(other, InverseGaussian):
            return None
        shape = self.concentration
        of_shape = log_gap((other.concentration - shape) / shape, other.concentration / shape)
        return (of_shape + other.concentration / self.loc * ((self.loc - other.loc) / other.loc) ** 2) / 2

    def log_interval(self, low: Array, high: Array) -> Array:
        log_tails = partial(tails.inverse_gaussian, self.loc, self.concentration)
        inside = jnp.minimum(self.loc, self.concentration)
        return tails.from_tails(log_tails, self.log_prob, (low, high), (0, jnp.inf), inside)

    def cdf(self, value: Array) -> Array:
        return jnp.exp(self.log_interval(jnp.zeros(()), value))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """The deviance is chi-squared, and either value that has it is taken with its own chance."""
        first, second = jax.random.split(key)
        half = jax.random.normal(first, sample_shape) ** 2 * self.loc / self.concentration / 2
        ratio = 1 + half + jnp.sqrt(half) * jnp.sqrt(2 + half)
        is_above = jax.random.uniform(second, sample_shape) * (1 + ratio) < 1
        return self.loc * jnp.where(is_above, ratio, 1 / ratio)

    @property
    def mean(self) -> Array:
        return self.loc


class StudentT(Scalar):
    arg_constraints = {  # noqa: RUF012
        "loc": constraints.real,
        "scale": constraints.positive,
        "df": constraints.positive,
    }
    support = constraints.real
    loc: Array
    scale: Array
    df: Array
    unimodal = False

    def log_prob(self, value: Array) -> Array:
        return log_t(self.df, ((value - self.loc) / self.scale) ** 2, 1) - jnp.log(self.scale)

    def tails(self, value: Array) -> Tails:
        return formulas.student_t(self.df, (value - self.loc) / self.scale)

    def fisher_terms(self) -> Terms:
        return squares.student_t(self.df, self.loc, self.scale)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.loc + self.scale * jax.random.t(key, self.df, sample_shape)

    @property
    def mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)


class Beta(Scalar):
    arg_constraints = {"a": constraints.positive, "b": constraints.positive}  # noqa: RUF012
    support = constraints.unit_interval
    a: Array
    b: Array

    def log_prob(self, value: Array) -> Array:
        a = self.a
        b = self.b
        total = a + b
        interior = (value > 0) & (value < 1)
        y = jnp.where(interior, value, 0.5)
        mean = a / total
        rest = b / total
        # This is y - mean, with its digits at both ends of the interval.
        excess = y * rest - (1 - y) * mean
        deviance = a * log_gap(excess / mean, y / mean) + b * log_gap(-excess / rest, (1 - y) / rest)
        peak = jnp.log(a * rest) / 2 - HALF_LOG_2PI
        peak += stirling_error(jnp.stack([total, a, b])) @ np.array([1.0, -1, -1])
        end = jnp.where(value > 0, at_zero(b, jnp.log(a)), at_zero(a, jnp.log(b)))
        return jnp.where(interior, peak - deviance - jnp.log(y * (1 - y)), end)

    def tails(self, value: Array) -> Tails:
        return beta_tails(self.a, self.b, value, 1 - value)

    def fisher_terms(self) -> Terms:
        return squares.beta(self.a, self.b)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.beta(key, self.a, self.b, sample_shape)

    @property
    def mean(self) -> Array:
        return self.a / (self.a + self.b)


def _poisson_peak(y: Array) -> Array:
    """The log of the Poisson probability of `y` at the rate `y`."""
    safe = jnp.where(y > 0, y, 1)
    return jnp.where(y > 0, -stirling_error(safe) - jnp.log(safe) / 2 - HALF_LOG_2PI, 0)


def _deviance(y: Array, rate: Array) -> Array:
    """`y log(y/rate) + rate - y`."""
    safe = jnp.where(y > 0, y, 1)
    return jnp.where(y > 0, safe * log_gap((rate - safe) / safe, rate / safe), rate)


class Poisson(Scalar):
    arg_constraints = {"rate": constraints.positive}  # noqa: RUF012
    support = constraints.nonnegative_integer
    smooth_at_zero = True
    rate: Array

    def log_prob(self, value: Array) -> Array:
        # It adds nothing but the slope in the count, which the formula for a count of zero lacks.
        log_rate = jnp.log(jnp.where(self.rate > 0, self.rate, 1))
        slope = jnp.where(value > 0, 0, value) * (log_rate + np.euler_gamma)
        return _poisson_peak(value) - _deviance(value, self.rate) + slope

    def tails(self, value: Array) -> Tails:
        return formulas.poisson(self.rate, value)

    def fisher_terms(self) -> Terms:
        return [(self.rate, jnp.log(self.rate))]

    def divergence(self, other: Distribution) -> Array | None:
        return _deviance(self.rate, other.rate) if isinstance(other, Poisson) else None

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return draw(dist.Poisson(jnp.broadcast_to(self.rate, sample_shape), validate_args=False), key)

    @property
    def mean(self) -> Array:
        return self.rate

    @property
    def variance(self) -> Array:
        return self.rate


class LogPoisson(Poisson):
    """A Poisson given by the log of its rate, which stays right where the rate itself underflows."""

    arg_constraints = {"log_rate": constraints.real}  # noqa: RUF012
    log_rate: Array

    @property
    def rate(self) -> Array:  # type: ignore[override]
        return jnp.exp(self.log_rate)

    def log_prob(self, value: Array) -> Array:
        # A count of zero at no exposure is certain, and `0 · -inf` must not spoil that.
        log_rate = jnp.where((value == 0) & jnp.isneginf(self.log_rate), 0, self.log_rate)
        count = jnp.where(value > 0, value, 1)
        gap = gap_from_log((self.rate - count) / count, log_rate - jnp.log(count))
        of_zero = value * (log_rate + np.euler_gamma) - self.rate
        return jnp.where(value > 0, _poisson_peak(value) - count * gap, of_zero)

    def tails(self, value: Array) -> Tails:
        return formulas.poisson(self.rate, value)

    def fisher_terms(self) -> Terms:
        return [(self.rate, self.log_rate)]

    def divergence(self, other: Distribution) -> Array | None:
        if not isinstance(other, LogPoisson):
            return super().divergence(other)
        change = other.log_rate - self.log_rate
        near = jnp.abs(change) < 1
        small = jnp.where(near, change, 0)
        far = other.rate - self.rate * (1 + change)
        return jnp.where(near, self.rate * gap_from_log(jnp.expm1(small), small), far)


class Geometric(Scalar):
    arg_constraints = {"p": constraints.unit_interval}  # noqa: RUF012
    support = constraints.nonnegative_integer
    p: Array

    def log_prob(self, value: Array) -> Array:
        return jnp.log(self.p) + xlog1py(value, -self.p)

    def tails(self, value: Array) -> Tails:
        return formulas.geometric(jnp.log1p(-self.p), value)

    def fisher_terms(self) -> Terms:
        return squares.geometric(*log_chances(self.p))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.floor(jax.random.exponential(key, sample_shape) / -jnp.log1p(-self.p))

    @property
    def mean(self) -> Array:
        return (1 - self.p) / self.p


class NegativeBinomial(Scalar):
    arg_constraints = {"rate": constraints.positive, "size": constraints.positive}  # noqa: RUF012
    support = constraints.nonnegative_integer
    rate: Array
    size: Array

    def log_prob(self, value: Array) -> Array:
        mean = self.rate
        size = self.size
        y = jnp.where(value > 0, value, 1)
        total = size + mean
        of_size = size * log_gap((value - mean) / total, (size + value) / total)
        of_count = y * log_gap(size / total * (mean - y) / y, mean / y * ((size + y) / total))
        spread = stirling_error(size + y) - stirling_error(size) + jnp.log(size / (size + y)) / 2
        return jnp.where(value > 0, _poisson_peak(y) + spread - of_count, -mean * (size / total)) - of_size

    def tails(self, value: Array) -> Tails:
        return formulas.negative_binomial(self.rate, self.size, value)

    def fisher_terms(self) -> Terms:
        return squares.negative_binomial(jnp.log(self.rate), self.size)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        rate = self.rate * jax.random.gamma(first, self.size, sample_shape) / self.size
        return draw(dist.Poisson(rate, validate_args=False), second)

    @property
    def mean(self) -> Array:
        return self.rate
