"""Distributions of counts that are given by the log of their rate, and hold at any predictor."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from mmljax.core.fisher import known, squares
from mmljax.core.margins import families as formulas
from mmljax.core.margins.base import Tails
from mmljax.core.special import log_chances
from mmljax.models.families import LogPoisson, NegativeBinomial, Scalar, Terms

# Beyond a log rate of this size the log-density is a straight line in it, and a fourth power would overflow.
EXTREME = 150.0


class LogNegativeBinomial(NegativeBinomial):
    arg_constraints = {"log_rate": constraints.real, "size": constraints.positive}  # noqa: RUF012
    log_rate: Array

    @property
    def rate(self) -> Array:  # type: ignore[override]
        return jnp.exp(self.log_rate.clip(-EXTREME, EXTREME))

    def log_prob(self, value: Array) -> Array:
        beyond = self.log_rate - self.log_rate.clip(-EXTREME, EXTREME)
        return super().log_prob(value) + beyond * jnp.where(beyond < 0, value, -self.size)

    def fisher_terms(self) -> Terms:
        return squares.negative_binomial(self.log_rate.clip(-EXTREME, EXTREME), self.size)

    def tails(self, value: Array) -> Tails:
        return super().tails(value)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_rate)


class ZeroInflatedPoisson(Scalar):
    """Zero with the probability `inflation`, and otherwise a Poisson count."""

    arg_constraints = {"log_rate": constraints.real, "inflation": constraints.unit_interval}  # noqa: RUF012
    support = constraints.nonnegative_integer
    log_rate: Array
    inflation: Array
    # A zero may be put down to a low rate or to the inflation, and each account can make a peak.
    unimodal = False

    def log_prob(self, value: Array) -> Array:
        log_inflation, log_rest = log_chances(self.inflation)
        as_count = log_rest + LogPoisson(self.log_rate).log_prob(value)
        of_zero = jnp.logaddexp(log_inflation, log_rest - jnp.exp(jnp.minimum(self.log_rate, EXTREME)))
        return jnp.where(value > 0, as_count, of_zero)

    def fisher_terms(self) -> Terms:
        rate = jnp.exp(jnp.minimum(self.log_rate, EXTREME))
        staged = known.squares_of(dist.ZeroInflatedPoisson(self.inflation, rate, validate_args=False))
        return staged.formula(staged.inputs)

    def tails(self, value: Array) -> Tails:
        return formulas.zero_inflated(*log_chances(self.inflation), LogPoisson(self.log_rate).tails(value))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        is_counted = jax.random.uniform(first, sample_shape) >= self.inflation
        return LogPoisson(self.log_rate).sample(second, sample_shape) * is_counted

    @property
    def mean(self) -> Array:
        return (1 - self.inflation) * jnp.exp(self.log_rate)
