"""Intervals in small samples, against Student's t, χ² and their stated coverage."""

import pickle

import cloudpickle
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import mmljax as mml
from mmljax.host import sources
from mmljax.host.runtime.shapes import LARGE_BATCH

WIDE = dist.HalfNormal(100)
NORMAL = mml.models.normal()
LINE = mml.models.linear_regression()
OWN = mml.Model.from_distributions(
    {"mean": dist.Normal(0, 100), "sd": WIDE}, lambda theta: dist.Normal(theta["mean"], theta["sd"])
)


def classical(y, design, level=0.95):
    """The t intervals of the coefficients and then the χ² interval of `sd`, with the ends first."""
    estimates, squares = np.linalg.lstsq(design, y)[:2]
    df = len(y) - design.shape[1]
    errors = np.sqrt(squares / df * np.diag(np.linalg.inv(design.T @ design)))
    sd = np.sqrt(squares / np.array(stats.chi2.interval(level, df))[::-1])
    return np.column_stack([stats.t.interval(level, df, estimates, errors), sd])


def misfit(fit, exact, level=0.95):
    """The largest error of an end, as a share of its interval's width."""
    return np.max(np.abs(fit.to_frame(level)[["low", "high"]].to_numpy().T - exact) / np.ptp(exact, axis=0))


def coverage(fits, truth):
    assert fits.ok.all()
    return np.hstack(
        [
            ((low < truth[name]) & (truth[name] < high)).mean(0)
            for name, (low, high) in fits.interval().items()
        ]
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(5, 32), st.sampled_from([0.5, 0.9, 0.95, 0.99]), st.sampled_from([1e-9, 1.0, 1e9]))
def test_a_normal_has_the_t_and_chi_squared_intervals(n, level, unit):
    y = unit * np.random.default_rng(n).normal(3, 2, n)
    assert misfit(mml.fit(NORMAL, y), classical(y, np.ones((n, 1)), level), level) < 0.005


@pytest.mark.parametrize("method", ["mml", "ml"])
def test_a_wide_prior_or_none_gives_them_too(method):
    y = np.random.default_rng(1).normal(3, 2, 4)
    assert misfit(mml.fit(OWN, y, method=method), classical(y, np.ones((4, 1)))) < 0.005


@pytest.mark.parametrize(("n", "signal"), [(15, 1), (15, 0), (30, 1)])
def test_a_regression_counts_its_degrees_of_freedom(n, signal):
    random = np.random.default_rng(n)
    x = random.normal(size=(n, 10)) * np.logspace(-3, 3, 10)
    y = 1 + signal * (x / x.std(0)).sum(1) + random.normal(size=n)
    fit = mml.fit(LINE, y, x)
    assert misfit(fit, classical(y, np.column_stack([np.ones(n), x]))) < 0.02
    assert fit.stderr["sd"] == pytest.approx(fit.params["sd"] / np.sqrt(2 * (n - 11)), rel=0.05)


@pytest.mark.parametrize(
    ("family", "y", "shape", "rate"),
    [(dist.Poisson, [1, 0, 0], 2 + 1, 2 + 3), (dist.Exponential, [1, 2], 2 + 2, 2 + 3)],
)
def test_an_informative_prior_is_kept(family, y, shape, rate):
    model = mml.Model.from_distributions({"rate": dist.Gamma(2, 2)}, lambda theta: family(theta["rate"]))
    exact = stats.gamma(shape, scale=1 / rate).interval(0.95)
    assert mml.fit(model, y).interval()["rate"] == pytest.approx(exact, abs=0.01 * np.ptp(exact))


def test_an_estimate_on_an_edge_has_the_likelihood_ratio_interval():
    fit = mml.fit(mml.models.poisson(), np.zeros(20), method="ml")
    assert fit.status == "boundary"
    assert fit.interval()["rate"] == pytest.approx((0, stats.chi2.ppf(0.95, 1) / 2 / 20), abs=0.003)


