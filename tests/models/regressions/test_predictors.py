"""How logistic and Poisson regression behave under their default priors, over many datasets."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

import mmljax as mml
from mmljax.models.regressions import bulk

MODELS = {"logistic": mml.models.logistic_regression(), "poisson": mml.models.poisson_regression()}
FAMILIES = {"logistic": sm.Logit, "poisson": sm.Poisson}
ROWS = 500

BULK_ROWS = 200
RANDOM = np.random.default_rng(0)
EVEN = RANDOM.uniform(-1, 1, BULK_ROWS)
TAILED = RANDOM.lognormal(0, 2, BULK_ROWS)
compiled = jax.jit(bulk.discounts)


def outcomes(family, predictor, random):
    if family == "logistic":
        return random.binomial(1, special.expit(predictor))
    return random.poisson(np.exp(predictor))


def column(kind, random, shape):
    normal = random.normal(1, 1, shape)
    place = np.arange(shape[-1])
    return {
        "lognormal": np.exp(2 * (normal - 1)),
        "Pareto": 1 + random.pareto(0.8, shape),
        "mostly zero": np.exp(2 * (normal - 1)) * (place % 3 == 0),
        "one 999": np.where(place == 0, 999, normal),
        "a fifth 999": np.where(place % 5 == 0, 999, normal),
        "steep": random.uniform(-3, 60, shape),
    }[kind]


def firth(family, y, design):
    """Firth's estimate, which is that of maximum likelihood without its bias, and its standard errors."""
    estimate = np.array([1.0, -1.0])
    for _ in range(50):
        mean = (special.expit if family == "logistic" else np.exp)(design @ estimate)
        variance, skew = (mean * (1 - mean), 1 - 2 * mean) if family == "logistic" else (mean, 1)
        covariance = np.linalg.inv(design.T * variance @ design)
        leverages = variance * (design @ covariance * design).sum(1)
        estimate += covariance @ design.T @ (y - mean + leverages * skew / 2)
    return estimate, np.sqrt(np.diag(covariance))


KINDS = ["lognormal", "Pareto", "mostly zero", "one 999", "a fifth 999", "steep"]


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_prior_does_not_overrule_ample_data(family, kind):
    random = np.random.default_rng(0)
    x = column(kind, random, (ROWS,))
    y = outcomes(family, 1 - x, random)
    # Rows that are this far out add nothing to the likelihood, and would overflow in the reference.
    near = x < 100
    expected, errors = firth(family, y[near], sm.add_constant(x[near]))
    fit = mml.fit(MODELS[family], y, x)
    found = np.append(fit.params["intercept"], fit.params["coefficients"])
    assert np.abs((found - expected) / errors).max() < 0.3


@pytest.mark.parametrize("family", MODELS)
def test_a_rare_indicator_keeps_its_effect(family):
    x = (np.arange(ROWS) < 12) * 1.0
    y = np.arange(ROWS) % 10 == 0
    y[:8] = True
    expected = FAMILIES[family](y * 1.0, sm.add_constant(x)).fit(disp=False)
    fit = mml.fit(MODELS[family], y, x)
    assert abs(fit.params["coefficients"][0] - expected.params[1]) < 0.3 * expected.bse[1]


