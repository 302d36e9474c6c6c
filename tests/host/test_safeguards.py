"""First fits that look sound from close by, or that look like the model's fault, and are neither."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special as jspecial
from jax.scipy import stats as jstats
from scipy import special, stats

import mmljax as mml
from tests import zoo


def test_a_prior_that_disagrees_with_the_data_does_not_hide_their_peak():
    model = mml.Model(
        lambda theta: jstats.norm.logpdf(theta["mean"], 0, 5) + jstats.cauchy.logpdf(theta["sd"]) + np.log(2),
        lambda theta, y: jstats.norm.logpdf(y, theta["mean"], theta["sd"]),
        params={"mean": mml.real(), "sd": mml.positive()},
        fisher=lambda theta: jnp.diag(jnp.array([1, 2])) / theta["sd"] ** 2,
    )
    noise = np.random.default_rng(0).normal(size=8)
    # The other peak takes the data for wide noise round the prior's mean, and is 12 to 40 nits longer.
    for y in (29 + noise, 29 + noise / 100):
        fit = mml.fit(model, y)
        assert fit.params["mean"] == pytest.approx(y.mean(), abs=y.std())
        assert fit.params["sd"] == pytest.approx(y.std(), rel=0.3)


def test_the_taller_of_two_bumps_is_found():
    def bump(x, centre, xp):
        return xp.exp(-(((x - centre) / 0.3) ** 2) / 2)

    model = mml.Model(
        lambda theta: 0.0,
        lambda theta, y, x: jstats.norm.logpdf(y, theta["height"] * bump(x, theta["centre"], jnp)),
        params={"height": mml.real(), "centre": mml.real()},
        support=mml.real(),
    )
    x, random = np.linspace(0, 10, 41), np.random.default_rng(1)
    for centre in (1, 3, 9):
        y = 9 * bump(x, centre, np) + 5 * bump(x, 5, np) + random.normal(size=41)
        assert mml.fit(model, y, x, method="ml").params["centre"] == pytest.approx(centre, abs=0.15)


@pytest.mark.slow
def test_rounding_error_where_the_formula_runs_off_is_not_the_models_fault():
    def log_likelihood(theta, y):
        size = theta["size"]
        ways = jspecial.gammaln(y + size) - jspecial.gammaln(size) - jspecial.gammaln(y + 1)
        return ways - size * jnp.log1p(3 / size) + y * jnp.log(3 / (3 + size))

    model = mml.Model(
        lambda theta: jstats.cauchy.logpdf(theta["size"], 0, 10) + np.log(2),
        log_likelihood,
        params={"size": mml.positive()},
        support=mml.counts(),
    )
    y, sizes = np.tile([1, 2, 3, 3, 4, 5], 5), stats.halfcauchy(0, 10).ppf((np.arange(2000) + 0.5) / 2000)
    terms = stats.nbinom.logpmf(y[:, None], sizes, sizes / (sizes + 3)).sum(0)
    fit = mml.fit(model, y)
    assert fit.code == "region" and 0 < fit.length + special.logsumexp(terms) - np.log(2000) < 1


def test_an_absurd_start_is_not_the_models_fault():
    def log_likelihood(theta, y):
        shape, z = theta["shape"], y / theta["scale"]
        return jnp.log(shape / theta["scale"]) + (shape - 1) * jnp.log(z) - z**shape

    params = {"shape": mml.positive(), "scale": mml.positive()}
    model = mml.Model(lambda theta: 0.0, log_likelihood, params=params, support=mml.positive())
    y = np.random.default_rng(0).weibull(0.2, 30)
    shape, _, scale = stats.weibull_min.fit(y, 0.2, floc=0, scale=1)
    fit = mml.fit(model, y * 1e9, method="ml")
    assert (fit.params["shape"], fit.params["scale"] / 1e9) == pytest.approx((shape, scale), rel=1e-3)


def test_a_plateau_in_one_parameter_of_several_is_no_optimum():
    model = zoo.logistic(2, 1)
    # The second column separates the data.
    x, y = np.column_stack([np.ones(12), np.arange(12) < 4]), [1] * 7 + [0] * 5
    for intercept in np.linspace(-1, 0, 6):
        with pytest.raises(mml.FitError, match="diverged"):
            mml.fit(model, y, x, method="ml", init={"b": [intercept, 60]})


def test_separated_data_have_no_ml_estimate_however_far_their_columns_are_from_zero():
    random = np.random.default_rng(0)
    for _ in range(12):
        x = np.column_stack([random.normal(size=79), random.normal(size=79), random.random(79) < 0.2])
        y = np.maximum(x[:, 2], random.random(79) < 0.5)
        with pytest.raises(mml.FitError):
            mml.fit(zoo.logistic(4, 2.5), y, np.column_stack([np.ones(79), x + 1e6]), method="ml")