@pytest.mark.slow
def test_an_interval_that_reaches_an_edge_has_its_other_end_in_place():
    """Very near zero the likelihood leaps, as a copula's does by rounding error at independence."""

    def log_likelihood(theta, y):
        return dist.Normal(theta["m"]).log_prob(y) + jnp.where(theta["m"] < 1e-30, 50, 0)

    model = mml.Model(
        {"m": dist.HalfNormal(5)},
        log_likelihood,
        params={"m": mml.positive()},
        fisher=lambda theta: 1.0,
        support=mml.real(),
    )
    ys = np.array([[0.05], [0.3], [1.0], [1.5]])
    low, high = mml.fit_many(model, ys, method="ml", init={"m": 0.5}).interval()["m"]
    np.testing.assert_allclose(high, ys[:, 0] + stats.norm.ppf(0.975), atol=0.01)
    assert not low.any()


def test_a_likelihood_that_levels_off_has_no_end():
    """The probability is at most 0.9, which 16 successes in 20 do not rule out."""
    model = mml.Model.from_distributions(
        {"b": dist.Normal(0, 100)}, lambda theta: dist.Bernoulli(0.2 + 0.7 / (1 + jnp.exp(-theta["b"])))
    )
    low, high = mml.fit(model, [1] * 16 + [0] * 4, method="ml").interval()["b"]
    assert high == np.inf
    # The likelihood-ratio interval of the probability begins at 0.59.
    assert 0.2 + 0.7 / (1 + np.exp(-low)) == pytest.approx(0.59, abs=0.05)


def test_an_interval_reaches_a_minimum_that_is_nearly_as_short():
    model = mml.Model.from_distributions(
        {"w": dist.Uniform(0.5, 6)}, lambda theta, x: dist.Normal(jnp.sin(theta["w"] * x), 0.3)
    )
    # At even numbers, the frequencies 1 and 1 + π give the same values.
    x = 2 * np.arange(1.0, 9) + np.resize([0.02, -0.03], 8)
    y = np.sin(x)
    grid = np.linspace(0.5, 6, 20_001)
    density = stats.norm.pdf(y, np.sin(grid[:, None] * x), 0.3).prod(1)
    exact = np.interp([0.025, 0.975], density.cumsum() / density.sum(), grid)
    fit = mml.fit(model, y, x)
    assert fit.code == "mml87" and "Other minima" in str(fit)
    assert np.ptp(exact) > 3 and fit.interval()["w"] == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_a_variance_among_correlated_columns_has_its_chi_squared_interval():
    random = np.random.default_rng(6)
    y = random.normal(size=(23, 5)) @ random.normal(size=(5, 5))
    ends = np.array(mml.fit(mml.models.multivariate_normal(5), y).interval()["covariance"])
    exact = np.stack([classical(column, np.ones((23, 1)))[:, 1] ** 2 for column in y.T], -1)
    assert np.all(np.abs(np.diagonal(ends, axis1=1, axis2=2) - exact) < 0.02 * np.ptp(exact, axis=0))


@pytest.mark.slow
def test_each_of_many_scales_has_its_own_degrees_of_freedom():
    model = mml.Model.from_distributions(
        {"mean": dist.Normal(0, 100).expand([30]), "sd": WIDE.expand([30])},
        lambda theta: dist.Normal(theta["mean"], theta["sd"]).to_event(1),
    )
    y = np.random.default_rng(5).normal(size=(5, 30))
    exact = np.stack([classical(column, np.ones((5, 1))) for column in y.T], -1)
    assert misfit(mml.fit(model, y), exact.reshape(2, -1)) < 0.02


@pytest.mark.slow
def test_a_vague_prior_gives_way_in_a_regular_model_that_needs_a_region():
    model = mml.Model.from_distributions(
        {"rate": dist.Exponential(0.001).expand([30])},
        lambda theta: dist.Exponential(theta["rate"]).to_event(1),
    )
    fit = mml.fit(model, np.outer([0.5, 1, 1.5], np.ones(30)))
    assert (
        fit.code == "region"
        and misfit(fit, np.array(stats.gamma(3, scale=1 / 3).interval(0.95))[:, None]) < 0.02
    )


