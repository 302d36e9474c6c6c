"""New values of a jointly normal dataset, given those that were observed."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal

from mmljax.core.dataset import Data
from mmljax.core.distributions import of_length
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr.graph import Graph
from mmljax.core.likelihood.base import Forecast, Likelihood
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.series.forecasts import normal_forecast
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates

# New rows may move the fitted rows' means and covariances by this share of their spread, which is rounding.
UNMOVED = 1e-7


def is_gaussian_process(likelihood: Likelihood, x: Covariates) -> bool:
    """Whether the data are one multivariate normal, whose covariance is a function of their covariates."""
    if x is None or not likelihood.has_distribution:
        return False
    example = likelihood.example_distribution(x)
    if type(example) not in {MultivariateNormal, LowRankMultivariateNormal} or example.batch_shape:
        return False
    covariance = Graph(
        lambda theta, x: likelihood.distribution(theta, x).scale_tril, likelihood.example_theta(), x
    )
    return not covariance.downstream(covariance.arguments[1]).isdisjoint(covariance.results)


def is_autoregression(likelihood: Likelihood, x: Covariates) -> bool:
    return likelihood.has_distribution and type(likelihood.example_distribution(x)) is Autoregression


def _with_new_rows(
    likelihood: Likelihood, theta: Theta, data: Data, x: Covariates, count: int
) -> Distribution:
    """The distribution of the observed rows, followed by `count` new ones."""
    total = len(data.y) + count
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), data.x, x)
    distribution = of_length(likelihood.distribution(theta, both), total)
    if distribution.shape() != (total,):
        raise ModelError(
            f"The likelihood describes {distribution.shape()[0]} values, however many rows there are, so it "
            "says nothing of new ones. Take its sizes and its covariates from `x`."
        )
    return distribution


def gaussian_process(likelihood: Likelihood, theta: Theta, data: Data, x: Covariates) -> tuple[Array, Array]:
    """The mean and standard deviation of a new measurement at each row of `x`."""
    mean, prior, gains = _given(likelihood, theta, data, x)
    return mean, jnp.sqrt(jnp.maximum(jnp.diag(prior) - (gains**2).sum(0), 0))


def noisy_process(likelihood: Likelihood, theta: Theta, data: Data, x: Covariates) -> tuple[Array, ...]:
    """Those, and the standard deviation of the process itself, which two measurements at one row share."""
    count = len(jax.tree.leaves(x)[0])
    mean, prior, gains = _given(
        likelihood, theta, data, jax.tree.map(lambda new: jnp.concatenate([new, new]), x)
    )
    explained = (gains[:, :count] ** 2).sum(0)
    variances = (jnp.diag(prior, offset)[:count] - explained for offset in (0, count))
    return mean[:count], *(jnp.sqrt(jnp.maximum(variance, 0)) for variance in variances)


def _given(likelihood: Likelihood, theta: Theta, data: Data, x: Covariates) -> tuple[Array, ...]:
    """The means of new rows given the data, their prior covariance, and a root of what the data take from it.

    The means are NaN if new rows change the old ones' distribution, as covariates scaled by their mean do.
    """
    n = len(data.y)
    fitted = likelihood.distribution(theta, data.x)
    both = _with_new_rows(likelihood, theta, data, x, len(jax.tree.leaves(x)[0]))
    covariance = both.covariance_matrix
    gains = solve_triangular(fitted.scale_tril, covariance[:n, n:], lower=True)
    errors = solve_triangular(fitted.scale_tril, data.y - fitted.mean, lower=True)
    sd = jnp.sqrt(jnp.diag(fitted.covariance_matrix))
    is_unmoved = jnp.all(
        jnp.abs(covariance[:n, :n] - fitted.covariance_matrix) <= UNMOVED * jnp.outer(sd, sd)
    )
    is_unmoved &= _agree(both.mean[:n], fitted.mean, sd)
    return jnp.where(is_unmoved, both.mean[n:] + errors @ gains, jnp.nan), covariance[n:, n:], gains


def _agree(means: Array, others: Array, sd: Array) -> Array:
    return jnp.all(jnp.abs(means - others) <= UNMOVED * (sd + UNMOVED * jnp.abs(means)))


def autoregression(
    likelihood: Likelihood, theta: Theta, data: Data, x: Covariates, steps: int, tail: Array
) -> Forecast:
    """The next values. They are NaN if the new rows of `x` change the means of the old ones."""
    n = len(data.y)
    fitted = of_length(likelihood.distribution(theta, data.x), n)
    # A process with one mean goes on in the same way, whatever length it was given.
    both = fitted if x is None and not fitted.loc.ndim else _with_new_rows(likelihood, theta, data, x, steps)
    order = len(fitted.coefficients)
    if n < order:
        raise ModelError(f"A forecast of order {order} needs {order} values, but the series has {n}.")

    def advance(recent: Array, noise: Array) -> tuple[Array, Array]:
        new = fitted.coefficients @ recent + noise
        return jnp.append(new, recent)[:order], new

    recent = (data.y - fitted.mean)[::-1][:order]
    deviations = jax.lax.scan(advance, recent, jnp.zeros(steps))[1]
    responses = jax.lax.scan(advance, jnp.zeros(order), jnp.eye(1, steps)[0])[1]
    means = jnp.broadcast_to(both.loc, n + steps)
    is_unmoved = _agree(means[:n], fitted.mean, fitted.sd) & _agree(both.sd, fitted.sd, fitted.sd)
    mean = jnp.where(is_unmoved, means[n:] + deviations, jnp.nan)
    return normal_forecast(mean, fitted.sd * jnp.sqrt(jnp.cumsum(responses**2)), tail)
