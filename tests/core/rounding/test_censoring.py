"""The likelihood of an interval, against SciPy's distribution functions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats as jstats
from scipy import stats

import mmljax as mml
from mmljax.core.rounding.censoring import of_intervals

INF = np.inf
ENDS = np.array(
    [[1.5, 1.5], [1.5, INF], [-INF, 1.5], [0, 1.5], [0.5, 3], [0, INF], [-INF, INF], [3, 3 + 1e-3], [9, INF]]
)
CLOSED = {
    "normal": (lambda a: dist.Normal(1, a), lambda a: stats.norm(1, a)),
    "logistic": (lambda a: dist.Logistic(1, a), lambda a: stats.logistic(1, a)),
    "log-normal": (lambda a: dist.LogNormal(1, a), lambda a: stats.lognorm(a, 0, np.e)),
    "Weibull": (lambda a: dist.Weibull(3, a), lambda a: stats.weibull_min(a, 0, 3)),
    "uniform": (lambda a: dist.Uniform(0, 6 * a), lambda a: stats.uniform(0, 6 * a)),
    "Pareto": (lambda a: dist.Pareto(a / 2, 2), lambda a: stats.pareto(2, 0, a / 2)),
}
INTEGRATED = {
    "gamma": (lambda a: dist.Gamma(a / 4), lambda a: stats.gamma(a / 4)),
    "Cauchy": (lambda a: dist.Cauchy(1, a), lambda a: stats.cauchy(1, a)),
}


def expected(frozen):
    low, high = ENDS.T
    by_tail = frozen.sf(low) - frozen.sf(high)
    return np.log(np.where(low == high, frozen.pdf(low), by_tail))


def found(model):
    """The log-likelihood of each of `ENDS` at 2, and its slope."""
    log_probs = jax.vmap(of_intervals(model).unrounded.log_prob, (None, 0, None))
    return jax.jit(lambda a: jax.jvp(lambda a: log_probs({"a": a}, ENDS, None), (a,), (1.0,)))(2.0)


@pytest.mark.parametrize(
    "name", [*CLOSED, *(pytest.param(name, marks=pytest.mark.slow) for name in INTEGRATED)]
)
def test_each_kind_of_interval_and_its_slope(name):
    family, frozen = (CLOSED | INTEGRATED)[name]
    logs, slopes = found(mml.Model.from_distributions({"a": dist.Exponential()}, lambda t: family(t["a"])))
    np.testing.assert_allclose(logs, expected(frozen(2)), atol=1e-7)
    differences = (expected(frozen(2 + 1e-5)) - expected(frozen(2 - 1e-5))) / 2e-5
    np.testing.assert_allclose(slopes, differences, atol=1e-5)


@pytest.mark.slow
def test_quadrature_finds_an_edge_inside_an_interval():
    def log_likelihood(theta, y):
        return jstats.uniform.logpdf(y, 0, 6 * theta["a"])

    params = {"a": mml.positive()}
    model = mml.Model(lambda t: -jnp.square(t["a"]), log_likelihood, params=params, support=mml.positive())
    np.testing.assert_allclose(found(model)[0], expected(stats.uniform(0, 12)), atol=1e-6)


@pytest.mark.slow
def test_a_distribution_says_where_in_an_interval_its_support_lies():
    model = mml.Model.from_distributions(
        {"a": dist.Exponential()}, lambda t: dist.TruncatedNormal(low=t["a"] / 10, high=6 * t["a"], scale=5)
    )
    np.testing.assert_allclose(found(model)[0], expected(stats.truncnorm(0.04, 2.4, 0, 5)), atol=1e-6)
