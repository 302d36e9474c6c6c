"""Log-densities for those of NumPyro's families whose own lose their digits where fits often go.

A t tends to the normal, a negative binomial to the Poisson, and a beta-binomial to the binomial. On the way,
NumPyro's formulas subtract ever larger log-gamma functions.
"""

import copy
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution
from numpyro.distributions.util import validate_sample

from mmljax.core.special import HALF_LOG_2PI, log_beta, log_chances, log_rising

NEGATIVE_BINOMIALS = (
    dist.GammaPoisson,
    dist.NegativeBinomial2,
    dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
    # This is the base of `HurdleNegativeBinomial2`. It has the same density, under a private name.
    getattr(dist.conjugate, "_HurdleNegativeBinomial2", dist.NegativeBinomial2),
)
ZERO_INFLATED = (dist.ZeroInflatedProbs, dist.ZeroInflatedLogits, dist.ZeroInflatedPoisson)
HURDLES = (dist.HurdleProbs, dist.HurdleLogits, dist.HurdlePoisson, dist.HurdleGamma, dist.HurdleLogNormal)
# Their densities call that of their `base_dist`.
WRAPPERS = (
    dist.Independent,
    dist.ExpandedDistribution,
    dist.TransformedDistribution,
    *ZERO_INFLATED,
    *HURDLES,
)


def innermost(distribution: Distribution) -> Distribution:
    """A distribution without the wrappers that only repeat it or regroup its axes."""
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _from_logits(logits: Array) -> tuple[Array, Array]:
    logits = jnp.asarray(logits, float)
    return jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)


def log_trial(d: Distribution) -> tuple[Array, Array]:
    """The logs of the chances of success and of failure, from whichever argument the family was given."""
    if isinstance(d, dist.BinomialLogits | dist.GeometricLogits | dist.NegativeBinomialLogits):
        return _from_logits(d.logits)
    if isinstance(d, dist.BinomialProbs | dist.GeometricProbs | dist.NegativeBinomialProbs):
        return log_chances(d.probs)
    return _from_logits(-jnp.log(jnp.asarray(d.rate, float)))


def log_gates(d: dist.ZeroInflatedProbs | dist.HurdleProbs) -> tuple[Array, Array]:
    """`log gate` and `log(1 - gate)`."""
    if isinstance(d, dist.ZeroInflatedLogits | dist.HurdleLogits):
        return _from_logits(d.gate_logits)
    return log_chances(d.gate)


def _times(count: Array, log_chance: Array) -> Array:
    """`count · log_chance`, which is zero for an impossible outcome that never happens."""
    return count * jnp.where((count == 0) & jnp.isneginf(log_chance), 0, log_chance)


def log_t(df: Array, squared_distance: Array, d: int) -> Array:
    """The log-density of a standard t in `d` dimensions."""
    return log_rising(df / 2, d / 2) - d * HALF_LOG_2PI - (df + d) / 2 * jnp.log1p(squared_distance / df)


def _student_t(d: dist.StudentT, value: Array) -> Array:
    return log_t(jnp.asarray(d.df, float), ((value - d.loc) / d.scale) ** 2, 1) - jnp.log(d.scale)


def _multivariate_t(d: dist.MultivariateStudentT, value: Array) -> Array:
    offset = value - d.loc
    root = jnp.broadcast_to(jnp.asarray(d.scale_tril, float), offset.shape + d.event_shape)
    whitened = solve_triangular(root, offset[..., None], lower=True)[..., 0]
    log_volume = jnp.log(jnp.abs(jnp.diagonal(root, axis1=-2, axis2=-1))).sum(-1)
    return log_t(jnp.asarray(d.df, float), (whitened**2).sum(-1), d.event_shape[0]) - log_volume


def _negative_binomial(d: dist.GammaPoisson, value: Array) -> Array:
    size = jnp.asarray(d.concentration, float)
    log_p, log_q = log_trial(d)
    return _times(value, log_p) + size * log_q - log_beta(size, value + 1) - jnp.log(size + value)


def _log_run(a: Array, count: Array, total: Array) -> Array:
    """`log Γ(a + count) - log Γ(a) - count log total`."""
    return log_rising(a, count) + count * jnp.log(a / total)


def _beta_binomial(d: dist.BetaBinomial, value: Array) -> Array:
    a = jnp.asarray(d.concentration1, float)
    b = jnp.asarray(d.concentration0, float)
    n = jnp.asarray(d.total_count, float)
    ways = gammaln(n + 1) - gammaln(value + 1) - gammaln(n - value + 1)
    return ways + _log_run(a, value, a + b) + _log_run(b, n - value, a + b) - log_rising(a + b, n)


# The log of the chance of a zero. Unlike `log_prob(0)`, it keeps its own digits as that chance nears 1.
LOG_ZEROS: dict[type, Callable[..., Array]] = {
    dist.Poisson: lambda d: -jnp.asarray(d.rate, float),
    dist.GeometricProbs: lambda d: log_trial(d)[0],
    dist.GeometricLogits: lambda d: log_trial(d)[0],
    dist.BinomialProbs: lambda d: _times(d.total_count, log_trial(d)[1]),
    dist.BinomialLogits: lambda d: _times(d.total_count, log_trial(d)[1]),
    **dict.fromkeys(NEGATIVE_BINOMIALS, lambda d: d.concentration * log_trial(d)[1]),
}


def _hurdle(d: dist.HurdleProbs, value: Array) -> Array:
    base = innermost(d.base_dist)
    log_gate, log_open = log_gates(d)
    log_nonzero = jnp.log(-jnp.expm1(LOG_ZEROS[type(base)](base)))
    beyond = d.base_dist.log_prob(jnp.where(value == 0, 1, value)) - log_nonzero
    return jnp.where(value == 0, log_gate, log_open + beyond)


DENSITIES: dict[type, Callable[..., Array]] = {
    dist.StudentT: _student_t,
    dist.MultivariateStudentT: _multivariate_t,
    dist.BetaBinomial: _beta_binomial,
    **dict.fromkeys(NEGATIVE_BINOMIALS, _negative_binomial),
}


def accurate(distribution: Distribution) -> Distribution:
    """A copy with the `log_prob` of this module, if there is one. A user's subclass keeps its own."""
    kind = type(distribution)
    twin = copy.copy(distribution)
    density = DENSITIES.get(kind)
    if kind in WRAPPERS:
        twin.base_dist = accurate(twin.base_dist)
    if kind in HURDLES and type(innermost(twin.base_dist)) in LOG_ZEROS:
        density = _hurdle
    if density is not None:
        twin.log_prob = partial(validate_sample(density), twin)  # type: ignore[method-assign]
    return twin if density is not None or kind in WRAPPERS else distribution
