"""Linear, logistic and Poisson regression."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import mmljax as mml
from mmljax.core.prior.scales import objection
from mmljax.host.data.covariates import covariates

LINEAR, LOGISTIC, POISSON = (
    getattr(mml.models, f"{name}_regression")() for name in ("linear", "logistic", "poisson")
)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 2)) @ [[1, 0.8], [0, 0.6]] + [3, -1]
Y = 1 + X @ [2, -1] + RANDOM.normal(size=30)
TOSSES = RANDOM.random(30) < special.expit(X[:, 0] - 3)
COUNTS = RANDOM.poisson(np.exp(0.5 * X[:, 0]))
CASES = {
    "linear": (LINEAR, Y, sm.OLS),
    "logistic": (LOGISTIC, TOSSES, sm.Logit),
    "poisson": (POISSON, COUNTS, sm.Poisson),
}


def betas(params):
    return np.append(params["intercept"], params["coefficients"])


def prepared(model, y, x):
    """The model that is built for these data, and their scales. No solver is compiled."""
    built = model.sized(np.asarray(y), covariates(x))
    if "scales" not in built.cache:
        built.cache["scales"] = jax.jit(built.scales)
    with jax.enable_x64():
        return built, built.cache["scales"](np.asarray(y, float), np.ones(len(y)), covariates(x))


def formula(case, values):
    """MML87 under the documented priors, from SciPy's densities and the textbook information."""
    y, design, beta = CASES[case][1], sm.add_constant(X), values[:3]
    eta, n, kappa = design @ beta, len(y), 0.076603235 if case == "linear" else 0.078543281
    precision = np.linalg.inv(np.cov(X.T, bias=True))
    if case == "linear":
        sd = np.exp(values[3])
        level = -np.log(20 * y.std()) - np.log(2 * np.log(1e15) * sd)
        fit, weights, more = stats.norm.logpdf(y, eta, sd), np.full(n, sd**-2), np.log(2 * n / sd**2)
        prior = stats.multivariate_normal.logpdf(beta[1:], cov=y.var() * precision)
    elif case == "logistic":
        p = special.expit(eta)
        stretch = np.sqrt(1 + np.pi * eta.var() / 8)
        level = stats.logistic.logpdf(eta.mean(), scale=stretch)
        observed = (y.sum() + 0.5) / (n + 1)
        relative = stats.logistic.pdf(eta.mean() / stretch) / (observed * (1 - observed))
        fit, weights, more = stats.bernoulli.logpmf(y, p), p * (1 - p), 0
    else:
        observed = (y.sum() + 0.5) / n
        rate = np.exp(np.average(eta, weights=y + 0.5 / n))
        level = stats.lomax.logpdf(rate, 3, scale=7 * observed) + np.log(rate)
        relative = rate / observed
        fit, weights, more = stats.poisson.logpmf(y, np.exp(eta)), np.exp(eta), 0
    if case != "linear":
        prior = stats.multivariate_t.logpdf(beta[1:], shape=1.25**2 * precision / relative, df=2)
    log_det = np.linalg.slogdet(design.T * weights @ design)[1] + more
    return -level - prior + log_det / 2 + len(values) / 2 * (1 + np.log(kappa)) - fit.sum()


@pytest.mark.parametrize("case", CASES)
def test_the_fit_minimises_the_formula_written_out(case):
    model, y, reference = CASES[case]
    start = reference(y, sm.add_constant(X)).fit(disp=False).params
    best = optimize.minimize(lambda v: formula(case, v), np.append(start, [0] * (case == "linear")))
    fit = mml.fit(model, y, X)
    assert fit.code == "mml87" and fit.length == pytest.approx(best.fun, abs=1e-7)
    assert betas(fit.params) == pytest.approx(best.x[:3], abs=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_maximum_likelihood_is_that_of_statsmodels(case):
    model, y, reference = CASES[case]
    fit, expected = mml.fit(model, y, X, method="ml"), reference(y, sm.add_constant(X)).fit(disp=False)
    assert betas(fit.params) == pytest.approx(expected.params, abs=1e-5)
    assert fit.log_likelihood == pytest.approx(expected.llf, abs=1e-8)
    assert fit.predict(X) == pytest.approx(expected.predict(), abs=1e-5)


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(-9, 9)] * 2), st.sampled_from([0, 1e4, -1e9]))
def test_units_and_origins_of_the_columns_change_nothing(case, powers, shift):
    model, y, _ = CASES[case]
    units = 10.0 ** np.array(powers) * [1, -1]
    plain, moved = mml.fit(model, y, X), mml.fit(model, y, (X + shift) * units)
    assert moved.length == pytest.approx(plain.length, abs=1e-4)
    assert moved.params["coefficients"] * units == pytest.approx(plain.params["coefficients"], abs=1e-3)


