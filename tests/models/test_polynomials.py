"""Polynomial regression."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.polynomial import Legendre, Polynomial
from scipy import stats

import mmljax as mml

CUBIC = mml.models.polynomial(3)
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-15, 15, 31)
Y = 1 + 0.3 * X + 0.02 * X**2 + RANDOM.normal(size=31)


def test_the_estimates_are_those_of_a_slight_ridge_on_the_legendre_terms():
    fit = mml.fit(CUBIC, Y, X)
    domain = [X.min(), X.max()]
    terms = np.column_stack([Legendre.basis(j, domain)(X) * (2 * j + 1) ** 0.5 for j in range(4)])
    ridge = np.diag([0, 3, 3, 3]) * fit.params["sd"] ** 2 / Y.var()
    expected = terms @ np.linalg.solve(terms.T @ terms + ridge, terms.T @ Y)
    assert fit.predict(X) == pytest.approx(expected, abs=1e-4)
    assert fit.predict([0, 2]) == pytest.approx(Polynomial(fit.params["coefficients"])([0, 2]))
    assert fit.params["sd"] == pytest.approx(np.std(Y - expected, ddof=4), rel=1e-4)


@pytest.mark.parametrize(("unit", "shift"), [(1, 2005), (1e9, 0), (-1e-9, 0), (1e-3, -2e4)])
@pytest.mark.parametrize("n", [31, 12])
def test_the_units_and_origin_of_x_change_nothing(unit, shift, n):
    plain, moved = mml.fit(CUBIC, Y[:n], X[:n]), mml.fit(CUBIC, Y[:n], (X[:n] + shift) * unit)
    assert moved.length == pytest.approx(plain.length, abs=1e-4)
    assert moved.predict((X + shift) * unit) == pytest.approx(plain.predict(X), abs=1e-3)


def log_prior(model, coefficients, x):
    y, built = Y[: len(x)], model.sized(Y, X)
    with jax.enable_x64():
        scales = jax.jit(built.scales)(y, np.ones(len(x)), x)
        return float(jax.jit(built.factors["coefficients"].log_density)(coefficients, scales))


@pytest.mark.parametrize("x", [X[:10], X, np.arange(10.0), np.arange(12.0) % 4])
def test_the_default_domain_is_the_range_of_scattered_points(x):
    value = np.array([1, 0.3, 0.02, 0.001])
    told = mml.models.polynomial(3, domain=(x.min(), x.max()))
    assert log_prior(CUBIC, value, x) == pytest.approx(log_prior(told, value, x))


def test_points_that_avoid_most_of_their_range_get_a_g_prior():
    x = np.append(X[1:], 200)
    powers = np.vander(x, 4, increasing=True)[:, 1:]
    root = np.linalg.cholesky(np.cov(powers.T, bias=True)).T / Y.std()
    value = np.array([1, 0.3, 0.02, -1e-4])
    expected = stats.norm.logpdf(root @ value[1:]).sum() + np.linalg.slogdet(root)[1] - np.log(20 * Y.std())
    assert log_prior(CUBIC, value, x) == pytest.approx(expected)


@pytest.mark.slow
def test_ten_points_show_a_parabola():
    random = np.random.default_rng(1)
    x = random.uniform(-1, 1, (100, 10))
    # The parabola explains 96% of the variance.
    y = x**2 + random.normal(0, np.sqrt(4 / 45 / 24), x.shape)
    constant, parabola = (mml.fit_many(mml.models.polynomial(degree), y, x) for degree in (0, 2))
    assert np.mean(parabola.length < constant.length) >= 0.8


@pytest.mark.parametrize("kind", ["long tail", "outlier", "two clusters"])
def test_the_prior_does_not_overrule_points_that_leave_gaps(kind):
    random = np.random.default_rng(2)
    near = random.normal(size=31)
    x = {
        "long tail": np.exp(2.5 * near),
        "outlier": np.append(near[1:], 999),
        "two clusters": near + 100 * (np.arange(31) % 2),
    }[kind]
    y = np.sin(near) + random.normal(0, 0.1, 31)
    expected = sm.OLS(y, np.vander(x, 4, increasing=True)).fit(method="qr")
    found = mml.fit(CUBIC, y, x, weights=np.full(31, 10)).params["coefficients"]
    assert np.abs((found - expected.params) / expected.bse * np.sqrt(10)).max() < 0.1


def test_a_domain_gives_normal_legendre_coefficients():
    terms = [
        Legendre.basis(j, [-20, 30]).convert(kind=Polynomial).coef * (2 * j + 1) ** 0.5 for j in range(4)
    ]
    basis, weights = np.array([np.pad(term, (0, 4 - len(term))) for term in terms]).T, np.array([1, 2, -1, 3])
    expected = stats.norm.logpdf(weights[1:], 0, Y.std() / 3**0.5).sum() - np.log(20 * Y.std())
    found = log_prior(mml.models.polynomial(3, domain=(-20, 30)), basis @ weights, X)
    assert found == pytest.approx(expected - np.linalg.slogdet(basis)[1])


def test_a_line_has_the_prior_of_a_linear_regression():
    line, theta = mml.models.linear_regression().sized(Y, X), {"intercept": 2.0, "coefficients": np.ones(1)}
    with jax.enable_x64():
        scales = jax.jit(line.scales)(Y[:10], np.ones(10), X[:10])
        expected = sum(line.factors[name].at(name, theta, scales) for name in theta)
    assert log_prior(mml.models.polynomial(1), np.array([2.0, 1.0]), X[:10]) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("y", "x", "cause"),
    [
        (Y, X + 1e7, "Centre x"),
        (X**3 + 1e-7 * Y, X + 2005, "Centre x"),
        (Y, X * 1e40, "Rescale x"),
        (Y, np.sign(X), "4 distinct values"),
        (Y[:4], X[:4], "too few rows"),
        (0 * Y, X, "`y` is constant"),
        (X**2, X, "the fit is exact"),
        (Y, np.column_stack([X, X]), "one column"),
        (Y, None, "one column"),
    ],
)
def test_unsuitable_data_are_refused_by_cause(y, x, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.fit(CUBIC, y, x)


@pytest.mark.slow
def test_x_must_lie_in_the_domain():
    with pytest.raises(mml.DataError, match="outside the `domain`"):
        mml.fit(mml.models.polynomial(0, domain=(-1, 1)), Y, X)


@pytest.mark.parametrize("options", [{"degree": -1}, {"degree": 1.5}, {"domain": (1, 1), "degree": 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(mml.ModelError, match=next(iter(options))):
        mml.models.polynomial(**options)