@pytest.mark.parametrize("method", ["mml", "ml"])
@pytest.mark.parametrize("far", [999, 1e6])
def test_a_log_rate_that_underflows_changes_nothing(method, far):
    random = np.random.default_rng(0)
    x = np.append(far, random.normal(1, 1, ROWS - 1))
    y = random.poisson(np.exp(1 - x))
    expected = sm.Poisson(y[1:], sm.add_constant(x[1:])).fit(disp=False)
    fit = mml.fit(MODELS["poisson"], y, x, method=method)
    assert fit.params["coefficients"] == pytest.approx(expected.params[1:], abs=0.1 * expected.bse[1])
    assert fit.stderr["coefficients"] == pytest.approx(expected.bse[1:], rel=0.01)
    assert fit.predict([far]) == 0
    log_rate = fit.params["intercept"] + far * fit.params["coefficients"][0]
    assert fit.log_prob([0, 2], [far, far]) == pytest.approx([0, 2 * log_rate - np.log(2)])


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(("n", "k", "intercept"), [(30, 1, 0), (100, 10, -0.5)])
def test_estimates_have_little_bias_and_less_error_than_maximum_likelihood(family, n, k, intercept):
    random = np.random.default_rng(1)
    x = random.normal(size=(500, n, k))
    truth = np.full(k, k**-0.5)
    y = outcomes(family, intercept + x @ truth, random)
    ours, theirs = (mml.fit_many(MODELS[family], y, x, method=method) for method in ("mml", "ml"))
    found, plain = (fits.params["coefficients"][theirs.ok] for fits in (ours, theirs))
    assert ours.ok.all()
    assert np.mean(found @ truth) == pytest.approx(1, abs=0.1)
    assert np.sum((found - truth) ** 2) < np.sum((plain - truth) ** 2)
    fitted = ours.params["intercept"][:, None] + (x * ours.params["coefficients"][:, None]).sum(2)
    means = special.expit(fitted) if family == "logistic" else np.exp(fitted)
    # Without the prior's pull, each column would cost half an event.
    assert means.sum(1).mean() == pytest.approx(y.sum(1).mean(), abs=1 + k / 4)


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_intervals_cover_whatever_the_tail_of_a_column(family):
    random = np.random.default_rng(2)
    x = np.concatenate([column(kind, random, (200, ROWS)) for kind in ("lognormal", "Pareto", "one 999")])
    low, high = mml.fit_many(MODELS[family], outcomes(family, 1 - x, random), x).interval()["coefficients"]
    assert 0.93 <= np.mean((low < -1) & (high > -1)) <= 0.98


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("intercept", ["none", "own prior", "fixed"])
def test_without_the_default_intercept_the_coefficients_have_a_plain_t_prior(family, intercept):
    x = np.random.default_rng(3).uniform(1, 2, (20, 2))
    y = np.arange(20) % 3 // 2 * 1.0
    constructor = getattr(mml.models, f"{family}_regression")
    model = constructor(intercept={"none": False, "own prior": dist.Normal(), "fixed": True}[intercept])
    built = (model.fix(intercept=3.0) if intercept == "fixed" else model).sized(y, x)
    theta = {"intercept": 3.0, "coefficients": np.array([0.5, -4])}

    def log_prior(y, x):
        return built.factors["coefficients"].at("coefficients", theta, built.scales(y, np.ones(20), x))

    with jax.enable_x64():
        found = float(jax.jit(log_prior)(y, x))
    moments = x.T @ x / 20 if intercept == "none" else np.cov(x.T, bias=True)
    shape = 1.25**2 * np.linalg.inv(moments)
    assert found == pytest.approx(stats.multivariate_t.logpdf(theta["coefficients"], shape=shape, df=2))


def discounts(*columns, weights=None):
    table = np.column_stack(columns).astype(float)
    with jax.enable_x64():
        return np.asarray(compiled(table, np.ones(len(table)) if weights is None else weights))


@pytest.mark.parametrize(
    "column",
    [
        EVEN,
        np.arange(BULK_ROWS) == 3,
        np.arange(BULK_ROWS) > 0,
        np.arange(BULK_ROWS) % 2,
        np.full(BULK_ROWS, 0.1),
        np.where(np.arange(BULK_ROWS) < 5, 1000 + EVEN, 0),
        np.select([np.arange(BULK_ROWS) < 5, np.arange(BULK_ROWS) < 60], [1, 0.1 + 0.2], 0.3),
    ],
)
def test_even_columns_and_indicators_have_no_far_rows(column):
    assert (discounts(column, EVEN) == 1).all()


@pytest.mark.parametrize("count", [1, 20, 70, 95])
@pytest.mark.parametrize("far", [999, -1e12])
def test_far_values_leave_the_spread_of_the_rest(count, far):
    column = np.where(np.arange(BULK_ROWS) < count, far, EVEN)
    variance = np.cov(column, aweights=discounts(column, EVEN))
    assert variance == pytest.approx(EVEN[count:].var(), rel=0.2)


@pytest.mark.parametrize(("unit", "shift"), [(-1, 0), (1e-9, 0), (1e9, 1e4)])
def test_units_and_origins_change_no_discount(unit, shift):
    assert discounts((TAILED + shift) * unit, EVEN) == pytest.approx(discounts(TAILED, EVEN), rel=1e-8)


def test_a_factors_baseline_changes_no_discount():
    levels = pd.get_dummies(RANDOM.choice(3, BULK_ROWS, p=[0.02, 0.48, 0.5])).to_numpy().T
    assert discounts(TAILED, *levels[1:]) == pytest.approx(discounts(TAILED, *levels[:-1]))


def test_weights_are_repeated_rows():
    weights = np.arange(BULK_ROWS) % 3
    repeated = discounts(np.repeat(TAILED, weights), np.repeat(EVEN, weights))
    assert np.repeat(discounts(TAILED, EVEN, weights=weights * 1.0), weights) == pytest.approx(repeated)


def test_the_reverse_derivative_is_that_of_finite_differences():
    def total(column):
        return bulk.discounts(column[:, None], np.ones(BULK_ROWS)).sum()

    with jax.enable_x64():
        slope = float(jax.jit(jax.grad(total))(TAILED) @ EVEN)
    change = discounts(TAILED + 1e-7 * EVEN).sum() - discounts(TAILED - 1e-7 * EVEN).sum()
    assert slope == pytest.approx(change / 2e-7, rel=1e-4)
