"""Estimates and lengths from plain functions, against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats as jstats
from scipy import optimize, special, stats

import mmljax as mml
from tests import zoo

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10_000)


def check(fit, estimates, length):
    """Within 0.0001 standard errors and 1e-5 nit."""
    assert fit.ok and fit.code == "mml87" and fit.length == fit.mml87
    for name, value in estimates.items():
        assert np.all(np.abs(fit.params[name] - value) < 1e-4 * fit.stderr[name])
    assert fit.length == pytest.approx(length, abs=1e-5)
    assert fit.assertion + fit.detail == pytest.approx(length, abs=1e-5)


def check_numerically(fit, length):
    """Against SciPy's minimum of the closed-form `length`, searched for from half a standard error away."""
    estimate, stderr = (np.array(list(part.values())) for part in (fit.params, fit.stderr))
    found = optimize.minimize(
        lambda z: length(*(estimate + z * stderr)),
        np.full(len(estimate), 0.5),
        method="Nelder-Mead",
        options={"xatol": 1e-7, "fatol": 1e-12},
    )
    check(fit, dict(zip(fit.params, estimate + found.x * stderr, strict=True)), found.fun)


@quick
@given(st.lists(st.integers(0, 20), min_size=1, max_size=8))
def test_binomial(y):
    trials = 20 * len(y)
    p = (sum(y) + 1.5) / (trials + 4)
    parts = stats.beta.logpdf(p, 2, 3), stats.binom.logpmf(y, 20, p).sum(), trials / (p * (1 - p))
    check(mml.fit(zoo.binomial(), y), {"p": p}, zoo.formula(*parts, 1))


@quick
@given(st.lists(st.integers(0, 3), min_size=12, max_size=32))
def test_multinomial(y):
    p = (np.bincount(y, minlength=4) + 1.5) / (len(y) + 8 - 2)
    parts = stats.dirichlet.logpdf(p, [2] * 4), np.log(p[y]).sum(), len(y) ** 3 / p.prod()
    check(mml.fit(zoo.multinomial(4, 2.0), y), {"p": p}, zoo.formula(*parts, 3))


@quick
@given(seeds, st.integers(3, 32), st.sampled_from([1e-9, 1, 1e9]))
def test_normal(seed, n, unit):
    y = np.random.default_rng(seed).normal(3, 2, n) * unit
    mean, sd = y.mean(), y.std(ddof=1)
    fit = mml.fit(zoo.normal(), y)
    parts = -np.log(sd), stats.norm.logpdf(y, mean, sd).sum(), 2 * n**2 / sd**4
    check(fit, {"mean": mean, "sd": sd}, zoo.formula(*parts, 2))
    np.testing.assert_allclose(fit.covariance / sd**2, np.diag([1 / n, 0.5 / n]), atol=1e-5)


@pytest.mark.parametrize("rate", [1e-3, 0.5, 30, 1e4])
def test_poisson(rate):
    y = np.random.default_rng(0).poisson(rate, 25)
    rate = (y.sum() + 0.5) / (25 + 0.1)
    parts = stats.expon.logpdf(rate, scale=10), stats.poisson.logpmf(y, rate).sum(), 25 / rate
    check(mml.fit(zoo.poisson(), y), {"rate": rate}, zoo.formula(*parts, 1))


