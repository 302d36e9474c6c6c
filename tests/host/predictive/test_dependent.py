"""Residuals and intervals of rows that depend on one another."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import mmljax as mml

pytestmark = pytest.mark.slow


def test_a_random_walk_is_one_step_ahead():
    walk = mml.Model.from_steps(
        {"sd": dist.Exponential(0.01)},
        start=lambda theta: 0.0,
        predict=lambda theta, last: dist.Normal(last, theta["sd"]),
        update=lambda theta, last, y: y,
    )
    steps = np.random.default_rng(0).normal(size=8)
    y = steps.cumsum()
    fit = mml.fit(walk, y)
    np.testing.assert_allclose(fit.residuals(), steps / fit.params["sd"])
    exact = stats.t.interval(0.95, 8, y - steps, np.sqrt(np.mean(steps**2)))
    np.testing.assert_allclose(fit.predict_interval(), exact, atol=0.01)
    with pytest.raises(mml.ModelError, match="use forecast"):
        fit.predict_interval([1.0])


def test_a_known_group_and_a_new_one():
    model = mml.Model.from_distributions(
        {"mean": dist.Normal(0, 100), "tau": dist.HalfNormal(50), "sd": dist.HalfNormal(50)},
        lambda theta: dist.Normal(theta["mean"] + theta["u"], theta["sd"]),
        effects={"u": mml.effect("site", lambda theta: dist.Normal(0, theta["tau"]))},
    )
    random = np.random.default_rng(0)
    sites = np.arange(64) // 4
    y = 3 * random.normal(size=16)[sites] + random.normal(size=64)
    fit = mml.fit(model, y, {"site": sites})
    mean, tau, sd = fit.params.values()
    precision = np.linalg.inv(tau**2 * (sites == sites[:, None]) + sd**2 * np.eye(64))
    np.testing.assert_allclose(
        fit.residuals(), precision @ (y - mean) / np.sqrt(np.diag(precision)), atol=1e-6
    )

    known, new = np.diff(fit.predict_interval({"site": [0, 99]}), axis=0)[0] / 2
    assert np.isclose(known, stats.t.isf(0.025, 48) * sd * np.sqrt(1 + 1 / 4), rtol=0.02)
    # A new group's interval is Satterthwaite's, from the mean squares between and within the groups.
    groups = y.reshape(16, 4)
    parts = np.array([groups.mean(1).var(ddof=1) * (1 + 1 / 16), groups.var(1, ddof=1).mean() * (1 - 1 / 4)])
    df = parts.sum() ** 2 / (parts**2 / [15, 48]).sum()
    assert np.isclose(new, stats.t.isf(0.025, df) * np.sqrt(parts.sum()), rtol=0.02)