@pytest.mark.parametrize(("unit", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_the_units_of_y_move_only_the_density(unit, shift):
    plain, moved = mml.fit(LINEAR, Y, X), mml.fit(LINEAR, Y * unit + shift, X)
    assert moved.length - len(Y) * np.log(unit) == pytest.approx(plain.length, abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_weights_are_repeated_rows(case):
    model, y, _ = CASES[case]
    weights = np.arange(30) % 3
    repeated = mml.fit(model, np.repeat(y, weights), np.repeat(X, weights, 0))
    assert mml.fit(model, y, X, weights=weights).length == pytest.approx(repeated.length, abs=1e-8)


@pytest.mark.parametrize(("apart", "noise"), [(1e-7, 1), (1, 1e-9), (1e-4, 1e-7)])
def test_the_prior_leaves_a_delicate_fit_alone(apart, noise):
    x = np.column_stack([X[:, 0], X[:, 0] + apart * X[:, 1]])
    y = 10 * (x[:, 1] - x[:, 0]) / apart + noise * np.random.default_rng(1).normal(size=30)
    fit, expected = mml.fit(LINEAR, y, x), sm.OLS(y, sm.add_constant(x)).fit()
    assert fit.code == "mml87" and fit.params["sd"] == pytest.approx(expected.scale**0.5, rel=1e-3)
    assert np.abs((betas(fit.params) - expected.params) / expected.bse).max() < 0.1


def test_separated_data_give_no_runaway_estimate():
    fit = mml.fit(LOGISTIC, X[:, 0] > 3, X, method="mml")
    logits = special.logit(fit.predict(X))
    assert np.array_equal(logits > 0, X[:, 0] > 3) and 2 < logits.std() < 10


@pytest.mark.parametrize("case", CASES)
def test_the_default_priors_integrate_to_one(case):
    model, y, _ = CASES[case]
    built, scales = prepared(model, y, X[:, 0])
    centre = scales.get("level_means" if case == "poisson" else "means")[0]
    nodes, step = np.linspace(-16, 16, 1601, retstep=True)

    def density(level, slope):
        """On axes that follow the intercept's prior, and stretch to the slope's tails."""
        width = {"linear": 20 * y.std() / 32.02, "logistic": jnp.cosh(slope), "poisson": 1.0}[case]
        coefficient = jnp.sinh(slope)
        intercept = (case == "linear") * y.mean() + width * level - centre * coefficient
        theta = {"intercept": intercept, "coefficients": coefficient[None]}
        log_prior = sum(built.factors[name].at(name, theta, scales) for name in theta)
        return jnp.exp(log_prior) * width * jnp.cosh(slope)

    with jax.enable_x64():
        mass = jax.jit(jnp.vectorize(density))(nodes[:, None], nodes).sum() * step**2
    assert float(mass) == pytest.approx(1, abs=1e-4)


def test_without_columns_it_is_the_normal_model():
    fit, n = mml.fit(mml.models.linear_regression(), Y), len(Y)
    assert betas(fit.params) == pytest.approx([Y.mean()]) and fit.params["sd"] == pytest.approx(Y.std(ddof=1))
    with jax.enable_x64():
        normal = mml.message_length(mml.models.normal(), {"mean": Y.mean(), "sd": Y.std(ddof=1)}, Y)
    assert fit.length == pytest.approx(float(normal), abs=1e-8) and fit.observations == n


FRAME = pd.DataFrame({"b": X[:, 0], "a": X[:, 1], "c": np.arange(30)})


@pytest.mark.parametrize(
    ("x", "columns", "used"),
    [
        (FRAME, ["c", "b"], "cb"),
        (FRAME, "a", "a"),
        (FRAME, [-1, 0], "cb"),
        (FRAME.to_numpy(), np.array([2, 1]), "ca"),
        (dict(FRAME), ["a", "b"], "ab"),
        (dict(FRAME), None, "bac"),
        (FRAME["c"], None, "c"),
        (FRAME, [], ""),
    ],
)
def test_columns_are_taken_by_name_or_position(x, columns, used):
    _, scales = prepared(mml.models.linear_regression(columns), Y, x)
    expected = sm.OLS(Y, FRAME[list(used)].assign(constant=1.0)).fit().params.iloc[:-1]
    assert scales["slopes"] == pytest.approx(expected.to_numpy())


def test_no_intercept_and_a_known_sd_give_ridge_regression():
    model, y = mml.models.linear_regression(intercept=False).fix(sd=3), X @ [2, -1]
    shrinkage = 30 / (30 + 9 / np.mean(y**2))
    assert mml.fit(model, y, X).params["coefficients"] == pytest.approx(shrinkage * np.array([2, -1]))


def test_fixed_coefficients_leave_the_mean_of_the_residuals():
    x = X + 1e3
    fit = mml.fit(LINEAR.fix(coefficients=[1, 1]), Y, x)
    assert fit.params["intercept"] == pytest.approx((Y - x.sum(1)).mean())
    assert fit.params["sd"] == pytest.approx((Y - x.sum(1)).std(ddof=1), rel=1e-5)


@pytest.mark.parametrize(
    ("y", "x", "cause"),
    [
        (Y, np.column_stack([X[:, 0], 0.3 - 0.1 * X[:, 0]]), "column 1 of `x` is constant, or collinear"),
        (Y, np.column_stack([np.full(30, 0.1), X[:, 0]]), "column 0 of `x` is constant"),
        (Y, X + 1e14, "centre them"),
        (np.full(30, 0.1), X, "`y` is constant"),
        (Y[:3], X[:3], "too few rows"),
        (0.1 + X @ [0.3, 0.7], X, "the fit is exact"),
        (X[:, 0] + 1e-9 * Y, X + 1e6, "terms that cancel"),
    ],
)
def test_unsuitable_data_are_refused_by_cause(y, x, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.fit(LINEAR, y, x)


def test_a_users_priors_lift_the_requirements_of_the_defaults():
    own = {"intercept": dist.Normal(0, 1), "coefficients": dist.Normal(0, 1), "sd": dist.LogNormal()}
    built, scales = prepared(mml.models.linear_regression(**own), [1, 1], np.ones((2, 3)))
    assert objection(built.requires, scales) is None
    with jax.enable_x64():
        found = built.log_prior_at({"intercept": 0.0, "coefficients": np.zeros(3), "sd": 1.0}, scales)
    assert found == pytest.approx(5 * stats.norm.logpdf(0))


@pytest.mark.parametrize(
    ("columns", "x", "cause"),
    [
        (["d"], FRAME, "asks for 'd'"),
        ([2], X, "asks for 2"),
        ([0], None, "no `x` was given"),
        (None, X[..., None], "must have the shape"),
        (None, {"a": X}, "must be one column"),
    ],
)
def test_columns_that_are_not_there_are_named(columns, x, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.fit(mml.models.linear_regression(columns), Y, x)


@pytest.mark.parametrize("options", [{"columns": [True, False]}, {"columns": {0, 1}}, {"intercept": 0.0}])
def test_ambiguous_options_are_refused(options):
    with pytest.raises(mml.ModelError, match=next(iter(options))):
        mml.models.linear_regression(**options)


@pytest.mark.slow
def test_a_batch_of_censored_and_plain_datasets_gives_each_its_own_fit():
    x = np.linspace(0, 1, 20)
    y = 2 * x + np.random.default_rng(0).normal(0, 0.3, 20)
    datasets = [mml.between(np.minimum(y, limit), np.where(y < limit, y, np.inf)) for limit in (9, 1.5)]
    model = mml.models.linear_regression()
    fits = mml.fit_many(model, datasets, x=x)
    assert fits.scales["open_share"] == pytest.approx([0, np.mean(y >= 1.5)])
    assert fits.length == pytest.approx([mml.fit(model, y, x).length, mml.fit(model, datasets[1], x).length])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "origin"), [("y ~ a + b + offset(c)", 1e3), ("y ~ 0 + a + b", 1), ("y ~ a + b", 1e9)]
)
def test_many_rows_give_the_fit_that_they_give_unabridged(formula, origin):
    """With a `max_steps` no few rows stand for the many, nor do they where rounding would tell."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.standard_t(3, (20_000, 3)), columns=["a", "b", "c"])
    table["y"] = origin + table["a"] + table["c"] + random.normal(size=len(table))
    weights = random.integers(0, 4, len(table))
    model = mml.models.regression(formula)
    quick, whole = (mml.fit(model, table, weights=weights, max_steps=steps) for steps in (None, 100))
    assert quick.length == pytest.approx(whole.length, abs=1e-3)
    assert quick.log_likelihood == pytest.approx(whole.log_likelihood, abs=1e-3)
    for name, error in whole.stderr.items():
        assert np.all(np.abs(quick.params[name] - whole.params[name]) < 1e-3 * error)
        assert quick.stderr[name] == pytest.approx(error, rel=1e-5)
    assert quick.scales.keys() == whole.scales.keys()
