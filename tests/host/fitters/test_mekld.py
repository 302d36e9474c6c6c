"""MEKLD, against posterior-predictive moments in closed form."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special

import mmljax as mml
from mmljax.host.fitters import mekld

NORMAL = mml.Model.from_distributions(
    lambda theta: -jnp.log(theta["sd"]),
    lambda theta: dist.Normal(theta["mean"], theta["sd"]),
    params={"mean": mml.real(), "sd": mml.positive()},
)
Y = np.random.default_rng(0).normal(5, 2, 12)


def check_normal(fits, y, n):
    """The estimate, on average over the fits, has the predictive mean and variance."""
    sd = np.sqrt(np.var(y) * n / (n - 3) * (1 + 1 / n))
    estimates = np.mean([[fit.params["mean"], fit.params["sd"]] for fit in fits], axis=0)
    assert estimates == pytest.approx([np.mean(y), sd], abs=0.04 * sd / n**0.5)
    for fit in fits:
        assert fit.stderr["mean"] == pytest.approx(np.sqrt(np.var(y) / (n - 3)), rel=0.05)
        assert np.isnan(fit.length) and fit.code == "none"


@pytest.mark.parametrize(("weight", "unit"), [(1, 1), (1, 1e-9), (10**6, 1)])
def test_a_normal_at_any_size_and_in_any_units(weight, unit):
    fit = mml.fit(NORMAL, Y * unit, weights=np.full(12, weight), method="mekld")
    check_normal([fit], Y * unit, 12 * weight)


@pytest.mark.parametrize("n", [2, 3])
def test_an_infinite_expected_divergence_gives_no_estimate(n):
    with pytest.raises(mml.FitError, match="imprecise"):
        mml.fit(NORMAL, Y[:n], method="mekld")


def test_an_irregular_posterior_is_left_to_tempering(monkeypatch):
    found = mekld.Engine.run

    def distrusting(self, kernel, *arguments, **options):
        result = found(self, kernel, *arguments, **options)
        if kernel is mekld._by_importance:
            result[0][0].values[:], result[1][:] = np.nan, False
        return result

    monkeypatch.setattr(mekld.Engine, "run", distrusting)
    # Even independent draws leave a sixty-fourth of a standard error of noise in one fit.
    check_normal([mml.fit(NORMAL, Y, method="mekld", seed=seed) for seed in range(4)], Y, 12)


def test_a_logistic_slope_matches_the_predictive_moment():
    x, y = np.array([-2, -1, -0.5, 0.3, 1, 2.5]), np.array([0, 0, 1, 0, 1, 1])
    model = mml.Model.from_distributions(
        {"b": dist.Normal(0, 3)}, lambda t, x: dist.Bernoulli(logits=t["b"] * x)
    )
    grid = np.linspace(-20, 20, 4001)[:, None]
    posterior = special.softmax(special.log_expit(grid * x * (2 * y - 1)).sum(1) - grid[:, 0] ** 2 / 18)
    predictive = posterior @ special.expit(grid * x)
    exact = optimize.brentq(lambda b: (special.expit(b * x) - predictive) @ x, -9, 9)
    assert mml.fit(model, y, x, method="mekld").params["b"] == pytest.approx(exact, abs=2e-3)


def test_too_many_parameters_are_refused():
    model = mml.Model.from_distributions(
        {"b": dist.Normal().expand([51])}, lambda t: dist.Normal(t["b"].sum())
    )
    with pytest.raises(mml.ModelError, match="limit of 50"):
        mml.fit(model, Y, method="mekld")
