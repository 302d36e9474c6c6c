"""Fits to rounded data, against SciPy's distribution functions and the exact `I0`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats as jax_stats
from scipy import optimize, special, stats

import mmljax as mml
from mmljax.core.length import constant_terms

M = mml.models
NORMAL, EXPONENTIAL, GAMMA = M.normal(), M.exponential(), M.gamma()
NOISE = np.random.default_rng(0).normal(size=200)
COUNTS = np.random.default_rng(0).poisson(0.3, 200)


def cost(frozen, y, accuracy):
    with np.errstate(divide="ignore"):
        return -np.log(frozen.cdf(y + accuracy / 2) - frozen.cdf(y - accuracy / 2)).sum(-1)


def likeliest(cost, start):
    options = {"xatol": 1e-8, "fatol": 1e-10, "maxiter": 5000}
    return optimize.minimize(cost, start, method="Nelder-Mead", options=options)


def values(fit):
    return fit.to_frame()["estimate"].to_numpy()


def stderr_of(cost, at, steps):
    """By second differences."""
    steps = np.diag(steps)
    hessian = [
        [cost(at + u + v) - cost(at + u - v) - cost(at - u + v) + cost(at - u - v) for u in steps]
        for v in steps
    ]
    return 2 * np.sqrt(np.diag(np.linalg.inv(hessian))) * np.diag(steps)


@pytest.mark.parametrize("sd", [0.3, 0.6, 1.5])
def test_a_rounded_normal_has_the_estimates_errors_and_length_of_its_cells(sd):
    y = np.round(0.2 + sd * NOISE)
    fit = mml.fit(NORMAL, y, accuracy=1)

    def detail(theta):
        return cost(stats.norm(*theta), y, 1)

    # The prior is flat in the mean and in log sd, so the formula is the detail less log sd, and a constant.
    best = likeliest(lambda theta: detail(theta) - np.log(theta[1]), [0.2, sd])
    np.testing.assert_allclose(values(fit), best.x, atol=1e-4)
    assert fit.detail == pytest.approx(detail(values(fit)) + 1)
    errors = np.array(list(fit.stderr.values()))
    np.testing.assert_allclose(errors, stderr_of(detail, best.x, errors / 100), rtol=0.03)
    means, log_sds = (
        np.linspace(-8, 8, 61)[:, None] * errors[0],
        np.linspace(-8, 8, 61) * errors[1] / best.x[1],
    )
    costs = detail((best.x[0] + means[..., None], best.x[1] * np.exp(log_sds)[:, None]))
    cell = (means[1, 0] - means[0, 0]) * (log_sds[1] - log_sds[0]) / (20 * y.std() * 2 * np.log(1e15))
    assert 0 < fit.length + special.logsumexp(-costs) + np.log(cell) < 1.5


@pytest.mark.slow
def test_each_dataset_takes_its_own_route_and_fine_ones_the_cheap_one():
    ys = [np.round(NOISE[:50] * sd) for sd in (1000, 0.7, 1, 300)] + [[np.nan] * 50]
    fits = mml.fit_many(NORMAL, ys, accuracy=1)
    assert list(fits.estimates.by_cells) == [False, True, True, False, False] and not fits.ok[-1]
    for y, fit in zip(ys[:4], fits, strict=False):
        alone = mml.fit(NORMAL, y, accuracy=1)
        np.testing.assert_allclose([*values(fit), fit.length], [*values(alone), alone.length], rtol=1e-8)
        assert fit.detail == pytest.approx(cost(stats.norm(*values(fit)), y, 1) + 1, abs=0.005)


def test_values_in_too_few_cells_have_no_likeliest_scale():
    assert mml.fit(NORMAL, [0, 1], weights=[190, 10], accuracy=1, method="ml").status == "boundary"
    with pytest.raises(mml.DataError, match="all zero"):
        mml.fit(EXPONENTIAL, np.zeros(200), accuracy=1)


def test_no_density_codes_counts_in_less_than_their_entropy():
    found = mml.compare(
        {"poisson": M.poisson(), "normal": NORMAL, "exponential": EXPONENTIAL}, COUNTS, accuracy=1
    )
    frame = found.to_frame().set_index("model")
    assert (frame["detail"] > len(COUNTS) * stats.entropy(np.bincount(COUNTS))).all()
    least = likeliest(lambda theta: cost(stats.expon(0, theta[0]), COUNTS, 1), [0.3]).fun
    np.testing.assert_allclose(
        frame.loc["exponential", ["aic", "bic"]].to_numpy(float), 2 * least + [2, np.log(200)]
    )


@pytest.mark.slow
def test_the_evidence_is_that_of_the_cells():
    model = mml.Model.from_distributions({"rate": dist.Exponential()}, lambda t: dist.Exponential(t["rate"]))
    rates = np.linspace(1, 5, 2001)
    logs = -cost(stats.expon(0, 1 / rates[:, None]), COUNTS, 1) - rates
    assert mml.evidence(model, COUNTS, accuracy=1).length == pytest.approx(
        -special.logsumexp(logs, b=0.002), abs=0.1
    )
    draws = mml.posterior(model, COUNTS, accuracy=1, draws=2000)["rate"]
    assert draws.mean() == pytest.approx(special.softmax(logs) @ rates, abs=0.02)


def _logistic(theta, y):
    return jax_stats.logistic.logpdf(y, theta["loc"], theta["scale"])


def logistic(**options):
    prior = {"loc": dist.Normal(0, 10), "scale": dist.Exponential()}
    return mml.Model(prior, _logistic, params={"loc": mml.real(), "scale": mml.positive()}, **options)


SLOW = pytest.mark.slow
FAMILIES = [
    pytest.param(GAMMA, lambda k, s: stats.gamma(k, 0, s), (0.5, 3), 1, id="gamma"),
    pytest.param(logistic(support=mml.real()), stats.logistic, (0.3, 0.25), 1, id="plain", marks=SLOW),
    pytest.param(M.beta(), stats.beta, (0.4, 0.6), 0.1, id="beta", marks=SLOW),
    pytest.param(M.lognormal(), lambda m, s: stats.lognorm(s, 0, np.exp(m)), (0, 1), 1, id="log", marks=SLOW),
    pytest.param(M.laplace(), stats.laplace, (0.2, 0.7), 1, id="laplace", marks=SLOW),
    pytest.param(M.von_mises(), lambda m, k: stats.vonmises(k, m), (3, 5), np.pi / 4, id="angle", marks=SLOW),
]


@pytest.mark.parametrize(("model", "family", "truth", "accuracy"), FAMILIES)
@pytest.mark.slow
def test_maximum_likelihood_is_scipys_though_values_are_recorded_on_an_edge(model, family, truth, accuracy):
    y = np.round(family(*truth).rvs(200, random_state=1) / accuracy) * accuracy
    best = likeliest(lambda theta: cost(family(*theta), y, accuracy), truth)
    fit = mml.fit(model, y, accuracy=accuracy, method="ml")
    np.testing.assert_allclose(values(fit), best.x, rtol=1e-4)
    assert fit.accuracy_cost - fit.log_likelihood == pytest.approx(best.fun, abs=1e-4)


@SLOW
def test_a_regression_and_a_table_with_missing_cells():
    x = np.linspace(-1, 1, 200)
    y = np.round(2 * x + 0.3 * NOISE)
    best = likeliest(lambda theta: cost(stats.norm(theta[0] + theta[1] * x, theta[2]), y, 1), [0, 2, 0.3])
    np.testing.assert_allclose(
        values(mml.fit(M.linear_regression(), y, x, accuracy=1, method="ml")), best.x, atol=1e-4
    )

    table = {"wait": np.where(x > 0.9, np.nan, COUNTS), "size": 1e6 + NOISE, "count": COUNTS[::-1]}
    columns = {"wait": EXPONENTIAL, "size": NORMAL, "count": M.poisson()}
    fit = mml.fit(M.independent(columns), table, accuracy={"wait": 1, "size": 1e-9})
    apart = [
        mml.fit(own, table[name][~np.isnan(table[name])], accuracy=1e-9 if name == "size" else 1)
        for name, own in columns.items()
    ]
    np.testing.assert_allclose(values(fit), np.concatenate([values(own) for own in apart]), rtol=1e-5)
    lattices = constant_terms(4) - constant_terms(2) - 2 * constant_terms(1)
    assert fit.length == pytest.approx(sum(own.length for own in apart) + lattices, abs=1e-4)


@SLOW
def test_a_censored_value_keeps_its_own_probability():
    def log_likelihood(theta, y):
        return jnp.where(y < 2.5, jnp.log(theta["rate"]), 0) - theta["rate"] * y

    support = mml.censored(mml.positive(), high=2.5)
    model = mml.Model(
        {"rate": dist.Exponential()}, log_likelihood, params={"rate": mml.positive()}, support=support
    )
    y = np.repeat([0, 1, 2, 2.5], [30, 35, 20, 15])
    best = likeliest(lambda rate: cost(stats.expon(0, 1 / rate), y[:85], 1) + 15 * 2.5 * rate[0], [1])
    assert values(mml.fit(model, y, accuracy=1, method="ml")) == pytest.approx(best.x, rel=1e-5)


@SLOW
def test_cells_that_cannot_be_integrated_are_refused_unless_they_are_fine():
    series = M.autoregressive(1)
    fits = mml.fit_many(series, np.round([100 * NOISE, 0.6 * NOISE]), accuracy=1)
    assert list(fits.status) == ["ok", "too_coarse"]
    # Without a support, nothing says whether the cell of a zero reaches below it.
    unstated = logistic(sample=lambda key, t: t["loc"] + t["scale"] * jax.random.logistic(key))
    with pytest.raises(mml.DataError, match=r"`accuracy`.*`support`"):
        mml.fit(unstated, COUNTS, accuracy=1, method="ml")