@quick
@given(seeds, st.integers(5, 32))
def test_laplace(seed, n):
    y = np.random.default_rng(seed).laplace(5, 2, n)
    scale = np.abs(y - np.median(y)).sum() / (n - 1)
    fit = mml.fit(zoo.laplace(), y)
    parts = -np.log(scale), stats.laplace.logpdf(y, np.median(y), scale).sum(), n**2 / scale**4
    # With an even number of points, anything between the middle two is a median.
    median = np.clip(fit.params["loc"], *np.sort(y)[[(n - 1) // 2, n // 2]])
    check(fit, {"loc": median, "scale": scale}, zoo.formula(*parts, 2))


def test_gamma():
    model = mml.Model(
        lambda theta: -jnp.log(theta["mean"]) - theta["shape"],
        lambda theta, y: jstats.gamma.logpdf(y, theta["shape"], scale=theta["mean"] / theta["shape"]),
        params={"mean": mml.positive(), "shape": mml.positive()},
        support=mml.positive(),
    )
    for true_shape in (0.4, 3):
        y = np.random.default_rng(1).gamma(true_shape, 5, 30)

        def length(mean, shape, y=y):
            det = 30**2 * (shape * special.polygamma(1, shape) - 1) / mean**2
            return zoo.formula(
                -np.log(mean) - shape, stats.gamma.logpdf(y, shape, 0, mean / shape).sum(), det, 2
            )

        check_numerically(mml.fit(model, y), length)


@pytest.mark.parametrize("true_shape", [0.5, 1.5, 8])
def test_weibull(true_shape):
    y = 4 * np.random.default_rng(2).weibull(true_shape, 20)

    def length(shape, scale):
        prior = stats.expon.logpdf([shape, scale], scale=[3, 10]).sum()
        det = (20 * np.pi / scale) ** 2 / 6
        return zoo.formula(prior, stats.weibull_min.logpdf(y, shape, 0, scale).sum(), det, 2)

    check_numerically(mml.fit(zoo.weibull(), y), length)


def test_beta():
    model = mml.Model(
        lambda theta: -theta["a"] - theta["b"],
        lambda theta, y: jstats.beta.logpdf(y, theta["a"], theta["b"]),
        params={"a": mml.positive(), "b": mml.positive()},
        support=mml.interval(0, 1),
    )
    y = np.random.default_rng(3).beta(2, 5, 30)

    def length(a, b):
        first, second, both = special.polygamma(1, [a, b, a + b])
        det = 30**2 * (first * second - (first + second) * both)
        return zoo.formula(-a - b, stats.beta.logpdf(y, a, b).sum(), det, 2)

    check_numerically(mml.fit(model, y), length)


@pytest.mark.parametrize(("centre", "concentration"), [(3.0, 2), (-1, 200)])
def test_von_mises(centre, concentration):
    y = np.random.default_rng(4).vonmises(centre, concentration, 30)

    def length(mu, kappa):
        a = special.i1e(kappa) / special.i0e(kappa)
        prior = np.log(kappa / (1 + kappa**2) ** 1.5 / (2 * np.pi))
        det = 30**2 * kappa * a * (1 - a / kappa - a**2)
        return zoo.formula(prior, stats.vonmises.logpdf(y, kappa, mu).sum(), det, 2)

    fit = mml.fit(zoo.von_mises(), y + 4 * np.pi)
    check_numerically(fit, length)
    assert -np.pi < fit.params["mu"] <= np.pi


def test_jeffreys_prior_gives_maximum_likelihood():
    model = mml.Model(
        lambda theta: -jnp.log(theta["rate"]) / 2,
        zoo.poisson().log_likelihood,
        params={"rate": mml.positive()},
        support=mml.counts(),
    )
    y = np.array([3, 0, 4, 1, 6])
    parts = -np.log(2.8) / 2, stats.poisson.logpmf(y, 2.8).sum(), 5 / 2.8
    check(mml.fit(model, y), {"rate": 2.8}, zoo.formula(*parts, 1))


def test_a_prior_proportional_to_det_f_gives_firths_estimate():
    random = np.random.default_rng(5)
    x = np.column_stack([np.ones(30), random.normal(size=30)])
    y = random.random(30) < special.expit(x @ [0.3, 1])

    def log_prior(theta):
        p = jstats.logistic.cdf(x @ theta["b"])
        return jnp.linalg.slogdet((x.T * p * (1 - p)) @ x)[1]

    def modified_score(b):
        p = special.expit(x @ b)
        leverage = p * (1 - p) * np.diag(x @ np.linalg.solve((x.T * p * (1 - p)) @ x, x.T))
        return x.T @ (y - p + leverage * (0.5 - p))

    model = mml.Model(
        log_prior, zoo.logistic(2, 1).log_likelihood, params={"b": mml.real(2)}, support=mml.binary()
    )
    fit = mml.fit(model, y, x)
    assert np.all(
        np.abs(fit.params["b"] - optimize.fsolve(modified_score, [0, 0], xtol=1e-12)) < 1e-4 * fit.stderr["b"]
    )


@pytest.mark.slow
def test_restating_a_model_changes_map_but_not_mml():
    y = np.random.default_rng(6).normal(0, 2, 8)

    def restated(power):
        def sd(theta):
            return theta["t"] ** (1 / power)

        return mml.Model(
            lambda theta: jstats.gamma.logpdf(sd(theta), 3) + jnp.log(sd(theta) / abs(power) / theta["t"]),
            lambda theta, y: jstats.norm.logpdf(y, 0, sd(theta)),
            params={"t": mml.positive()},
            support=mml.real(),
        )

    for power in (1, 2, -2):
        model = restated(power)
        # Setting the derivatives to zero gives a cubic in sd, whose coefficient shows the Jacobian.
        for method, exponent in (("mml", 5), ("map", 5 + power)):
            sd = np.roots([1, exponent, 0, -(y**2).sum()]).real.max()
            fit = mml.fit(model, y, method=method)
            assert fit.params["t"] ** (1 / power) == pytest.approx(sd, rel=1e-5)
            parts = stats.gamma.logpdf(sd, 3), stats.norm.logpdf(y, 0, sd).sum(), 16 / sd**2
            assert fit.length == pytest.approx(
                zoo.formula(*parts, 1) if method == "mml" else np.nan, nan_ok=True
            )


def test_the_test_of_a_mean_flips_at_its_threshold():
    free = mml.Model(
        lambda theta: -np.log(10),
        lambda theta, y: jstats.norm.logpdf(y, theta["mu"]),
        params={"mu": mml.interval(-5, 5)},
        support=mml.real(),
    )
    null, noise = free.fix(mu=0), np.linspace(-1, 1, 25)
    threshold = np.sqrt(np.log(25 * np.e * 100 / 12) / 25)
    for factor in (0.9999, 1.0001):
        y = noise + factor * threshold
        assert mml.fit(null, y).length == pytest.approx(-stats.norm.logpdf(y).sum())
        assert (mml.fit(free, y).length < mml.fit(null, y).length) == (factor > 1)


def test_a_sphere_and_a_covariance_as_parameters():
    random = np.random.default_rng(7)
    y = random.normal([-3, 1, -4], 1, (30, 3)) / np.linalg.norm([3, 1, 4])
    direction = mml.Model(
        lambda theta: -np.log(4 * np.pi),
        lambda theta, y: jstats.norm.logpdf(y, theta["mu"], 0.2).sum(),
        params={"mu": mml.sphere(3)},
        fisher=lambda theta: jnp.eye(2) / 0.04,
    )
    mu = y.sum(0) / np.linalg.norm(y.sum(0))
    parts = -np.log(4 * np.pi), stats.norm.logpdf(y, mu, 0.2).sum(), (30 / 0.04) ** 2
    check(mml.fit(direction, y), {"mu": mu}, zoo.formula(*parts, 2))

    import numpyro.distributions as dist

    scatter = mml.Model.from_distributions(
        lambda theta: 0.0,
        lambda theta: dist.MultivariateNormal(jnp.zeros(2), theta["c"]),
        params={"c": mml.covariance(2)},
    )
    y = random.multivariate_normal([0, 0], [[4e6, 1e3], [1e3, 1]], 30)
    c = y.T @ y / (30 - 3)
    parts = 0, stats.multivariate_normal.logpdf(y, cov=c).sum(), 30**3 / 4 / np.linalg.det(c) ** 3
    check(mml.fit(scatter, y), {"c": c}, zoo.formula(*parts, 3))
