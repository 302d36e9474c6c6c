"""The information, draws and means of vector observations, against closed forms and SciPy."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import special, stats
from scipy import integrate
from scipy import stats as scipy_stats

import mmljax as mml
from mmljax.core.fisher.information import Route


def model_of(log_density, size, support, **options):
    return mml.Model(
        lambda theta: 0.0,
        lambda theta, y: log_density(theta["a"], y),
        params={"a": mml.real(size)},
        support=support,
        **options,
    )


def fisher(model, *values):
    return np.asarray(mml.fisher_information(model, {"a": np.array(values, float)}))


def log_chain(a, y):
    """Normals with the means and spreads in `a`, whose last element is the correlation of neighbours."""
    d = len(y)
    z = (y - a[:d]) / a[d:-1]
    later = stats.norm.logpdf(z[1:], a[-1] * z[:-1], jnp.sqrt(1 - a[-1] ** 2))
    return stats.norm.logpdf(z[0]) + later.sum() - jnp.log(a[d:-1]).sum()


def log_clayton(a, y):
    return jnp.log1p(a[0]) - (1 + a[0]) * jnp.log(y).sum() - (2 + 1 / a[0]) * jnp.log((y ** -a[0]).sum() - 1)


def log_seen(a, y):
    """Independent captures of an animal that was caught at least once."""
    return jnp.where(
        y.any(), stats.bernoulli.logpmf(y, a[0]).sum() - jnp.log1p(-((1 - a[0]) ** len(y))), -jnp.inf
    )


@cache
def normal(d):
    return model_of(log_chain, 2 * d + 1, mml.real(d))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1, 1), min_size=5, max_size=5))
def test_a_normal_has_its_information_at_any_location_units_and_correlation(numbers):
    sds = 10.0 ** (9 * np.array(numbers[2:4]))
    means = sds * np.sinh(18 * np.array(numbers[:2]))
    r = np.tanh(4.5 * numbers[4])
    units = np.array([*sds, *sds, 1])
    found = fisher(normal(2), *means, *sds, r) * np.outer(units, units)
    assert np.linalg.slogdet(found)[1] == pytest.approx(np.log(4 / (1 - r**2) ** 4), abs=1e-4)
    np.testing.assert_allclose(found[:2, :2] * (1 - r**2), [[1, -r], [-r, 1]], atol=1e-6)


@pytest.mark.slow
def test_three_dimensions():
    r = 0.999
    found = fisher(normal(3), 1e6, -4, 1e3, 1e-3, 1, 50, r)
    covariance = r ** np.abs(np.subtract.outer(range(3), range(3)))
    np.testing.assert_allclose(
        found[:3, :3] * np.outer(*[[1e-3, 1, 50]] * 2), np.linalg.inv(covariance), atol=1e-3
    )
    assert found[-1, -1] == pytest.approx(2 * (1 + r**2) / (1 - r**2) ** 2, rel=1e-6)


@pytest.mark.slow
def test_copulas_with_singular_corners():
    def log_gaussian(a, y):
        z = special.ndtri(y)
        return stats.norm.logpdf(z[1], a[0] * z[0], jnp.sqrt(1 - a[0] ** 2)) - stats.norm.logpdf(z[1])

    gaussian = model_of(log_gaussian, 1, mml.interval(0, 1, 2))
    for r in (0.0, 0.7, -0.999):
        assert fisher(gaussian, r) == pytest.approx((1 + r**2) / (1 - r**2) ** 2, rel=1e-6)

    def squared_score(shares, a):
        u, w = shares.T
        v = ((w ** (-a / (1 + a)) - 1) * u**-a + 1) ** (-1 / a)
        total = u**-a + v**-a - 1
        slope = (u**-a * np.log(u) + v**-a * np.log(v)) / total
        return (1 / (1 + a) - np.log(u * v) + np.log(total) / a**2 + (2 + 1 / a) * slope) ** 2

    clayton = model_of(log_clayton, 1, mml.interval(0, 1, 2))
    for a in (0.5, 8.0):
        expected = integrate.cubature(squared_score, [0, 0], [1, 1], args=(a,), rtol=1e-6).estimate
        assert fisher(clayton, a) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_density", "support", "message"),
    [
        (lambda a, y: -((y - a) ** 2).sum() / 2, mml.real(2), "does not integrate to 1.*6.28318"),
        (lambda a, y: stats.laplace.logpdf(y, a).sum(), mml.real(2), "could not be integrated"),
        (lambda a, y: stats.uniform.logpdf(y, 0, a).sum(), mml.positive(2), "mean score is not zero"),
    ],
)
def test_a_grid_that_cannot_vouch_for_a_density_says_so(log_density, support, message):
    with pytest.raises(mml.ModelError, match=message):
        fisher(model_of(log_density, 1, support), 2.0)


def test_impossible_outcomes_spoil_neither_the_sum_nor_its_gradient():
    model = model_of(log_seen, 1, mml.binary(14))

    def exact(p):
        seen = 1 - (1 - p) ** 14
        mean = 14 * p / seen
        return (mean * (1 + 13 * p) - mean**2) / (p * (1 - p)) ** 2

    found = jax.value_and_grad(lambda p: mml.fisher_information(model, {"a": p[None]})[0, 0])(jnp.array(0.1))
    np.testing.assert_allclose(found, jax.value_and_grad(exact)(0.1), rtol=1e-9)


def test_categories_index_arrays_in_each_row():
    def log_likelihood(theta, y, x):
        return jax.nn.log_softmax(theta["a"] * x * jnp.arange(3.0))[y].sum()

    model = mml.Model(
        lambda theta: 0.0, log_likelihood, params={"a": mml.real()}, support=mml.categories(3, (2, 2))
    )
    x = np.array([0.5, -1.0, 2.0])
    chances = np.exp(0.4 * np.outer(x, range(3)))
    chances /= chances.sum(1, keepdims=True)
    variances = chances @ np.arange(3) ** 2 - (chances @ np.arange(3)) ** 2
    assert mml.fisher_information(model, {"a": 0.4}, x)[0, 0] == pytest.approx(4 * x**2 @ variances)
    y = mml.sample(model, {"a": 0.4}, x=np.tile(x, 2000)).reshape(2000, 3, 4)
    np.testing.assert_allclose(y.mean((0, 2)), chances @ np.arange(3), atol=0.04)


def test_supports_past_the_limits_need_a_sampler():
    def ones(shape, key, theta):
        return jnp.ones(shape)

    for support, message in (mml.binary(17), "100,000 outcomes"), (mml.real(4), "does not reach"):
        with pytest.raises(mml.ModelError, match=message):
            fisher(model_of(log_seen, 1, support), 0.3)
        sampled = model_of(log_seen, 1, support, sample=partial(ones, support.shape))
        assert sampled.route(None) is Route.MONTE_CARLO


def test_draws_of_outcomes_have_their_probabilities():
    y = mml.sample(model_of(log_seen, 1, mml.binary(3)), {"a": [0.3]}, n=20_000)
    counts = np.bincount(y @ [4, 2, 1])
    captures = np.array([1, 1, 2, 1, 2, 2, 3])
    expected = 20_000 * 0.3**captures * 0.7 ** (3 - captures) / (1 - 0.7**3)
    assert counts[0] == 0 and scipy_stats.chisquare(counts[1:], expected).pvalue > 0.001


@pytest.mark.slow
def test_draws_of_a_copula_are_uniform_under_its_conditional_distributions():
    a = 6.0
    u, v = mml.sample(model_of(log_clayton, 1, mml.interval(0, 1, 2)), {"a": [a]}, n=50_000).T
    w = (1 + u**a * (v**-a - 1)) ** (-1 - 1 / a)
    assert scipy_stats.kstest(u, "uniform").pvalue > 0.001
    assert scipy_stats.chisquare(np.histogram2d(u, w, 20, [[0, 1]] * 2)[0].ravel()).pvalue > 0.001


@pytest.mark.slow
def test_draws_and_means_in_three_dimensions():
    a = np.array([1e6, -4, 1e3, 1e-3, 1, 50, 0.99])
    z = (mml.sample(normal(3), {"a": a}, n=5000) - a[:3]) / a[3:6]
    innovations = np.column_stack([z[:, 0], (z[:, 1:] - 0.99 * z[:, :-1]) / np.sqrt(1 - 0.99**2)])
    assert scipy_stats.kstest(innovations.ravel(), "norm").pvalue > 0.001
    dirichlet = model_of(lambda a, y: stats.dirichlet.logpdf(y, a), 3, mml.simplex(3))
    mean = jax.jit(lambda a: dirichlet.unrounded.mean({"a": a}, None, jax.random.key(0), None))
    np.testing.assert_allclose(mean(np.array([0.5, 1.5, 3])), [0.1, 0.3, 0.6], rtol=1e-6)


@pytest.mark.slow
def test_equal_rows_share_an_integral_but_not_a_derivative():
    model = mml.Model(
        lambda theta: 0.0,
        lambda theta, y, x: stats.norm.logpdf(y, 0, jnp.exp(theta["a"] * x)).sum(),
        params={"a": mml.real()},
        support=mml.real(2),
    )
    x = np.array([1.0, -2, 1, 0.5, -2])
    found, slopes = jax.value_and_grad(lambda x: mml.fisher_information(model, {"a": 0.3}, x)[0, 0])(x)
    assert [found, mml.fisher_information(model, {"a": 0.3}, x)[0, 0]] == pytest.approx([4 * x @ x] * 2)
    np.testing.assert_allclose(slopes, 8 * x, rtol=1e-5)


@pytest.mark.slow
def test_ordered_values_have_the_information_of_the_same_values_unsorted():
    model = model_of(lambda a, y: stats.norm.logpdf(y, *a).sum() + np.log(2), 2, mml.ordered(2))
    np.testing.assert_allclose(fisher(model, 1e4, 0.5), np.diag([8, 16]), atol=1e-5)


@pytest.mark.slow
def test_a_table_of_all_the_outcomes_is_differentiated_once():
    """A derivative of the table for each outcome would take gigabytes."""
    features = np.indices((2,) * 16, float).reshape(16, -1).T

    def log_density(a, y):
        return jax.nn.log_softmax(features @ a).reshape((2,) * 16)[tuple(y)]

    a = np.linspace(-2, 2, 16)
    found = fisher(model_of(log_density, 16, mml.categories(2, 16)), *a)
    np.testing.assert_allclose(found, np.diag(1 / (2 + 2 * np.cosh(a))), atol=1e-10)
