"""The tails and quantiles of one value, by each route, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import mmljax as mml
from mmljax.core.margins.incomplete import beta_tails, gamma_tails
from mmljax.core.margins.rows import margin_of, marginal_of

SCORES = np.array([-8.0, -3.0, -0.4, 0.7, 2.0, 8.0])
slow = pytest.mark.slow


def values_at(reference, scores):
    return np.where(scores < 0, reference.ppf(special.ndtr(scores)), reference.isf(special.ndtr(-scores)))


def scores_of(reference, y):
    below = reference.cdf(y)
    return np.where(below < 0.5, special.ndtri(below), -special.ndtri(reference.sf(y)))


def check(margin, reference, tolerance=1e-6):
    y = values_at(reference, SCORES)

    @jax.jit
    def both(y, scores):
        return jax.vmap(lambda y: margin().tails(y).score)(y), jax.vmap(margin().quantile)(scores)

    scores, quantiles = both(y, SCORES[1:-1])
    np.testing.assert_allclose(scores, scores_of(reference, y), atol=tolerance)
    np.testing.assert_allclose(quantiles, y[1:-1], rtol=tolerance)


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (lambda: dist.Gamma(0.3, 2e6), stats.gamma(0.3, scale=5e-7)),
        (lambda: dist.StudentT(2.5, 1e4, 3.0), stats.t(2.5, 1e4, 3)),
        (lambda: dist.Poisson(3e4), stats.poisson(3e4)),
        (lambda: dist.Weibull(2.0, 0.7), stats.weibull_min(0.7, scale=2)),
        (lambda: dist.Binomial(12, 0.3), stats.binom(12, 0.3)),
        pytest.param(lambda: dist.Beta(0.5, 40.0), stats.beta(0.5, 40), marks=slow),
        pytest.param(lambda: dist.NegativeBinomial2(30.0, 0.5), stats.nbinom(0.5, 0.5 / 30.5), marks=slow),
        pytest.param(lambda: dist.Binomial(5000, 0.9), stats.binom(5000, 0.9), marks=slow),
        pytest.param(lambda: dist.Gumbel(3.0, 0.1), stats.gumbel_r(3, 0.1), marks=slow),
    ],
)
def test_a_family_has_scipys_tails_and_quantiles(family, reference):
    check(lambda: margin_of(family()), reference)


def margin_of_plain(log_density, support):
    model = mml.Model(lambda theta: 0.0, lambda theta, y: log_density(y), params={}, support=support)
    return lambda: model.unrounded.margins((), None)[0].at({}, None, 0)


def test_a_plain_density_is_summed_far_into_both_tails():
    check(
        margin_of_plain(lambda y: jax.scipy.stats.poisson.logpmf(y, 400.0), mml.counts()),
        stats.poisson(400),
        1e-5,
    )


@slow
def test_a_plain_density_with_distant_peaks_is_integrated_past_both():
    def log_density(y):
        return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(y, jnp.array([0.0, 40, 90]), 1)) - np.log(3)

    margin = margin_of_plain(log_density, mml.real())
    y = np.array([-9.0, 1, 20, 39, 99])
    found = jax.jit(jax.vmap(lambda y: margin().tails(y)))(y)
    for logs, tail in zip(found, (stats.norm.cdf, stats.norm.sf), strict=True):
        np.testing.assert_allclose(logs, np.log(tail(y[:, None], [0, 40, 90]).mean(1)), atol=1e-5)


def test_the_incomplete_functions_and_their_slopes_at_random_arguments():
    random = np.random.default_rng(0)
    a, b = 10 ** random.uniform(-1.5, 5, (2, 200))
    scores = random.uniform(-6, 6, 200)
    x = values_at(stats.gamma(a), scores)
    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda a, x: gamma_tails(a, x).score)))(a, x)
    np.testing.assert_allclose(found, scores_of(stats.gamma(a), x), atol=1e-7)
    above, below = (scores_of(stats.gamma(a * (1 + side)), x) for side in (1e-6, -1e-6))
    np.testing.assert_allclose(slopes, (above - below) / (2e-6 * a), rtol=1e-3)
    x = values_at(stats.beta(a, b), scores).clip(1e-200, 1 - 1e-9)
    found = jax.jit(jax.vmap(lambda a, b, x: beta_tails(a, b, x, 1 - x).score))(a, b, x)
    np.testing.assert_allclose(found, scores_of(stats.beta(a, b), x), atol=1e-6)


def test_a_tail_that_underflows_keeps_its_score():
    score = jax.jit(lambda y: margin_of(dist.Poisson(2.0)).tails(y).score)(500.0)
    log_tail = special.logsumexp(stats.poisson.logpmf(np.arange(501, 600), 2))
    assert np.isclose(score, -special.ndtri_exp(log_tail), rtol=1e-8) and score > 60


def test_an_element_of_a_vector_has_its_marginal():
    assert marginal_of(dist.Dirichlet(jnp.array([1.0, 2, 5])), 1).mean == 0.25
    assert np.isclose(
        marginal_of(dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1, 1], [1, 4.0]])), 1).scale, 2
    )
    element = marginal_of(dist.Gamma(jnp.array([[1.0], [2]]), jnp.array([3.0, 4, 5])).to_event(2), 4)
    assert (element.concentration, element.rate, element.shape()) == (2, 4, ())