X = np.linspace(0.5, 4, 6)
CASES = {
    "gamma": (
        {"shape": WIDE, "rate": WIDE},
        lambda theta, x: dist.Gamma(theta["shape"], theta["rate"]),
        {"shape": 3.0, "rate": 2.0},
    ),
    "gamma near its prior's scale": (
        {"shape": dist.Exponential(0.1), "rate": dist.Exponential(0.1)},
        lambda theta, x: dist.Gamma(theta["shape"], theta["rate"]),
        {"shape": 3.0, "rate": 2.0},
    ),
    "weibull": (
        {"shape": dist.LogNormal(0, 3), "scale": dist.Exponential(0.05)},
        lambda theta, x: dist.Weibull(theta["scale"], theta["shape"]),
        {"shape": 1.5, "scale": 2.0},
    ),
    "laplace": (
        {"loc": dist.Normal(0, 100), "scale": WIDE},
        lambda theta, x: dist.Laplace(theta["loc"], theta["scale"]),
        {"loc": 1.0, "scale": 2.0},
    ),
    "decay": (
        {"start": WIDE, "rate": dist.HalfNormal(10), "sd": WIDE},
        lambda theta, x: dist.Normal(theta["start"] * jnp.exp(-theta["rate"] * x), theta["sd"]),
        {"start": 10.0, "rate": 0.6, "sd": 0.3},
    ),
}


@pytest.mark.parametrize(
    "case", ["gamma", *(pytest.param(name, marks=pytest.mark.slow) for name in list(CASES)[1:])]
)
@pytest.mark.slow
def test_coverage_with_three_more_rows_than_parameters(case):
    prior, likelihood, truth = CASES[case]
    model = mml.Model.from_distributions(prior, likelihood)
    x = X[: len(truth) + 3]
    ys = mml.sample(model, truth, x=np.tile(x, 2000)).reshape(2000, -1)
    covered = coverage(mml.fit_many(model, ys, x=x), truth)
    assert np.all((covered > 0.93) & (covered < 0.98))


def test_a_batch_gives_each_dataset_its_own_interval():
    random = np.random.default_rng(2)
    ys = [random.normal(size=n) for n in (5, 40, 7)]
    fits = mml.fit_many(NORMAL, [*ys, [1.0, np.nan]])
    low, high = fits[::-1].interval()["sd"]
    assert np.isnan([low[0], high[0]]).all()
    for place, y in enumerate(ys):
        exact = classical(y, np.ones((len(y), 1)))
        assert misfit(fits[place], exact) < 0.005
        assert [low[3 - place], high[3 - place]] == pytest.approx(
            exact[:, 1], abs=0.005 * np.ptp(exact[:, 1])
        )


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.slow
def test_a_large_batch_finds_the_same_ends_on_the_device(closes):
    random = np.random.default_rng(0)
    if closes:
        model, ys = OWN, random.normal(size=(LARGE_BATCH + 1, 5))
    else:
        model, ys = mml.models.poisson(), random.poisson(0.2, (LARGE_BATCH + 1, 5))
    many, few = (mml.fit_many(model, part, method="ml") for part in (ys, ys[:8]))
    assert closes or set(few.status) == {"ok", "boundary"}
    for name, ends in few.interval().items():
        np.testing.assert_allclose(np.array(many.interval()[name])[:, :8], ends, rtol=1e-9)


def test_an_interval_is_that_of_the_model_and_the_data_as_they_were_fitted():
    x = np.linspace(1, 3, 8)
    y = 2 * x + np.random.default_rng(3).normal(0, 0.1, 8)
    exact = stats.norm.interval(0.95, x @ y / (x @ x), 0.1 / np.sqrt(x @ x))
    power = 1.0
    model = mml.Model.from_distributions(
        {"b": dist.Normal(0, 100)}, lambda theta, x: dist.Normal(theta["b"] * x**power, 0.1)
    )
    fit = mml.fit(model, y, x)
    stored = cloudpickle.dumps(fit)
    power = 2.0
    y[:] = 0
    assert fit.interval()["b"] == pytest.approx(exact, abs=1e-4)
    assert pickle.loads(stored).interval()["b"] == pytest.approx(exact, abs=1e-4)


def test_a_batch_too_large_to_copy_is_read_again_and_checked(monkeypatch):
    monkeypatch.setattr(sources, "COPIED_BYTES", 0)
    ys = np.random.default_rng(4).normal(size=(3, 32))
    fits = mml.fit_many(NORMAL, ys)
    assert misfit(fits[2], classical(ys[2], np.ones((32, 1)))) < 0.005
    ys += 1
    with pytest.raises(mml.DataError, match="written over since the fit"):
        fits.interval()
