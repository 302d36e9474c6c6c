"""The intervals of functions that are far from linear where the data leave the parameters."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import mmljax as mml

ROWS = 12
COUNT = 400
random = np.random.default_rng(0)
# Orthonormal columns of mean zero give each coefficient the standard error `sd`.
X = np.linalg.qr(np.column_stack([np.ones(ROWS), random.normal(size=(ROWS, 3))]))[0][:, 1:]


def functions(theta):
    b = theta["coefficients"]
    return {
        "ratio": -theta["intercept"] / b[0],
        "product": b[0] * b[1],
        "squares": (b**2).sum(),
        "square": (b[0] - b[1]) ** 2,
        "greatest": b.max(),
    }


@pytest.mark.slow
def test_a_ratio_has_fiellers_interval():
    noise = random.normal(size=ROWS)
    noise -= noise.mean() + X @ (X.T @ noise)
    noise *= np.sqrt((ROWS - 4) / (noise @ noise))
    t = stats.t.ppf(0.975, ROWS - 4)
    for slope in (2.0, 2.6, 8.0):
        fit = mml.fit(mml.models.linear_regression(), 1 + slope * X[:, 0] + noise, X)
        ends = fit.derive(lambda theta: functions(theta)["ratio"]).interval()
        fieller = np.sort(np.roots([slope**2 - t**2, 2 * slope, 1 - t**2 / ROWS]))
        np.testing.assert_allclose(ends, fieller if slope > t else [-np.inf, np.inf], 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("coefficients", [(1e-300, 0, 0), (1, 1, 0), (3, 1.5, 0)])
def test_coverage_where_the_coefficients_are_near_zero(coefficients):
    theta = {"intercept": 1.0, "coefficients": np.array(coefficients, float)}
    ys = 1 + X @ theta["coefficients"] + np.random.default_rng(1).normal(size=(COUNT, ROWS))
    ends = mml.fit_many(mml.models.linear_regression(), ys, x=X).derive(functions).interval()
    for name, truth in functions(theta).items():
        low, high = ends[name]
        assert np.mean((low <= truth) & (truth <= high)) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / COUNT), name


@pytest.mark.slow
def test_a_sampled_posterior_does_not_hide_a_pole():
    """A variance that ends on its edge has the fit sampled, and quantiles of draws are always finite."""
    model = mml.Model.from_distributions(
        {"a": dist.Normal(0, 30), "b": dist.Normal(0, 30), "extra": dist.HalfNormal(3.0)},
        lambda theta, x: dist.Normal(theta["a"] + theta["b"] * x, (1 + theta["extra"]) ** 0.5),
    )
    fit = mml.fit(model, 3 + X[:, 0] + X[:, 1], X[:, 0], method="ml")
    assert fit.status == "boundary"
    ends = fit.derive(lambda t: {"weak": t["a"] / t["b"], "firm": t["b"] / t["a"]})
    low, high = ends.interval()["firm"]
    assert ends.interval()["weak"] == (-np.inf, np.inf)
    assert (low, high) == pytest.approx((np.array([-1, 1]) * 2.2 + 1) / 3, abs=0.15)
